from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Tier(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TIER_GPU: _ClassVar[Tier]
    TIER_CPU: _ClassVar[Tier]
    TIER_DISK: _ClassVar[Tier]
    TIER_EXTERNAL: _ClassVar[Tier]

class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ROLE_BOTH: _ClassVar[Role]
    ROLE_PREFILL: _ClassVar[Role]
    ROLE_DECODE: _ClassVar[Role]

class NodeState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    NODE_STATE_UNSPECIFIED: _ClassVar[NodeState]
    NODE_STATE_READY: _ClassVar[NodeState]
    NODE_STATE_INCOMPLETE: _ClassVar[NodeState]
    NODE_STATE_SYNCING: _ClassVar[NodeState]
    NODE_STATE_DRAINING: _ClassVar[NodeState]
    NODE_STATE_STALE: _ClassVar[NodeState]
    NODE_STATE_DOWN: _ClassVar[NodeState]
    NODE_STATE_SILENT: _ClassVar[NodeState]
    NODE_STATE_EJECTED: _ClassVar[NodeState]

class Eviction(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    EVICTION_LRU: _ClassVar[Eviction]
    EVICTION_PRIORITY: _ClassVar[Eviction]
    EVICTION_PRIORITY_SCHEDULED: _ClassVar[Eviction]
TIER_GPU: Tier
TIER_CPU: Tier
TIER_DISK: Tier
TIER_EXTERNAL: Tier
ROLE_BOTH: Role
ROLE_PREFILL: Role
ROLE_DECODE: Role
NODE_STATE_UNSPECIFIED: NodeState
NODE_STATE_READY: NodeState
NODE_STATE_INCOMPLETE: NodeState
NODE_STATE_SYNCING: NodeState
NODE_STATE_DRAINING: NodeState
NODE_STATE_STALE: NodeState
NODE_STATE_DOWN: NodeState
NODE_STATE_SILENT: NodeState
NODE_STATE_EJECTED: NodeState
EVICTION_LRU: Eviction
EVICTION_PRIORITY: Eviction
EVICTION_PRIORITY_SCHEDULED: Eviction

class Load(_message.Message):
    __slots__ = ("running", "waiting", "kv_usage", "capacity_tokens")
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    KV_USAGE_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_TOKENS_FIELD_NUMBER: _ClassVar[int]
    running: int
    waiting: int
    kv_usage: float
    capacity_tokens: int
    def __init__(self, running: _Optional[int] = ..., waiting: _Optional[int] = ..., kv_usage: _Optional[float] = ..., capacity_tokens: _Optional[int] = ...) -> None: ...

class Engine(_message.Message):
    __slots__ = ("kind", "served_names", "context_tokens", "local_rank", "eviction", "bootstrap_port", "no_events", "release", "open_event_sockets", "tokenizer", "rendering")
    KIND_FIELD_NUMBER: _ClassVar[int]
    SERVED_NAMES_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOCAL_RANK_FIELD_NUMBER: _ClassVar[int]
    EVICTION_FIELD_NUMBER: _ClassVar[int]
    BOOTSTRAP_PORT_FIELD_NUMBER: _ClassVar[int]
    NO_EVENTS_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    OPEN_EVENT_SOCKETS_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    RENDERING_FIELD_NUMBER: _ClassVar[int]
    kind: str
    served_names: _containers.RepeatedScalarFieldContainer[str]
    context_tokens: int
    local_rank: int
    eviction: Eviction
    bootstrap_port: int
    no_events: bool
    release: str
    open_event_sockets: bool
    tokenizer: str
    rendering: int
    def __init__(self, kind: _Optional[str] = ..., served_names: _Optional[_Iterable[str]] = ..., context_tokens: _Optional[int] = ..., local_rank: _Optional[int] = ..., eviction: _Optional[_Union[Eviction, str]] = ..., bootstrap_port: _Optional[int] = ..., no_events: bool = ..., release: _Optional[str] = ..., open_event_sockets: bool = ..., tokenizer: _Optional[str] = ..., rendering: _Optional[int] = ...) -> None: ...

class NodeStatus(_message.Message):
    __slots__ = ("node", "model", "state", "reason", "endpoint", "dp_rank", "role", "zone", "version", "serving", "adapters", "blocks", "cached_tokens", "engine_sequence", "orphan_blocks", "load", "bookings", "queued_tokens", "prefill_tokens_per_s", "shard", "engine", "adapters_known", "also_barred", "also_ejected")
    NODE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    ENDPOINT_FIELD_NUMBER: _ClassVar[int]
    DP_RANK_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    ZONE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SERVING_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ENGINE_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    ORPHAN_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    BOOKINGS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_TOKENS_PER_S_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_KNOWN_FIELD_NUMBER: _ClassVar[int]
    ALSO_BARRED_FIELD_NUMBER: _ClassVar[int]
    ALSO_EJECTED_FIELD_NUMBER: _ClassVar[int]
    node: str
    model: str
    state: NodeState
    reason: str
    endpoint: str
    dp_rank: int
    role: Role
    zone: str
    version: str
    serving: bool
    adapters: _containers.RepeatedScalarFieldContainer[str]
    blocks: int
    cached_tokens: int
    engine_sequence: int
    orphan_blocks: int
    load: Load
    bookings: int
    queued_tokens: int
    prefill_tokens_per_s: float
    shard: int
    engine: Engine
    adapters_known: bool
    also_barred: bool
    also_ejected: bool
    def __init__(self, node: _Optional[str] = ..., model: _Optional[str] = ..., state: _Optional[_Union[NodeState, str]] = ..., reason: _Optional[str] = ..., endpoint: _Optional[str] = ..., dp_rank: _Optional[int] = ..., role: _Optional[_Union[Role, str]] = ..., zone: _Optional[str] = ..., version: _Optional[str] = ..., serving: bool = ..., adapters: _Optional[_Iterable[str]] = ..., blocks: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., engine_sequence: _Optional[int] = ..., orphan_blocks: _Optional[int] = ..., load: _Optional[_Union[Load, _Mapping]] = ..., bookings: _Optional[int] = ..., queued_tokens: _Optional[int] = ..., prefill_tokens_per_s: _Optional[float] = ..., shard: _Optional[int] = ..., engine: _Optional[_Union[Engine, _Mapping]] = ..., adapters_known: bool = ..., also_barred: bool = ..., also_ejected: bool = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("code", "message", "transient", "retry_after_s", "allowance")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    TRANSIENT_FIELD_NUMBER: _ClassVar[int]
    RETRY_AFTER_S_FIELD_NUMBER: _ClassVar[int]
    ALLOWANCE_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    transient: bool
    retry_after_s: float
    allowance: Allowance
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ..., transient: bool = ..., retry_after_s: _Optional[float] = ..., allowance: _Optional[_Union[Allowance, _Mapping]] = ...) -> None: ...

class Allowance(_message.Message):
    __slots__ = ("requests_per_min", "requests_left", "requests_reset_s", "tokens_per_min", "tokens_left", "tokens_reset_s", "routers")
    REQUESTS_PER_MIN_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_LEFT_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_RESET_S_FIELD_NUMBER: _ClassVar[int]
    TOKENS_PER_MIN_FIELD_NUMBER: _ClassVar[int]
    TOKENS_LEFT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_RESET_S_FIELD_NUMBER: _ClassVar[int]
    ROUTERS_FIELD_NUMBER: _ClassVar[int]
    requests_per_min: float
    requests_left: int
    requests_reset_s: float
    tokens_per_min: float
    tokens_left: int
    tokens_reset_s: float
    routers: int
    def __init__(self, requests_per_min: _Optional[float] = ..., requests_left: _Optional[int] = ..., requests_reset_s: _Optional[float] = ..., tokens_per_min: _Optional[float] = ..., tokens_left: _Optional[int] = ..., tokens_reset_s: _Optional[float] = ..., routers: _Optional[int] = ...) -> None: ...

class Stamp(_message.Message):
    __slots__ = ("registry_id", "revision")
    REGISTRY_ID_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    registry_id: int
    revision: int
    def __init__(self, registry_id: _Optional[int] = ..., revision: _Optional[int] = ...) -> None: ...
