"""Stores that a release wrote, each beside what that release answered from it.

At a release, run `python -m tests.released.stores VERSION-COMMIT` to add a folder. What is in an
old folder never changes.
"""

import base64
import json
import lzma
import sys
import tarfile
import tempfile
from pathlib import Path

import grpc
from google.protobuf.json_format import MessageToDict

from kvatlas import Client
from kvatlas_proto.v1.admin_pb2 import InvalidateRequest
from kvatlas_proto.v1.admin_pb2_grpc import AdminStub
from kvatlas_proto.v1.router_pb2 import RouteRequest
from kvatlas_proto.v1.router_pb2_grpc import RouterStub
from kvatlas_sim.readers import Reading, read
from tests.support.cluster import Etcd
from tests.support.engines import Fleet, fetch
from tests.support.processes import Processes, free_address, run_kvatlas, wait_until
from tests.support.publisher import Publisher, payload, removed, stored

STORES = Path(__file__).parent / "stores"
MODEL = "llama"
SECRET = "the fleet's secret"
NODES = ["tiers", "scoped", "hybrid", "paged", "moved", "stale", "away", "removed"]
TOKENS = list(range(100, 100 + 10 * 16 + 1))  # block N has the hash N, from 1
REGISTRY_KEY = base64.b64encode(b"/kvatlas/registry").decode()
# So many long names crowd the registry, which then keeps the oldest only in a Bloom filter.
RETIRED_VERSIONS = [f"{number:01000}" for number in range(270)]

# Replay has only one empty batch. It proves the engine the same, and retells no block.
_LAST_SEQUENCE = 2
_LAST_BATCHES = {node: payload(rank=3 if node == "paged" else None, moment=0.0) for node in NODES}
_STATUS = ["state", "version", "dp_rank", "blocks", "cached_tokens", "orphan_blocks"]
_TIERS = ["cached_tokens", "gpu_tokens", "cpu_tokens", "disk_tokens", "external_tokens"]
_SCOPES = {
    "plain": {},
    "salted": {"salt": "pepper"},
    "poet": {"lora": "poet"},
    "banned": {"lora": "banned"},
}


def blocks(first, last, base=0, **fields):
    """The event that stores these blocks of TOKENS."""
    hashes = range(base + first, base + last + 1)
    parent = base + first - 1 if first > 1 else None
    return stored(hashes, TOKENS[(first - 1) * 16 : last * 16], parent, **fields)


class Host:
    """An agent and its engines. With `resumed`, they are as they were when the store was saved."""

    def __init__(self, processes, server, data_dir, resumed=False):
        self.engines = {node: Publisher() for node in NODES}
        self.client = processes.closing(Client(server.address, secret=SECRET, timeout_s=30))
        processes.closing(self)
        for node, engine in self.engines.items() if resumed else ():
            engine.send_payload(_LAST_BATCHES[node], _LAST_SEQUENCE, lost=True)
        sockets = [f for node, e in self.engines.items() for f in ("--node", node, *e.flags)]
        self.agent = processes.kvatlas(
            *("agent", "--server", server.address, "--model", MODEL, "--model-version", "v1"),
            *("--data-dir", data_dir, *sockets),
            env={"KVATLAS_KEY_SECRET": SECRET},
        )
        for engine in self.engines.values():
            engine.wait_for_subscriber()

    def settle(self):
        sent = {n: e.sequence for n, e in self.engines.items()}
        wait_until(lambda: {n.node: n.engine_sequence for n in self.client.nodes()} == sent)

    def answers(self):
        """Each node's status, and what it has of TOKENS on each tier, under each scope."""
        nodes = self.client.nodes(MODEL)
        found = {n.node: {name: getattr(n, name) for name in _STATUS} for n in nodes}
        for version in {node.version for node in nodes}:
            for scope, options in _SCOPES.items():
                overlaps = self.client.overlap(MODEL, TOKENS, version=version, **options)
                for node, overlap in overlaps.items():
                    found[node][scope] = {t: n for t in _TIERS if (n := getattr(overlap, t))}
        return found

    def close(self):
        for engine in self.engines.values():
            engine.stop()


def registry_of(server):
    with grpc.insecure_channel(server.address) as channel:
        responses = RouterStub(channel).Route(iter([RouteRequest(ping=True)]), timeout=30)
        return MessageToDict(next(responses).view.registry, preserving_proto_field_name=True)


def operate(server, line):
    ended = run_kvatlas(*line.split(), "--model", MODEL, "--server", server.address, "--json")
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout)


def understood(recording):
    """What the simulator makes of a recording. Blocks are numbered as they first appear."""
    trace, numbers = read(recording, reading := Reading()), {}
    jobs = [
        [round(job.time_s, 3), job.tokens, job.output_tokens, job.conversation]
        + [[numbers.setdefault(part, len(numbers)), part.blocks] for part in job.path]
        for job in trace.jobs
    ]
    fleet = {
        name: getattr(reading, name) for name in ("model", "nodes", "cache_tokens", "hit_rate")
    }
    return fleet | {"block_size": trace.block_size, "jobs": jobs}


def noted(path):
    return json.loads(
        lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_text()
    )


def unpack(archive, folder):
    with tarfile.open(archive) as files:
        for member in files:
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(files.extractfile(member).read())
    return folder


def _pack(folder, archive):
    """Without RocksDB's diary, which it never reads."""
    with tarfile.open(archive, "w:xz") as files:
        for path in sorted(folder.rglob("*")):
            if path.is_file() and not path.name.startswith("LOG"):
                member = tarfile.TarInfo(str(path.relative_to(folder)))
                member.size = path.stat().st_size
                with path.open("rb") as content:
                    files.addfile(member, content)


def _live(processes, server, data_dir):
    """Fill the caches, decide one thing of every kind, and return the last answers."""
    host = Host(processes, server, data_dir)

    def publish(events):
        for node, engine in host.engines.items():
            engine.send(*events.get(node, ()), rank=3 if node == "paged" else None)
        host.settle()

    def adapter(name, base):
        return blocks(1, 3, base, lora_name=name, extra_keys=[[name]] * 3)

    window = {"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 32}
    slower = [blocks(1, n, medium=m) for n, m in ((5, "CPU"), (6, "DISK"), (8, "LMCACHE"))]
    publish(
        {node: [blocks(1, 4)] for node in NODES}
        | {
            "tiers": [blocks(1, 8), *slower],
            "scoped": [
                blocks(1, 2, cache_salt="pepper"),
                adapter("poet", 20),
                adapter("banned", 40),
            ],
            "hybrid": [blocks(1, 6, group_idx=0), blocks(1, 6, group_idx=1, **window)],
            "paged": [stored(range(1, 41), TOKENS[:40], block_size=1)],
        }
    )
    with grpc.insecure_channel(server.address) as channel:
        for version in RETIRED_VERSIONS:
            AdminStub(channel).Invalidate(InvalidateRequest(model=MODEL, version=version), 30)
    for line in (
        "version move v2 --node moved --flushed",
        "version move v2 --node stale",
        "version serve v1 v2",
        "version invalidate v0",
        "version invalidate --adapter banned",
        "node drain hybrid",
        "pool set --shards 2 --max-share 0.6 --recompute-price 0.7 --cpu-tokens-per-s 11000"
        " --disk-tokens-per-s 12000 --external-tokens-per-s 13000 --cross-zone-ms 3"
        " --zone-latency east,west=40 --admission fair --weight tail=2",
    ):
        operate(server, line)
    publish(
        {
            "tiers": [removed(range(4, 9)), blocks(3, 3)],  # block 3 now has two copies
            "hybrid": [removed([1, 2, 3], group_idx=1)],
            "moved": [blocks(1, 2)],
            "away": [blocks(7, 8)],  # orphans
        }
    )
    for node, engine in host.engines.items():
        engine.send_payload(_LAST_BATCHES[node])
    host.settle()
    answers = host.answers()
    operate(server, "node remove removed")
    host.agent.stop()
    operate(server, "version move v3 --node away --flushed")
    return answers


def _record(processes, path):
    """Three conversations of three turns, under one system prompt."""
    with Fleet(processes) as fleet:
        url = f"http://{(address := free_address())}"
        flags = ["--server", fleet.server.address, "--listen", address, "--record", path]
        gateway = processes.kvatlas("gateway", *flags)
        wait_until(lambda: fetch(f"{url}/readyz")[0] == 200, 60, OSError)
        for session in "abc":
            messages = [{"role": "system", "content": "Be brief. " * 50}]
            for turn in range(3):
                messages.append({"role": "user", "content": f"{session}{turn} " * 40})
                body = {"model": fleet.model, "messages": messages, "max_tokens": 3 + turn}
                _, reply = fetch(f"{url}/v1/chat/completions", body, {"X-Kvatlas-Session": session})
                messages.append(json.loads(reply)["choices"][0]["message"])
        gateway.stop()


def main(version):
    target = STORES / version
    target.mkdir(parents=True)

    def note(name, value):
        text = (json.dumps(value, indent=1, sort_keys=True) + "\n").encode()
        (target / name).write_bytes(lzma.compress(text) if name.endswith(".xz") else text)

    with tempfile.TemporaryDirectory() as scratch, Processes(Path(scratch), True) as processes:
        server, agent_dir = processes.server(), processes.folder / "agent"
        note("agent.json", _live(processes, server, agent_dir))
        note("server.json.xz", registry_of(server))
        server.stop()
        _pack(agent_dir, target / "agent.tar.xz")
        _pack(server.data_dir, target / "server.tar.xz")

        etcd = Etcd(processes)
        member = processes.server("--etcd", etcd.url)
        _live(processes, member, processes.folder / "other-agent")
        note("etcd.json.xz", registry_of(member))
        reply = json.loads(etcd.fetch("/v3/kv/range", json.dumps({"key": REGISTRY_KEY}).encode()))
        value = base64.b64decode(reply["kvs"][0]["value"])
        (target / "etcd.bin.xz").write_bytes(lzma.compress(value))

        _record(processes, target / "recording.jsonl")
        note("recording.json", understood(target / "recording.jsonl"))


if __name__ == "__main__":
    main(*sys.argv[1:])
