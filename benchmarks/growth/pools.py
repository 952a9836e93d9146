"""Large pools, and prompts of which they hold a half."""

from benchmarks.harness.feeder import Feeder
from kvatlas_core.keys import GRAIN, KEY_BYTES, TOKEN_BYTES, chain_keys, root_seed

MODEL = "growth"
NODE_BLOCKS = 30_000
NODES_PER_AGENT = 8
PROMPT_TOKENS = 12_000
SHARED_TOKENS = 512  # every node has these, so no node drops out of a match at once
PROMPTS = 640


def make_prompts(rng):
    shared = rng.randbytes(SHARED_TOKENS * TOKEN_BYTES)
    own_bytes = (PROMPT_TOKENS - SHARED_TOKENS) * TOKEN_BYTES
    return [memoryview(shared + rng.randbytes(own_bytes)).cast("I") for _ in range(PROMPTS)]


def fill(stack, server, nodes, prompts, rng, node_blocks=NODE_BLOCKS, **info):
    """The first half of each prompt is cached on one node. `info` describes every node."""
    shared_bytes = SHARED_TOKENS // GRAIN * KEY_BYTES
    halves = [chain_keys(p[: PROMPT_TOKENS // 2].tobytes(), root_seed()) for p in prompts]
    for first in range(0, nodes, NODES_PER_AGENT):
        feeder = stack.enter_context(Feeder(server.address, MODEL))
        for node in range(first, first + NODES_PER_AGENT):
            keys = halves[0][:shared_bytes]
            keys += b"".join(half[shared_bytes:] for half in halves[node::nodes])
            keys += rng.randbytes(node_blocks * KEY_BYTES - len(keys))
            feeder.add(f"n{node}", keys, endpoint=f"http://127.0.0.1:1/n{node}", **info)
        feeder.settle()
