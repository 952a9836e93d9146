from kvatlas_proto.v1 import registry_pb2 as _registry_pb2
from kvatlas_proto.v1 import types_pb2 as _types_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SyncRequest(_message.Message):
    __slots__ = ("updates", "candidacies")
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    CANDIDACIES_FIELD_NUMBER: _ClassVar[int]
    updates: _containers.RepeatedCompositeFieldContainer[NodeUpdate]
    candidacies: Candidacies
    def __init__(self, updates: _Optional[_Iterable[_Union[NodeUpdate, _Mapping]]] = ..., candidacies: _Optional[_Union[Candidacies, _Mapping]] = ...) -> None: ...

class SyncResponse(_message.Message):
    __slots__ = ("replies", "view", "duties")
    REPLIES_FIELD_NUMBER: _ClassVar[int]
    VIEW_FIELD_NUMBER: _ClassVar[int]
    DUTIES_FIELD_NUMBER: _ClassVar[int]
    replies: _containers.RepeatedCompositeFieldContainer[NodeReply]
    view: _registry_pb2.View
    duties: Duties
    def __init__(self, replies: _Optional[_Iterable[_Union[NodeReply, _Mapping]]] = ..., view: _Optional[_Union[_registry_pb2.View, _Mapping]] = ..., duties: _Optional[_Union[Duties, _Mapping]] = ...) -> None: ...

class Candidacies(_message.Message):
    __slots__ = ("agent_id", "engines")
    class EnginesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Candidacy
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Candidacy, _Mapping]] = ...) -> None: ...
    AGENT_ID_FIELD_NUMBER: _ClassVar[int]
    ENGINES_FIELD_NUMBER: _ClassVar[int]
    agent_id: int
    engines: _containers.MessageMap[str, Candidacy]
    def __init__(self, agent_id: _Optional[int] = ..., engines: _Optional[_Mapping[str, Candidacy]] = ...) -> None: ...

class Candidacy(_message.Message):
    __slots__ = ("attached", "exact", "stale", "reporting")
    ATTACHED_FIELD_NUMBER: _ClassVar[int]
    EXACT_FIELD_NUMBER: _ClassVar[int]
    STALE_FIELD_NUMBER: _ClassVar[int]
    REPORTING_FIELD_NUMBER: _ClassVar[int]
    attached: bool
    exact: bool
    stale: bool
    reporting: bool
    def __init__(self, attached: bool = ..., exact: bool = ..., stale: bool = ..., reporting: bool = ...) -> None: ...

class Duties(_message.Message):
    __slots__ = ("report", "stand_by", "leave")
    REPORT_FIELD_NUMBER: _ClassVar[int]
    STAND_BY_FIELD_NUMBER: _ClassVar[int]
    LEAVE_FIELD_NUMBER: _ClassVar[int]
    report: _containers.RepeatedScalarFieldContainer[str]
    stand_by: _containers.RepeatedScalarFieldContainer[str]
    leave: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, report: _Optional[_Iterable[str]] = ..., stand_by: _Optional[_Iterable[str]] = ..., leave: _Optional[_Iterable[str]] = ...) -> None: ...

class NodeUpdate(_message.Message):
    __slots__ = ("node", "epoch", "hello", "delta", "snapshot", "heartbeat", "goodbye")
    NODE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    GOODBYE_FIELD_NUMBER: _ClassVar[int]
    node: str
    epoch: int
    hello: Hello
    delta: Delta
    snapshot: SnapshotChunk
    heartbeat: Heartbeat
    goodbye: Goodbye
    def __init__(self, node: _Optional[str] = ..., epoch: _Optional[int] = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., delta: _Optional[_Union[Delta, _Mapping]] = ..., snapshot: _Optional[_Union[SnapshotChunk, _Mapping]] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., goodbye: _Optional[_Union[Goodbye, _Mapping]] = ...) -> None: ...

class NodeReply(_message.Message):
    __slots__ = ("node", "epoch", "resume", "dispute", "refusal", "hint", "outcome", "draining")
    NODE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    DISPUTE_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    HINT_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    node: str
    epoch: int
    resume: Resume
    dispute: Dispute
    refusal: _types_pb2.Error
    hint: Hint
    outcome: Outcome
    draining: Draining
    def __init__(self, node: _Optional[str] = ..., epoch: _Optional[int] = ..., resume: _Optional[_Union[Resume, _Mapping]] = ..., dispute: _Optional[_Union[Dispute, _Mapping]] = ..., refusal: _Optional[_Union[_types_pb2.Error, _Mapping]] = ..., hint: _Optional[_Union[Hint, _Mapping]] = ..., outcome: _Optional[_Union[Outcome, _Mapping]] = ..., draining: _Optional[_Union[Draining, _Mapping]] = ...) -> None: ...

class Group(_message.Message):
    __slots__ = ("stride", "window")
    STRIDE_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    stride: int
    window: int
    def __init__(self, stride: _Optional[int] = ..., window: _Optional[int] = ...) -> None: ...

class NodeInfo(_message.Message):
    __slots__ = ("endpoint", "dp_rank", "role", "zone", "version", "adapters", "adapters_known", "groups", "slack_tokens", "applied", "stale_reason", "engine", "chunk_grains", "shared_store", "shared_store_ttl_s", "stopping")
    ENDPOINT_FIELD_NUMBER: _ClassVar[int]
    DP_RANK_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    ZONE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_KNOWN_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    SLACK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    APPLIED_FIELD_NUMBER: _ClassVar[int]
    STALE_REASON_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    CHUNK_GRAINS_FIELD_NUMBER: _ClassVar[int]
    SHARED_STORE_FIELD_NUMBER: _ClassVar[int]
    SHARED_STORE_TTL_S_FIELD_NUMBER: _ClassVar[int]
    STOPPING_FIELD_NUMBER: _ClassVar[int]
    endpoint: str
    dp_rank: int
    role: _types_pb2.Role
    zone: str
    version: str
    adapters: _containers.RepeatedScalarFieldContainer[str]
    adapters_known: bool
    groups: _containers.RepeatedCompositeFieldContainer[Group]
    slack_tokens: int
    applied: _types_pb2.Stamp
    stale_reason: str
    engine: _types_pb2.Engine
    chunk_grains: _containers.RepeatedScalarFieldContainer[int]
    shared_store: str
    shared_store_ttl_s: float
    stopping: bool
    def __init__(self, endpoint: _Optional[str] = ..., dp_rank: _Optional[int] = ..., role: _Optional[_Union[_types_pb2.Role, str]] = ..., zone: _Optional[str] = ..., version: _Optional[str] = ..., adapters: _Optional[_Iterable[str]] = ..., adapters_known: bool = ..., groups: _Optional[_Iterable[_Union[Group, _Mapping]]] = ..., slack_tokens: _Optional[int] = ..., applied: _Optional[_Union[_types_pb2.Stamp, _Mapping]] = ..., stale_reason: _Optional[str] = ..., engine: _Optional[_Union[_types_pb2.Engine, _Mapping]] = ..., chunk_grains: _Optional[_Iterable[int]] = ..., shared_store: _Optional[str] = ..., shared_store_ttl_s: _Optional[float] = ..., stopping: bool = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("model", "agent_id", "info", "sequence", "without_keys", "discovered", "address")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    AGENT_ID_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    WITHOUT_KEYS_FIELD_NUMBER: _ClassVar[int]
    DISCOVERED_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    model: str
    agent_id: int
    info: NodeInfo
    sequence: int
    without_keys: bool
    discovered: bool
    address: str
    def __init__(self, model: _Optional[str] = ..., agent_id: _Optional[int] = ..., info: _Optional[_Union[NodeInfo, _Mapping]] = ..., sequence: _Optional[int] = ..., without_keys: bool = ..., discovered: bool = ..., address: _Optional[str] = ...) -> None: ...

class KeyChange(_message.Message):
    __slots__ = ("tier", "group", "removed", "added")
    TIER_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    ADDED_FIELD_NUMBER: _ClassVar[int]
    tier: _types_pb2.Tier
    group: int
    removed: bytes
    added: bytes
    def __init__(self, tier: _Optional[_Union[_types_pb2.Tier, str]] = ..., group: _Optional[int] = ..., removed: _Optional[bytes] = ..., added: _Optional[bytes] = ...) -> None: ...

class Delta(_message.Message):
    __slots__ = ("sequence", "clear", "info", "changes", "engine_sequence")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    CLEAR_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    ENGINE_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    clear: bool
    info: NodeInfo
    changes: _containers.RepeatedCompositeFieldContainer[KeyChange]
    engine_sequence: int
    def __init__(self, sequence: _Optional[int] = ..., clear: bool = ..., info: _Optional[_Union[NodeInfo, _Mapping]] = ..., changes: _Optional[_Iterable[_Union[KeyChange, _Mapping]]] = ..., engine_sequence: _Optional[int] = ...) -> None: ...

class SnapshotChunk(_message.Message):
    __slots__ = ("sequence", "first", "last", "changes", "info", "engine_sequence")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    ENGINE_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    first: bool
    last: bool
    changes: _containers.RepeatedCompositeFieldContainer[KeyChange]
    info: NodeInfo
    engine_sequence: int
    def __init__(self, sequence: _Optional[int] = ..., first: bool = ..., last: bool = ..., changes: _Optional[_Iterable[_Union[KeyChange, _Mapping]]] = ..., info: _Optional[_Union[NodeInfo, _Mapping]] = ..., engine_sequence: _Optional[int] = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ("sequence", "digest", "load", "down_reason", "incomplete_reason", "orphan_blocks", "info", "wants_hints")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    DOWN_REASON_FIELD_NUMBER: _ClassVar[int]
    INCOMPLETE_REASON_FIELD_NUMBER: _ClassVar[int]
    ORPHAN_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    WANTS_HINTS_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    digest: int
    load: _types_pb2.Load
    down_reason: str
    incomplete_reason: str
    orphan_blocks: int
    info: NodeInfo
    wants_hints: bool
    def __init__(self, sequence: _Optional[int] = ..., digest: _Optional[int] = ..., load: _Optional[_Union[_types_pb2.Load, _Mapping]] = ..., down_reason: _Optional[str] = ..., incomplete_reason: _Optional[str] = ..., orphan_blocks: _Optional[int] = ..., info: _Optional[_Union[NodeInfo, _Mapping]] = ..., wants_hints: bool = ...) -> None: ...

class Goodbye(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Resume(_message.Message):
    __slots__ = ("sequence",)
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    def __init__(self, sequence: _Optional[int] = ...) -> None: ...

class Draining(_message.Message):
    __slots__ = ("bookings",)
    BOOKINGS_FIELD_NUMBER: _ClassVar[int]
    bookings: int
    def __init__(self, bookings: _Optional[int] = ...) -> None: ...

class Dispute(_message.Message):
    __slots__ = ("sequence", "keys", "slower_keys", "only_shared")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SLOWER_KEYS_FIELD_NUMBER: _ClassVar[int]
    ONLY_SHARED_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    keys: bytes
    slower_keys: bytes
    only_shared: bool
    def __init__(self, sequence: _Optional[int] = ..., keys: _Optional[bytes] = ..., slower_keys: _Optional[bytes] = ..., only_shared: bool = ...) -> None: ...

class Hint(_message.Message):
    __slots__ = ("booking_id", "keys", "tokens", "lora", "sequence")
    BOOKING_ID_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LORA_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    booking_id: str
    keys: bytes
    tokens: int
    lora: str
    sequence: int
    def __init__(self, booking_id: _Optional[str] = ..., keys: _Optional[bytes] = ..., tokens: _Optional[int] = ..., lora: _Optional[str] = ..., sequence: _Optional[int] = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("booking_id", "ran", "cached_tokens")
    BOOKING_ID_FIELD_NUMBER: _ClassVar[int]
    RAN_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    booking_id: str
    ran: bool
    cached_tokens: int
    def __init__(self, booking_id: _Optional[str] = ..., ran: bool = ..., cached_tokens: _Optional[int] = ...) -> None: ...
