from collections import OrderedDict
from random import Random

import pytest

from kvatlas_agent.audit.ledger import Ledger
from kvatlas_core.index.planes import Tier

GPU, CPU, EXTERNAL = Tier.GPU, Tier.CPU, Tier.EXTERNAL


def waste(ledger):
    return ledger.cached_elsewhere_tokens, ledger.evicted_tokens


def test_a_block_is_new_held_elsewhere_or_evicted():
    ledger = Ledger()
    ledger.store("a", GPU, [1, 2], 16)
    assert waste(ledger) == (0, 0)
    ledger.store("b", GPU, [1, 3], 16)
    assert waste(ledger) == (16, 0)
    ledger.evict("a", GPU, [1, 2])
    ledger.store("a", GPU, [1, 2], 16)
    assert waste(ledger) == (32, 16)


def test_what_was_stored_before_the_audit_is_known_but_is_no_waste():
    ledger = Ledger()
    ledger.store("a", GPU, [1], 0)
    ledger.store("b", GPU, [1], 0)
    ledger.store("c", GPU, [1], 16)
    assert waste(ledger) == (16, 0)


def test_a_block_that_is_loaded_from_a_slower_tier_is_not_computed():
    ledger = Ledger()
    ledger.store("a", GPU, [1, 2], 16)
    ledger.store("a", CPU, [1], 16)
    ledger.store("a", EXTERNAL, [2], 16)
    ledger.evict("a", GPU, [1, 2])
    ledger.store("a", GPU, [1], 16)
    ledger.store("b", GPU, [2], 16)
    assert waste(ledger) == (0, 0)
    ledger.store("b", GPU, [1], 16)
    assert waste(ledger) == (16, 0)


def test_a_flush_is_no_eviction():
    ledger = Ledger()
    ledger.store("a", GPU, [1], 16)
    ledger.forget("a")
    ledger.store("a", GPU, [1], 16)
    assert waste(ledger) == (0, 0)


def replay(blocks, nodes, size, ledger=None):
    """Round-robin over LRU caches. Returns the hits."""
    caches, hits = [OrderedDict() for _ in range(nodes)], 0
    for number, key in enumerate(blocks):
        cache, node = caches[number % nodes], str(number % nodes)
        if key in cache:
            hits += 1
            cache.move_to_end(key)
            continue
        evicted = [cache.popitem(last=False)[0]] if len(cache) == size else []
        cache[key] = None
        if ledger:
            ledger.evict(node, GPU, evicted)
            ledger.store(node, GPU, [key], 1)
    return hits


@pytest.mark.parametrize("max_keys", [10**6, 4_000], ids=["every key", "a sample"])
def test_it_predicts_the_hits_of_one_shared_cache_of_any_size(max_keys):
    chance = Random(1)
    keys = [chance.getrandbits(64) for _ in range(12_000)]
    blocks = chance.choices(keys, [rank**-0.5 for rank in range(1, len(keys) + 1)], k=60_000)
    ledger = Ledger(max_keys)
    ledger.capacity_tokens = 4 * 1_000
    hits = replay(blocks, 4, 1_000, ledger)
    assert (ledger.sampled_share < 1) == (max_keys < 10**6)
    for size in (4_000, 8_000):
        kept = sum(tokens for needed, tokens in ledger.evicted_by_size.items() if needed <= size)
        predicted = hits + ledger.cached_elsewhere_tokens + kept
        assert predicted == pytest.approx(replay(blocks, 1, size), abs=0.03 * len(blocks))
