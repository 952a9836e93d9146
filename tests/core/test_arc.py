import random

import pytest

from kvatlas_core.arc import Arc


def use(cache, key):
    hit = cache.get(key) is not None
    if not hit:
        cache.put(key, "value")
    return hit


def test_put_returns_what_it_evicted_oldest_first():
    cache = Arc(10)
    assert cache.put("a", 1, 4) == []
    assert cache.put("b", 2, 4) == []
    assert cache.put("c", 3, 9) == [("a", 1), ("b", 2)]
    assert (list(cache.items()), cache.weight) == ([("c", 3)], 9)


def test_an_entry_that_can_never_fit_evicts_only_itself():
    cache = Arc(10)
    cache.put("a", 1)
    cache.put("b", 2)
    assert cache.put("b", 3, 11) == [("b", 3)]
    assert list(cache) == ["a"]


def test_storing_again_replaces_value_and_weight():
    cache = Arc(10)
    cache.put("a", 1, 9)
    assert cache.put("a", 0, 2) == []
    assert (cache.get("a"), cache.weight, len(cache)) == (0, 2, 1)


def test_get_protects_an_entry_and_peek_does_not():
    cache = Arc(2)
    cache.put("got", 1)
    cache.put("peeked", 2)
    assert (cache.get("got"), cache.peek("peeked")) == (1, 2)
    assert cache.put("new", 3) == [("peeked", 2)]


def test_pop_and_clear_remove_entries():
    cache = Arc(5)
    cache.put("a", 1, 2)
    cache.put("b", 2, 2)
    assert (cache.pop("a"), cache.pop("a"), cache.weight) == (1, None, 2)
    cache.clear()
    assert (len(cache), cache.weight, "b" in cache) == (0, 0, False)


def test_a_weight_below_one_is_refused():
    with pytest.raises(ValueError, match="at least 1"):
        Arc(5).put("a", 1, 0)


def test_a_scan_leaves_the_keys_that_come_back():
    cache = Arc(100)
    for key in [*range(50), *range(50), *range(1_000, 11_000)]:
        use(cache, key)
    assert all(key in cache for key in range(50))


def test_a_new_working_set_displaces_a_frequent_one():
    cache = Arc(100)
    for key in [*range(50)] * 3 + [*range(100, 180)] * 5:
        use(cache, key)
    assert all(use(cache, key) for key in range(100, 180))


def test_weight_and_ghosts_stay_bounded_and_no_entry_vanishes():
    rng = random.Random(1)
    cache, held = Arc(500, max_ghosts=20), {}
    for step in range(20_000):
        key = int(rng.paretovariate(0.3)) % 400
        if rng.random() < 0.05:
            assert cache.pop(key) == held.pop(key, None)
        elif rng.random() < 0.5:
            assert cache.get(key) == held.get(key)
        else:
            held[key] = step, rng.randint(1, 60)
            for gone, value in cache.put(key, held[key], held[key][1]):
                assert held.pop(gone) == value
        assert cache.weight == sum(weight for _, weight in held.values()) <= 500
        assert cache.ghosts <= 20
    assert dict(cache.items()) == held
