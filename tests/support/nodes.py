"""Nodes behind one real agent, whose caches a test fills by hand."""

import random
import tempfile
from pathlib import Path

from kvatlas import KvatlasError
from tests.support.processes import wait_until
from tests.support.publisher import Publisher, removed, stored

MODEL = "m"


def prompt(seed, blocks=8):
    """Whole blocks and one token more, so that every block can be reused."""
    return random.Random(seed).choices(range(50_000), k=blocks * 16 + 1)


def cached(client, tokens, **options):
    """The nodes that have any of a prompt, with how many tokens."""
    overlaps = client.overlap(MODEL, tokens, **options)
    return {node: found.cached_tokens for node, found in overlaps.items() if found.cached_tokens}


def block_hashes(tokens, namespace=""):
    hashes = [len(namespace)]
    for start in range(0, len(tokens) - 15, 16):
        hashes.append(hash((hashes[-1], *tokens[start : start + 16])))
    return hashes[1:]


class Nodes:
    def __init__(self, processes, servers, names, *flags, env=None):
        self.engines = {name: Publisher() for name in names}
        self.data_dir = Path(tempfile.mkdtemp(prefix="agent-", dir=processes.folder))
        processes.closing(self)
        sockets = [f for name, e in self.engines.items() for f in ("--node", name, *e.flags)]
        self.agent = processes.kvatlas(
            *("agent", "--server", servers, "--model", MODEL, *sockets),
            *("--data-dir", self.data_dir, *flags),
            env=env,
        )
        for engine in self.engines.values():
            engine.wait_for_subscriber()
            engine.send()

    def store(self, node, tokens, lora=None, **fields):
        hashes = block_hashes(tokens, lora or "")
        if lora:
            fields |= {"lora_name": lora, "extra_keys": [[lora]] * len(hashes)}
        self.engines[node].send(stored(hashes, tokens[: len(hashes) * 16], **fields))

    def evict(self, node, tokens, keep_blocks=0):
        self.engines[node].send(removed(block_hashes(tokens)[keep_blocks:]))

    def settle(self, client):
        """Wait until answers reflect every batch that was sent."""
        sent = {name: engine.sequence for name, engine in self.engines.items()}
        wait_until(
            lambda: (
                sent.items() <= {n.node: n.engine_sequence for n in client.nodes(MODEL)}.items()
            ),
            retry_on=KvatlasError,
        )

    def close(self):
        for engine in self.engines.values():
            engine.stop()
