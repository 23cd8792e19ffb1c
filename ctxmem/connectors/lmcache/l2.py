"""The store behind `lmcache server`, LMCache's multiprocess mode."""

import ctypes
import dataclasses
import logging
from collections.abc import Sequence
from importlib.metadata import version
from itertools import compress
from typing import Any

from lmcache.lmcache_native import Bitmap
from lmcache.logging import init_logger
from lmcache.v1.distributed import api
from lmcache.v1.distributed.api import ObjectKey
from lmcache.v1.distributed.internal_api import L1MemoryDesc, L2StoreResult
from lmcache.v1.distributed.l2_adapters.base import L2AdapterInterface
from lmcache.v1.memory_management import MemoryObj

from ctxmem.connectors.engines import interface_of, log_through
from ctxmem.connectors.lmcache.chunks import Chunks, Form, Name
from ctxmem.connectors.lmcache.tasks import Tasks
from ctxmem.connectors.loading import unshared_id
from ctxmem.connectors.meter import export
from ctxmem.connectors.settings import Settings

log = logging.getLogger("ctxmem")


class CtxmemL2Adapter(L2AdapterInterface):
    """Declares no capacity, since the node evicts for itself."""

    @interface_of("lmcache")
    def __init__(self, params: dict[str, Any], l1_memory_desc: L1MemoryDesc | None = None) -> None:
        log_through(init_logger("lmcache.ctxmem"))
        super().__init__()
        self._settings = Settings.read(params)
        reason = "LMCache does not tell which weights they are, so give the setting weights_id"
        model = self._settings.weights_id or unshared_id("its models", reason)
        self._client = export(self._settings.connect())
        layout = f"lmcache/l2/{version('lmcache')}"
        self._chunks = Chunks(self._client, model, layout, self._settings.ttl)
        if l1_memory_desc and (size := l1_memory_desc.stable_registration_size):
            self._client.register((ctypes.c_ubyte * size).from_address(l1_memory_desc.ptr))
        self._stores: Tasks[L2StoreResult] = Tasks("store")
        self._lookups: Tasks[Bitmap] = Tasks("lookup")
        self._loads: Tasks[Bitmap] = Tasks("load")

    def get_store_event_fd(self) -> int:
        return self._stores.fileno()

    def submit_store_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        return self._stores.submit(lambda: self._store(keys, objects), L2StoreResult(False, 0))

    def pop_completed_store_tasks(self) -> dict[int, L2StoreResult]:
        return self._stores.pop_all()

    def get_lookup_and_lock_event_fd(self) -> int:
        return self._lookups.fileno()

    def submit_lookup_and_lock_task(self, keys: list[ObjectKey], group_layout_descs: object) -> int:
        return self._lookups.submit(
            lambda: _bitmap(self._chunks.exist(_names(keys))), Bitmap(len(keys))
        )

    def query_lookup_and_lock_result(self, task_id: int) -> Bitmap | None:
        return self._lookups.pop(task_id)

    def submit_unlock(self, keys: list[ObjectKey]) -> None:
        """A lookup renews chunks but pins none; LMCache allows the load to fail."""

    def get_load_event_fd(self) -> int:
        return self._loads.fileno()

    def submit_load_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        return self._loads.submit(lambda: self._load(keys, objects), Bitmap(len(keys)))

    def query_load_result(self, task_id: int) -> Bitmap | None:
        return self._loads.pop(task_id)

    def get_memory_tags(self) -> Any:
        """LMCache asks for these from 0.5.7 on."""
        return api.MemoryTags(api.MemorySegment.STORAGE, api.MemoryResidency.REMOTE)

    def report_status(self) -> dict[str, object]:
        """Reports healthy even during an outage, since an outage only causes misses."""
        return {
            "is_healthy": True,
            "address": self._settings.address,
            "transport": self._client.transport,
            "errors": self._stores.errors + self._lookups.errors + self._loads.errors,
        }

    def close(self) -> None:
        for tasks in (self._stores, self._lookups, self._loads):
            tasks.close()
        self._client.close()

    def _store(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> L2StoreResult:
        # LMCache merges the chunks of unrelated prompts into one task.
        stored = self._chunks.put(_names(keys), objects, chain=False)
        sizes = [chunk.get_size() for chunk in compress(objects, stored)]
        if sizes:
            self._notify_keys_stored(list(compress(keys, stored)), sizes)
        return L2StoreResult(all(stored), sum(sizes))

    def _load(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> Bitmap:
        chunks, names = self._chunks, _names(keys)
        forms = [
            form if form and _fits(form, Form.of(chunk)) else None
            for form, chunk in zip(chunks.forms(names), objects, strict=True)
        ]
        loaded = chunks.get(names, forms, objects)
        for form, chunk in compress(zip(forms, objects, strict=True), loaded):
            if form and form.size < chunk.get_size():
                chunk.set_used_size(form.size)
        if any(loaded):
            self._notify_keys_accessed(list(compress(keys, loaded)))
        return _bitmap(loaded)


def _fits(stored: Form, room: Form) -> bool:
    """Checks shapes and dtypes, which LMCache's key leaves out.

    The stored chunk may be smaller than the buffer, since a serializer may have filled only part of
    its own.
    """
    return (stored.shapes, stored.dtypes) == (room.shapes, room.dtypes) and stored.size <= room.size


def _names(keys: Sequence[ObjectKey]) -> list[Name]:
    """From 0.5.7 on, a key also has attributes of its request, which must not count."""
    identities = (getattr(key, "identity", key) for key in keys)
    return [Name(ascii(dataclasses.astuple(each)), each.cache_salt) for each in identities]


def _bitmap(bits: Sequence[bool]) -> Bitmap:
    bitmap = Bitmap(len(bits))
    for index in compress(range(len(bits)), bits):
        bitmap.set(index)
    return bitmap
