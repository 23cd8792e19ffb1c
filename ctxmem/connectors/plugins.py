"""The entry points that vLLM and SGLang call in each of their processes, before any weights load.

They run in every engine that has ctxmem installed, so they only observe, and import little.
"""

import functools
from typing import Any

from ctxmem.connectors.loading import note_before_loading
from ctxmem.connectors.weights import Source

# Server arguments that name a file whose contents, not its path, go into the namespace.
SGLANG_FILES = ("quantization_param_path", "decrypted_config_file", "decrypted_draft_config_file")


@functools.cache
def vllm() -> None:
    from vllm.v1.worker.worker_base import WorkerBase

    create = WorkerBase.__init__

    @functools.wraps(create)
    def create_watched(worker: Any, *args: Any, **kwargs: Any) -> None:
        create(worker, *args, **kwargs)
        if worker.vllm_config.kv_transfer_config is not None:
            from ctxmem.connectors.vllm import sources

            sources.note_worker(worker)

    WorkerBase.__init__ = create_watched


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
