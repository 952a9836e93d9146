"""Real kvatlas processes on loopback, and waiting for them."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tests.support.watchdog import descendants, kill_all

KVATLAS = [sys.executable, "-m", "kvatlas_cli"]

# Below the ports of the demo and of outgoing connections, either of which could take one between
# our choosing it and a process binding it.
_PORTS = range(10_000, 20_000)
_STRETCH = 50


def unshared_ports():
    """Free ports that no other test process is given, even while nothing listens on them.

    A process owns a stretch of ports for as long as it listens on the first of them.
    """
    with contextlib.ExitStack() as owned:
        for first in _PORTS[::_STRETCH]:
            with contextlib.suppress(OSError):
                owned.enter_context(socket.create_server(("127.0.0.1", first)))
                yield from filter(_can_bind, range(first + 1, first + _STRETCH))
    raise RuntimeError(f"the tests have used up the ports in {_PORTS}")


_ports = unshared_ports()


def free_port():
    return next(_ports)


def _can_bind(port):
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
        return True


def free_address():
    return f"127.0.0.1:{free_port()}"


def wait_until(condition, timeout=20.0, retry_on=()):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            if outcome := condition():
                return outcome
        except retry_on as error:
            outcome = error
        assert time.monotonic() < deadline, f"still {outcome!r} after {timeout} s"
        time.sleep(0.005)


def accepts_connections(address):
    host, port = address.rsplit(":", 1)
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def run_kvatlas(*arguments, env=None, stdin=None):
    """Run a command to its end."""
    return subprocess.run(
        [*KVATLAS, *map(str, arguments)],
        env=os.environ | (env or {}),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=90,
    )


class Process:
    """A program that can be killed, frozen and started again. Its output goes to one file."""

    def __init__(self, command, log_path, env=None):
        self.command = list(map(str, command))
        self._log_path = log_path
        self._env = os.environ | (env or {})
        self.start()

    def start(self):
        with self._log_path.open("ab") as log:
            self.popen = subprocess.Popen(self.command, stdout=log, stderr=log, env=self._env)

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    def stop(self):
        """SIGTERM; returns the exit status."""
        self.popen.terminate()
        return self.popen.wait(30)

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def kill_with_descendants(self):
        started = descendants(self.popen.pid) if self.popen.poll() is None else []
        self.kill()
        kill_all(started)

    def freeze(self):
        self.popen.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.popen.send_signal(signal.SIGCONT)


class Server(Process):
    def __init__(self, folder, *flags, env=None):
        self.address, self.http = free_address(), free_address()
        name = f"server-{self.address.split(':')[1]}"
        self.data_dir = folder / name
        command = [*KVATLAS, "server", "--listen", self.address, "--http", self.http]
        super().__init__(
            [*command, "--data-dir", self.data_dir, *flags], folder / f"{name}.log", env
        )

    def start(self):
        super().start()
        try:
            wait_until(lambda: accepts_connections(self.address) or self.popen.poll() is not None)
        except BaseException:  # such as a timeout; nobody else holds this server yet
            self.kill_with_descendants()
            raise
        assert self.popen.poll() is None, self.log

    def metric(self, name):
        """The sum of its samples."""
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://{self.http}/metrics"
        ) as response:
            families = text_string_to_metric_families(response.read().decode())
        return sum(s.value for family in families for s in family.samples if s.name == name)


class Processes:
    """Starts processes with their files under one folder, and ends them all on leaving."""

    def __init__(self, folder, quiet=False):
        """With `quiet`, logs are shown only after an error."""
        self.folder = folder
        self._quiet = quiet
        self._started = []
        self._resources = []

    def server(self, *flags, env=None):
        return self._keep(Server(self.folder, *flags, env=env))

    def kvatlas(self, *arguments, env=None):
        return self.program(*KVATLAS, *arguments, env=env)

    def program(self, *command, env=None):
        return self._keep(Process(command, self.folder / f"{len(self._started)}.log", env))

    @property
    def latest(self):
        return self._started[-1]

    def closing(self, resource):
        """Close `resource` too on leaving."""
        self._resources.append(resource)
        return resource

    def tracebacks(self):
        """The logs of kvatlas processes that printed a traceback, which none ever should."""
        ours = (p for p in self._started if p.command[: len(KVATLAS)] == KVATLAS)
        return [p.log for p in ours if "Traceback (most recent call last)" in p.log]

    def _keep(self, process):
        self._started.append(process)
        return process

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        for process in reversed(self._started):
            process.kill_with_descendants()
            if error or not self._quiet:
                print(f"--- {' '.join(process.command)}\n{process.log[-4000:]}")
        for resource in reversed(self._resources):
            resource.close()
