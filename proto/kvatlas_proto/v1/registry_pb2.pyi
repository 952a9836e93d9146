from kvatlas_proto.v1 import types_pb2 as _types_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Registry(_message.Message):
    __slots__ = ("id", "revision", "pools", "forgotten_versions", "moved_from", "tenants")
    class PoolsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: PoolRecord
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[PoolRecord, _Mapping]] = ...) -> None: ...
    class TenantsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: TenantSettings
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[TenantSettings, _Mapping]] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    POOLS_FIELD_NUMBER: _ClassVar[int]
    FORGOTTEN_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    MOVED_FROM_FIELD_NUMBER: _ClassVar[int]
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    id: int
    revision: int
    pools: _containers.MessageMap[str, PoolRecord]
    forgotten_versions: bytes
    moved_from: _types_pb2.Stamp
    tenants: _containers.MessageMap[str, TenantSettings]
    def __init__(self, id: _Optional[int] = ..., revision: _Optional[int] = ..., pools: _Optional[_Mapping[str, PoolRecord]] = ..., forgotten_versions: _Optional[bytes] = ..., moved_from: _Optional[_Union[_types_pb2.Stamp, _Mapping]] = ..., tenants: _Optional[_Mapping[str, TenantSettings]] = ...) -> None: ...

class TenantSettings(_message.Message):
    __slots__ = ("requests_per_min", "tokens_per_min", "max_concurrent", "share", "models", "keep_at_home")
    REQUESTS_PER_MIN_FIELD_NUMBER: _ClassVar[int]
    TOKENS_PER_MIN_FIELD_NUMBER: _ClassVar[int]
    MAX_CONCURRENT_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    KEEP_AT_HOME_FIELD_NUMBER: _ClassVar[int]
    requests_per_min: float
    tokens_per_min: float
    max_concurrent: int
    share: float
    models: _containers.RepeatedScalarFieldContainer[str]
    keep_at_home: bool
    def __init__(self, requests_per_min: _Optional[float] = ..., tokens_per_min: _Optional[float] = ..., max_concurrent: _Optional[int] = ..., share: _Optional[float] = ..., models: _Optional[_Iterable[str]] = ..., keep_at_home: bool = ...) -> None: ...

class PoolRecord(_message.Message):
    __slots__ = ("settings", "serving_versions", "invalidated_versions", "invalidated_adapters", "moves", "drained_nodes", "removed_nodes", "invalidated_at", "versions_forgotten_at", "adapters_forgotten_at", "retention_clock", "scaled_to_zero", "version_shares")
    class InvalidatedVersionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class InvalidatedAdaptersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class MovesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Move
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Move, _Mapping]] = ...) -> None: ...
    class RemovedNodesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class VersionSharesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    SERVING_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    INVALIDATED_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    INVALIDATED_ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    MOVES_FIELD_NUMBER: _ClassVar[int]
    DRAINED_NODES_FIELD_NUMBER: _ClassVar[int]
    REMOVED_NODES_FIELD_NUMBER: _ClassVar[int]
    INVALIDATED_AT_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FORGOTTEN_AT_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FORGOTTEN_AT_FIELD_NUMBER: _ClassVar[int]
    RETENTION_CLOCK_FIELD_NUMBER: _ClassVar[int]
    SCALED_TO_ZERO_FIELD_NUMBER: _ClassVar[int]
    VERSION_SHARES_FIELD_NUMBER: _ClassVar[int]
    settings: PoolSettings
    serving_versions: _containers.RepeatedScalarFieldContainer[str]
    invalidated_versions: _containers.ScalarMap[str, int]
    invalidated_adapters: _containers.ScalarMap[str, int]
    moves: _containers.MessageMap[str, Move]
    drained_nodes: _containers.RepeatedScalarFieldContainer[str]
    removed_nodes: _containers.ScalarMap[str, int]
    invalidated_at: int
    versions_forgotten_at: int
    adapters_forgotten_at: int
    retention_clock: int
    scaled_to_zero: ScaledToZero
    version_shares: _containers.ScalarMap[str, float]
    def __init__(self, settings: _Optional[_Union[PoolSettings, _Mapping]] = ..., serving_versions: _Optional[_Iterable[str]] = ..., invalidated_versions: _Optional[_Mapping[str, int]] = ..., invalidated_adapters: _Optional[_Mapping[str, int]] = ..., moves: _Optional[_Mapping[str, Move]] = ..., drained_nodes: _Optional[_Iterable[str]] = ..., removed_nodes: _Optional[_Mapping[str, int]] = ..., invalidated_at: _Optional[int] = ..., versions_forgotten_at: _Optional[int] = ..., adapters_forgotten_at: _Optional[int] = ..., retention_clock: _Optional[int] = ..., scaled_to_zero: _Optional[_Union[ScaledToZero, _Mapping]] = ..., version_shares: _Optional[_Mapping[str, float]] = ...) -> None: ...

class ScaledToZero(_message.Message):
    __slots__ = ("since_s", "served_names", "adapters", "disaggregated", "version")
    SINCE_S_FIELD_NUMBER: _ClassVar[int]
    SERVED_NAMES_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    DISAGGREGATED_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    since_s: float
    served_names: _containers.RepeatedScalarFieldContainer[str]
    adapters: _containers.RepeatedScalarFieldContainer[str]
    disaggregated: bool
    version: str
    def __init__(self, since_s: _Optional[float] = ..., served_names: _Optional[_Iterable[str]] = ..., adapters: _Optional[_Iterable[str]] = ..., disaggregated: bool = ..., version: _Optional[str] = ...) -> None: ...

class Move(_message.Message):
    __slots__ = ("version", "revision", "agent_id", "flushed")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    AGENT_ID_FIELD_NUMBER: _ClassVar[int]
    FLUSHED_FIELD_NUMBER: _ClassVar[int]
    version: str
    revision: int
    agent_id: int
    flushed: bool
    def __init__(self, version: _Optional[str] = ..., revision: _Optional[int] = ..., agent_id: _Optional[int] = ..., flushed: bool = ...) -> None: ...

class PoolSettings(_message.Message):
    __slots__ = ("shards", "max_share", "recompute_price", "cpu_tokens_per_s", "disk_tokens_per_s", "external_tokens_per_s", "cross_zone_ms", "zone_latencies", "admission", "weights", "keep_share", "cached_token_fraction", "node_price_per_hour", "keep_at_home")
    class WeightsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    MAX_SHARE_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTE_PRICE_FIELD_NUMBER: _ClassVar[int]
    CPU_TOKENS_PER_S_FIELD_NUMBER: _ClassVar[int]
    DISK_TOKENS_PER_S_FIELD_NUMBER: _ClassVar[int]
    EXTERNAL_TOKENS_PER_S_FIELD_NUMBER: _ClassVar[int]
    CROSS_ZONE_MS_FIELD_NUMBER: _ClassVar[int]
    ZONE_LATENCIES_FIELD_NUMBER: _ClassVar[int]
    ADMISSION_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    KEEP_SHARE_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKEN_FRACTION_FIELD_NUMBER: _ClassVar[int]
    NODE_PRICE_PER_HOUR_FIELD_NUMBER: _ClassVar[int]
    KEEP_AT_HOME_FIELD_NUMBER: _ClassVar[int]
    shards: int
    max_share: float
    recompute_price: float
    cpu_tokens_per_s: float
    disk_tokens_per_s: float
    external_tokens_per_s: float
    cross_zone_ms: float
    zone_latencies: _containers.RepeatedCompositeFieldContainer[ZoneLatency]
    admission: str
    weights: _containers.ScalarMap[str, float]
    keep_share: float
    cached_token_fraction: float
    node_price_per_hour: float
    keep_at_home: bool
    def __init__(self, shards: _Optional[int] = ..., max_share: _Optional[float] = ..., recompute_price: _Optional[float] = ..., cpu_tokens_per_s: _Optional[float] = ..., disk_tokens_per_s: _Optional[float] = ..., external_tokens_per_s: _Optional[float] = ..., cross_zone_ms: _Optional[float] = ..., zone_latencies: _Optional[_Iterable[_Union[ZoneLatency, _Mapping]]] = ..., admission: _Optional[str] = ..., weights: _Optional[_Mapping[str, float]] = ..., keep_share: _Optional[float] = ..., cached_token_fraction: _Optional[float] = ..., node_price_per_hour: _Optional[float] = ..., keep_at_home: bool = ...) -> None: ...

class ZoneLatency(_message.Message):
    __slots__ = ("zone", "other_zone", "ms")
    ZONE_FIELD_NUMBER: _ClassVar[int]
    OTHER_ZONE_FIELD_NUMBER: _ClassVar[int]
    MS_FIELD_NUMBER: _ClassVar[int]
    zone: str
    other_zone: str
    ms: float
    def __init__(self, zone: _Optional[str] = ..., other_zone: _Optional[str] = ..., ms: _Optional[float] = ...) -> None: ...

class Member(_message.Message):
    __slots__ = ("address", "leaving")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    address: str
    leaving: bool
    def __init__(self, address: _Optional[str] = ..., leaving: bool = ...) -> None: ...

class View(_message.Message):
    __slots__ = ("registry", "members", "members_revision")
    REGISTRY_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_REVISION_FIELD_NUMBER: _ClassVar[int]
    registry: Registry
    members: _containers.RepeatedCompositeFieldContainer[Member]
    members_revision: int
    def __init__(self, registry: _Optional[_Union[Registry, _Mapping]] = ..., members: _Optional[_Iterable[_Union[Member, _Mapping]]] = ..., members_revision: _Optional[int] = ...) -> None: ...
