"""Detects live weight updates, which SGLang does not report to a storage backend."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.runtime_context import get_server_args

import ctxmem

log = logging.getLogger("ctxmem")

_WRITERS = ("update_weights_from_", "load_weights_from_", "begin_weight_update")


class WeightWatch:
    """Tracks which model names are still valid.

    There is one for each process, since SGLang can detach a backend and attach another.
    """

    def __init__(self) -> None:
        self._current: set[str] = set()
        self._retired: set[str] = set()
        writers = [name for name in vars(WeightUpdater) if name.startswith(_WRITERS)]
        if not all(any(name.startswith(kind) for name in writers) for kind in _WRITERS):
            raise ctxmem.UsageError("ctxmem cannot follow weight updates in this release of SGLang")
        for name in writers:
            setattr(WeightUpdater, name, self._watched(getattr(WeightUpdater, name)))

    def admit(self, model: str, named: bool) -> None:
        """Accepts `model` as the name of the current weights, or raises UsageError.

        `named` means that the operator gave the name as weights_id; otherwise it comes from the
        files at start-up.
        """
        if model in self._retired:
            raise ctxmem.UsageError(f"the weights are no longer {model}: give a new weights_id")
        watched_throughout = get_server_args().hicache_storage_backend == "dynamic"
        if not named and (self._retired or not watched_throughout):
            raise ctxmem.UsageError(
                "the weights may have changed since the server started: name them with the"
                " setting weights_id"
            )
        self._current.add(model)

    def holds(self, model: str) -> bool:
        return model in self._current

    def _watched(self, writer: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(writer)
        def watched(*args: Any, **kwargs: Any) -> Any:
            # Retire the names first, since a failed update may still have changed some weights.
            if self._current:
                log.warning(
                    "the weights change: ctxmem is off until attached with a new weights_id"
                )
                self._retired |= self._current
                self._current = set()
            return writer(*args, **kwargs)

        return watched


@functools.cache
def weight_watch() -> WeightWatch:
    return WeightWatch()
