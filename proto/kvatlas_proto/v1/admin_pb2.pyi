from kvatlas_proto.v1 import registry_pb2 as _registry_pb2
from kvatlas_proto.v1 import router_pb2 as _router_pb2
from kvatlas_proto.v1 import types_pb2 as _types_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ChangeResponse(_message.Message):
    __slots__ = ("stamp", "nodes", "unacknowledged")
    STAMP_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    UNACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    stamp: _types_pb2.Stamp
    nodes: _containers.RepeatedScalarFieldContainer[str]
    unacknowledged: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, stamp: _Optional[_Union[_types_pb2.Stamp, _Mapping]] = ..., nodes: _Optional[_Iterable[str]] = ..., unacknowledged: _Optional[_Iterable[str]] = ...) -> None: ...

class ForgetPoolRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class ListVersionsRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class Version(_message.Message):
    __slots__ = ("model", "version", "serving", "invalidated", "nodes", "blocks", "share")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SERVING_FIELD_NUMBER: _ClassVar[int]
    INVALIDATED_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    model: str
    version: str
    serving: bool
    invalidated: bool
    nodes: _containers.RepeatedScalarFieldContainer[str]
    blocks: int
    share: float
    def __init__(self, model: _Optional[str] = ..., version: _Optional[str] = ..., serving: bool = ..., invalidated: bool = ..., nodes: _Optional[_Iterable[str]] = ..., blocks: _Optional[int] = ..., share: _Optional[float] = ...) -> None: ...

class ListVersionsResponse(_message.Message):
    __slots__ = ("versions",)
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    versions: _containers.RepeatedCompositeFieldContainer[Version]
    def __init__(self, versions: _Optional[_Iterable[_Union[Version, _Mapping]]] = ...) -> None: ...

class MoveVersionRequest(_message.Message):
    __slots__ = ("model", "version", "nodes", "flushed")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    FLUSHED_FIELD_NUMBER: _ClassVar[int]
    model: str
    version: str
    nodes: _containers.RepeatedScalarFieldContainer[str]
    flushed: bool
    def __init__(self, model: _Optional[str] = ..., version: _Optional[str] = ..., nodes: _Optional[_Iterable[str]] = ..., flushed: bool = ...) -> None: ...

class ServeVersionsRequest(_message.Message):
    __slots__ = ("model", "versions", "shares")
    class SharesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    model: str
    versions: _containers.RepeatedScalarFieldContainer[str]
    shares: _containers.ScalarMap[str, float]
    def __init__(self, model: _Optional[str] = ..., versions: _Optional[_Iterable[str]] = ..., shares: _Optional[_Mapping[str, float]] = ...) -> None: ...

class InvalidateRequest(_message.Message):
    __slots__ = ("model", "version", "adapter")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    model: str
    version: str
    adapter: str
    def __init__(self, model: _Optional[str] = ..., version: _Optional[str] = ..., adapter: _Optional[str] = ...) -> None: ...

class NodeRequest(_message.Message):
    __slots__ = ("node", "model")
    NODE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    node: str
    model: str
    def __init__(self, node: _Optional[str] = ..., model: _Optional[str] = ...) -> None: ...

class GetPoolSettingsRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class ConfigurePoolRequest(_message.Message):
    __slots__ = ("model", "settings", "restore_defaults")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    RESTORE_DEFAULTS_FIELD_NUMBER: _ClassVar[int]
    model: str
    settings: _registry_pb2.PoolSettings
    restore_defaults: bool
    def __init__(self, model: _Optional[str] = ..., settings: _Optional[_Union[_registry_pb2.PoolSettings, _Mapping]] = ..., restore_defaults: bool = ...) -> None: ...

class ConfigureTenantRequest(_message.Message):
    __slots__ = ("tenant", "settings", "replaces_models", "restore_defaults")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    REPLACES_MODELS_FIELD_NUMBER: _ClassVar[int]
    RESTORE_DEFAULTS_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    settings: _registry_pb2.TenantSettings
    replaces_models: bool
    restore_defaults: bool
    def __init__(self, tenant: _Optional[str] = ..., settings: _Optional[_Union[_registry_pb2.TenantSettings, _Mapping]] = ..., replaces_models: bool = ..., restore_defaults: bool = ...) -> None: ...

class FleetConfig(_message.Message):
    __slots__ = ("pools", "tenants")
    class PoolsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: PoolConfig
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[PoolConfig, _Mapping]] = ...) -> None: ...
    class TenantsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _registry_pb2.TenantSettings
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_registry_pb2.TenantSettings, _Mapping]] = ...) -> None: ...
    POOLS_FIELD_NUMBER: _ClassVar[int]
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    pools: _containers.MessageMap[str, PoolConfig]
    tenants: _containers.MessageMap[str, _registry_pb2.TenantSettings]
    def __init__(self, pools: _Optional[_Mapping[str, PoolConfig]] = ..., tenants: _Optional[_Mapping[str, _registry_pb2.TenantSettings]] = ...) -> None: ...

class PoolConfig(_message.Message):
    __slots__ = ("settings", "serving_versions", "version_shares", "invalidated_versions", "drained_nodes")
    class VersionSharesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    SERVING_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    VERSION_SHARES_FIELD_NUMBER: _ClassVar[int]
    INVALIDATED_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    DRAINED_NODES_FIELD_NUMBER: _ClassVar[int]
    settings: _registry_pb2.PoolSettings
    serving_versions: _containers.RepeatedScalarFieldContainer[str]
    version_shares: _containers.ScalarMap[str, float]
    invalidated_versions: _containers.RepeatedScalarFieldContainer[str]
    drained_nodes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, settings: _Optional[_Union[_registry_pb2.PoolSettings, _Mapping]] = ..., serving_versions: _Optional[_Iterable[str]] = ..., version_shares: _Optional[_Mapping[str, float]] = ..., invalidated_versions: _Optional[_Iterable[str]] = ..., drained_nodes: _Optional[_Iterable[str]] = ...) -> None: ...

class ExportConfigRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ApplyConfigRequest(_message.Message):
    __slots__ = ("config", "pools_with_drains", "dry_run")
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    POOLS_WITH_DRAINS_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    config: FleetConfig
    pools_with_drains: _containers.RepeatedScalarFieldContainer[str]
    dry_run: bool
    def __init__(self, config: _Optional[_Union[FleetConfig, _Mapping]] = ..., pools_with_drains: _Optional[_Iterable[str]] = ..., dry_run: bool = ...) -> None: ...

class ApplyConfigResponse(_message.Message):
    __slots__ = ("before", "after", "change")
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    CHANGE_FIELD_NUMBER: _ClassVar[int]
    before: FleetConfig
    after: FleetConfig
    change: ChangeResponse
    def __init__(self, before: _Optional[_Union[FleetConfig, _Mapping]] = ..., after: _Optional[_Union[FleetConfig, _Mapping]] = ..., change: _Optional[_Union[ChangeResponse, _Mapping]] = ...) -> None: ...

class Candidate(_message.Message):
    __slots__ = ("target", "overlap", "excluded")
    TARGET_FIELD_NUMBER: _ClassVar[int]
    OVERLAP_FIELD_NUMBER: _ClassVar[int]
    EXCLUDED_FIELD_NUMBER: _ClassVar[int]
    target: _router_pb2.Target
    overlap: _router_pb2.NodeOverlap
    excluded: str
    def __init__(self, target: _Optional[_Union[_router_pb2.Target, _Mapping]] = ..., overlap: _Optional[_Union[_router_pb2.NodeOverlap, _Mapping]] = ..., excluded: _Optional[str] = ...) -> None: ...

class ExplainResponse(_message.Message):
    __slots__ = ("winner", "reason", "candidates", "prompt_tokens", "partial")
    WINNER_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    CANDIDATES_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    winner: str
    reason: str
    candidates: _containers.RepeatedCompositeFieldContainer[Candidate]
    prompt_tokens: int
    partial: bool
    def __init__(self, winner: _Optional[str] = ..., reason: _Optional[str] = ..., candidates: _Optional[_Iterable[_Union[Candidate, _Mapping]]] = ..., prompt_tokens: _Optional[int] = ..., partial: bool = ...) -> None: ...

class RankRequest(_message.Message):
    __slots__ = ("model", "limit")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    model: str
    limit: int
    def __init__(self, model: _Optional[str] = ..., limit: _Optional[int] = ...) -> None: ...

class PrefixValue(_message.Message):
    __slots__ = ("key", "tokens", "hits", "age_s", "idle_s", "holders", "saved_tokens_per_s")
    KEY_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    HITS_FIELD_NUMBER: _ClassVar[int]
    AGE_S_FIELD_NUMBER: _ClassVar[int]
    IDLE_S_FIELD_NUMBER: _ClassVar[int]
    HOLDERS_FIELD_NUMBER: _ClassVar[int]
    SAVED_TOKENS_PER_S_FIELD_NUMBER: _ClassVar[int]
    key: int
    tokens: int
    hits: int
    age_s: float
    idle_s: float
    holders: _containers.RepeatedScalarFieldContainer[str]
    saved_tokens_per_s: float
    def __init__(self, key: _Optional[int] = ..., tokens: _Optional[int] = ..., hits: _Optional[int] = ..., age_s: _Optional[float] = ..., idle_s: _Optional[float] = ..., holders: _Optional[_Iterable[str]] = ..., saved_tokens_per_s: _Optional[float] = ...) -> None: ...

class NodeValue(_message.Message):
    __slots__ = ("node", "lost_tokens_per_s")
    NODE_FIELD_NUMBER: _ClassVar[int]
    LOST_TOKENS_PER_S_FIELD_NUMBER: _ClassVar[int]
    node: str
    lost_tokens_per_s: float
    def __init__(self, node: _Optional[str] = ..., lost_tokens_per_s: _Optional[float] = ...) -> None: ...

class RankResponse(_message.Message):
    __slots__ = ("prefixes", "nodes")
    PREFIXES_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    prefixes: _containers.RepeatedCompositeFieldContainer[PrefixValue]
    nodes: _containers.RepeatedCompositeFieldContainer[NodeValue]
    def __init__(self, prefixes: _Optional[_Iterable[_Union[PrefixValue, _Mapping]]] = ..., nodes: _Optional[_Iterable[_Union[NodeValue, _Mapping]]] = ...) -> None: ...
