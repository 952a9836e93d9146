"""A real etcd, and real servers that are members of one cluster."""

import shutil
import urllib.request

import pytest

from tests.support.processes import free_address, wait_until


class Etcd:
    """Skips the test if etcd is not installed."""

    def __init__(self, processes, *flags, scheme="http", tls=None):
        if not shutil.which("etcd"):
            pytest.skip("etcd is not installed (Debian: etcd-server)")
        self.url, peer = f"{scheme}://{free_address()}", f"http://{free_address()}"
        self.data_dir = processes.folder / f"etcd-{self.url.rsplit(':')[-1]}"
        self._tls = tls
        self.process = processes.program(
            *("etcd", "--data-dir", self.data_dir, "--initial-cluster", f"default={peer}"),
            *("--listen-client-urls", self.url, "--advertise-client-urls", self.url),
            *("--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer),
            *("--heartbeat-interval", 20, "--election-timeout", 200, *flags),
        )
        self.wait_until_up()

    def wait_until_up(self):
        wait_until(lambda: b"true" in self.fetch("/health"), retry_on=OSError)

    def fetch(self, path, body=None):
        with urllib.request.urlopen(self.url + path, body, timeout=5, context=self._tls) as reply:
            return reply.read()


class Cluster:
    def __init__(self, processes, members=3, flags=(), env=None):
        self.etcd = Etcd(processes)
        self._start = lambda: processes.server("--etcd", self.etcd.url, *flags, env=env)
        self.servers = [self._start() for _ in range(members)]

    @property
    def addresses(self):
        return [server.address for server in self.servers]

    def add_server(self):
        self.servers.append(self._start())
        return self.servers[-1]

    def server_at(self, address):
        return self.servers[self.addresses.index(address)]
