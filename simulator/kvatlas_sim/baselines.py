"""Published policies, to compare with kvatlas's own.

All of them see the same index and the same bookings. Overlap always includes the keys that
earlier bookings are about to store, and ties are broken at random.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from math import inf
from random import Random

from kvatlas.policy import Arrival, Choice, Node
from kvatlas_core.keys import KEY_BYTES, key_at
from kvatlas_sim.trace import Segment

Path = tuple[Segment, ...]


class Pins:
    """The distinct blocks that each node's running requests use, which some routers count."""

    def __init__(self) -> None:
        self.path: Path = ()  # of the request that is being placed
        self.blocks: Counter[Node] = Counter()
        self._pins: defaultdict[Node, dict[Segment, int]] = defaultdict(dict)

    def shared_blocks(self, node: Node) -> int:
        pins, blocks = self._pins[node], 0
        for segment in self.path:
            if segment not in pins:
                break
            blocks += segment.blocks
        return blocks

    def add(self, node: Node, path: Path) -> None:
        pins = self._pins[node]
        self.blocks[node] += sum([s.blocks for s in path if s not in pins])
        for segment in path:
            pins[segment] = pins.get(segment, 0) + 1

    def remove(self, node: Node, path: Path) -> None:
        pins = self._pins[node]
        for segment in path:
            if others := pins.pop(segment) - 1:
                pins[segment] = others
        self.blocks[node] -= sum([s.blocks for s in path if s not in pins])


class Baseline:
    """Chooses the node with the lowest of its `costs`."""

    def __init__(self, seed: int, pins: Pins) -> None:
        self.pins = pins
        self.arrivals = 0
        self.stored_tokens: Counter[Node] = Counter()
        self._rng = Random(seed)

    def costs(self, arrival: Arrival) -> list[float]:
        raise NotImplementedError

    def choose(self, arrival: Arrival) -> Choice:
        costs = self.costs(arrival)
        lowest = min(costs)
        ties = [node for node, cost in zip(arrival.nodes, costs, strict=True) if cost == lowest]
        node = self._rng.choice(ties)
        self.arrivals += 1
        self.stored_tokens[node] += arrival.request.tokens - arrival.cached_tokens(node)
        return Choice(node)


class RoundRobin(Baseline):
    def costs(self, arrival: Arrival) -> list[float]:
        return [(turn - self.arrivals) % len(arrival.nodes) for turn in range(len(arrival.nodes))]


class LeastLoaded(Baseline):
    def costs(self, arrival: Arrival) -> list[float]:
        return [node.load.bookings for node in arrival.nodes]


class FamilyHash(Baseline):
    """Hashes the first 1,024 tokens, which reach past a short prefix that all prompts share."""

    def costs(self, arrival: Arrival) -> list[float]:
        keys, nodes = arrival.request.keys, len(arrival.nodes)
        depth = min(max(1024 // arrival.fleet.grain, 1), len(keys) // KEY_BYTES)
        family = key_at(keys, depth - 1) if depth else self.arrivals
        return [(turn - family) % nodes for turn in range(nodes)]


class Dynamo(Baseline):
    """NVIDIA Dynamo's cost in blocks; `scale` is its `prefill_load_scale`."""

    def __init__(self, seed: int, pins: Pins, scale: float) -> None:
        super().__init__(seed, pins)
        self._scale = scale

    def costs(self, arrival: Arrival) -> list[float]:
        request, match, grain = arrival.request, arrival.match, arrival.fleet.grain
        costs = []
        for node in arrival.nodes:
            gpu, cpu, _, _ = match.reach(node.slot)
            credit = match.expected(node.slot) - 0.25 * (cpu - gpu)
            prefill = max(0.0, (node.load.queued_tokens + request.tokens) / grain - credit)
            new_blocks = len(request.keys) // KEY_BYTES - self.pins.shared_blocks(node)
            costs.append(self._scale * prefill + self.pins.blocks[node] + new_blocks)
        return costs


class LlmD(Baseline):
    """llm-d's earlier scorers: highest 3 x prefix match + 2 x free KV share + 2 x short queue."""

    def costs(self, arrival: Arrival) -> list[float]:
        queues = [node.load.queued for node in arrival.nodes]
        longest, spread = max(queues), max(queues) - min(queues)
        costs = []
        for node, queue in zip(arrival.nodes, queues, strict=True):
            matched = arrival.cached_tokens(node) / max(arrival.request.tokens, 1)
            used = self.pins.blocks[node] * arrival.fleet.grain / node.load.size_tokens
            shortness = (longest - queue) / spread if spread else 1.0
            costs.append(-(3 * matched + 2 * max(1 - used, 0) + 2 * shortness))
        return costs


class LlmDAffinity(Baseline):
    """llm-d's default since August 2026: the least prefill in flight, among the warm nodes.

    A node is warm if it has 80% of the prompt. Cold nodes count too once the best of them would
    start 18 s sooner. Operators calibrate its prefill rate, so it gets the one that we learn.
    """

    def costs(self, arrival: Arrival) -> list[float]:
        tokens, patience = arrival.request.tokens, 18_000 * arrival.estimates.averages.tokens_per_ms
        queues = {node: node.load.queued_tokens for node in arrival.nodes}
        warm = {node for node in queues if arrival.cached_tokens(node) >= 0.8 * tokens}
        best_cold = min((queues[node] for node in queues.keys() - warm), default=inf)
        stays_warm = warm and min(queues[node] for node in warm) <= best_cold + patience
        return [
            inf if stays_warm and node not in warm else queue + tokens - arrival.cached_tokens(node)
            for node, queue in queues.items()
        ]


class SgLang(Baseline):
    """Least loaded when out of balance, else the best match above 30%, else the emptiest cache.

    Caches soon are all full, so the emptiest is the one that has been given the fewest new tokens.
    """

    def costs(self, arrival: Arrival) -> list[float]:
        loads: list[float] = [node.load.bookings for node in arrival.nodes]
        if max(loads) - min(loads) > 64 and max(loads) > 1.5 * min(loads):
            return loads
        cached = [arrival.cached_tokens(node) for node in arrival.nodes]
        if max(cached) > 0.3 * arrival.request.tokens:
            return [-tokens for tokens in cached]
        return [self.stored_tokens[node] for node in arrival.nodes]


class LMetric(Baseline):
    """The lowest (queued + new prefill tokens) x (requests + 1)."""

    def costs(self, arrival: Arrival) -> list[float]:
        return [
            (node.load.queued_tokens + arrival.request.tokens - arrival.cached_tokens(node))
            * (node.load.bookings + 1)
            for node in arrival.nodes
        ]


BASELINES: dict[str, Callable[[int, Pins], Baseline]] = {
    "round-robin": RoundRobin,
    "least-loaded": LeastLoaded,
    "family-hash": FamilyHash,
    "dynamo": partial(Dynamo, scale=1),
    "dynamo-s100": partial(Dynamo, scale=100),
    "llm-d": LlmD,
    "llm-d-affinity": LlmDAffinity,
    "sglang": SgLang,
    "lmetric": LMetric,
}
