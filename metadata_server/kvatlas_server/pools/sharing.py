"""Shares discovered engines among the agents that list them. No I/O and no clock.

As with a shard and its servers, an engine's agents are put in order by rendezvous hashing, and the
first two hold it. Both mirror it and one reports it, so the other can take over with all its keys.
"""

from collections import defaultdict
from collections.abc import MutableSequence
from dataclasses import dataclass

from kvatlas_core.keys import stable_hash
from kvatlas_core.shards import COPIES
from kvatlas_proto.v1.uplink_pb2 import Candidacies, Candidacy, Duties

_SILENT_AFTER_S = 2.5  # sooner than its nodes count as silent


@dataclass(eq=False)
class _Candidate:
    agent_id: int
    engines: dict[str, Candidacy]
    heard_at: float = 0.0
    is_silent: bool = False
    has_news: bool = False  # its duties may have changed since it was last told


class Sharing:
    def __init__(self, most_engines: int) -> None:
        self._most_engines = most_engines  # of one agent
        self._by_stream: dict[object, _Candidate] = {}
        self._by_engine: defaultdict[str, set[_Candidate]] = defaultdict(set)

    def stand(self, stream: object, candidacies: Candidacies) -> None:
        """An agent says what it lists. This replaces what it said on any stream."""
        for other, earlier in list(self._by_stream.items()):
            if other is stream or earlier.agent_id == candidacies.agent_id:
                self.leave(other)
        engines = dict(list(candidacies.engines.items())[: self._most_engines])
        agent = self._by_stream[stream] = _Candidate(candidacies.agent_id, engines)
        for engine in engines:
            self._by_engine[engine].add(agent)
        self._tell_peers(agent)

    def leave(self, stream: object) -> None:
        if agent := self._by_stream.pop(stream, None):
            self._tell_peers(agent)
            for engine in agent.engines:
                self._by_engine[engine].remove(agent)
                if not self._by_engine[engine]:
                    del self._by_engine[engine]

    def heard(self, stream: object, now: float) -> Duties | None:
        """Call it for each request of a stream. Returns the agent's duties, if they are news."""
        if not (agent := self._by_stream.get(stream)):
            return None
        agent.heard_at = now
        if agent.is_silent:
            agent.is_silent = False
            self._tell_peers(agent)
        if not agent.has_news:
            return None
        agent.has_news, duties = False, Duties()
        for engine in agent.engines:
            self._duty_of(agent, engine, duties).append(engine)
        return duties

    def notice_silence(self, now: float) -> None:
        for agent in self._by_stream.values():
            if now - agent.heard_at > _SILENT_AFTER_S and not agent.is_silent:
                agent.is_silent = True
                self._tell_peers(agent)

    def _tell_peers(self, agent: _Candidate) -> None:
        agent.has_news = True
        for engine in agent.engines:
            for peer in self._by_engine[engine]:
                peer.has_news = True

    def _duty_of(self, agent: _Candidate, engine: str, duties: Duties) -> MutableSequence[str]:
        """The list of `duties` that the engine belongs in."""
        heard = (each for each in self._by_engine[engine] if not each.is_silent)
        ranked = sorted(heard, key=lambda each: stable_hash(str(each.agent_id), engine))
        best = min(ranked, key=lambda each: _unfitness(each.engines[engine]))
        # A reporter goes on until its successor has begun.
        has_begun = best.engines[engine].reporting
        own = agent.engines[engine]
        if (agent is best and own.attached) or (own.reporting and not has_begun):
            return duties.report
        return duties.stand_by if agent in ranked[:COPIES] else duties.leave


def _unfitness(candidacy: Candidacy) -> int:
    """Among equals, the first in the engine's order reports it."""
    if candidacy.reporting and candidacy.stale:
        return 0  # another agent may have missed the change of weights
    if candidacy.exact and not candidacy.stale:
        return 1
    if candidacy.reporting:
        return 2  # only the reporter's mirror learns from the pool's traffic
    return 3 if candidacy.attached else 4
