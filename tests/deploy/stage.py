"""Runs a deployment's programs as processes on loopback, in place of a container engine."""

import re
import shutil
import ssl
import urllib.request
from collections import defaultdict
from urllib.error import URLError

from tests.deploy.programs import compose_program, tool
from tests.support.processes import free_address, wait_until

_ADDRESS = re.compile(r"(\[::\]|[\w.-]+):(\d+)")
_PATH = re.compile(r"(?<![^= ])/(?=(?:etc|run|var)/)")


class Stage:
    """Only addresses and the root of paths change. Every address becomes one on loopback."""

    def __init__(self, processes, secrets):
        self._processes = processes
        self._secrets = secrets
        self._started = []
        self.addresses = defaultdict(free_address)  # by host and port

    def url(self, host, port, path):
        return f"http://{self.addresses[host, port]}{path}"

    def get(self, host, port, path, scheme="http"):
        """As the kubelet does, it checks no certificate."""
        tls = urllib.request.HTTPSHandler(context=ssl._create_unverified_context())
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)
        with opener.open(f"{scheme}://{self.addresses[host, port]}{path}", timeout=60) as page:
            return page.read().decode()

    def file(self, program, path):
        return self._processes.folder / program.host / path.lstrip("/")

    def start(self, program):
        arguments, env = self.install(program)
        self._started.append(self._processes.kvatlas(*arguments, env=env))
        return self._started[-1]

    def start_etcd(self):
        """The Compose file's, which demands a certificate."""
        (executable, *arguments), _ = self.install(compose_program("etcd"))
        self._started.append(self._processes.program(tool(executable), *arguments))

    def wait_for(self, host, port, path, scheme="http"):
        def answers():
            for process in self._started:
                assert not process.popen.poll(), process.log[-2000:]
            return self.get(host, port, path, scheme)

        wait_until(answers, timeout=60, retry_on=URLError)

    def install(self, program):
        for path, source in program.files.items():
            self.file(program, path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(self._secrets / source, self.file(program, path))
        for path in program.writable:
            self.file(program, path).mkdir(parents=True, exist_ok=True)

        def on_loopback(match):
            host = program.host if match[1] in ("0.0.0.0", "[::]", "127.0.0.1") else match[1]
            return self.addresses[host, int(match[2])]

        def move(text):
            if text.startswith("--discover="):
                return text
            return _PATH.sub(f"{self.file(program, '')}/", _ADDRESS.sub(on_loopback, text))

        env = {name: move(value) for name, value in program.env.items()}
        return [move(word) for word in program.arguments], env
