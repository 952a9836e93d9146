"""One KV cache as a pool sees it: what it is, whether it can be trusted, and how busy it is."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Final, NamedTuple

from kvatlas_core.fleet.load import NodeLoad
from kvatlas_core.index.planes import Group

UNKNOWN_ENGINE: Final = "unknown"  # the kind of an engine that its agent did not recognize


class Role(IntEnum):
    BOTH = 0
    PREFILL = 1
    DECODE = 2


class State(IntEnum):
    READY = 1  # takes traffic, and its whole cache is known
    INCOMPLETE = 2  # takes traffic, but may hold more than it claims
    SYNCING = 3  # takes traffic, but gets no credit until its keys have arrived
    DRAINING = 4  # takes no traffic, at an operator's request or before a shutdown
    STALE = 5  # takes no traffic: its cache may come from the wrong weights
    DOWN = 6  # takes no traffic: its engine does not answer
    SILENT = 7  # its agent is not heard: no credit, and traffic only as a last resort
    EJECTED = 8  # it fails its requests: probes, and other traffic only as a last resort


class Eviction(IntEnum):
    LRU = 0
    PRIORITY = 1  # evicts the lowest priority first; priority has no other effect
    PRIORITY_SCHEDULED = 2  # the same, but priority also orders the engine's requests


class EngineInfo(NamedTuple):
    kind: str = ""
    served_names: tuple[str, ...] = ()
    context_tokens: int = 0  # 0 if unknown
    local_rank: int | None = None  # its position among the data-parallel ranks at its endpoint
    eviction: Eviction = Eviction.LRU
    no_events: bool = False  # it publishes no KV events, so its cache is only guessed
    open_event_sockets: bool = False  # other hosts can reach its event sockets needlessly


class NodeInfo(NamedTuple):
    endpoint: str = ""
    dp_rank: int | None = None
    role: Role = Role.BOTH
    zone: str = ""
    version: str = "default"
    adapters: frozenset[str] | None = None  # None if the engine does not list them
    groups: tuple[Group, ...] = ()
    slack_tokens: int = 0  # how many tokens at the end of a match the engine may not reuse
    applied_revision: int = 0  # the registry revision that the node's agent has applied
    engine: EngineInfo = EngineInfo()
    # By tier, the size of the chunks that the engine loads only whole.
    chunk_grains: tuple[int, ...] = ()
    shared_store: str = ""  # the name of its external tier, if other nodes can load from it
    shared_store_ttl_s: float = 0.0


class Health(NamedTuple):
    """Each string is a reason in an operator's words, or empty if all is well."""

    synced: bool = True  # the index holds its keys, up to date
    remote: bool = False  # its keys are another server's job
    silent: bool = False
    drained: bool = False
    stopping: bool = False  # it is `drained` through its own agent, for a shutdown
    down: str = ""
    stale: str = ""
    incomplete: str = ""
    ejected: str = ""
    on_trial: bool = False  # though ejected, it may take one request

    @property
    def trusted(self) -> bool:
        """Whether the node's claims may be credited."""
        return not (self.silent or self.down or self.stale)

    def describe(self) -> tuple[State, str]:
        if self.silent:
            return State.SILENT, "its agent has not been heard from"
        if self.down:
            return State.DOWN, self.down
        if self.stale:
            return State.STALE, self.stale
        if self.stopping:
            return State.DRAINING, "it was drained on its own host, until its engine restarts"
        if self.drained:
            return State.DRAINING, "an operator drained it"
        if self.ejected:
            return State.EJECTED, self.ejected
        if not (self.synced or self.remote):
            return State.SYNCING, "its keys are still arriving"
        if self.incomplete:
            return State.INCOMPLETE, self.incomplete
        return State.READY, ""


@dataclass(slots=True, eq=False)
class Node:
    """Change `slot`, `info` and `health` only through the pool, which caches what they imply."""

    id: str
    slot: int
    info: NodeInfo
    health: Health
    load: NodeLoad = field(default_factory=NodeLoad)
    block_grains: int = 1  # the size of its largest blocks
    sequence: int = 0  # the number of its last delta that this server knows of
