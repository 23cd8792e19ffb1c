"""Where a vLLM worker reads its weights and adapters from."""

import weakref
from typing import Any

from ctxmem.connectors.loading import note_before_loading
from ctxmem.connectors.weights import Source

_workers: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def note_worker(worker: Any) -> None:
    """Called as a worker is created. That precedes all loading, as the ranks first rendezvous."""
    config = worker.vllm_config
    _workers[id(config.model_config)] = worker  # a MultiConnector copies the outer config
    note_before_loading(source_of(config.model_config, config.load_config))
    if draft := draft_of(config):
        note_before_loading(source_of(*draft))


def source_of(model: Any, load: Any) -> Source:
    return Source(model.model_weights or model.model, model.revision, load.download_dir)


def draft_of(config: Any) -> tuple[Any, Any] | None:
    """A draft model's configuration and load configuration. N-gram speculation has none."""
    speculation = config.speculative_config
    if speculation is None or not (speculation.use_eagle() or speculation.uses_draft_model()):
        return None
    return speculation.draft_model_config, speculation.draft_load_config or config.load_config


def adapter_manager(config: Any) -> Any:
    """Returns the worker's LoRA manager, or None if vLLM was told not to load our plug-in."""
    worker = _workers.get(id(config.model_config))
    return worker and worker.model_runner.lora_manager


def serves_adapters() -> bool:
    """Whether a vLLM worker in this process has LoRA enabled."""
    return any(worker.vllm_config.lora_config for worker in _workers.values())
