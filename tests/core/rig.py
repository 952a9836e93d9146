"""A pool with a clock, and engines that cache only when told to."""

import itertools
import random

from kvatlas_core.fleet.load import EngineLoad
from kvatlas_core.fleet.node import NodeInfo
from kvatlas_core.fleet.request import Request
from kvatlas_core.index.planes import Group, Tier
from kvatlas_core.keys import GRAIN, KEY_BYTES
from kvatlas_core.placement.prefixes import rank
from kvatlas_core.pool import Pool


class Rig:
    def __init__(self, nodes=4, capacity_tokens=0):
        self.pool, self.now = Pool(), 1000.0
        self.nodes = self.pool.fleet.nodes
        self._rng, self._ids = random.Random(1), itertools.count()
        for number in range(nodes):
            self.add(f"n{number}")
            if capacity_tokens:
                self.scrape(f"n{number}", capacity_tokens=capacity_tokens)

    def add(self, name, **info):
        return self.pool.fleet.add(name, NodeInfo(groups=(Group(),), **info))

    def set_health(self, name, **health):
        node = self.nodes[name]
        self.pool.fleet.update(node, node.info, node.health._replace(**health))

    def scrape(self, name, **load):
        self.pool.scraped(self.nodes[name], EngineLoad(**load), self.now)

    def text(self, tokens):
        """The keys of new text. Join them to make prompts."""
        return self._rng.randbytes(tokens // GRAIN * KEY_BYTES)

    def store(self, name, keys, tier=Tier.GPU):
        self.pool.fleet.index.add(self.nodes[name].slot, tier, 0, keys)

    def request(self, keys, **fields):
        self.booking_id = str(next(self._ids))
        tokens = len(keys) // KEY_BYTES * GRAIN + 1
        return request_with(keys, tokens, booking_id=self.booking_id, costs=True, **fields)

    def choose(self, keys, **fields):
        request = self.request(keys, **fields)
        return self.pool.placer.choose(self.arrival(request))

    def arrival(self, request):
        placer = self.pool.placer
        return placer.cost(
            request, self.pool.fleet.match(request), placer.filter(request), self.now
        )

    def place(self, keys, **fields):
        request = self.request(keys, **fields)
        return self.pool.place(request, self.pool.fleet.match(request), self.now)

    def book(self, keys, **fields):
        return self.place(keys, **fields).chosen.node.id

    def serve(self, keys, ms=0.0, store=False, **fields):
        """Run a request to its end, with its first token after `ms`. Returns the node's id."""
        name = self.book(keys, **fields)
        self.now += ms / 1000
        self.pool.first_token(self.booking_id, self.now)
        self.pool.finish(self.booking_id, self.now)
        if store:
            self.store(name, keys)
        return name

    def rank(self):
        prefixes = self.pool.prefixes.most_valuable(self.now)
        matches = [self.pool.fleet.match(prefix.request) for prefix in prefixes]
        return rank(self.pool.fleet, prefixes, matches, self.now)


def request_with(keys, tokens, **fields):
    request = Request(keys, tokens)
    for name, value in fields.items():
        assert hasattr(request, name)
        setattr(request, name, value)
    return request


def only(*names):
    return {"nodes": frozenset(names)}
