from kvatlas_sim.engine.blocks import Adapter, BlockPool, Sequence


def run(pool, tokens, **namespace):
    """A whole request with one token of output. Returns its cached tokens."""
    sequence = Sequence(list(tokens), **namespace)
    cached = pool.admit(sequence, 1)
    pool.store(sequence)
    pool.release(sequence)
    return cached


def test_the_last_token_is_recomputed_and_its_block_stored_again():
    pool = BlockPool(blocks=9, block_size=4)
    assert [run(pool, range(8)), run(pool, range(8)), run(pool, range(9))] == [0, 4, 8]
    first, copy = pool.take_events()
    assert [copy["parent_block_hash"], *copy["block_hashes"]] == first["block_hashes"]


def test_a_hash_hits_until_its_last_copy_is_evicted():
    pool = BlockPool(blocks=4, block_size=4)
    run(pool, range(4))
    run(pool, range(4))
    pool.take_events()
    run(pool, [9] * 5)
    assert [event["type"] for event in pool.take_events()] == ["BlockRemoved", "BlockStored"]
    assert run(pool, range(5)) == 4


def test_the_least_recently_used_prompt_is_evicted_tail_first():
    pool = BlockPool(blocks=6, block_size=4)
    run(pool, [1] * 8)
    run(pool, [2] * 8)
    run(pool, [1] * 9)
    _, unused = pool.take_events()
    run(pool, [3] * 12)
    *removals, _ = pool.take_events()
    assert [event["block_hashes"][0] for event in removals] == unused["block_hashes"][::-1]


def test_pinned_blocks_are_neither_evicted_nor_cleared():
    pool = BlockPool(blocks=4, block_size=4)
    running = Sequence([1] * 8)
    pool.admit(running, 1)
    assert pool.admit(Sequence([2] * 8), 1) is None
    assert not pool.clear()
    pool.release(running)
    assert run(pool, [2] * 8) == 0


def test_the_adapter_marks_every_block_and_the_salt_only_the_first():
    pool = BlockPool(blocks=20, block_size=4)
    french = Adapter(1, "french")
    namespaces = [{"adapter": french, "salt": "s"}, {"adapter": french}, {"salt": "french"}, {}]
    assert [run(pool, range(9), **namespace) for namespace in namespaces] == [0] * 4
    assert [event["extra_keys"] for event in pool.take_events()] == [
        [["french", "s"], ["french"]],
        [["french"], ["french"]],
        [["french"], None],
        [None, None],
    ]
