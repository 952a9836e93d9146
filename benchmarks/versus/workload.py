"""Requests turned into the events of a fleet of engines, and what each engine holds in the end.

A request is a list of ids, each standing for 512 tokens and all before them, as in the Mooncake
trace. Its second id chooses the node. Each node is an LRU cache that evicts a prompt's tail first.
"""

import hashlib
import json
import pickle
import random
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.support.publisher import payload, removed, stored

MODEL = "bench"
NODES = 64
NODE_BLOCKS = 30_000
BLOCK = 16
PAGE = 512  # tokens that one id stands for
VOCABULARY = 128_000
GENERATED_REQUESTS = 12_000
SAMPLES = 200
BATCHES_PER_S = 1000  # slow enough that no system builds a backlog, which would count as memory

# Every node stores this last, so that one query shows whether a system has read everything.
LAST_PROMPT = [VOCABULARY] * (BLOCK + 1)

_CACHE = Path("build/bench")


@dataclass
class Workload:
    name: str
    batches: list[tuple[int, bytes]]  # node, and a vLLM event batch
    changed_blocks: int  # stored and removed
    held_blocks: int
    samples: list[tuple[np.ndarray, list[int]]]  # a prompt, and the blocks that each node has of it
    cached: list[np.ndarray]  # prefixes that some node holds whole, longest first
    batches_per_s: int = BATCHES_PER_S

    def prompts(self, tokens, most):
        """Distinct prompts whose first half is cached, as far as the workload has any so long."""
        rng = np.random.default_rng(tokens)
        long_enough = [prefix for prefix in self.cached if len(prefix) >= tokens // 2]
        heads = [prefix[: tokens // 2] for prefix in long_enough[:most] or self.cached[:1]]
        tails = (rng.integers(VOCABULARY, size=tokens - len(h), dtype=np.uint32) for h in heads)
        return [np.concatenate(halves) for halves in zip(heads, tails, strict=True)]


def load_workload(trace, most_requests):
    """It takes some seconds to make, so it is kept under build/."""
    text = trace.read_bytes() if trace else b""
    recipe = hashlib.sha256(Path(__file__).read_bytes() + text + repr(most_requests).encode())
    kept = _CACHE / f"{recipe.hexdigest()[:16]}.pickle"
    if kept.exists():
        return pickle.loads(kept.read_bytes())
    requests = _read(text) if trace else _generate()
    workload = _play(trace.name if trace else "generated chat", requests[:most_requests])
    _CACHE.mkdir(parents=True, exist_ok=True)
    kept.with_suffix(".part").write_bytes(pickle.dumps(workload))
    kept.with_suffix(".part").rename(kept)
    return workload


def _read(text):
    try:
        rows = [json.loads(line) for line in text.splitlines() if line.strip()]
        requests = [(row["hash_ids"], row["input_length"]) for row in rows]
    except (ValueError, KeyError, TypeError) as error:
        raise SystemExit(f"Error: the trace is not in the Mooncake format: {error!r}") from None
    requests = [(ids, min(tokens, len(ids) * PAGE)) for ids, tokens in requests if tokens >= BLOCK]
    if not requests:
        raise SystemExit("Error: the trace holds no requests")
    return requests


def _generate():
    """Chat under one system prompt: a third of the requests continue an earlier one."""
    rng, requests, next_id = random.Random(0), [], 1
    for _ in range(GENERATED_REQUESTS):
        if requests and rng.random() < 1 / 3:
            history, pages = rng.choice(requests[-3000:])[0], rng.randint(1, 4)
        else:
            history, pages = [0], min(1 + int(rng.lognormvariate(2.5, 1.1)), 230)
        ids = [*history, *range(next_id, next_id + pages)]
        next_id += pages
        requests.append((ids, len(ids) * PAGE))
    return requests


def _play(name, requests):
    rows = {}
    requests = [([rows.setdefault(i, len(rows)) for i in ids], n) for ids, n in requests]
    rng = np.random.default_rng(0)
    pages = rng.integers(VOCABULARY, size=(len(rows), PAGE), dtype=np.uint32)
    page_hashes = rng.integers(2**63, size=(len(rows), PAGE // BLOCK))
    caches = [OrderedDict() for _ in range(NODES)]

    def tokens_of(ids, length):
        return pages[ids].ravel()[: length - length % BLOCK]

    def hashes_of(ids, length):
        return page_hashes[ids].ravel()[: min(length // BLOCK, NODE_BLOCKS)].tolist()

    def node_of(ids):
        return int(page_hashes[ids[:2][-1], 0]) % NODES

    batches, changed = [], 0
    for ids, length in requests:
        cache, hashes = caches[node_of(ids)], hashes_of(ids, length)
        hits = _hits(cache, hashes)
        for block in reversed(hashes):
            cache[block] = None
            cache.move_to_end(block)
        evicted = [cache.popitem(last=False)[0] for _ in range(len(cache) - NODE_BLOCKS)]
        if fresh := hashes[hits:]:
            tokens = tokens_of(ids, length)[hits * BLOCK : len(hashes) * BLOCK].tolist()
            events = [removed(evicted)] if evicted else []
            events.append(stored(fresh, tokens, hashes[hits - 1] if hits else None))
            batches.append((node_of(ids), payload(*events, rank=0)))
            changed += len(fresh) + len(evicted)
    batches += [(node, payload(stored([1], LAST_PROMPT[:BLOCK]), rank=0)) for node in range(NODES)]

    # One token more than whole blocks, since kvatlas never counts a prompt's last token.
    samples = [
        (np.append(tokens_of(*request), 0), [_hits(cache, hashes) for cache in caches])
        for request in random.Random(0).sample(requests, min(SAMPLES, len(requests)))
        for hashes in [hashes_of(*request)]
    ]
    cached = {}  # one for each conversation
    for ids, length in requests:
        if (hits := _hits(caches[node_of(ids)], hashes_of(ids, length))) > PAGE // BLOCK:
            cached[ids[1]] = tokens_of(ids, hits * BLOCK)
    longest = sorted(cached.values(), key=len, reverse=True)[:256] or [samples[0][0]]
    return Workload(name, batches, changed, sum(map(len, caches)), samples, longest)


def _hits(cache, hashes):
    return next((count for count, block in enumerate(hashes) if block not in cache), len(hashes))
