from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class BlockGroup(_message.Message):
    __slots__ = ["blocks", "bytes", "dram_blocks", "flash_blocks", "identity", "node", "object_blocks", "page_token", "peer_blocks", "session", "tenant"]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    DRAM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    FLASH_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    OBJECT_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    PEER_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    bytes: int
    dram_blocks: int
    flash_blocks: int
    identity: Identity
    node: str
    object_blocks: int
    page_token: str
    peer_blocks: int
    session: str
    tenant: str
    def __init__(self, identity: _Optional[_Union[Identity, _Mapping]] = ..., session: _Optional[str] = ..., blocks: _Optional[int] = ..., bytes: _Optional[int] = ..., dram_blocks: _Optional[int] = ..., flash_blocks: _Optional[int] = ..., object_blocks: _Optional[int] = ..., peer_blocks: _Optional[int] = ..., node: _Optional[str] = ..., tenant: _Optional[str] = ..., page_token: _Optional[str] = ...) -> None: ...

class ClusterStatus(_message.Message):
    __slots__ = ["missed", "nodes"]
    MISSED_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    missed: _containers.RepeatedCompositeFieldContainer[Missed]
    nodes: _containers.RepeatedCompositeFieldContainer[NodeStatus]
    def __init__(self, nodes: _Optional[_Iterable[_Union[NodeStatus, _Mapping]]] = ..., missed: _Optional[_Iterable[_Union[Missed, _Mapping]]] = ...) -> None: ...

class Counters(_message.Message):
    __slots__ = ["values"]
    class ValuesEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.ScalarMap[str, int]
    def __init__(self, values: _Optional[_Mapping[str, int]] = ...) -> None: ...

class DemoteRequest(_message.Message):
    __slots__ = ["session"]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    session: str
    def __init__(self, session: _Optional[str] = ...) -> None: ...

class DemoteResponse(_message.Message):
    __slots__ = ["blocks", "missed"]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    MISSED_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    missed: _containers.RepeatedCompositeFieldContainer[Missed]
    def __init__(self, blocks: _Optional[int] = ..., missed: _Optional[_Iterable[_Union[Missed, _Mapping]]] = ...) -> None: ...

class DiagnoseRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class DiagnoseResponse(_message.Message):
    __slots__ = ["findings", "missed"]
    FINDINGS_FIELD_NUMBER: _ClassVar[int]
    MISSED_FIELD_NUMBER: _ClassVar[int]
    findings: _containers.RepeatedCompositeFieldContainer[Finding]
    missed: _containers.RepeatedCompositeFieldContainer[Missed]
    def __init__(self, findings: _Optional[_Iterable[_Union[Finding, _Mapping]]] = ..., missed: _Optional[_Iterable[_Union[Missed, _Mapping]]] = ...) -> None: ...

class DrainRequest(_message.Message):
    __slots__ = ["action", "to"]
    class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = []
    ACTION_FIELD_NUMBER: _ClassVar[int]
    CANCEL: DrainRequest.Action
    REPORT: DrainRequest.Action
    START: DrainRequest.Action
    TO_FIELD_NUMBER: _ClassVar[int]
    action: DrainRequest.Action
    to: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, action: _Optional[_Union[DrainRequest.Action, str]] = ..., to: _Optional[_Iterable[str]] = ...) -> None: ...

class DrainResponse(_message.Message):
    __slots__ = ["blocks", "bytes", "chains", "chains_done", "note", "state"]
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = []
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    CHAINS_DONE_FIELD_NUMBER: _ClassVar[int]
    CHAINS_FIELD_NUMBER: _ClassVar[int]
    COPIED: DrainResponse.State
    DRAINING: DrainResponse.State
    EMPTY: DrainResponse.State
    INCOMPLETE: DrainResponse.State
    NOTE_FIELD_NUMBER: _ClassVar[int]
    SERVING: DrainResponse.State
    STATE_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    bytes: int
    chains: int
    chains_done: int
    note: str
    state: DrainResponse.State
    def __init__(self, state: _Optional[_Union[DrainResponse.State, str]] = ..., blocks: _Optional[int] = ..., bytes: _Optional[int] = ..., chains: _Optional[int] = ..., chains_done: _Optional[int] = ..., note: _Optional[str] = ...) -> None: ...

class FindPrefixRequest(_message.Message):
    __slots__ = ["keys", "model", "prefetch", "salt", "token_ids"]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    PREFETCH_FIELD_NUMBER: _ClassVar[int]
    SALT_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    keys: bytes
    model: str
    prefetch: bool
    salt: str
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, model: _Optional[str] = ..., token_ids: _Optional[_Iterable[int]] = ..., salt: _Optional[str] = ..., keys: _Optional[bytes] = ..., prefetch: bool = ...) -> None: ...

class FindPrefixResponse(_message.Message):
    __slots__ = ["holders", "tokens"]
    class Holder(_message.Message):
        __slots__ = ["node", "tokens"]
        class TokensEntry(_message.Message):
            __slots__ = ["key", "value"]
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: int
            def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
        NODE_FIELD_NUMBER: _ClassVar[int]
        TOKENS_FIELD_NUMBER: _ClassVar[int]
        node: str
        tokens: _containers.ScalarMap[str, int]
        def __init__(self, node: _Optional[str] = ..., tokens: _Optional[_Mapping[str, int]] = ...) -> None: ...
    HOLDERS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    holders: _containers.RepeatedCompositeFieldContainer[FindPrefixResponse.Holder]
    tokens: int
    def __init__(self, tokens: _Optional[int] = ..., holders: _Optional[_Iterable[_Union[FindPrefixResponse.Holder, _Mapping]]] = ...) -> None: ...

class Finding(_message.Message):
    __slots__ = ["check", "detail", "node", "remedy", "verdict"]
    class Verdict(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = []
    CHECK_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    FAILED: Finding.Verdict
    NODE_FIELD_NUMBER: _ClassVar[int]
    OK: Finding.Verdict
    REMEDY_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    WARNING: Finding.Verdict
    check: str
    detail: str
    node: str
    remedy: str
    verdict: Finding.Verdict
    def __init__(self, verdict: _Optional[_Union[Finding.Verdict, str]] = ..., check: _Optional[str] = ..., detail: _Optional[str] = ..., remedy: _Optional[str] = ..., node: _Optional[str] = ...) -> None: ...

class ForgetRequest(_message.Message):
    __slots__ = ["node"]
    NODE_FIELD_NUMBER: _ClassVar[int]
    node: str
    def __init__(self, node: _Optional[str] = ...) -> None: ...

class ForgetResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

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
    __slots__ = ["missed"]
    MISSED_FIELD_NUMBER: _ClassVar[int]
    missed: _containers.RepeatedCompositeFieldContainer[Missed]
    def __init__(self, missed: _Optional[_Iterable[_Union[Missed, _Mapping]]] = ...) -> None: ...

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
    __slots__ = ["page_token", "selectors"]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    SELECTORS_FIELD_NUMBER: _ClassVar[int]
    page_token: str
    selectors: _containers.RepeatedCompositeFieldContainer[Selector]
    def __init__(self, selectors: _Optional[_Iterable[_Union[Selector, _Mapping]]] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListBlocksResponse(_message.Message):
    __slots__ = ["groups", "missed", "total"]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    MISSED_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    groups: _containers.RepeatedCompositeFieldContainer[BlockGroup]
    missed: _containers.RepeatedCompositeFieldContainer[Missed]
    total: int
    def __init__(self, groups: _Optional[_Iterable[_Union[BlockGroup, _Mapping]]] = ..., total: _Optional[int] = ..., missed: _Optional[_Iterable[_Union[Missed, _Mapping]]] = ...) -> None: ...

class ListNamespacesRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class ListNamespacesResponse(_message.Message):
    __slots__ = ["missed", "namespaces", "total"]
    MISSED_FIELD_NUMBER: _ClassVar[int]
    NAMESPACES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    missed: _containers.RepeatedCompositeFieldContainer[Missed]
    namespaces: _containers.RepeatedCompositeFieldContainer[NamespaceUsage]
    total: int
    def __init__(self, namespaces: _Optional[_Iterable[_Union[NamespaceUsage, _Mapping]]] = ..., total: _Optional[int] = ..., missed: _Optional[_Iterable[_Union[Missed, _Mapping]]] = ...) -> None: ...

class ListTurnsRequest(_message.Message):
    __slots__ = ["ends", "session", "tenant"]
    ENDS_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    ends: _containers.RepeatedScalarFieldContainer[int]
    session: str
    tenant: str
    def __init__(self, session: _Optional[str] = ..., ends: _Optional[_Iterable[int]] = ..., tenant: _Optional[str] = ...) -> None: ...

class ListTurnsResponse(_message.Message):
    __slots__ = ["missed", "turns"]
    MISSED_FIELD_NUMBER: _ClassVar[int]
    TURNS_FIELD_NUMBER: _ClassVar[int]
    missed: _containers.RepeatedCompositeFieldContainer[Missed]
    turns: _containers.RepeatedCompositeFieldContainer[Turn]
    def __init__(self, turns: _Optional[_Iterable[_Union[Turn, _Mapping]]] = ..., missed: _Optional[_Iterable[_Union[Missed, _Mapping]]] = ...) -> None: ...

class LocateRequest(_message.Message):
    __slots__ = ["keys", "selector", "tenant"]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SELECTOR_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    keys: bytes
    selector: Selector
    tenant: str
    def __init__(self, selector: _Optional[_Union[Selector, _Mapping]] = ..., keys: _Optional[bytes] = ..., tenant: _Optional[str] = ...) -> None: ...

class LocateResponse(_message.Message):
    __slots__ = ["missed", "places"]
    MISSED_FIELD_NUMBER: _ClassVar[int]
    PLACES_FIELD_NUMBER: _ClassVar[int]
    missed: _containers.RepeatedCompositeFieldContainer[Missed]
    places: _containers.RepeatedCompositeFieldContainer[Place]
    def __init__(self, places: _Optional[_Iterable[_Union[Place, _Mapping]]] = ..., missed: _Optional[_Iterable[_Union[Missed, _Mapping]]] = ...) -> None: ...

class LookupRequest(_message.Message):
    __slots__ = ["identity", "keys"]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    identity: Identity
    keys: bytes
    def __init__(self, identity: _Optional[_Union[Identity, _Mapping]] = ..., keys: _Optional[bytes] = ...) -> None: ...

class LookupResponse(_message.Message):
    __slots__ = ["blocks", "missed", "present"]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    MISSED_FIELD_NUMBER: _ClassVar[int]
    PRESENT_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    missed: _containers.RepeatedCompositeFieldContainer[Missed]
    present: bytes
    def __init__(self, blocks: _Optional[int] = ..., missed: _Optional[_Iterable[_Union[Missed, _Mapping]]] = ..., present: _Optional[bytes] = ...) -> None: ...

class Missed(_message.Message):
    __slots__ = ["cause", "node"]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    cause: str
    node: str
    def __init__(self, node: _Optional[str] = ..., cause: _Optional[str] = ...) -> None: ...

class NamespaceUsage(_message.Message):
    __slots__ = ["asked_blocks", "asked_unix_ms", "blocks", "bytes", "found_blocks", "identity", "node", "tenant"]
    ASKED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    ASKED_UNIX_MS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    FOUND_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    asked_blocks: int
    asked_unix_ms: int
    blocks: int
    bytes: int
    found_blocks: int
    identity: Identity
    node: str
    tenant: str
    def __init__(self, identity: _Optional[_Union[Identity, _Mapping]] = ..., blocks: _Optional[int] = ..., bytes: _Optional[int] = ..., node: _Optional[str] = ..., tenant: _Optional[str] = ..., asked_blocks: _Optional[int] = ..., found_blocks: _Optional[int] = ..., asked_unix_ms: _Optional[int] = ...) -> None: ...

class NodeInfo(_message.Message):
    __slots__ = ["control_port", "host", "metrics_port", "name", "newest_protocol", "oldest_protocol", "port", "rdma", "tls", "version"]
    CONTROL_PORT_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    METRICS_PORT_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    NEWEST_PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    OLDEST_PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    RDMA_FIELD_NUMBER: _ClassVar[int]
    TLS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    control_port: int
    host: str
    metrics_port: int
    name: str
    newest_protocol: int
    oldest_protocol: int
    port: int
    rdma: str
    tls: bool
    version: str
    def __init__(self, version: _Optional[str] = ..., host: _Optional[str] = ..., port: _Optional[int] = ..., control_port: _Optional[int] = ..., metrics_port: _Optional[int] = ..., oldest_protocol: _Optional[int] = ..., newest_protocol: _Optional[int] = ..., rdma: _Optional[str] = ..., name: _Optional[str] = ..., tls: bool = ...) -> None: ...

class NodeStatus(_message.Message):
    __slots__ = ["counters", "demote_to", "flash_dwpd", "info", "state", "tenants", "tiers"]
    class CountersEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class TenantsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Counters
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Counters, _Mapping]] = ...) -> None: ...
    class TiersEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: TierUsage
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[TierUsage, _Mapping]] = ...) -> None: ...
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    DEMOTE_TO_FIELD_NUMBER: _ClassVar[int]
    FLASH_DWPD_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    counters: _containers.ScalarMap[str, int]
    demote_to: str
    flash_dwpd: float
    info: NodeInfo
    state: DrainResponse.State
    tenants: _containers.MessageMap[str, Counters]
    tiers: _containers.MessageMap[str, TierUsage]
    def __init__(self, info: _Optional[_Union[NodeInfo, _Mapping]] = ..., tiers: _Optional[_Mapping[str, TierUsage]] = ..., counters: _Optional[_Mapping[str, int]] = ..., flash_dwpd: _Optional[float] = ..., tenants: _Optional[_Mapping[str, Counters]] = ..., state: _Optional[_Union[DrainResponse.State, str]] = ..., demote_to: _Optional[str] = ...) -> None: ...

class PinRequest(_message.Message):
    __slots__ = ["seconds", "session"]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    seconds: float
    session: str
    def __init__(self, session: _Optional[str] = ..., seconds: _Optional[float] = ...) -> None: ...

class PinResponse(_message.Message):
    __slots__ = ["blocks", "missed", "pinned"]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    MISSED_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    missed: _containers.RepeatedCompositeFieldContainer[Missed]
    pinned: bool
    def __init__(self, pinned: bool = ..., blocks: _Optional[int] = ..., missed: _Optional[_Iterable[_Union[Missed, _Mapping]]] = ...) -> None: ...

class Place(_message.Message):
    __slots__ = ["blocks", "identity", "key", "node", "segment", "session", "tenant", "tier", "volume"]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    VOLUME_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    identity: Identity
    key: bytes
    node: str
    segment: str
    session: str
    tenant: str
    tier: str
    volume: str
    def __init__(self, tier: _Optional[str] = ..., volume: _Optional[str] = ..., blocks: _Optional[int] = ..., key: _Optional[bytes] = ..., identity: _Optional[_Union[Identity, _Mapping]] = ..., session: _Optional[str] = ..., segment: _Optional[str] = ..., node: _Optional[str] = ..., tenant: _Optional[str] = ...) -> None: ...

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
    __slots__ = ["blocks", "missed"]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    MISSED_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    missed: _containers.RepeatedCompositeFieldContainer[Missed]
    def __init__(self, blocks: _Optional[int] = ..., missed: _Optional[_Iterable[_Union[Missed, _Mapping]]] = ...) -> None: ...

class PurgeRequest(_message.Message):
    __slots__ = ["id", "selector", "tenant", "wait_seconds"]
    ID_FIELD_NUMBER: _ClassVar[int]
    SELECTOR_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    id: str
    selector: Selector
    tenant: str
    wait_seconds: int
    def __init__(self, selector: _Optional[_Union[Selector, _Mapping]] = ..., wait_seconds: _Optional[int] = ..., tenant: _Optional[str] = ..., id: _Optional[str] = ...) -> None: ...

class PurgeResponse(_message.Message):
    __slots__ = ["blocks", "failures", "missed", "moving", "recorded"]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    MISSED_FIELD_NUMBER: _ClassVar[int]
    MOVING_FIELD_NUMBER: _ClassVar[int]
    RECORDED_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    failures: _containers.RepeatedScalarFieldContainer[str]
    missed: _containers.RepeatedCompositeFieldContainer[Missed]
    moving: bool
    recorded: bool
    def __init__(self, blocks: _Optional[int] = ..., failures: _Optional[_Iterable[str]] = ..., moving: bool = ..., missed: _Optional[_Iterable[_Union[Missed, _Mapping]]] = ..., recorded: bool = ...) -> None: ...

class ReleaseRequest(_message.Message):
    __slots__ = ["session"]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    session: str
    def __init__(self, session: _Optional[str] = ...) -> None: ...

class ReleaseResponse(_message.Message):
    __slots__ = ["blocks", "missed"]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    MISSED_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    missed: _containers.RepeatedCompositeFieldContainer[Missed]
    def __init__(self, blocks: _Optional[int] = ..., missed: _Optional[_Iterable[_Union[Missed, _Mapping]]] = ...) -> None: ...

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

class Turn(_message.Message):
    __slots__ = ["asked_blocks", "end", "first_block", "found_blocks", "identity", "late_blocks", "lost_blocks", "node", "reason", "unix_ms"]
    ASKED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    FIRST_BLOCK_FIELD_NUMBER: _ClassVar[int]
    FOUND_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    LATE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    LOST_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    UNIX_MS_FIELD_NUMBER: _ClassVar[int]
    asked_blocks: int
    end: int
    first_block: int
    found_blocks: int
    identity: Identity
    late_blocks: int
    lost_blocks: int
    node: str
    reason: str
    unix_ms: int
    def __init__(self, unix_ms: _Optional[int] = ..., identity: _Optional[_Union[Identity, _Mapping]] = ..., end: _Optional[int] = ..., asked_blocks: _Optional[int] = ..., found_blocks: _Optional[int] = ..., reason: _Optional[str] = ..., late_blocks: _Optional[int] = ..., lost_blocks: _Optional[int] = ..., node: _Optional[str] = ..., first_block: _Optional[int] = ...) -> None: ...
