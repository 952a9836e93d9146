"""A real etcd, and real servers that are members of one cluster."""

import shutil
import urllib.request

import grpc
import pytest

from kvatlas import Client
from kvatlas.transport.protocol import PROTOCOL_HEADER
from kvatlas_core.shards import COPIES, HOME_SHARD, Server, owners, preference, shard_of
from kvatlas_proto.v1 import admin_pb2, peer_pb2
from kvatlas_proto.v1.admin_pb2_grpc import AdminStub
from kvatlas_proto.v1.peer_pb2_grpc import PeerStub
from tests.support.nodes import MODEL, Nodes, cached, prompt
from tests.support.processes import free_address, wait_until

NAMES = [f"node-{number}" for number in range(8)]
SHARDS = 4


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

    @property
    def members(self):
        return [Server(s.address) for s in self.servers if s.popen.poll() is None]

    def order_for(self, model):
        """The pool's primary, its standby, and then the others."""
        return [self.server_at(a) for a in preference(self.members, model, HOME_SHARD)]

    def wait_for_homes(self, model):
        """Until its primary is ready, a new pool's bookings may be made by another server."""
        for server in self.order_for(model)[:COPIES]:
            wait_until(lambda server=server: model in holdings(server).ready_models)


def call(server, stub, method, request):
    with grpc.insecure_channel(server.address) as channel:
        return getattr(stub(channel), method)(request, timeout=60, metadata=[PROTOCOL_HEADER])


def holdings(server):
    return call(server, PeerStub, "Holdings", peer_pb2.HoldingsRequest())


def own_prompt(name):
    return prompt(name, blocks=64)


class ShardedPool(Cluster):
    """Three members, four shards and eight nodes, each of which holds its own prompt."""

    def __init__(self, processes):
        super().__init__(processes)
        self.set_shards(SHARDS)
        self.nodes = Nodes(processes, ",".join(self.addresses), NAMES)
        for name in NAMES:
            self.nodes.store(name, own_prompt(name))
        self.client = processes.closing(Client(self.addresses, timeout_s=30))
        self.wait_until_held()

    @property
    def by_preference(self):
        return self.order_for(MODEL)

    @property
    def home(self):
        return self.by_preference[0]

    def set_shards(self, shards):
        request = admin_pb2.ConfigurePoolRequest(model=MODEL, settings={"shards": shards})
        call(self.servers[0], AdminStub, "ConfigurePool", request)
        self.shards = shards

    def wait_until_held(self):
        """Until both owners of every shard have all of it, and answers are whole."""

        def holds(server):
            held = holdings(server)
            current = {
                holding.status.node
                for holding in held.nodes
                if holding.status.HasField("engine_sequence")
                and holding.status.engine_sequence
                == self.nodes.engines[holding.status.node].sequence
            }
            mine = {n for n in NAMES if server.address in self.owners(shard_of(n, self.shards))}
            is_home = server.address in self.owners(HOME_SHARD)
            return mine <= current and (MODEL in held.ready_models or not is_home)

        for member in self.members:
            wait_until(lambda member=member: holds(self.server_at(member.address)))
        wait_until(self.is_whole)

    def owners(self, shard):
        return owners(self.members, MODEL, shard)

    def is_whole(self):
        return all(cached(self.client, own_prompt(name)).get(name) == 1024 for name in NAMES)
