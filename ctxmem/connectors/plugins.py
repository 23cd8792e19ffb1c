"""The entry points that vLLM and SGLang call in each of their processes, before any weights load.

They run in every engine that has ctxmem installed, so they change little and import little.
"""

import functools
import logging
import sys
from typing import Any

from ctxmem.connectors.engines import interface_of
from ctxmem.connectors.loading import note_before_loading
from ctxmem.connectors.vllm import sources
from ctxmem.connectors.vllm.wrapping import wrap
from ctxmem.connectors.weights import Source
from ctxmem.errors import UsageError

# Server arguments that name a file whose contents, not its path, go into the namespace.
SGLANG_FILES = ("quantization_param_path", "decrypted_config_file", "decrypted_draft_config_file")


@functools.cache
def vllm() -> None:
    for install in (_register_connectors, _watch_workers, _take_cache_keys_for_sessions):
        try:
            with interface_of("vllm"):
                install()
        except UsageError as error:  # this engine may not use ctxmem at all
            logging.getLogger("vllm.ctxmem").warning("%s", error)


def _register_connectors() -> None:
    """A MultiConnector's API server finds a child's class only by its name.

    Registering the names also makes `kv_connector_module_path` optional.
    """
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    for name in ("CtxmemConnector", "CtxmemOffloadingConnector"):
        KVConnectorFactory.register_connector(name, "ctxmem.connectors.vllm", name)


def _watch_workers() -> None:
    from vllm.v1.worker.worker_base import WorkerBase

    def create(method: Any, worker: Any, *args: Any, **kwargs: Any) -> None:
        method(worker, *args, **kwargs)
        if worker.vllm_config.kv_transfer_config is not None:
            sources.note_worker(worker)

    wrap(WorkerBase, "__init__", create)


def _take_cache_keys_for_sessions() -> None:
    """vLLM's API server accepts OpenAI's `prompt_cache_key`, but does not pass it on."""
    if "vllm.entrypoints.launchers" not in sys.modules:
        return
    from vllm.entrypoints.generate.base.serving import GenerateBaseServing

    session_of = GenerateBaseServing._get_session_id

    def session_or_key(request: Any, raw_request: Any) -> Any:
        key = getattr(request, "prompt_cache_key", None)
        return session_of(request, raw_request) or (key if isinstance(key, str) else None)

    GenerateBaseServing._get_session_id = staticmethod(session_or_key)


@interface_of("sglang")
def sglang() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    scheduler = "sglang.srt.managers.scheduler.Scheduler.__init__"
    HookRegistry.register(scheduler, lambda *_, **__: note_sglang_sources(), HookType.BEFORE)


def note_sglang_sources() -> None:
    from sglang.srt.runtime_context import get_context

    weights, others, adapters = sglang_sources(get_context().config_leaf)
    files = [Source(file) for name in SGLANG_FILES if (file := get_context().config_leaf(name))]
    for source in (weights, *others.values(), *adapters.values(), *files):
        note_before_loading(source)


def sglang_sources(argument: Any) -> tuple[Source, dict[str, Source], dict[str, Source]]:
    """Returns the model, other weights keyed by argument, and adapters keyed by id.

    `argument(name)` gives one of the server's arguments.
    """
    revisions = {
        "speculative_draft_model_path": argument("speculative_draft_model_revision"),
        "modelopt_checkpoint_restore_path": None,
        "kt_weight_path": None,
        "uno_lora_path": None,
    }
    cache = argument("download_dir")
    return (
        Source(argument("model_path"), argument("revision"), cache),
        {name: Source(argument(name), r, cache) for name, r in revisions.items() if argument(name)},
        {adapter.lora_id: Source(adapter.lora_path) for adapter in argument("lora_paths") or ()},
    )
