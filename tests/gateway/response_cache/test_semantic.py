import random

import numpy as np

from kvatlas_gateway.response_cache.rules import (
    Freshness,
    Question,
    StoredResponse,
    have_same_literals,
)
from kvatlas_gateway.response_cache.semantic import SemanticCache
from kvatlas_routing.response import ApiResponse

FRESH = Freshness("mark", {"v1"}, stored_after=0)


def stored(name, pool="m", stored_at=1):
    return StoredResponse(ApiResponse(node=name, version="v1"), pool, "mark", stored_at)


def test_every_vector_keeps_its_own_response_through_evictions():
    chance, vectors = random.Random(1), np.random.default_rng(1).normal(size=(200, 32)).tolist()
    cache, hits = SemanticCache(40_000, threshold=1), 0
    for step in range(3000):
        number = int(200 * chance.random() ** 2)
        question = Question(str(number), bytes([number % 3]))
        if found := cache.candidates(question, vectors[number], FRESH):
            assert [*found] == [cache.take(question, FRESH).response.node] == [question.text]
            hits += 1
        else:
            cache.put(question, vectors[number], stored(question.text, pool=str(number % 3)))
            assert cache.candidates(question, vectors[number], FRESH)
        if step % 500 == 0:
            cache.empty("1")
        assert cache.size() <= 40_000
    assert 500 < hits < 2500


def test_fresh_questions_above_the_threshold_are_candidates_and_the_nearest_is_first():
    cache, asked = SemanticCache(40_000, threshold=0.7), Question("asked", b"")
    cache.put(Question("expired", b""), [1, 0], stored("expired", stored_at=-1))
    cache.put(Question("far", b""), [3, 3], stored("far"))
    cache.put(Question("near", b""), [4, 3], stored("near"))
    found = cache.candidates(asked, [2, 0], FRESH)
    assert [(text, round(value, 2)) for text, value in found.items()] == [
        ("near", 0.8),
        ("far", 0.71),
    ]
    assert cache.take(Question("expired", b""), FRESH) is None
    assert (
        cache.candidates(asked, [-1, 1], FRESH) == cache.candidates(asked, [1, 0, 0], FRESH) == {}
    )


def test_questions_that_differ_in_a_number_a_unit_a_flag_or_an_operator_never_match():
    for pair in (
        "12 * 13|12 + 13",
        "5 MB|5 Mb",
        "ls -a|ls -A",
        "x[1:]|x[:1]",
        "a-b|a b",
        "1/7|7/1",
    ):
        assert not have_same_literals(*pair.split("|"))
    assert have_same_literals("Note: is well-known mail 2 days late?", "Is mail late by 2 days")
