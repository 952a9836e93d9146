"""Published routers that queue requests, written from their descriptions."""

from collections.abc import Iterator
from dataclasses import dataclass
from heapq import heappop, heappush

from kvatlas.policy import Node
from kvatlas_core.fleet.request import Request
from kvatlas_sim.baselines import LlmD, Pins
from kvatlas_sim.router import BaselineRouter, Decision
from kvatlas_sim.scheduler import Run


class Wspt(BaselineRouter):
    """llm-d's policy behind Dynamo's queue, which releases the fewest uncached tokens first.

    Requests stay queued while every node has more than `threshold` tokens awaiting prefill.
    """

    def __init__(self, block_size: int, seed: int, threshold: int = 4_096) -> None:
        pins = Pins()
        super().__init__(block_size, LlmD(seed, pins), pins)
        self._threshold = threshold
        self._heap: list[tuple[int, int]] = []

    def arrive(self, run: Run, now: float) -> Iterator[Decision]:
        fleet = self.pool.fleet
        match = fleet.match(Request(run.job.keys, run.job.tokens))
        cached = max(match.expected(slot) for slot in fleet.by_slot) * fleet.grain
        heappush(self._heap, (run.job.tokens - cached, run.number))
        self.queued[str(run.number)] = run
        return self.release(now)

    def release(self, now: float) -> Iterator[Decision]:
        nodes = self.pool.fleet.nodes.values()
        while self._heap and any(node.load.queued_tokens <= self._threshold for node in nodes):
            yield self.place(self.queued.pop(str(heappop(self._heap)[1])), now)


@dataclass(slots=True, eq=False)
class _Program:
    tokens: int = 0
    node: Node | None = None  # None while it is paused
    waiting: Run | None = None
    idle_since: float | None = None


class ThunderAgent(BaselineRouter):
    """Pins conversations to nodes, and pauses some when their histories outgrow a node's cache.

    A conversation weighs its tokens, halved for every `half_life_s` that it has been thinking.
    """

    _REVIEW_S, _LONGEST_WAIT_S = 5.0, 1_800.0
    _PAUSE_ABOVE, _PAUSE_TO, _RESUME_TO = 0.95, 0.80, 0.85  # of a node's cache

    def __init__(self, block_size: int, seed: int, half_life_s: float = 60.0) -> None:
        pins = Pins()
        super().__init__(block_size, LlmD(seed, pins), pins)
        self._half_life_s = half_life_s
        self._programs: dict[int, _Program] = {}
        self._reviewed_at = 0.0

    def arrive(self, run: Run, now: float) -> Iterator[Decision]:
        program = self._programs.setdefault(_conversation(run), _Program())
        new, program.tokens, program.idle_since = not program.tokens, run.job.tokens, None
        if new and not self.queued:
            program.node = self._room_for(program, self._use(now))
        if program.node:
            yield self.place(run, now, program.node)
        elif program.waiting:  # in an open loop, a turn need not wait for the one before
            yield self.place(run, now)
        else:
            program.waiting = self.queued[str(run.number)] = run
        yield from self.release(now)

    def release(self, now: float) -> Iterator[Decision]:
        if now - self._reviewed_at < self._REVIEW_S:
            return
        self._reviewed_at, use = now, self._use(now)
        smallest_first = sorted(self._programs.values(), key=lambda program: program.tokens)
        for program in smallest_first:
            if run := program.waiting:
                overdue = now - run.arrived_s > self._LONGEST_WAIT_S
                node = min(use, key=use.__getitem__) if overdue else self._room_for(program, use)
                if node:
                    program.node, program.waiting = node, None
                    use[node] += program.tokens / node.load.size_tokens
                    yield self.place(self.queued.pop(str(run.number)), now, node)
        crowded = {node for node, share in use.items() if share > self._PAUSE_ABOVE}
        for program in smallest_first:
            node = program.node
            idle = program.idle_since is not None
            if node and node in crowded and idle and use[node] > self._PAUSE_TO:
                use[node] -= self._weight(program, now) / node.load.size_tokens
                program.node = None

    def finish(self, run: Run, node: Node, now: float) -> None:
        super().finish(run, node, now)
        program = self._programs.get(_conversation(run))
        if program and not program.waiting:
            program.idle_since = now
            if run.last_turn:  # ThunderAgent's callers tell it when a program ends
                del self._programs[_conversation(run)]

    def _weight(self, program: _Program, now: float) -> float:
        idle_s = 0.0 if program.idle_since is None else now - program.idle_since
        return float(program.tokens * 0.5 ** (idle_s / self._half_life_s))

    def _use(self, now: float) -> dict[Node, float]:
        use = dict.fromkeys(self.pool.fleet.nodes.values(), 0.0)
        for program in self._programs.values():
            if node := program.node:
                use[node] += self._weight(program, now) / node.load.size_tokens
        return use

    def _room_for(self, program: _Program, use: dict[Node, float]) -> Node | None:
        node = min(use, key=use.__getitem__)
        fits = use[node] + program.tokens / node.load.size_tokens <= self._RESUME_TO
        return node if fits or not use[node] else None


def _conversation(run: Run) -> int:
    return -1 - run.number if run.job.conversation is None else run.job.conversation
