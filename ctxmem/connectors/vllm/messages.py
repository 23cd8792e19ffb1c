"""What the scheduler and the workers tell each other, through vLLM."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from ctxmem.client.locations import Locations
from ctxmem.connectors.vllm.identity import Identity
from ctxmem.types.arguments import Keys
from ctxmem.types.identity import Identity as NamespaceIdentity


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    """Sent by each worker at start-up, since only it knows its layers, backends and layout."""

    identities: dict[int, Identity]  # by cache group
    portable: dict[int, list[NamespaceIdentity]] = field(default_factory=dict)


class WeightStatus(NamedTuple):
    checksum: str
    updated: bool  # by one of vLLM's methods, since the worker was last asked
    changed: bool  # since then
    original: bool  # they are those that it started with


class Adapter(NamedTuple):
    request: Any  # vLLM's LoRARequest
    contents: str


class Blocks(NamedTuple):
    group: int
    keys: Keys
    pages: list[int]
    locations: Locations | None = None  # where the scheduler's lookup says that they are, or go


class Load(NamedTuple):
    request_id: str
    adapter: Adapter | None
    blocks: list[Blocks]


class Save(NamedTuple):
    number: int
    adapter: Adapter | None
    blocks: Blocks
    parent: Keys | None
    salt: str | None
    session: str | None


@dataclass
class Step(KVConnectorMetadata):
    number: int
    loads: list[Load]
    saves: list[Save]
    abandoned_loads: list[str]  # requests whose loads must fail


@dataclass
class Report(KVConnectorWorkerMetadata):
    ended_saves: Counter[int] = field(default_factory=Counter)  # ranks finished, by save number
    failed_saves: set[int] = field(default_factory=set)
    failed_loads: dict[str, set[bytes]] = field(default_factory=dict)  # keys, by request
    updated_after: int = -1  # if the weights have been updated, the number of reviews before that

    def aggregate(self, other: "Report") -> "Report":
        self.ended_saves += other.ended_saves
        self.failed_saves |= other.failed_saves
        for request_id, keys in other.failed_loads.items():
            self.failed_loads.setdefault(request_id, set()).update(keys)
        self.updated_after = max(self.updated_after, other.updated_after)
        return self

    def __bool__(self) -> bool:
        return bool(self.ended_saves or self.failed_loads or self.updated_after >= 0)
