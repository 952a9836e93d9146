"""What the client returns, apart from the placement itself."""

from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache

from kvatlas_core.fleet.miss import Cause, Comparison, Miss
from kvatlas_engines import adapter_for
from kvatlas_proto.v1 import router_pb2, types_pb2


class NodeState(StrEnum):
    READY = "ready"  # takes traffic, and its whole cache is known
    INCOMPLETE = "incomplete"  # takes traffic, but may hold more than it claims
    SYNCING = "syncing"  # takes traffic, but gets no credit until its keys have arrived
    DRAINING = "draining"  # takes no traffic, at an operator's request
    STALE = "stale"  # takes no traffic: its cache may come from the wrong weights
    DOWN = "down"  # takes no traffic: its engine does not answer
    SILENT = "silent"  # its agent is not heard: no credit, and traffic only as a last resort
    EJECTED = "ejected"  # it fails its requests: probes, and other traffic only as a last resort


@dataclass(frozen=True, slots=True, kw_only=True)
class Overlap:
    """How many of a prompt's tokens a node has cached, in all and on each tier."""

    cached_tokens: int
    gpu_tokens: int
    cpu_tokens: int
    disk_tokens: int
    external_tokens: int
    dp_rank: int | None


class Overlaps(dict[str, Overlap]):
    """By node. If `partial`, a shard did not answer in time and its nodes read 0."""

    partial: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Cost:
    queue_ms: float
    prefill_ms: float
    reload_ms: float
    network_ms: float
    decode_ms: float
    recompute_ms: float
    tail_ms: float
    crowding_ms: float = 0.0
    sharing_ms: float = 0.0
    balance_ms: float = 0.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Target:
    """A node to send a request to."""

    node: str
    endpoint: str
    dp_rank: int | None
    version: str
    cached_tokens: int = 0
    cost: Cost | None = None
    engine: str = ""  # "vllm", "sglang" or "unknown"; empty if its agent could not ask
    # To add to the request's HTTP headers and to its JSON body, in place of any of the same name.
    headers: dict[str, str] = field(default_factory=dict, hash=False)
    fields: dict[str, str | int] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Prestage:
    """Advice to send the prompt's first `tokens` to `target` too, so that it caches them."""

    target: Target
    tokens: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Renewals:
    """What to do with the marked prefixes that a router holds, by their ids."""

    due: dict[int, Target]  # send each to its target now, as a request for one token
    released: list[int]  # forget these


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeStatus:
    node: str
    model: str
    state: NodeState
    reason: str  # why it is not ready
    endpoint: str
    dp_rank: int | None
    role: str  # "both", "prefill" or "decode"
    zone: str
    version: str
    serving: bool  # its version serves the requests that pin no version
    adapters: tuple[str, ...]
    blocks: int  # keys claimed, summed over tiers and attention groups
    cached_tokens: int  # on the GPU
    capacity_tokens: int  # 0 if unknown
    engine_sequence: int | None  # the last engine batch that answers reflect
    orphan_blocks: int  # stored under a parent that was never seen
    running: int  # by the engine's own count
    waiting: int
    kv_usage: float
    bookings: int
    queued_tokens: int  # booked, and still to be prefilled
    engine: str = ""  # "vllm", "sglang" or "unknown"; empty if its agent could not ask
    engine_release: str = ""  # such as "0.32.0", if it is known
    served_names: tuple[str, ...] = ()
    context_tokens: int = 0  # 0 if unknown
    bootstrap_port: int | None = None  # an SGLang prefill node's port for KV transfers
    local_rank: int | None = None  # its position among the data-parallel ranks at its endpoint


_STATES = {
    number: NodeState[name.removeprefix("NODE_STATE_")]
    for name, number in types_pb2.NodeState.items()
    if number
}
_ROLES = {number: name.removeprefix("ROLE_").lower() for name, number in types_pb2.Role.items()}


_shared_overlap = lru_cache(maxsize=256)(Overlap)  # most nodes have the same answer


def read_overlaps(response: router_pb2.OverlapResponse) -> Overlaps:
    overlaps = Overlaps()
    overlaps.partial = response.partial
    for row in response.nodes:
        overlaps[row.node] = _shared_overlap(
            cached_tokens=row.cached_tokens,
            gpu_tokens=row.gpu_tokens,
            cpu_tokens=row.cpu_tokens,
            disk_tokens=row.disk_tokens,
            external_tokens=row.external_tokens,
            dp_rank=row.dp_rank if row.HasField("dp_rank") else None,
        )
    return overlaps


def read_target(target: router_pb2.Target, request: router_pb2.PlaceRequest) -> Target:
    cost, headers = None, {}
    if target.HasField("local_rank"):
        headers[adapter_for(target.engine_kind).rank_header] = str(target.local_rank)
    if target.HasField("cost"):
        cost = Cost(**{name: getattr(target.cost, name) for name in Cost.__dataclass_fields__})
    return Target(
        node=target.node,
        endpoint=target.endpoint,
        dp_rank=target.dp_rank if target.HasField("dp_rank") else None,
        version=target.version,
        cached_tokens=target.cached_tokens,
        cost=cost,
        engine=target.engine_kind,
        headers=headers,
        fields=_fields_for(target, request),
    )


def read_renewals(model: str, response: router_pb2.RenewalsResponse) -> Renewals:
    due = {
        each.id: read_target(
            each.target, router_pb2.PlaceRequest(model=model, prompt={"lora": each.lora})
        )
        for each in response.due
    }
    return Renewals(due=due, released=list(response.released))


def read_miss(response: router_pb2.PlaceResponse) -> Miss | None:
    miss = response.miss
    return Miss(Cause(miss.cause), miss.tokens, miss.changed_at) if miss.cause else None


def read_comparison(response: router_pb2.PlaceResponse) -> Comparison | None:
    if not response.HasField("comparison"):
        return None
    found = response.comparison
    return Comparison(found.changed_at, found.missed_tokens, found.reusable_tokens)


def _fields_for(
    target: router_pb2.Target, request: router_pb2.PlaceRequest
) -> dict[str, str | int]:
    fields: dict[str, str | int] = {}
    model, served = request.model, target.served_names
    if served and model not in served:
        model = fields["model"] = served[0]
    if lora := request.prompt.lora:
        fields["model"] = adapter_for(target.engine_kind).model_with_lora(model, lora)
    if target.HasField("retention"):
        fields["priority"] = target.retention
    return fields


def read_status(status: types_pb2.NodeStatus) -> NodeStatus:
    return NodeStatus(
        node=status.node,
        model=status.model,
        state=_STATES[status.state],
        reason=status.reason,
        endpoint=status.endpoint,
        dp_rank=status.dp_rank if status.HasField("dp_rank") else None,
        role=_ROLES[status.role],
        zone=status.zone,
        version=status.version,
        serving=status.serving,
        adapters=tuple(status.adapters),
        blocks=status.blocks,
        cached_tokens=status.cached_tokens,
        capacity_tokens=status.load.capacity_tokens,
        engine_sequence=status.engine_sequence if status.HasField("engine_sequence") else None,
        orphan_blocks=status.orphan_blocks,
        running=status.load.running,
        waiting=status.load.waiting,
        kv_usage=status.load.kv_usage,
        bookings=status.bookings,
        queued_tokens=status.queued_tokens,
        engine=status.engine.kind,
        engine_release=status.engine.release,
        served_names=tuple(status.engine.served_names),
        context_tokens=status.engine.context_tokens,
        bootstrap_port=status.engine.bootstrap_port or None,
        local_rank=status.engine.local_rank if status.engine.HasField("local_rank") else None,
    )
