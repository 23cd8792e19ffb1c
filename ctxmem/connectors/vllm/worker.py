"""The worker's half of the direct connector: it moves blocks between vLLM's pages and the node."""

import itertools
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorTransferResults,
)

from ctxmem.client import locations
from ctxmem.client.gpu.driver import whole_storage
from ctxmem.connectors.meter import Meter
from ctxmem.connectors.vllm.groups import Kind
from ctxmem.connectors.vllm.identity import Engine
from ctxmem.connectors.vllm.messages import Adapter, Blocks, Handshake, Load, Report, Save, Step
from ctxmem.connectors.vllm.options import Options
from ctxmem.connectors.vllm.portable import PortableShard
from ctxmem.connectors.vllm.shard import Shard, group_tensors
from ctxmem.connectors.vllm.steps import Steps
from ctxmem.connectors.vllm.transfers import Transfer
from ctxmem.connectors.vllm.updates import UpdateWatch


class Worker:
    def __init__(self, config: VllmConfig, kv_cache_config: Any, options: Options) -> None:
        self._config, self._kv_cache_config, self._options = config, kv_cache_config, options
        self._engine = Engine.of(config, options.weights_id)
        self._client = options.connect()
        self.meter = Meter(self._client)
        self._updates = UpdateWatch()
        self._steps = Steps()
        self._shards: dict[int, Shard] = {}
        self._storages: list[torch.Tensor] = []
        self._registered: list[torch.Tensor] = []
        self._may_register = False
        self._due_saves: list[Save] = []
        self._saves: dict[int, Transfer] = {}
        self._loads: dict[str, list[Transfer]] = {}
        self._layer_loads: dict[str, list[tuple[str, Transfer]]] = {}
        self._abandoned: set[str] = set()
        self._hooked_layers: set[str] = set()
        self._invalid_pages: set[int] = set()
        self._report = Report()

    def register(self, kv_caches: Mapping[str, torch.Tensor]) -> None:
        owners: list[str] = []
        kind = PortableShard if self._options.portable else Shard
        for number, group, tensors in group_tensors(self._kv_cache_config, kv_caches):
            self._shards[number] = kind(self._client, self._config, self._engine, group, tensors)
            owners += tensors
        storages = {
            kv_caches[name].untyped_storage().data_ptr(): kv_caches[name] for name in owners
        }
        self._storages = [whole_storage(tensor) for tensor in storages.values()]
        # Sleeping gives these addresses other memory, while a NIC would keep using the old. So they
        # are registered only if this vLLM says when that happens, or never sleeps.
        model = self._config.model_config
        may_sleep = model.enable_sleep_mode or getattr(model, "enable_cumem_allocator", False)
        self._may_register = hasattr(KVConnectorBase_V1, "unregister_kv_caches") or not may_sleep
        self.wake()

    def sleep(self) -> None:
        """Ends every use of the pages, which are about to be unmapped."""
        for transfer in [*self._saves.values(), *itertools.chain(*self._loads.values())]:
            transfer.failures()
        while self._registered:
            self._client.unregister(self._registered.pop())

    def wake(self) -> None:
        if self._may_register and not self._registered:
            self._registered = [self._client.register(storage) for storage in self._storages]

    def handshake(self) -> Handshake:
        return Handshake(
            {number: shard.identity for number, shard in self._shards.items()},
            {number: shard.portable_identities for number, shard in self._shards.items()},
        )

    def begin(self, step: Step) -> None:
        self._steps.begin(step.number)
        # With speculation, vLLM skips wait_for_save on early pipeline stages, so catch up here.
        self.start_saves()
        self._due_saves = step.saves
        self._abandoned.update(step.abandoned_loads)
        if self._updates.weights_changed:
            self._report.updated_after = self._updates.reviews

    def start_loads(self, loads: list[Load]) -> None:
        for blocks in itertools.chain(*(load.blocks for load in loads)):
            self._adopt_locations(blocks)
        if self._options.layerwise:
            self._start_layer_loads(loads)
            return
        for load in loads:
            allowed = self._may_load(load.adapter)
            transfers = self._loads[load.request_id] = []
            for blocks in load.blocks:
                if shard := self._shards.get(blocks.group):
                    get = partial(shard.blocks.submit_get, blocks.keys, blocks.pages)
                    transfers.append(Transfer(blocks, get if allowed else None))

    def wait_for_layer(self, name: str) -> None:
        self._hooked_layers.add(name)
        self._finish_layer(name)

    def start_saves(self) -> None:
        """Called once the forward pass is queued. Each put waits for that work on the stream."""
        saves, self._due_saves = self._due_saves, []
        for save in saves:
            shard = self._shards.get(save.blocks.group)
            if shard is None or not shard.writes(save.number):
                self._report.ended_saves[save.number] += 1
                continue
            self._adopt_locations(save.blocks)
            put = partial(
                shard.blocks.submit_put,
                save.blocks.keys,
                save.blocks.pages,
                parent=save.parent,
                chain=shard.kind is Kind.FULL,  # windows and states need no ancestors
                salt=save.salt,
                session=save.session,
                ttl=self._options.ttl,
            )
            allowed = self._steps.intact() and self._updates.allows(save.adapter)
            if not allowed:
                self.meter.drop("save", len(save.blocks.pages))
            self._saves[save.number] = Transfer(save.blocks, put if allowed else None)

    def _adopt_locations(self, blocks: Blocks) -> None:
        if blocks.locations and (shard := self._shards.get(blocks.group)):
            locations.adopt(shard.blocks.namespaces, blocks.keys, blocks.locations)

    def finished_loads(self, finished_requests: set[str]) -> KVConnectorTransferResults:
        self._steps.end()
        for name in list(self._layer_loads):
            self._finish_layer(name)
        abandoned, self._abandoned = self._abandoned, set()
        results = KVConnectorTransferResults(set(), abandoned, set(abandoned))
        for request_id, transfers in list(self._loads.items()):
            if request_id in finished_requests:
                for transfer in transfers:
                    transfer.cancel()
            if all(transfer.done() for transfer in transfers):
                del self._loads[request_id]
                results.finished_recving.add(request_id)
                failed = [self._note_failures(request_id, transfer) for transfer in transfers]
                if any(failed) and not self._resumes_at_a_failure():
                    results.failed_recving.add(request_id)
        return results

    def take_invalid_pages(self) -> set[int]:
        pages, self._invalid_pages = self._invalid_pages, set()
        return pages if pages and self._resumes_at_a_failure() else set()

    def take_report(self) -> Report | None:
        for number in [number for number, transfer in self._saves.items() if transfer.done()]:
            self._report.ended_saves[number] += 1
            if len(self._saves.pop(number).failures()):
                self._report.failed_saves.add(number)
        if not self._report:
            return None
        report, self._report = self._report, Report()
        return report

    def close(self) -> None:
        for transfer in self._saves.values():
            transfer.failures()
        self._client.close()

    def _resumes_at_a_failure(self) -> bool:
        """Returns whether a request can keep the blocks before a failed one.

        Only a full-attention model can: others lack the window or the state for that position.
        """
        groups = self._kv_cache_config.kv_cache_groups
        return len(groups) == 1 and self._shards[0].kind is Kind.FULL

    def _start_layer_loads(self, loads: list[Load]) -> None:
        if not loads:
            return
        shard = self._shards[0]
        # Some layers, such as a sparse indexer, read their pages without calling the connector.
        unhooked = [name for name in shard.layers if name not in self._hooked_layers]
        for name in sorted(shard.layers, key=self._hooked_layers.__contains__):
            layer = shard.layers[name]
            transfers = self._layer_loads[name] = []
            for request_id, adapter, (blocks,) in loads:
                pages = layer.pages.select(blocks.pages)
                get = partial(shard.cache.submit_get, blocks.keys, pages, span=layer.span)
                allowed = self._may_load(adapter)
                transfers.append((request_id, Transfer(blocks, get if allowed else None)))
        for name in unhooked:
            self._finish_layer(name)

    def _may_load(self, adapter: Adapter | None) -> bool:
        if adapter:
            self._updates.read_ahead(self._config, adapter.request)
        return self._updates.allows(adapter)

    def _finish_layer(self, name: str) -> None:
        for request_id, transfer in self._layer_loads.pop(name, ()):
            self._note_failures(request_id, transfer)

    def _note_failures(self, request_id: str, transfer: Transfer) -> bool:
        failed, blocks = transfer.failures(), transfer.blocks
        if len(failed):
            self._invalid_pages.update(blocks.pages[index] for index in failed)
            keys = self._report.failed_loads.setdefault(request_id, set())
            keys.update(map(bytes, blocks.keys[failed]))
        return bool(len(failed))
