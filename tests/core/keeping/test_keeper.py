"""Marked prefixes on one engine whose cache is an exact LRU of blocks."""

import random
from collections import Counter, OrderedDict
from dataclasses import replace

import pytest

from kvatlas_core.fleet.node import EngineInfo, Eviction
from kvatlas_core.fleet.request import Mark, sampled_keys
from kvatlas_core.keys import GRAIN, KEY_BYTES
from tests.core.rig import Rig

CAPACITY = 131_072
TOKENS_PER_S = 10_000


class KeepingRig(Rig):
    """It is also the router, which asks for renewals after every request."""

    def __init__(self, **settings):
        super().__init__(nodes=1, capacity_tokens=CAPACITY)
        self.pool.placer.settings = replace(self.pool.placer.settings, **settings)
        self.blocks, self.held = OrderedDict(), {}
        self.renewals, self.hit_tokens, self.prompt_tokens = [], 0, 0
        self.asks = True

    def cached(self, keys):
        blocks = list(memoryview(keys).cast("Q"))
        return GRAIN * next((n for n, b in enumerate(blocks) if b not in self.blocks), len(blocks))

    def compute(self, keys):
        hit = self.cached(keys)
        for block in reversed(memoryview(keys).cast("Q")):
            self.blocks[block] = self.blocks.pop(block, None)
        while len(self.blocks) > CAPACITY // GRAIN:
            self.blocks.popitem(last=False)
        return hit

    def send(self, keys, lifetime_s=0, question=0, **fields):
        """Marks all but the question, if it has a lifetime."""
        tokens, prompt = len(keys) // KEY_BYTES * GRAIN, keys + self.text(question)
        self.place(prompt, marks=(Mark(tokens, lifetime_s),) if lifetime_s else (), **fields)
        self.ask()
        hit = self.compute(prompt)
        self.hit_tokens += hit
        self.prompt_tokens += tokens + question
        self.now += 0.05 + (tokens + question - hit) / TOKENS_PER_S
        self.pool.finish(self.booking_id, self.now)
        if lifetime_s:
            self.held[sampled_keys(keys)[-1]] = keys
        self.pool.tick(self.now)
        self.ask()

    def ask(self):
        turnover_s = self.pool.estimates.turnover_s(self.now)
        due, released = self.pool.keeper.renewals(
            self.held if self.asks else (), turnover_s, self.now
        )
        for renewal in due:
            self.renewals.append(renewal)
            self.compute(self.held[renewal.id])
        for key in released:
            del self.held[key]

    def turn_over(self, times, **fields):
        for _ in range(int(times * CAPACITY / 4_096)):
            self.send(self.text(4_096), **fields)


def test_a_marked_prefix_outlives_three_turnovers_for_about_one_renewal_in_each():
    rig = KeepingRig()
    marked, unmarked = rig.text(8_192), rig.text(8_192)
    rig.send(marked, 300, question=64)
    rig.send(unmarked)
    rig.turn_over(3)
    assert (rig.cached(marked), rig.cached(unmarked)) == (8_192, 0)
    assert 3 <= len(rig.renewals) <= 6


def test_it_is_renewed_in_time_when_hits_and_not_new_tokens_push_it_back():
    rig = KeepingRig()
    hot, marked, unmarked = [rig.text(4_096) for _ in range(24)], rig.text(8_192), rig.text(8_192)
    for document in hot:
        rig.send(document)
    rig.send(marked, 3_600)
    rig.send(unmarked)
    for document in hot:
        rig.send(document)
    rig.turn_over(0.3)
    assert (rig.cached(marked), rig.cached(unmarked)) == (8_192, 0)


def test_it_goes_when_its_lifetime_is_over_which_each_marked_use_extends():
    rig = KeepingRig()
    marked = rig.text(8_192)
    for _ in range(3):
        rig.send(marked, 40, question=64)
        rig.turn_over(2)
        assert rig.cached(marked) == 8_192
    rig.turn_over(2.5)
    assert (rig.cached(marked), rig.held) == (0, {})


def test_a_prefix_in_use_needs_no_renewal_and_a_conversation_is_held_once():
    rig = KeepingRig()
    history = rig.text(4_096)
    for _ in range(20):
        history += rig.text(512)
        rig.send(history, 300)
        rig.turn_over(0.25)
    assert (rig.renewals, list(rig.held.values())) == ([], [history])


@pytest.mark.parametrize(("keep_share", "kept"), [(0, 0), (0.07, 2), (0.15, 4)])
def test_each_tenant_keeps_as_much_as_its_budget_allows(keep_share, kept):
    rig = KeepingRig(keep_share=keep_share)
    marked = [(tenant, rig.text(4_096)) for tenant in "aaaaaaaab"]
    for tenant, keys in marked:
        rig.send(keys, 300, tenant=tenant)
    rig.turn_over(3)
    found = Counter(tenant for tenant, keys in marked if rig.cached(keys))
    assert (found["a"], found["b"]) == (kept, min(kept, 1))


def test_many_tenants_together_leave_most_of_a_node_to_others():
    rig = KeepingRig()
    marked = [rig.text(4_096) for _ in range(20)]
    for tenant, keys in enumerate(marked):
        rig.send(keys, 300, tenant=str(tenant))
    rig.turn_over(2)
    assert 0.3 < sum(map(rig.cached, marked)) / CAPACITY <= 0.4


def test_a_tenant_that_marks_as_much_as_the_cache_holds_gets_nothing_kept():
    rig = KeepingRig()
    for _ in range(2 * CAPACITY // 4_096):
        rig.send(rig.text(4_096), 300)
    assert rig.renewals == []


def test_a_prefix_that_no_router_holds_takes_no_budget():
    rig = KeepingRig()
    rig.asks = False
    for _ in range(4):
        rig.send(rig.text(4_096), 3_600)
    rig.turn_over(1)
    rig.asks, marked = True, rig.text(16_384)
    rig.send(marked, 300)
    rig.turn_over(3)
    assert rig.cached(marked) == 16_384


def test_an_engine_that_evicts_by_priority_gets_one_that_lasts_some_turnovers():
    rig = KeepingRig()
    node = rig.nodes["n0"]
    rig.pool.fleet.update(
        node, node.info._replace(engine=EngineInfo(eviction=Eviction.PRIORITY)), node.health
    )
    rig.pool.clock.hear(0, rig.now)
    rig.turn_over(6)
    rig.send(rig.text(8_192), 3_600)
    rig.turn_over(3.5)
    (renewal,) = rig.renewals
    assert 3 < renewal.lead_s / (CAPACITY / TOKENS_PER_S) < 6


def documents(rig, chance):
    known = [rig.text(chance.randint(2_000, 8_000)) for _ in range(60)]
    while True:
        yield chance.choices(known, [rank**-0.8 for rank in range(1, 61)])[0]


def chats(rig, chance):
    system = rig.text(1_024)
    talks = [system] * 30
    while True:
        number = min(int(chance.expovariate(1 / 10)), 29)
        history = talks.pop(number) + rig.text(chance.randint(300, 1_500))
        talks.insert(0, system + rig.text(2_000) if chance.random() < 0.2 else history)
        yield history


def scans_among_documents(rig, chance):
    for document in documents(rig, chance):
        yield document
        yield rig.text(4_000)


@pytest.mark.parametrize("tenants", [1, 20])
@pytest.mark.parametrize("traffic", [documents, chats, scans_among_documents])
def test_marking_every_request_costs_no_hits(traffic, tenants):
    def hit_rate(lifetime_s):
        rig = KeepingRig()
        for _, keys in zip(range(1_500), traffic(rig, random.Random(3)), strict=False):
            rig.send(keys, lifetime_s, question=64, tenant=str(keys[-1] % tenants))
        return rig.hit_tokens / rig.prompt_tokens

    assert hit_rate(300) > hit_rate(0) - 0.005
