"""What the direct connector's tests do inside an engine, through `Engine.call`."""

import dataclasses
import multiprocessing
import types
from pathlib import Path

import torch
from prometheus_client import REGISTRY

from ctxmem.connectors import meter


def spoil_pages(driver):
    driver.llm.collective_rpc(_spoil)


def _spoil(worker):
    for layer in worker.vllm_config.compilation_config.static_forward_context.values():
        cache = getattr(layer, "kv_cache", ())
        for tensor in [cache] if isinstance(cache, torch.Tensor) else cache:
            tensor.untyped_storage().fill_(0x41)  # about 12, as float32 or bfloat16


def connector_blocks(_):
    samples = (s for family in REGISTRY.collect() for s in family.samples if s.name == meter.NAME)
    return {"/".join(s.labels[name] for name in meter.LABELS): s.value for s in samples}


def used_pages(driver):
    """Not counting vLLM's null page."""
    pool = driver.scheduler.kv_cache_manager.block_pool
    return pool.num_gpu_blocks - pool.get_num_free_blocks() - 1


def stop_before_a_load(driver):
    """Runs until a step with a load has been scheduled, and leaves that step to be run next."""
    scheduler = driver.scheduler
    while scheduler.has_requests():
        step = scheduler.schedule()

        def once(*_, step=step):
            del scheduler.schedule
            return step

        scheduler.schedule = once
        told = step.kv_connector_metadata
        if any(getattr(each, "loads", None) for each in getattr(told, "metadata", [told])):
            return
        driver.step()
    raise AssertionError("nothing was loaded")


def break_the_next_forward(driver):
    """As running out of memory would, after the first layer has written its pages."""
    driver.llm.collective_rpc(_break)


def _break(worker):
    def fail(*_):
        hook.remove()
        raise MemoryError("the forward pass broke")

    hook = worker.get_model().model.layers[1].register_forward_pre_hook(fail)


def reload_weights(driver, folder):
    driver.llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})


def write_weights(driver, factor):
    """As a worker extension would, past all of vLLM's methods."""
    driver.llm.collective_rpc(_scale_one_weight, args=(factor,))


def _scale_one_weight(worker, factor):
    worker.get_model().model.layers[0].self_attn.qkv_proj.weight.data[-1] *= factor


def control(driver, method, *arguments):
    """Calls a method of the engine's core, as its HTTP endpoints do."""
    return getattr(driver.llm.engine_core.engine_core, method)(*arguments)


def hit_sources(driver):
    """From now on, notes what the connector tells vLLM of its hits. Returns the notes so far."""
    connector = driver.scheduler.connector
    if not hasattr(driver, "sources"):
        driver.sources, allocate = [], connector.update_state_after_alloc

        def noting(request, blocks, tokens):
            allocate(request, blocks, tokens)
            if tokens:
                driver.sources.append(connector.get_external_cache_hit_sources(request, tokens))

        connector.update_state_after_alloc = noting
    return driver.sources


def portable_page_types(_):
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    (shard,) = get_kv_transfer_group()._worker._shards.values()
    return sorted({type(piece._pages).__name__ for piece in shard.blocks._pieces})


def tell_connector(_, hook):
    """As a GPU's worker does around a sleep. Returns how many buffers are then registered."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    getattr(get_kv_transfer_group(), hook)()
    return len(get_kv_transfer_group()._worker._client._registered)


def remove_adapter(driver, number):
    assert driver.llm.remove_lora(number)


def identity(driver):
    """The fields of the first cache group's identity."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    fields = dataclasses.asdict(get_kv_transfer_group().get_handshake_metadata().identities[0])
    return fields.pop("engine") | fields


def hits_with_each_field_changed(driver, address, prompt):
    """The node's answer for the engine's own identity (under ""), and with one field changed."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    import ctxmem

    def changes(record):
        for name, value in vars(record).items():
            if not dataclasses.is_dataclass(value):
                yield name, dataclasses.replace(record, **{name: value + type(value)(1)})

    own = get_kv_transfer_group().get_handshake_metadata().identities[0]
    cases = {"": own, **dict(changes(own))}
    cases |= {name: dataclasses.replace(own, engine=other) for name, other in changes(own.engine)}
    with ctxmem.connect(address) as client:
        keys = own.namespace(client).keys(prompt)
        return {name: case.namespace(client).lookup(keys) for name, case in cases.items()}


def answer_from_embeddings(driver, seed, length):
    embeddings = torch.randn(length, 128, generator=torch.Generator().manual_seed(seed))
    driver.submit("embedded", None, prompt={"prompt_embeds": embeddings})
    (reply,) = driver.finish(["embedded"])
    driver.settle()
    return reply


def keys_with_media(_, address, prompt, block_tokens, items):
    """The keys of a request whose media `items` are each an identifier, an offset and a length."""
    from vllm import SamplingParams
    from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
    from vllm.v1.request import Request

    import ctxmem
    from ctxmem.connectors.vllm.keys import Chain

    media = [
        MultiModalFeatureSpec(None, "image", identifier, PlaceholderRange(offset, length))
        for identifier, offset, length in items
    ]
    request = Request("media", prompt, SamplingParams(), None, mm_features=media)
    with ctxmem.connect(address) as client:
        chain = Chain(client.namespace("any", "any", block_tokens, 1), request)
        chain.keys(1)  # as in chunked prefill, the rest come later
        return [key.tobytes().hex() for key in chain.keys(len(prompt) // block_tokens)]


def watch_layers(driver):
    """From now on, notes which layers' loads are still awaited as each layer begins."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    worker, driver.awaited = get_kv_transfer_group()._worker, []
    wait = worker.wait_for_layer

    def noting(name):
        wait(name)
        driver.awaited.append(list(worker._layer_loads))

    worker.wait_for_layer = noting


def awaited_layers(driver):
    return driver.awaited


def watch_hints(driver):
    """From now on, notes each hint, the node's answer, and how many blocks the session has."""
    from ctxmem.client.session import Session

    hint, driver.hints = Session.hint, []

    def noting(session, why):
        driver.hints.append([why, hint(session, why), session.demote()])

    Session.hint = noting


def derived_hints(driver, model, answers):
    """The hint for each of these (text, status, is the session vLLM's own) with that tokenizer."""
    from transformers import AutoTokenizer
    from vllm.v1.request import RequestStatus

    hints = driver.scheduler.connector._scheduler._hints
    hints._tokenizer = tokenizer = AutoTokenizer.from_pretrained(model)

    def derive(text, status, is_stock):
        request = types.SimpleNamespace(
            output_token_ids=tokenizer.encode(text),
            status=RequestStatus[status],
            session_id="s" if is_stock else None,
        )
        return hints._derive("s", request)

    return [derive(*answer) for answer in answers]


def hints(driver):
    return driver.hints


# These run before the engine is built.


def fork_workers(_):
    """Saves each worker the import of vLLM."""
    from vllm.v1.executor import multiproc_executor

    multiproc_executor.get_mp_context = lambda: multiprocessing.get_context("fork")


def allocate_stage_inputs(_):
    """A pipeline stage gets its input buffer in a warm-up, which eager mode skips on a CPU."""
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    load = CPUModelRunner.load_model

    def allocating(runner, *arguments, **options):
        load(runner, *arguments, **options)
        runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
            runner.max_num_tokens, runner.dtype, runner.device
        )

    CPUModelRunner.load_model = allocating


def schedule_ahead(_):
    """Async scheduling is the default on a GPU, and vLLM turns it off on a CPU."""
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config

    def keeping_it_on(config):
        update(config)
        config.scheduler_config.async_scheduling = True

    CpuPlatform.check_and_update_config = staticmethod(keeping_it_on)


def allow_v2_features(_):
    """For the marking worker, which calls the V2 runner's hooks where a CPU has the V1 runner."""
    from vllm.config import VllmConfig

    VllmConfig._validate_v1_model_runner = lambda _: None


def split_mamba_prefills(_):
    """vLLM's CPU kernel for Mamba-2 cannot export a state from the middle of a prefill."""
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

    del MambaMixer2.get_kv_cache_spec


def invent_a_cache_type(_):
    from vllm.model_executor.layers.attention import Attention
    from vllm.v1.kv_cache_interface import FullAttentionSpec

    class NovelSpec(FullAttentionSpec):
        pass

    known = Attention.get_kv_cache_spec
    Attention.get_kv_cache_spec = lambda *arguments: NovelSpec(**vars(known(*arguments)))


def pose_as_another_release(_):
    import vllm

    vllm.__version__ = "0.99.0"


def pose_as_another_cpu(_):
    torch.backends.cpu.get_cpu_capability = lambda: "another"


def scale_the_keys(_):
    """As a checkpoint with a quantized cache does."""
    from vllm.model_executor.layers.attention import Attention

    finish = Attention.process_weights_after_loading

    def scaling(layer, *arguments):
        finish(layer, *arguments)
        layer._k_scale.fill_(2.0)

    Attention.process_weights_after_loading = scaling


def move_link_after_loading(_, link, target):
    from vllm.v1.worker.gpu_worker import Worker

    load = Worker.load_model

    def load_and_move(*args, **kwargs):
        load(*args, **kwargs)
        Path(link).unlink()
        Path(link).symlink_to(target)

    Worker.load_model = load_and_move


def use_gpu_pages(_):
    """Has a CPU's layers claim the layout of FlashAttention, which is that of a portable block."""
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    from ctxmem.connectors.vllm import portable

    portable._SIDE_BY_SIDE.add(CPUAttentionBackend.get_name())


def invent_a_packing(_):
    from ctxmem.connectors.vllm import portable

    describe = portable._layer

    def packed_otherwise(name, tensor, module, spec):
        module.isa = "amx"
        return describe(name, tensor, module, spec)

    portable._layer = packed_otherwise


def drop_a_method(_):
    from vllm.v1.engine.core import EngineCore

    del EngineCore.set_weight_version


def replace_triton_first(_):
    """On a CPU, vLLM searches all modules for kernels, and fails on LMCache's numba."""
    from vllm.platforms import current_platform

    current_platform.register_triton_kernel_overrides()
    type(current_platform).register_triton_kernel_overrides = staticmethod(lambda: None)
