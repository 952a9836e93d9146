from kvatlas_proto.v1 import registry_pb2 as _registry_pb2
from kvatlas_proto.v1 import types_pb2 as _types_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Prompt(_message.Message):
    __slots__ = ("tokens", "keys", "length", "lora", "salt", "media", "sketch")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    LORA_FIELD_NUMBER: _ClassVar[int]
    SALT_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    SKETCH_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    keys: bytes
    length: int
    lora: str
    salt: str
    media: _containers.RepeatedCompositeFieldContainer[Media]
    sketch: int
    def __init__(self, tokens: _Optional[_Iterable[int]] = ..., keys: _Optional[bytes] = ..., length: _Optional[int] = ..., lora: _Optional[str] = ..., salt: _Optional[str] = ..., media: _Optional[_Iterable[_Union[Media, _Mapping]]] = ..., sketch: _Optional[int] = ...) -> None: ...

class Media(_message.Message):
    __slots__ = ("offset", "id")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    offset: int
    id: str
    def __init__(self, offset: _Optional[int] = ..., id: _Optional[str] = ...) -> None: ...

class PlaceRequest(_message.Message):
    __slots__ = ("model", "prompt", "session", "version", "nodes", "zone", "booking_id", "lease_ms", "pair", "fallbacks", "costs", "wait_ms", "priority", "tenant", "waited_ms", "stream", "max_tokens", "request_id", "tokenize_ms", "router_wait_ms", "parts", "turn", "compared_turn", "marks", "repeat", "rivals", "offer_ms")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    ZONE_FIELD_NUMBER: _ClassVar[int]
    BOOKING_ID_FIELD_NUMBER: _ClassVar[int]
    LEASE_MS_FIELD_NUMBER: _ClassVar[int]
    PAIR_FIELD_NUMBER: _ClassVar[int]
    FALLBACKS_FIELD_NUMBER: _ClassVar[int]
    COSTS_FIELD_NUMBER: _ClassVar[int]
    WAIT_MS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    WAITED_MS_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TOKENIZE_MS_FIELD_NUMBER: _ClassVar[int]
    ROUTER_WAIT_MS_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    COMPARED_TURN_FIELD_NUMBER: _ClassVar[int]
    MARKS_FIELD_NUMBER: _ClassVar[int]
    REPEAT_FIELD_NUMBER: _ClassVar[int]
    RIVALS_FIELD_NUMBER: _ClassVar[int]
    OFFER_MS_FIELD_NUMBER: _ClassVar[int]
    model: str
    prompt: Prompt
    session: str
    version: str
    nodes: _containers.RepeatedScalarFieldContainer[str]
    zone: str
    booking_id: str
    lease_ms: int
    pair: bool
    fallbacks: int
    costs: bool
    wait_ms: int
    priority: int
    tenant: str
    waited_ms: int
    stream: bool
    max_tokens: int
    request_id: str
    tokenize_ms: float
    router_wait_ms: float
    parts: Parts
    turn: str
    compared_turn: str
    marks: _containers.RepeatedCompositeFieldContainer[Mark]
    repeat: bool
    rivals: _containers.RepeatedCompositeFieldContainer[Rival]
    offer_ms: float
    def __init__(self, model: _Optional[str] = ..., prompt: _Optional[_Union[Prompt, _Mapping]] = ..., session: _Optional[str] = ..., version: _Optional[str] = ..., nodes: _Optional[_Iterable[str]] = ..., zone: _Optional[str] = ..., booking_id: _Optional[str] = ..., lease_ms: _Optional[int] = ..., pair: bool = ..., fallbacks: _Optional[int] = ..., costs: bool = ..., wait_ms: _Optional[int] = ..., priority: _Optional[int] = ..., tenant: _Optional[str] = ..., waited_ms: _Optional[int] = ..., stream: bool = ..., max_tokens: _Optional[int] = ..., request_id: _Optional[str] = ..., tokenize_ms: _Optional[float] = ..., router_wait_ms: _Optional[float] = ..., parts: _Optional[_Union[Parts, _Mapping]] = ..., turn: _Optional[str] = ..., compared_turn: _Optional[str] = ..., marks: _Optional[_Iterable[_Union[Mark, _Mapping]]] = ..., repeat: bool = ..., rivals: _Optional[_Iterable[_Union[Rival, _Mapping]]] = ..., offer_ms: _Optional[float] = ...) -> None: ...

class Rival(_message.Message):
    __slots__ = ("name", "delay_ms", "versions")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DELAY_MS_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    name: str
    delay_ms: float
    versions: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., delay_ms: _Optional[float] = ..., versions: _Optional[_Iterable[str]] = ...) -> None: ...

class GaveWay(_message.Message):
    __slots__ = ("rival", "version", "score_ms", "wait_ms")
    RIVAL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SCORE_MS_FIELD_NUMBER: _ClassVar[int]
    WAIT_MS_FIELD_NUMBER: _ClassVar[int]
    rival: str
    version: str
    score_ms: float
    wait_ms: float
    def __init__(self, rival: _Optional[str] = ..., version: _Optional[str] = ..., score_ms: _Optional[float] = ..., wait_ms: _Optional[float] = ...) -> None: ...

class Mark(_message.Message):
    __slots__ = ("tokens", "lifetime_s")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LIFETIME_S_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    lifetime_s: int
    def __init__(self, tokens: _Optional[int] = ..., lifetime_s: _Optional[int] = ...) -> None: ...

class RenewalsRequest(_message.Message):
    __slots__ = ("model", "held")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    model: str
    held: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, model: _Optional[str] = ..., held: _Optional[_Iterable[int]] = ...) -> None: ...

class RenewalsResponse(_message.Message):
    __slots__ = ("due", "released", "stamp")
    DUE_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    due: _containers.RepeatedCompositeFieldContainer[Renewal]
    released: _containers.RepeatedScalarFieldContainer[int]
    stamp: _types_pb2.Stamp
    def __init__(self, due: _Optional[_Iterable[_Union[Renewal, _Mapping]]] = ..., released: _Optional[_Iterable[int]] = ..., stamp: _Optional[_Union[_types_pb2.Stamp, _Mapping]] = ...) -> None: ...

class Renewal(_message.Message):
    __slots__ = ("id", "target", "lora")
    ID_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    LORA_FIELD_NUMBER: _ClassVar[int]
    id: int
    target: Target
    lora: str
    def __init__(self, id: _Optional[int] = ..., target: _Optional[_Union[Target, _Mapping]] = ..., lora: _Optional[str] = ...) -> None: ...

class Parts(_message.Message):
    __slots__ = ("system", "tools", "messages", "first_message")
    SYSTEM_FIELD_NUMBER: _ClassVar[int]
    TOOLS_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    FIRST_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    system: bytes
    tools: bytes
    messages: bytes
    first_message: int
    def __init__(self, system: _Optional[bytes] = ..., tools: _Optional[bytes] = ..., messages: _Optional[bytes] = ..., first_message: _Optional[int] = ...) -> None: ...

class Miss(_message.Message):
    __slots__ = ("cause", "tokens", "changed_at")
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    CHANGED_AT_FIELD_NUMBER: _ClassVar[int]
    cause: str
    tokens: int
    changed_at: str
    def __init__(self, cause: _Optional[str] = ..., tokens: _Optional[int] = ..., changed_at: _Optional[str] = ...) -> None: ...

class Comparison(_message.Message):
    __slots__ = ("changed_at", "missed_tokens", "reusable_tokens")
    CHANGED_AT_FIELD_NUMBER: _ClassVar[int]
    MISSED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REUSABLE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    changed_at: str
    missed_tokens: int
    reusable_tokens: int
    def __init__(self, changed_at: _Optional[str] = ..., missed_tokens: _Optional[int] = ..., reusable_tokens: _Optional[int] = ...) -> None: ...

class Cost(_message.Message):
    __slots__ = ("queue_ms", "prefill_ms", "reload_ms", "network_ms", "decode_ms", "recompute_ms", "tail_ms", "crowding_ms", "sharing_ms", "balance_ms")
    QUEUE_MS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_MS_FIELD_NUMBER: _ClassVar[int]
    RELOAD_MS_FIELD_NUMBER: _ClassVar[int]
    NETWORK_MS_FIELD_NUMBER: _ClassVar[int]
    DECODE_MS_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTE_MS_FIELD_NUMBER: _ClassVar[int]
    TAIL_MS_FIELD_NUMBER: _ClassVar[int]
    CROWDING_MS_FIELD_NUMBER: _ClassVar[int]
    SHARING_MS_FIELD_NUMBER: _ClassVar[int]
    BALANCE_MS_FIELD_NUMBER: _ClassVar[int]
    queue_ms: float
    prefill_ms: float
    reload_ms: float
    network_ms: float
    decode_ms: float
    recompute_ms: float
    tail_ms: float
    crowding_ms: float
    sharing_ms: float
    balance_ms: float
    def __init__(self, queue_ms: _Optional[float] = ..., prefill_ms: _Optional[float] = ..., reload_ms: _Optional[float] = ..., network_ms: _Optional[float] = ..., decode_ms: _Optional[float] = ..., recompute_ms: _Optional[float] = ..., tail_ms: _Optional[float] = ..., crowding_ms: _Optional[float] = ..., sharing_ms: _Optional[float] = ..., balance_ms: _Optional[float] = ...) -> None: ...

class Target(_message.Message):
    __slots__ = ("node", "endpoint", "dp_rank", "version", "cached_tokens", "cost", "engine_kind", "local_rank", "retention", "served_names")
    NODE_FIELD_NUMBER: _ClassVar[int]
    ENDPOINT_FIELD_NUMBER: _ClassVar[int]
    DP_RANK_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    ENGINE_KIND_FIELD_NUMBER: _ClassVar[int]
    LOCAL_RANK_FIELD_NUMBER: _ClassVar[int]
    RETENTION_FIELD_NUMBER: _ClassVar[int]
    SERVED_NAMES_FIELD_NUMBER: _ClassVar[int]
    node: str
    endpoint: str
    dp_rank: int
    version: str
    cached_tokens: int
    cost: Cost
    engine_kind: str
    local_rank: int
    retention: int
    served_names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, node: _Optional[str] = ..., endpoint: _Optional[str] = ..., dp_rank: _Optional[int] = ..., version: _Optional[str] = ..., cached_tokens: _Optional[int] = ..., cost: _Optional[_Union[Cost, _Mapping]] = ..., engine_kind: _Optional[str] = ..., local_rank: _Optional[int] = ..., retention: _Optional[int] = ..., served_names: _Optional[_Iterable[str]] = ...) -> None: ...

class Prestage(_message.Message):
    __slots__ = ("target", "tokens")
    TARGET_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    target: Target
    tokens: int
    def __init__(self, target: _Optional[_Union[Target, _Mapping]] = ..., tokens: _Optional[int] = ...) -> None: ...

class PlaceResponse(_message.Message):
    __slots__ = ("booking_id", "target", "decode", "fallbacks", "prestage", "partial", "degraded", "term", "stamp", "waited_ms", "retention_clock", "miss", "comparison", "allowance", "gave_way")
    BOOKING_ID_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    DECODE_FIELD_NUMBER: _ClassVar[int]
    FALLBACKS_FIELD_NUMBER: _ClassVar[int]
    PRESTAGE_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    DEGRADED_FIELD_NUMBER: _ClassVar[int]
    TERM_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    WAITED_MS_FIELD_NUMBER: _ClassVar[int]
    RETENTION_CLOCK_FIELD_NUMBER: _ClassVar[int]
    MISS_FIELD_NUMBER: _ClassVar[int]
    COMPARISON_FIELD_NUMBER: _ClassVar[int]
    ALLOWANCE_FIELD_NUMBER: _ClassVar[int]
    GAVE_WAY_FIELD_NUMBER: _ClassVar[int]
    booking_id: str
    target: Target
    decode: Target
    fallbacks: _containers.RepeatedCompositeFieldContainer[Target]
    prestage: Prestage
    partial: bool
    degraded: bool
    term: int
    stamp: _types_pb2.Stamp
    waited_ms: int
    retention_clock: int
    miss: Miss
    comparison: Comparison
    allowance: _types_pb2.Allowance
    gave_way: GaveWay
    def __init__(self, booking_id: _Optional[str] = ..., target: _Optional[_Union[Target, _Mapping]] = ..., decode: _Optional[_Union[Target, _Mapping]] = ..., fallbacks: _Optional[_Iterable[_Union[Target, _Mapping]]] = ..., prestage: _Optional[_Union[Prestage, _Mapping]] = ..., partial: bool = ..., degraded: bool = ..., term: _Optional[int] = ..., stamp: _Optional[_Union[_types_pb2.Stamp, _Mapping]] = ..., waited_ms: _Optional[int] = ..., retention_clock: _Optional[int] = ..., miss: _Optional[_Union[Miss, _Mapping]] = ..., comparison: _Optional[_Union[Comparison, _Mapping]] = ..., allowance: _Optional[_Union[_types_pb2.Allowance, _Mapping]] = ..., gave_way: _Optional[_Union[GaveWay, _Mapping]] = ...) -> None: ...

class OverlapRequest(_message.Message):
    __slots__ = ("model", "prompt", "version")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    model: str
    prompt: Prompt
    version: str
    def __init__(self, model: _Optional[str] = ..., prompt: _Optional[_Union[Prompt, _Mapping]] = ..., version: _Optional[str] = ...) -> None: ...

class NodeOverlap(_message.Message):
    __slots__ = ("node", "cached_tokens", "gpu_tokens", "cpu_tokens", "disk_tokens", "external_tokens", "dp_rank")
    NODE_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GPU_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CPU_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DISK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    EXTERNAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DP_RANK_FIELD_NUMBER: _ClassVar[int]
    node: str
    cached_tokens: int
    gpu_tokens: int
    cpu_tokens: int
    disk_tokens: int
    external_tokens: int
    dp_rank: int
    def __init__(self, node: _Optional[str] = ..., cached_tokens: _Optional[int] = ..., gpu_tokens: _Optional[int] = ..., cpu_tokens: _Optional[int] = ..., disk_tokens: _Optional[int] = ..., external_tokens: _Optional[int] = ..., dp_rank: _Optional[int] = ...) -> None: ...

class OverlapResponse(_message.Message):
    __slots__ = ("nodes", "partial", "stamp")
    NODES_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedCompositeFieldContainer[NodeOverlap]
    partial: bool
    stamp: _types_pb2.Stamp
    def __init__(self, nodes: _Optional[_Iterable[_Union[NodeOverlap, _Mapping]]] = ..., partial: bool = ..., stamp: _Optional[_Union[_types_pb2.Stamp, _Mapping]] = ...) -> None: ...

class BookingReport(_message.Message):
    __slots__ = ("model", "booking_id", "first_token", "finish", "rebook", "degraded", "still_open")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    BOOKING_ID_FIELD_NUMBER: _ClassVar[int]
    FIRST_TOKEN_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    REBOOK_FIELD_NUMBER: _ClassVar[int]
    DEGRADED_FIELD_NUMBER: _ClassVar[int]
    STILL_OPEN_FIELD_NUMBER: _ClassVar[int]
    model: str
    booking_id: str
    first_token: FirstToken
    finish: Finish
    rebook: Rebook
    degraded: int
    still_open: bool
    def __init__(self, model: _Optional[str] = ..., booking_id: _Optional[str] = ..., first_token: _Optional[_Union[FirstToken, _Mapping]] = ..., finish: _Optional[_Union[Finish, _Mapping]] = ..., rebook: _Optional[_Union[Rebook, _Mapping]] = ..., degraded: _Optional[int] = ..., still_open: bool = ...) -> None: ...

class FirstToken(_message.Message):
    __slots__ = ("cached_tokens", "elapsed_ms")
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ELAPSED_MS_FIELD_NUMBER: _ClassVar[int]
    cached_tokens: int
    elapsed_ms: float
    def __init__(self, cached_tokens: _Optional[int] = ..., elapsed_ms: _Optional[float] = ...) -> None: ...

class Finish(_message.Message):
    __slots__ = ("cached_tokens", "failed", "failed_node", "cancelled", "busy", "output_tokens", "usage")
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    FAILED_NODE_FIELD_NUMBER: _ClassVar[int]
    CANCELLED_FIELD_NUMBER: _ClassVar[int]
    BUSY_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    cached_tokens: int
    failed: bool
    failed_node: str
    cancelled: bool
    busy: bool
    output_tokens: int
    usage: TokenCounts
    def __init__(self, cached_tokens: _Optional[int] = ..., failed: bool = ..., failed_node: _Optional[str] = ..., cancelled: bool = ..., busy: bool = ..., output_tokens: _Optional[int] = ..., usage: _Optional[_Union[TokenCounts, _Mapping]] = ...) -> None: ...

class TokenCounts(_message.Message):
    __slots__ = ("prompt", "cached", "output")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    prompt: int
    cached: int
    output: int
    def __init__(self, prompt: _Optional[int] = ..., cached: _Optional[int] = ..., output: _Optional[int] = ...) -> None: ...

class Rebook(_message.Message):
    __slots__ = ("node", "decode_node", "prompt_tokens", "cached_tokens", "decoding", "lease_ms", "session", "failed_node", "busy", "stream", "tenant")
    NODE_FIELD_NUMBER: _ClassVar[int]
    DECODE_NODE_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DECODING_FIELD_NUMBER: _ClassVar[int]
    LEASE_MS_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    FAILED_NODE_FIELD_NUMBER: _ClassVar[int]
    BUSY_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    node: str
    decode_node: str
    prompt_tokens: int
    cached_tokens: int
    decoding: bool
    lease_ms: int
    session: str
    failed_node: str
    busy: bool
    stream: bool
    tenant: str
    def __init__(self, node: _Optional[str] = ..., decode_node: _Optional[str] = ..., prompt_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., decoding: bool = ..., lease_ms: _Optional[int] = ..., session: _Optional[str] = ..., failed_node: _Optional[str] = ..., busy: bool = ..., stream: bool = ..., tenant: _Optional[str] = ...) -> None: ...

class ReportRequest(_message.Message):
    __slots__ = ("reports",)
    REPORTS_FIELD_NUMBER: _ClassVar[int]
    reports: _containers.RepeatedCompositeFieldContainer[BookingReport]
    def __init__(self, reports: _Optional[_Iterable[_Union[BookingReport, _Mapping]]] = ...) -> None: ...

class ReportResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListNodesRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class ListNodesResponse(_message.Message):
    __slots__ = ("nodes", "stamp")
    NODES_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedCompositeFieldContainer[_types_pb2.NodeStatus]
    stamp: _types_pb2.Stamp
    def __init__(self, nodes: _Optional[_Iterable[_Union[_types_pb2.NodeStatus, _Mapping]]] = ..., stamp: _Optional[_Union[_types_pb2.Stamp, _Mapping]] = ...) -> None: ...

class RouteRequest(_message.Message):
    __slots__ = ("queries", "reports", "ping", "clock_ms", "watch_nodes")
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    REPORTS_FIELD_NUMBER: _ClassVar[int]
    PING_FIELD_NUMBER: _ClassVar[int]
    CLOCK_MS_FIELD_NUMBER: _ClassVar[int]
    WATCH_NODES_FIELD_NUMBER: _ClassVar[int]
    queries: _containers.RepeatedCompositeFieldContainer[Query]
    reports: _containers.RepeatedCompositeFieldContainer[BookingReport]
    ping: bool
    clock_ms: int
    watch_nodes: bool
    def __init__(self, queries: _Optional[_Iterable[_Union[Query, _Mapping]]] = ..., reports: _Optional[_Iterable[_Union[BookingReport, _Mapping]]] = ..., ping: bool = ..., clock_ms: _Optional[int] = ..., watch_nodes: bool = ...) -> None: ...

class RouteResponse(_message.Message):
    __slots__ = ("answers", "view", "held", "nodes")
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    VIEW_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    answers: _containers.RepeatedCompositeFieldContainer[Answer]
    view: _registry_pb2.View
    held: _containers.RepeatedCompositeFieldContainer[Held]
    nodes: NodeListUpdate
    def __init__(self, answers: _Optional[_Iterable[_Union[Answer, _Mapping]]] = ..., view: _Optional[_Union[_registry_pb2.View, _Mapping]] = ..., held: _Optional[_Iterable[_Union[Held, _Mapping]]] = ..., nodes: _Optional[_Union[NodeListUpdate, _Mapping]] = ...) -> None: ...

class NodeListUpdate(_message.Message):
    __slots__ = ("changed", "removed", "provisional")
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    PROVISIONAL_FIELD_NUMBER: _ClassVar[int]
    changed: _containers.RepeatedCompositeFieldContainer[_types_pb2.NodeStatus]
    removed: _containers.RepeatedCompositeFieldContainer[_types_pb2.NodeStatus]
    provisional: bool
    def __init__(self, changed: _Optional[_Iterable[_Union[_types_pb2.NodeStatus, _Mapping]]] = ..., removed: _Optional[_Iterable[_Union[_types_pb2.NodeStatus, _Mapping]]] = ..., provisional: bool = ...) -> None: ...

class Held(_message.Message):
    __slots__ = ("id", "expected_ms", "term")
    ID_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_MS_FIELD_NUMBER: _ClassVar[int]
    TERM_FIELD_NUMBER: _ClassVar[int]
    id: int
    expected_ms: int
    term: int
    def __init__(self, id: _Optional[int] = ..., expected_ms: _Optional[int] = ..., term: _Optional[int] = ...) -> None: ...

class Query(_message.Message):
    __slots__ = ("id", "traceparent", "place", "overlap", "match", "renewals", "deadline_ms")
    ID_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    OVERLAP_FIELD_NUMBER: _ClassVar[int]
    MATCH_FIELD_NUMBER: _ClassVar[int]
    RENEWALS_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_MS_FIELD_NUMBER: _ClassVar[int]
    id: int
    traceparent: str
    place: PlaceRequest
    overlap: OverlapRequest
    match: MatchRequest
    renewals: RenewalsRequest
    deadline_ms: int
    def __init__(self, id: _Optional[int] = ..., traceparent: _Optional[str] = ..., place: _Optional[_Union[PlaceRequest, _Mapping]] = ..., overlap: _Optional[_Union[OverlapRequest, _Mapping]] = ..., match: _Optional[_Union[MatchRequest, _Mapping]] = ..., renewals: _Optional[_Union[RenewalsRequest, _Mapping]] = ..., deadline_ms: _Optional[int] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("id", "error", "place", "overlap", "match", "renewals")
    ID_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    OVERLAP_FIELD_NUMBER: _ClassVar[int]
    MATCH_FIELD_NUMBER: _ClassVar[int]
    RENEWALS_FIELD_NUMBER: _ClassVar[int]
    id: int
    error: _types_pb2.Error
    place: PlaceResponse
    overlap: OverlapResponse
    match: MatchResponse
    renewals: RenewalsResponse
    def __init__(self, id: _Optional[int] = ..., error: _Optional[_Union[_types_pb2.Error, _Mapping]] = ..., place: _Optional[_Union[PlaceResponse, _Mapping]] = ..., overlap: _Optional[_Union[OverlapResponse, _Mapping]] = ..., match: _Optional[_Union[MatchResponse, _Mapping]] = ..., renewals: _Optional[_Union[RenewalsResponse, _Mapping]] = ...) -> None: ...

class MatchRequest(_message.Message):
    __slots__ = ("model", "keys", "shard_count", "shards")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SHARD_COUNT_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    model: str
    keys: bytes
    shard_count: int
    shards: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, model: _Optional[str] = ..., keys: _Optional[bytes] = ..., shard_count: _Optional[int] = ..., shards: _Optional[_Iterable[int]] = ...) -> None: ...

class MatchResponse(_message.Message):
    __slots__ = ("rows",)
    ROWS_FIELD_NUMBER: _ClassVar[int]
    rows: bytes
    def __init__(self, rows: _Optional[bytes] = ...) -> None: ...
