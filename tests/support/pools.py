"""A server's queries and uplink in memory, with a clock, and engines that are LRU caches."""

import itertools
import random
from collections import OrderedDict

from kvatlas_core.accounting.seen_prompts import sketch
from kvatlas_core.accounting.totals import Bucket
from kvatlas_core.keys import GRAIN, KEY_BYTES, chain_keys, pack_tokens
from kvatlas_proto.v1.registry_pb2 import Registry, View
from kvatlas_proto.v1.router_pb2 import BookingReport, PlaceResponse
from kvatlas_proto.v1.uplink_pb2 import NodeUpdate
from kvatlas_server.config import Limits
from kvatlas_server.pools.directory import Pools
from kvatlas_server.pools.uplink import AgentStream, Uplink
from kvatlas_server.queries.local import LocalQueries
from kvatlas_server.registry.views import Views
from tests.core.rig import request_with

MODEL = "m"


def keys_of(tokens):
    packed = chain_keys(pack_tokens(tokens), 0)
    return [packed[at : at + KEY_BYTES] for at in range(0, len(packed), KEY_BYTES)]


class Rig:
    def __init__(self, nodes=2, capacity_tokens=1_000_000, stride=1):
        self.now, self.rng = 0.0, random.Random(1)
        self.mute = set()  # nodes whose engines send no events
        self.caches = {f"n{number}": OrderedDict() for number in range(nodes)}
        self._capacity_tokens = capacity_tokens
        self._info = {"groups": [{"stride": stride}]}
        self._ids = map(str, itertools.count())
        self._views = Views()
        self._views.adopt(View(registry={"id": 1, "revision": 1}))
        pools = Pools()
        self._uplink = Uplink(pools, self._views.current, Limits())
        self._views.listeners[self._uplink.apply_view] = None
        self._source = AgentStream("agent", lambda reply: None)
        self._local = LocalQueries(pools, None, self._views, Limits())
        for node in self.caches:
            self._update(node, hello={"model": MODEL, "info": self._info})
            self._update(node, snapshot={"first": True, "last": True, "info": self._info})
            self.heartbeat(node)
        self.pool = pools[MODEL]
        self.wait(0)

    def text(self, tokens):
        return self.rng.choices(range(50_000), k=tokens)

    def wait(self, seconds):
        self.now += seconds
        self.pool.expire(self.now, most=100_000)
        self.pool.tick(self.now)

    def heartbeat(self, node, **fields):
        self._update(node, heartbeat={"load": {"capacity_tokens": self._capacity_tokens}} | fields)

    def delta(self, node, **fields):
        self._update(node, delta={"sequence": self.pool.replicas[node].sequence + 1} | fields)

    def claim(self, node, tokens, tier=0, stride=1):
        added = b"".join(keys_of(tokens)[stride - 1 :: stride])
        self.delta(node, changes=[{"tier": tier, "added": added}])

    def clear(self, node, **info):
        self.caches[node].clear()
        self.delta(node, clear=True, info=self._info | info)

    def decree(self, **rules):
        registry = Registry(id=1, revision=self._views.stamp.revision + 1, pools={MODEL: rules})
        self.apply_view(registry)

    def apply_view(self, registry):
        self._views.adopt_registry(registry)

    def place(self, tokens, only=None, booking_id=None, **fields):
        self.booking_id = booking_id or next(self._ids)
        request = request_with(b"".join(keys_of(tokens)), len(tokens), **fields)
        request.booking_id, request.nodes = self.booking_id, frozenset([only] if only else [])
        out, match = PlaceResponse(), self.pool.fleet.match(request)
        request.sketch = sketch(pack_tokens(tokens), 0)
        self._local.place(out, self.pool, request, match, b"", self.now)
        return out.target.node

    def report(self, booking_id=None, **event):
        report = BookingReport(model=MODEL, booking_id=booking_id or self.booking_id, **event)
        self._local.report(self.pool, report, "", self.now)

    def serve(self, tokens, engine_sees=None, counts=True, finish=True, **fields):
        node = self.place(tokens, **fields)
        cached_tokens = self._prefill(node, engine_sees or tokens)
        self.wait(0.1)
        self.report(first_token={"cached_tokens": cached_tokens} if counts else {})
        if finish:
            self.report(finish={})

    @property
    def buckets(self):
        """Those that are not empty."""
        total = self.pool.accounts.total().buckets
        return {bucket.name.lower(): total[bucket] for bucket in Bucket if total[bucket]}

    @property
    def warnings(self):
        return {warning.kind: warning for warning in self.pool.warnings(self.now)}

    def _prefill(self, node, tokens):
        cache, keys = self.caches[node], keys_of(tokens)
        found = len(list(itertools.takewhile(cache.__contains__, keys)))
        for key in reversed(keys):
            cache[key] = None
            cache.move_to_end(key)
        excess = len(cache) - self._capacity_tokens // GRAIN
        removed = b"".join(cache.popitem(last=False)[0] for _ in range(excess))
        if keys[found:] and node not in self.mute:
            self.delta(node, changes=[{"added": b"".join(keys[found:]), "removed": removed}])
        return min(found, max(len(tokens) - 1, 0) // GRAIN) * GRAIN

    def _update(self, node, **update):
        self._uplink.receive(self._source, NodeUpdate(node=node, epoch=1, **update), self.now)
