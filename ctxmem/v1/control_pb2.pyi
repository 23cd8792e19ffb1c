from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class BlockGroup(_message.Message):
    __slots__ = ["blocks", "bytes", "dram_blocks", "flash_blocks", "identity", "object_blocks", "session"]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    DRAM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    FLASH_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    OBJECT_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    bytes: int
    dram_blocks: int
    flash_blocks: int
    identity: Identity
    object_blocks: int
    session: str
    def __init__(self, identity: _Optional[_Union[Identity, _Mapping]] = ..., session: _Optional[str] = ..., blocks: _Optional[int] = ..., bytes: _Optional[int] = ..., dram_blocks: _Optional[int] = ..., flash_blocks: _Optional[int] = ..., object_blocks: _Optional[int] = ...) -> None: ...

class DemoteRequest(_message.Message):
    __slots__ = ["session"]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    session: str
    def __init__(self, session: _Optional[str] = ...) -> None: ...

class DemoteResponse(_message.Message):
    __slots__ = ["blocks"]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    def __init__(self, blocks: _Optional[int] = ...) -> None: ...

class GetNodeInfoRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class GetStatusRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class HintRequest(_message.Message):
    __slots__ = ["reason", "session"]
    class Reason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = []
    PERSON: HintRequest.Reason
    REASON_FIELD_NUMBER: _ClassVar[int]
    REASON_UNSPECIFIED: HintRequest.Reason
    SESSION_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALL: HintRequest.Reason
    reason: HintRequest.Reason
    session: str
    def __init__(self, session: _Optional[str] = ..., reason: _Optional[_Union[HintRequest.Reason, str]] = ...) -> None: ...

class HintResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class Identity(_message.Message):
    __slots__ = ["block_bytes", "block_tokens", "dtype", "group", "layout", "model", "shard"]
    BLOCK_BYTES_FIELD_NUMBER: _ClassVar[int]
    BLOCK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    block_bytes: int
    block_tokens: int
    dtype: str
    group: str
    layout: str
    model: str
    shard: str
    def __init__(self, model: _Optional[str] = ..., dtype: _Optional[str] = ..., block_tokens: _Optional[int] = ..., block_bytes: _Optional[int] = ..., layout: _Optional[str] = ..., shard: _Optional[str] = ..., group: _Optional[str] = ...) -> None: ...

class ListBlocksRequest(_message.Message):
    __slots__ = ["selectors"]
    SELECTORS_FIELD_NUMBER: _ClassVar[int]
    selectors: _containers.RepeatedCompositeFieldContainer[Selector]
    def __init__(self, selectors: _Optional[_Iterable[_Union[Selector, _Mapping]]] = ...) -> None: ...

class ListBlocksResponse(_message.Message):
    __slots__ = ["groups", "total"]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    groups: _containers.RepeatedCompositeFieldContainer[BlockGroup]
    total: int
    def __init__(self, groups: _Optional[_Iterable[_Union[BlockGroup, _Mapping]]] = ..., total: _Optional[int] = ...) -> None: ...

class ListNamespacesRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class ListNamespacesResponse(_message.Message):
    __slots__ = ["namespaces", "total"]
    NAMESPACES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    namespaces: _containers.RepeatedCompositeFieldContainer[NamespaceUsage]
    total: int
    def __init__(self, namespaces: _Optional[_Iterable[_Union[NamespaceUsage, _Mapping]]] = ..., total: _Optional[int] = ...) -> None: ...

class LocateRequest(_message.Message):
    __slots__ = ["keys", "selector"]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SELECTOR_FIELD_NUMBER: _ClassVar[int]
    keys: bytes
    selector: Selector
    def __init__(self, selector: _Optional[_Union[Selector, _Mapping]] = ..., keys: _Optional[bytes] = ...) -> None: ...

class LocateResponse(_message.Message):
    __slots__ = ["places"]
    PLACES_FIELD_NUMBER: _ClassVar[int]
    places: _containers.RepeatedCompositeFieldContainer[Place]
    def __init__(self, places: _Optional[_Iterable[_Union[Place, _Mapping]]] = ...) -> None: ...

class LookupRequest(_message.Message):
    __slots__ = ["identity", "keys"]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    identity: Identity
    keys: bytes
    def __init__(self, identity: _Optional[_Union[Identity, _Mapping]] = ..., keys: _Optional[bytes] = ...) -> None: ...

class LookupResponse(_message.Message):
    __slots__ = ["blocks"]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    def __init__(self, blocks: _Optional[int] = ...) -> None: ...

class NamespaceUsage(_message.Message):
    __slots__ = ["blocks", "bytes", "identity"]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    bytes: int
    identity: Identity
    def __init__(self, identity: _Optional[_Union[Identity, _Mapping]] = ..., blocks: _Optional[int] = ..., bytes: _Optional[int] = ...) -> None: ...

class NodeInfo(_message.Message):
    __slots__ = ["control_port", "host", "metrics_port", "newest_protocol", "oldest_protocol", "port", "rdma", "version"]
    CONTROL_PORT_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    METRICS_PORT_FIELD_NUMBER: _ClassVar[int]
    NEWEST_PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    OLDEST_PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    RDMA_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    control_port: int
    host: str
    metrics_port: int
    newest_protocol: int
    oldest_protocol: int
    port: int
    rdma: str
    version: str
    def __init__(self, version: _Optional[str] = ..., host: _Optional[str] = ..., port: _Optional[int] = ..., control_port: _Optional[int] = ..., metrics_port: _Optional[int] = ..., oldest_protocol: _Optional[int] = ..., newest_protocol: _Optional[int] = ..., rdma: _Optional[str] = ...) -> None: ...

class NodeStatus(_message.Message):
    __slots__ = ["counters", "flash_dwpd", "info", "tiers"]
    class CountersEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class TiersEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: TierUsage
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[TierUsage, _Mapping]] = ...) -> None: ...
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    FLASH_DWPD_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    counters: _containers.ScalarMap[str, int]
    flash_dwpd: float
    info: NodeInfo
    tiers: _containers.MessageMap[str, TierUsage]
    def __init__(self, info: _Optional[_Union[NodeInfo, _Mapping]] = ..., tiers: _Optional[_Mapping[str, TierUsage]] = ..., counters: _Optional[_Mapping[str, int]] = ..., flash_dwpd: _Optional[float] = ...) -> None: ...

class PinRequest(_message.Message):
    __slots__ = ["seconds", "session"]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    seconds: float
    session: str
    def __init__(self, session: _Optional[str] = ..., seconds: _Optional[float] = ...) -> None: ...

class PinResponse(_message.Message):
    __slots__ = ["blocks", "pinned"]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    pinned: bool
    def __init__(self, pinned: bool = ..., blocks: _Optional[int] = ...) -> None: ...

class Place(_message.Message):
    __slots__ = ["blocks", "identity", "key", "segment", "session", "tier", "volume"]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    VOLUME_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    identity: Identity
    key: bytes
    segment: str
    session: str
    tier: str
    volume: str
    def __init__(self, tier: _Optional[str] = ..., volume: _Optional[str] = ..., blocks: _Optional[int] = ..., key: _Optional[bytes] = ..., identity: _Optional[_Union[Identity, _Mapping]] = ..., session: _Optional[str] = ..., segment: _Optional[str] = ...) -> None: ...

class PrefetchRequest(_message.Message):
    __slots__ = ["identity", "keys", "session"]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    identity: Identity
    keys: bytes
    session: str
    def __init__(self, session: _Optional[str] = ..., identity: _Optional[_Union[Identity, _Mapping]] = ..., keys: _Optional[bytes] = ...) -> None: ...

class PrefetchResponse(_message.Message):
    __slots__ = ["blocks"]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    def __init__(self, blocks: _Optional[int] = ...) -> None: ...

class PurgeRequest(_message.Message):
    __slots__ = ["selector", "wait_seconds"]
    SELECTOR_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    selector: Selector
    wait_seconds: int
    def __init__(self, selector: _Optional[_Union[Selector, _Mapping]] = ..., wait_seconds: _Optional[int] = ...) -> None: ...

class PurgeResponse(_message.Message):
    __slots__ = ["blocks", "failures"]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    failures: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, blocks: _Optional[int] = ..., failures: _Optional[_Iterable[str]] = ...) -> None: ...

class ReleaseRequest(_message.Message):
    __slots__ = ["session"]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    session: str
    def __init__(self, session: _Optional[str] = ...) -> None: ...

class ReleaseResponse(_message.Message):
    __slots__ = ["blocks"]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    def __init__(self, blocks: _Optional[int] = ...) -> None: ...

class Selector(_message.Message):
    __slots__ = ["model", "salt", "session", "tenant"]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SALT_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    model: str
    salt: str
    session: str
    tenant: str
    def __init__(self, session: _Optional[str] = ..., salt: _Optional[str] = ..., model: _Optional[str] = ..., tenant: _Optional[str] = ...) -> None: ...

class TierUsage(_message.Message):
    __slots__ = ["blocks", "bytes", "capacity_bytes", "stored_bytes"]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    STORED_BYTES_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    bytes: int
    capacity_bytes: int
    stored_bytes: int
    def __init__(self, blocks: _Optional[int] = ..., bytes: _Optional[int] = ..., stored_bytes: _Optional[int] = ..., capacity_bytes: _Optional[int] = ...) -> None: ...
