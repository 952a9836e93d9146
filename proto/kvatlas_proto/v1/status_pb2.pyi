from kvatlas_proto.v1 import admin_pb2 as _admin_pb2
from kvatlas_proto.v1 import router_pb2 as _router_pb2
from kvatlas_proto.v1 import types_pb2 as _types_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StatusRequest(_message.Message):
    __slots__ = ("model", "local")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    LOCAL_FIELD_NUMBER: _ClassVar[int]
    model: str
    local: bool
    def __init__(self, model: _Optional[str] = ..., local: bool = ...) -> None: ...

class StatusResponse(_message.Message):
    __slots__ = ("members", "pools", "stamp")
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    POOLS_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    members: _containers.RepeatedCompositeFieldContainer[MemberStatus]
    pools: _containers.RepeatedCompositeFieldContainer[PoolStatus]
    stamp: _types_pb2.Stamp
    def __init__(self, members: _Optional[_Iterable[_Union[MemberStatus, _Mapping]]] = ..., pools: _Optional[_Iterable[_Union[PoolStatus, _Mapping]]] = ..., stamp: _Optional[_Union[_types_pb2.Stamp, _Mapping]] = ...) -> None: ...

class MemberStatus(_message.Message):
    __slots__ = ("address", "answered", "leaving")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    ANSWERED_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    address: str
    answered: bool
    leaving: bool
    def __init__(self, address: _Optional[str] = ..., answered: bool = ..., leaving: bool = ...) -> None: ...

class PoolStatus(_message.Message):
    __slots__ = ("model", "home", "shards", "versions", "nodes", "traffic", "warnings", "prefixes", "queue", "changes", "tenants")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    HOME_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    TRAFFIC_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    PREFIXES_FIELD_NUMBER: _ClassVar[int]
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    model: str
    home: str
    shards: _containers.RepeatedCompositeFieldContainer[ShardStatus]
    versions: _containers.RepeatedCompositeFieldContainer[_admin_pb2.Version]
    nodes: _containers.RepeatedCompositeFieldContainer[_types_pb2.NodeStatus]
    traffic: Traffic
    warnings: _containers.RepeatedCompositeFieldContainer[PoolWarning]
    prefixes: _containers.RepeatedCompositeFieldContainer[_admin_pb2.PrefixValue]
    queue: QueueStatus
    changes: _containers.RepeatedCompositeFieldContainer[PromptChange]
    tenants: _containers.RepeatedCompositeFieldContainer[TenantUsage]
    def __init__(self, model: _Optional[str] = ..., home: _Optional[str] = ..., shards: _Optional[_Iterable[_Union[ShardStatus, _Mapping]]] = ..., versions: _Optional[_Iterable[_Union[_admin_pb2.Version, _Mapping]]] = ..., nodes: _Optional[_Iterable[_Union[_types_pb2.NodeStatus, _Mapping]]] = ..., traffic: _Optional[_Union[Traffic, _Mapping]] = ..., warnings: _Optional[_Iterable[_Union[PoolWarning, _Mapping]]] = ..., prefixes: _Optional[_Iterable[_Union[_admin_pb2.PrefixValue, _Mapping]]] = ..., queue: _Optional[_Union[QueueStatus, _Mapping]] = ..., changes: _Optional[_Iterable[_Union[PromptChange, _Mapping]]] = ..., tenants: _Optional[_Iterable[_Union[TenantUsage, _Mapping]]] = ...) -> None: ...

class TenantUsage(_message.Message):
    __slots__ = ("tenant", "requests", "forwarded", "refusals", "prompt_tokens", "cached_tokens", "output_tokens", "node_s", "saved_node_s", "cost", "saved")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    FORWARDED_FIELD_NUMBER: _ClassVar[int]
    REFUSALS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NODE_S_FIELD_NUMBER: _ClassVar[int]
    SAVED_NODE_S_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    SAVED_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    requests: int
    forwarded: int
    refusals: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    node_s: float
    saved_node_s: float
    cost: float
    saved: float
    def __init__(self, tenant: _Optional[str] = ..., requests: _Optional[int] = ..., forwarded: _Optional[int] = ..., refusals: _Optional[int] = ..., prompt_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., output_tokens: _Optional[int] = ..., node_s: _Optional[float] = ..., saved_node_s: _Optional[float] = ..., cost: _Optional[float] = ..., saved: _Optional[float] = ...) -> None: ...

class PromptChange(_message.Message):
    __slots__ = ("tenant", "part", "share", "tokens_per_hour")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_PER_HOUR_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    part: str
    share: float
    tokens_per_hour: float
    def __init__(self, tenant: _Optional[str] = ..., part: _Optional[str] = ..., share: _Optional[float] = ..., tokens_per_hour: _Optional[float] = ...) -> None: ...

class QueueStatus(_message.Message):
    __slots__ = ("admission", "held", "longest_wait_s", "recent_wait_s", "refused", "needed_nodes", "needed_prefill_nodes", "needed_decode_nodes")
    ADMISSION_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    LONGEST_WAIT_S_FIELD_NUMBER: _ClassVar[int]
    RECENT_WAIT_S_FIELD_NUMBER: _ClassVar[int]
    REFUSED_FIELD_NUMBER: _ClassVar[int]
    NEEDED_NODES_FIELD_NUMBER: _ClassVar[int]
    NEEDED_PREFILL_NODES_FIELD_NUMBER: _ClassVar[int]
    NEEDED_DECODE_NODES_FIELD_NUMBER: _ClassVar[int]
    admission: str
    held: int
    longest_wait_s: float
    recent_wait_s: float
    refused: int
    needed_nodes: float
    needed_prefill_nodes: float
    needed_decode_nodes: float
    def __init__(self, admission: _Optional[str] = ..., held: _Optional[int] = ..., longest_wait_s: _Optional[float] = ..., recent_wait_s: _Optional[float] = ..., refused: _Optional[int] = ..., needed_nodes: _Optional[float] = ..., needed_prefill_nodes: _Optional[float] = ..., needed_decode_nodes: _Optional[float] = ...) -> None: ...

class ShardStatus(_message.Message):
    __slots__ = ("shard", "owners", "nodes")
    SHARD_FIELD_NUMBER: _ClassVar[int]
    OWNERS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    shard: int
    owners: _containers.RepeatedScalarFieldContainer[str]
    nodes: int
    def __init__(self, shard: _Optional[int] = ..., owners: _Optional[_Iterable[str]] = ..., nodes: _Optional[int] = ...) -> None: ...

class Traffic(_message.Message):
    __slots__ = ("total", "recent", "recent_placements", "since_s")
    class RecentPlacementsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    RECENT_FIELD_NUMBER: _ClassVar[int]
    RECENT_PLACEMENTS_FIELD_NUMBER: _ClassVar[int]
    SINCE_S_FIELD_NUMBER: _ClassVar[int]
    total: Tally
    recent: Tally
    recent_placements: _containers.ScalarMap[str, int]
    since_s: int
    def __init__(self, total: _Optional[_Union[Tally, _Mapping]] = ..., recent: _Optional[_Union[Tally, _Mapping]] = ..., recent_placements: _Optional[_Mapping[str, int]] = ..., since_s: _Optional[int] = ...) -> None: ...

class Tally(_message.Message):
    __slots__ = ("placements", "reported_placements", "prompt_tokens", "hit_rate", "tokens", "refused_placements", "degraded_placements", "untokenized_placements")
    PLACEMENTS_FIELD_NUMBER: _ClassVar[int]
    REPORTED_PLACEMENTS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HIT_RATE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    REFUSED_PLACEMENTS_FIELD_NUMBER: _ClassVar[int]
    DEGRADED_PLACEMENTS_FIELD_NUMBER: _ClassVar[int]
    UNTOKENIZED_PLACEMENTS_FIELD_NUMBER: _ClassVar[int]
    placements: int
    reported_placements: int
    prompt_tokens: int
    hit_rate: float
    tokens: Buckets
    refused_placements: int
    degraded_placements: int
    untokenized_placements: int
    def __init__(self, placements: _Optional[int] = ..., reported_placements: _Optional[int] = ..., prompt_tokens: _Optional[int] = ..., hit_rate: _Optional[float] = ..., tokens: _Optional[_Union[Buckets, _Mapping]] = ..., refused_placements: _Optional[int] = ..., degraded_placements: _Optional[int] = ..., untokenized_placements: _Optional[int] = ...) -> None: ...

class Buckets(_message.Message):
    __slots__ = ("hit_gpu", "hit_cpu", "hit_disk", "hit_external", "index_error", "passed_over", "evicted", "invalidated", "never_seen")
    HIT_GPU_FIELD_NUMBER: _ClassVar[int]
    HIT_CPU_FIELD_NUMBER: _ClassVar[int]
    HIT_DISK_FIELD_NUMBER: _ClassVar[int]
    HIT_EXTERNAL_FIELD_NUMBER: _ClassVar[int]
    INDEX_ERROR_FIELD_NUMBER: _ClassVar[int]
    PASSED_OVER_FIELD_NUMBER: _ClassVar[int]
    EVICTED_FIELD_NUMBER: _ClassVar[int]
    INVALIDATED_FIELD_NUMBER: _ClassVar[int]
    NEVER_SEEN_FIELD_NUMBER: _ClassVar[int]
    hit_gpu: int
    hit_cpu: int
    hit_disk: int
    hit_external: int
    index_error: int
    passed_over: int
    evicted: int
    invalidated: int
    never_seen: int
    def __init__(self, hit_gpu: _Optional[int] = ..., hit_cpu: _Optional[int] = ..., hit_disk: _Optional[int] = ..., hit_external: _Optional[int] = ..., index_error: _Optional[int] = ..., passed_over: _Optional[int] = ..., evicted: _Optional[int] = ..., invalidated: _Optional[int] = ..., never_seen: _Optional[int] = ...) -> None: ...

class HistoryRequest(_message.Message):
    __slots__ = ("model", "node", "local")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    LOCAL_FIELD_NUMBER: _ClassVar[int]
    model: str
    node: str
    local: bool
    def __init__(self, model: _Optional[str] = ..., node: _Optional[str] = ..., local: bool = ...) -> None: ...

class HistoryResponse(_message.Message):
    __slots__ = ("home", "now_s", "interval_s", "pool", "node", "nodes", "events")
    HOME_FIELD_NUMBER: _ClassVar[int]
    NOW_S_FIELD_NUMBER: _ClassVar[int]
    INTERVAL_S_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    home: str
    now_s: int
    interval_s: int
    pool: Series
    node: Series
    nodes: _containers.RepeatedScalarFieldContainer[str]
    events: _containers.RepeatedCompositeFieldContainer[PoolEvent]
    def __init__(self, home: _Optional[str] = ..., now_s: _Optional[int] = ..., interval_s: _Optional[int] = ..., pool: _Optional[_Union[Series, _Mapping]] = ..., node: _Optional[_Union[Series, _Mapping]] = ..., nodes: _Optional[_Iterable[str]] = ..., events: _Optional[_Iterable[_Union[PoolEvent, _Mapping]]] = ...) -> None: ...

class Series(_message.Message):
    __slots__ = ("ended_s", "requests", "first_tokens", "first_token_p50_ms", "first_token_p90_ms", "hit_tokens", "new_tokens", "changed_tokens", "evicted_tokens", "passed_over_tokens", "invalidated_tokens")
    ENDED_S_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    FIRST_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FIRST_TOKEN_P50_MS_FIELD_NUMBER: _ClassVar[int]
    FIRST_TOKEN_P90_MS_FIELD_NUMBER: _ClassVar[int]
    HIT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CHANGED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    EVICTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PASSED_OVER_TOKENS_FIELD_NUMBER: _ClassVar[int]
    INVALIDATED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ended_s: _containers.RepeatedScalarFieldContainer[int]
    requests: _containers.RepeatedScalarFieldContainer[int]
    first_tokens: _containers.RepeatedScalarFieldContainer[int]
    first_token_p50_ms: _containers.RepeatedScalarFieldContainer[int]
    first_token_p90_ms: _containers.RepeatedScalarFieldContainer[int]
    hit_tokens: _containers.RepeatedScalarFieldContainer[int]
    new_tokens: _containers.RepeatedScalarFieldContainer[int]
    changed_tokens: _containers.RepeatedScalarFieldContainer[int]
    evicted_tokens: _containers.RepeatedScalarFieldContainer[int]
    passed_over_tokens: _containers.RepeatedScalarFieldContainer[int]
    invalidated_tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ended_s: _Optional[_Iterable[int]] = ..., requests: _Optional[_Iterable[int]] = ..., first_tokens: _Optional[_Iterable[int]] = ..., first_token_p50_ms: _Optional[_Iterable[int]] = ..., first_token_p90_ms: _Optional[_Iterable[int]] = ..., hit_tokens: _Optional[_Iterable[int]] = ..., new_tokens: _Optional[_Iterable[int]] = ..., changed_tokens: _Optional[_Iterable[int]] = ..., evicted_tokens: _Optional[_Iterable[int]] = ..., passed_over_tokens: _Optional[_Iterable[int]] = ..., invalidated_tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class PoolEvent(_message.Message):
    __slots__ = ("kind", "message", "nodes", "began_s", "ended_s", "outage")
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    BEGAN_S_FIELD_NUMBER: _ClassVar[int]
    ENDED_S_FIELD_NUMBER: _ClassVar[int]
    OUTAGE_FIELD_NUMBER: _ClassVar[int]
    kind: str
    message: str
    nodes: _containers.RepeatedScalarFieldContainer[str]
    began_s: int
    ended_s: int
    outage: bool
    def __init__(self, kind: _Optional[str] = ..., message: _Optional[str] = ..., nodes: _Optional[_Iterable[str]] = ..., began_s: _Optional[int] = ..., ended_s: _Optional[int] = ..., outage: bool = ...) -> None: ...

class PoolWarning(_message.Message):
    __slots__ = ("kind", "message", "remedy", "nodes", "needed_tokens", "outage")
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    REMEDY_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    NEEDED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OUTAGE_FIELD_NUMBER: _ClassVar[int]
    kind: str
    message: str
    remedy: str
    nodes: _containers.RepeatedScalarFieldContainer[str]
    needed_tokens: int
    outage: bool
    def __init__(self, kind: _Optional[str] = ..., message: _Optional[str] = ..., remedy: _Optional[str] = ..., nodes: _Optional[_Iterable[str]] = ..., needed_tokens: _Optional[int] = ..., outage: bool = ...) -> None: ...

class ListRequestsRequest(_message.Message):
    __slots__ = ("id", "model", "tenant", "node", "slower_than_s", "slowest", "limit", "local")
    ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    SLOWER_THAN_S_FIELD_NUMBER: _ClassVar[int]
    SLOWEST_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    LOCAL_FIELD_NUMBER: _ClassVar[int]
    id: str
    model: str
    tenant: str
    node: str
    slower_than_s: float
    slowest: bool
    limit: int
    local: bool
    def __init__(self, id: _Optional[str] = ..., model: _Optional[str] = ..., tenant: _Optional[str] = ..., node: _Optional[str] = ..., slower_than_s: _Optional[float] = ..., slowest: bool = ..., limit: _Optional[int] = ..., local: bool = ...) -> None: ...

class ListRequestsResponse(_message.Message):
    __slots__ = ("requests", "unanswered")
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    UNANSWERED_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[RequestRecord]
    unanswered: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, requests: _Optional[_Iterable[_Union[RequestRecord, _Mapping]]] = ..., unanswered: _Optional[_Iterable[str]] = ...) -> None: ...

class RequestRecord(_message.Message):
    __slots__ = ("id", "model", "tenant", "router", "age_s", "outcome", "node", "chosen_node", "reason", "runner_up", "runner_up_cached_tokens", "prompt_tokens", "predicted_tokens", "cached_tokens", "output_tokens", "miss", "waited_s", "tokenize_s", "queued_s", "engine_s", "prefill_s")
    ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    ROUTER_FIELD_NUMBER: _ClassVar[int]
    AGE_S_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    CHOSEN_NODE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    RUNNER_UP_FIELD_NUMBER: _ClassVar[int]
    RUNNER_UP_CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREDICTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MISS_FIELD_NUMBER: _ClassVar[int]
    WAITED_S_FIELD_NUMBER: _ClassVar[int]
    TOKENIZE_S_FIELD_NUMBER: _ClassVar[int]
    QUEUED_S_FIELD_NUMBER: _ClassVar[int]
    ENGINE_S_FIELD_NUMBER: _ClassVar[int]
    PREFILL_S_FIELD_NUMBER: _ClassVar[int]
    id: str
    model: str
    tenant: str
    router: str
    age_s: float
    outcome: str
    node: str
    chosen_node: str
    reason: str
    runner_up: str
    runner_up_cached_tokens: int
    prompt_tokens: int
    predicted_tokens: int
    cached_tokens: int
    output_tokens: int
    miss: _router_pb2.Miss
    waited_s: float
    tokenize_s: float
    queued_s: float
    engine_s: float
    prefill_s: float
    def __init__(self, id: _Optional[str] = ..., model: _Optional[str] = ..., tenant: _Optional[str] = ..., router: _Optional[str] = ..., age_s: _Optional[float] = ..., outcome: _Optional[str] = ..., node: _Optional[str] = ..., chosen_node: _Optional[str] = ..., reason: _Optional[str] = ..., runner_up: _Optional[str] = ..., runner_up_cached_tokens: _Optional[int] = ..., prompt_tokens: _Optional[int] = ..., predicted_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., output_tokens: _Optional[int] = ..., miss: _Optional[_Union[_router_pb2.Miss, _Mapping]] = ..., waited_s: _Optional[float] = ..., tokenize_s: _Optional[float] = ..., queued_s: _Optional[float] = ..., engine_s: _Optional[float] = ..., prefill_s: _Optional[float] = ...) -> None: ...
