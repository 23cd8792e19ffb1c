"""Detects when a worker's weights or adapters change while their names stay the same.

vLLM reports neither to a connector, so the methods that make such changes are wrapped.
"""

import contextlib
import copy
import functools
import logging
import secrets
import weakref
from collections.abc import Callable
from typing import Any

from ctxmem.connectors.loading import versions_of
from ctxmem.connectors.vllm.checksum import WeightHistory
from ctxmem.connectors.vllm.keys import adapter_id, adapter_source
from ctxmem.connectors.vllm.messages import Adapter, WeightStatus
from ctxmem.connectors.vllm.sources import adapter_manager
from ctxmem.connectors.vllm.wrapping import wrap
from ctxmem.errors import Error

log = logging.getLogger("ctxmem")

# The method that each worker gains, for the scheduler to call.
REVIEW_WEIGHTS = "ctxmem_review_weights"

_MAX_ADAPTER_NAMES = 1 << 17
_MAX_READ_AHEAD = 16
_CHANGING_WEIGHTS = {"reload_weights", "reset_weights", "update_weights", "finish_weight_update"}

_watches: "weakref.WeakSet[UpdateWatch]" = weakref.WeakSet()
# Each worker has its own.
_histories: "weakref.WeakKeyDictionary[Any, WeightHistory]" = weakref.WeakKeyDictionary()
_read_ahead: dict[tuple[str, int, str], Any] = {}  # adapters that vLLM has yet to ask for


class UpdateWatch:
    def __init__(self) -> None:
        self.weights_changed = False
        self.reviews = 0
        # Adapters' digests, keyed by name and by id. None means unknown or changed contents: vLLM's
        # own cache may then mix the KV of different adapters.
        self._contents: dict[str | int, str | None] = {}
        _wrap_vllm()
        _watches.add(self)

    def allows(self, adapter: Adapter | None) -> bool:
        """Whether the worker computes with the weights and the adapter that the keys name."""
        if self.weights_changed or adapter is None:
            return not self.weights_changed
        labels = adapter.request.lora_name, adapter.request.lora_int_id
        return all(self._contents.get(label) == adapter.contents for label in labels)

    def awaits(self, lora_request: Any) -> bool:
        """Whether no worker has read that adapter yet."""
        labels = {lora_request.lora_name, lora_request.lora_int_id}
        return len(self._contents) < _MAX_ADAPTER_NAMES and not labels <= self._contents.keys()

    def read_ahead(self, config: Any, lora_request: Any) -> None:
        """Reads an adapter before its KV is loaded, to check that the two match.

        vLLM would read it only afterwards, when its files may hold other weights.
        """
        if not self.awaits(lora_request):
            return
        manager, source = adapter_manager(config), adapter_source(lora_request)
        before = versions_of(source)
        with contextlib.suppress(Exception):  # vLLM reports a bad adapter when it reads it itself
            # A copy, since the tensors are mapped from the files and would follow a write to them.
            _read_ahead[_place(lora_request)] = copy.deepcopy(manager._load_adapter(lora_request))
        if len(_read_ahead) > _MAX_READ_AHEAD:
            del _read_ahead[next(iter(_read_ahead))]
        if self.awaits(lora_request) or (before and versions_of(source) != before):
            self.saw_adapter(lora_request.lora_name, lora_request.lora_int_id, None)

    def saw_adapter(self, name: str, number: int, contents: str | None) -> None:
        for label in (name, number):
            if label in self._contents or len(self._contents) < _MAX_ADAPTER_NAMES:
                same = self._contents.get(label, contents) == contents
                self._contents[label] = contents if same else None


@functools.cache
def _wrap_vllm() -> None:
    from vllm.lora.worker_manager import WorkerLoRAManager
    from vllm.v1.worker.gpu_worker import Worker
    from vllm.v1.worker.worker_base import WorkerBase

    for name in vars(Worker).keys() & _CHANGING_WEIGHTS:
        wrap(Worker, name, _change_weights)
    wrap(Worker, "get_kv_connector_handshake_metadata", _note_first_weights)
    wrap(WorkerLoRAManager, "_load_adapter", _read_adapter)
    setattr(WorkerBase, REVIEW_WEIGHTS, _review_weights)


def _change_weights(method: Callable[..., Any], worker: Any, *args: Any, **kwargs: Any) -> Any:
    # Set the flags first, since a failed update may still have changed some weights.
    if history := _histories.get(worker):
        history.updated = True
    for watch in _watches:
        watch.weights_changed = True
    return method(worker, *args, **kwargs)


def _note_first_weights(method: Callable[..., Any], worker: Any) -> Any:
    """vLLM asks for the handshake after the warm-up, and again after each sleep."""
    if worker not in _histories:
        _histories[worker] = WeightHistory(worker)
    return method(worker)


def _review_weights(worker: Any) -> WeightStatus:
    """From here on, the scheduler answers for the weights."""
    for watch in _watches:
        watch.weights_changed, watch.reviews = False, watch.reviews + 1
    if history := _histories.get(worker):
        return history.review(worker)
    return WeightStatus(secrets.token_hex(), updated=False, changed=True, original=False)


def _read_adapter(method: Callable[..., Any], manager: Any, lora_request: Any) -> Any:
    adapter = _read_ahead.pop(_place(lora_request), None)
    if adapter is not None and not lora_request.load_inplace:
        return adapter
    before = versions_of(adapter_source(lora_request))
    adapter = method(manager, lora_request)
    try:
        contents = adapter_id(lora_request, before)
    except (Error, OSError) as error:
        log.warning("the adapter %s is not cached: %s", lora_request.lora_name, error)
        contents = None
    for watch in _watches:
        watch.saw_adapter(lora_request.lora_name, lora_request.lora_int_id, contents)
    return adapter


def _place(lora_request: Any) -> tuple[str, int, str]:
    return lora_request.lora_name, lora_request.lora_int_id, lora_request.lora_path
