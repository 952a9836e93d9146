"""Two engines with slower tiers and a shared store, attached warm, under seeded faults.

test_faults.py has the world of one node. Here routers place requests too, so hints and disputes
flow. Prompts are made of three words, so many of them end alike.
"""

import logging
import random
from collections import deque

import pytest

from kvatlas_agent.events.tiers import Tiers
from kvatlas_core.fleet.request import Request
from kvatlas_core.index.planes import Tier
from kvatlas_server.config import Limits
from kvatlas_server.pools.directory import Pools
from kvatlas_server.pools.uplink import Uplink
from tests.node_agent.rig import keys_of
from tests.node_agent.test_faults import VIEW, Engine, World, tokens_of
from tests.support.publisher import removed, stored

CHUNK = 2  # blocks of the shared store
SYSTEM = (0, 1)


def prefixes(words):
    return [words[: end + 1] for end in range(len(words))]


def leading(blocks, is_held):
    return next((i for i, block in enumerate(blocks) if not is_held(block)), len(blocks))


class TieredEngine(Engine):
    """Besides its CPU tier it has a disk and a store, and neither announces a removal."""

    def __init__(self, rng, buffer, disk, store):
        super().__init__(rng, buffer)
        self.disk, self.shared = disk, store
        self.writes_on = True

    def serve(self):
        """A request that passes the routers by."""
        return self.run(some_words(self.rng))

    def cached(self, words):
        blocks = prefixes(words)
        own = leading(blocks, lambda b: self.gpu[b] or b in self.cpu or b in self.disk)
        return max(own, CHUNK * leading(blocks[CHUNK - 1 :: CHUNK], self.shared.__contains__))

    def run(self, words):
        blocks = prefixes(words)
        if new := blocks[leading(blocks, self.gpu.__getitem__) :]:
            self.gpu.update(new)
            yield self.store(new)
        if not self.writes_on:
            return
        if self.rng.random() < 0.2 and (new := [b for b in blocks if b not in self.disk]):
            self.disk.update(new)
            yield stored(self.hashes(new), [], block_size=0, medium="STORAGE")
        for chunk in blocks[CHUNK - 1 :: CHUNK] if self.rng.random() < 0.5 else ():
            if chunk not in self.shared:
                self.shared.add(chunk)
                parent = hash(chunk[:-CHUNK]) if len(chunk) > CHUNK else None
                tokens = [*tokens_of(chunk[-CHUNK:]), 0]
                yield stored([hash(chunk)], tokens, parent, 16 * CHUNK, medium="cpu")

    def evict(self):
        yield from super().evict()
        for tier in self.disk, self.shared:
            if tier and self.rng.random() < 0.2:
                tier.remove(self.rng.choice(sorted(tier)))


def some_words(rng):
    head = SYSTEM if rng.random() < 0.7 else ()
    return head + tuple(rng.choices(range(3), k=rng.randint(1, 4)))


class Host(World):
    """One engine and its agent, beside others on one server."""

    def __init__(self, seed, name, fleet):
        self.fleet, self.disk_tier = fleet, set()
        tiers = Tiers(shared_store="store", shared_media=frozenset({"cpu"}))
        super().__init__(seed, name=name, tiers=tiers)
        for _ in range(self.rng.choice([0, 40])):  # before its agent listens
            self.engine.step()

    def new_engine(self):
        return TieredEngine(self.rng, self.buffer, self.disk_tier, self.fleet.store)

    def restart_server(self):
        self.fleet.restart_server(self)

    def actions(self):
        return super().actions() | {self.place: 8, self.advance: 16, self.tick: 4}

    def place(self, words=None):
        pool, words = self.pools.get("m"), words or some_words(self.rng)
        self.fleet.requests += 1
        keys, name = keys_of(tokens_of(words)), str(self.fleet.requests)
        request = Request(keys, 16 * len(words) + 1, booking_id=name)
        request.nodes = frozenset([self.name])
        if pool and self.name in pool.replicas:
            pool.place(request, pool.fleet.match(request), self.fleet.now)
            self.fleet.open[self.name].append(self._request(pool, name, words))

    def advance(self):
        if requests := self.fleet.open[self.name]:
            request = self.rng.choice(requests)
            if next(request, "done") == "done":
                requests.remove(request)

    def tick(self):
        """An agent waits for the events in flight; here they take no time of their own."""
        while self.events:
            self.deliver_event()
        self.replay_fully()
        self.node.tick(self.now)

    def empty_gpu(self):
        hashes = self.engine.hashes(sorted(self.engine.gpu.elements(), reverse=True))
        self.engine.gpu.clear()
        self.events.append(self.engine.publish(removed(hashes)))
        self.settle()

    def _request(self, pool, name, words):
        fails = self.fleet.has_failures and self.rng.random() < 0.1
        if not fails:
            cached = 16 * self.engine.cached(words)
            self.events.append(self.engine.publish(*self.engine.run(words)))
            yield
            if dispute := pool.report_cached(name, cached, self.fleet.now):
                pool.dispute(dispute)
        pool.finish(name, self.fleet.now, fails, cancelled=fails)


class Fleet:
    def __init__(self, seed):
        self.rng, self.store = random.Random(seed), set()
        self.now, self.requests, self.has_failures = 0.0, 0, True
        self.open = {name: deque() for name in "ab"}
        self.hosts = []
        self.restart_server()
        for number, name in enumerate("ab"):
            self.hosts.append(Host(3 * seed + number, name, self))

    def restart_server(self, host=None):
        """A host that is being made only joins."""
        if host is None or host in self.hosts:
            self.pools = Pools()
            self.uplink = Uplink(self.pools, VIEW, Limits())
        for each in self.hosts if host is None or host in self.hosts else [host]:
            each.pools, each.uplink, each.source = self.pools, self.uplink, None
            each.reopen_uplink()

    def run(self):
        for _ in range(30):
            self.rng.choice(self.hosts).run(steps=10)

    def settle(self, wait_s=0):
        for host in self.hosts:
            while self.open[host.name]:
                host.advance()
        for _ in range(2):
            for host in self.hosts:
                host.settle()
                host.now += wait_s
                host.tick()
                host.flush()
        for host in self.hosts:
            host.settle()

    def credited(self, host, words):
        """In blocks, on all tiers."""
        fleet = self.pools["m"].fleet
        match = fleet.match(Request(keys_of(tokens_of(words)), 16 * len(words) + 1))
        return match.reach(fleet.nodes[host.name].slot)[-1]


def check(seed):
    """Returns how many blocks are credited of each kind, and how many the GPUs hold."""
    fleet = Fleet(seed)
    fleet.run()
    for host in fleet.hosts:  # a quiet spell, in which requests teach what was lost
        fleet.settle()
        for _ in range(3):
            host.place()
    fleet.settle(wait_s=301)  # an adoption whose outcome was lost is undone in time
    fleet.has_failures = False
    found = {"gpu": 0, "held": 0, "inferred": 0, "of another": 0, "silent": 0}
    for host in fleet.hosts:
        engine, mirror = host.engine, host.node.mirror
        for tier, held in (Tier.GPU, +engine.gpu), (Tier.CPU, engine.cpu):
            claims = b"".join(c.added for c in mirror.published() if c.tier == tier)
            true = {keys_of(tokens_of(block))[-8:] for block in held}
            assert {claims[i : i + 8] for i in range(0, len(claims), 8)} <= true, (seed, tier)
        found["gpu"] += mirror.claimed(Tier.GPU)
        found["held"] += len(+engine.gpu)
        found["inferred"] += sum(len(anchors.all_records()) > 0 for anchors in mirror.anchors)
        mirror.needs_checkpoint = True

    # What a disk or the store lost in silence is claimed until a request meets it, and no longer.
    for host in fleet.hosts:
        host.engine.writes_on = False
        host.empty_gpu()
        for words in sorted({some_words(fleet.rng) for _ in range(8)}):
            credited = fleet.credited(host, words)
            found["of another"] += credited and not host.node.mirror.claimed(Tier.EXTERNAL)
            if credited > host.engine.cached(words):
                found["silent"] += 1
                host.place(words)
                fleet.settle()
                host.empty_gpu()
                assert fleet.credited(host, words) <= host.engine.cached(words), seed
    return found


@pytest.mark.parametrize(
    "schedules", [100, pytest.param(10_000, marks=[pytest.mark.slow, pytest.mark.timeout(1800)])]
)
def test_warm_attaches_tiers_and_a_shared_store_leave_no_false_claim(schedules, caplog):
    caplog.set_level(logging.ERROR)
    runs = [check(seed) for seed in range(schedules)]
    total = {name: sum(run[name] for run in runs) for name in runs[0]}
    assert total["inferred"] and total["of another"] and total["silent"]
    assert 0.5 * total["held"] < total["gpu"] < total["held"]


def test_a_loss_undoes_an_adoption_that_another_on_trial_hangs_from():
    check(6178)
