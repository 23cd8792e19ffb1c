"""Notices when a worker's weights or adapters change under their names.

vLLM tells a connector of neither, so the methods that make such changes are wrapped.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from ctxmem.connectors.vllm.keys import adapter_id
from ctxmem.connectors.vllm.messages import Adapter
from ctxmem.errors import Error

_MAX_ADAPTER_NAMES = 1 << 17
_CHANGING_WEIGHTS = {"reload_weights", "reset_weights", "update_weights", "finish_weight_update"}

_watches: "weakref.WeakSet[Updates]" = weakref.WeakSet()


class Updates:
    def __init__(self) -> None:
        self.weights_changed = False
        # By name and by number. None: more than one content, whose KV vLLM's own cache may mix.
        self._contents: dict[str | int, str | None] = {}
        _wrap_vllm()
        _watches.add(self)

    def may_load(self, adapter: Adapter | None) -> bool:
        """An adapter that is not in memory yet is about to be read from the same files."""
        return self._agrees(adapter, if_unseen=adapter.contents if adapter else None)

    def may_save(self, adapter: Adapter | None) -> bool:
        return self._agrees(adapter, if_unseen=None)

    def saw_adapter(self, name: str, number: int, contents: str | None) -> None:
        for label in (name, number):
            if label in self._contents or len(self._contents) < _MAX_ADAPTER_NAMES:
                same = self._contents.get(label, contents) == contents
                self._contents[label] = contents if same else None

    def _agrees(self, adapter: Adapter | None, if_unseen: str | None) -> bool:
        if self.weights_changed or adapter is None:
            return not self.weights_changed
        if len(self._contents) >= _MAX_ADAPTER_NAMES:
            if_unseen = None
        labels = (adapter.name, adapter.number)
        return all(self._contents.get(label, if_unseen) == adapter.contents for label in labels)


@functools.cache
def _wrap_vllm() -> None:
    from vllm.lora.worker_manager import WorkerLoRAManager
    from vllm.v1.worker.gpu_worker import Worker

    for name in vars(Worker).keys() & _CHANGING_WEIGHTS:
        setattr(Worker, name, _changing_weights(getattr(Worker, name)))
    WorkerLoRAManager._load_adapter = _reading_adapter(WorkerLoRAManager._load_adapter)


def _changing_weights(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        for watch in _watches:  # first, since an update that fails leaves some weights changed
            watch.weights_changed = True
        return method(*args, **kwargs)

    return wrapper


def _reading_adapter(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(manager: Any, lora_request: Any) -> Any:
        before = _contents(lora_request)
        adapter = method(manager, lora_request)
        contents = _contents(lora_request)
        if before not in (None, contents):  # the files changed while they were being read
            contents = None
        for watch in _watches:
            watch.saw_adapter(lora_request.lora_name, lora_request.lora_int_id, contents)
        return adapter

    return wrapper


def _contents(lora_request: Any) -> str | None:
    """None also for an adapter from the hub that is yet to be downloaded."""
    try:
        return adapter_id(lora_request)
    except (Error, OSError):
        return None
