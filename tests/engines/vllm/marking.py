"""A vLLM worker without a model, for caches whose kernels do not run on these CPUs.

The engine, its scheduler, the grouping and layout of the caches, and the V2 model runner's calls to
the connector are vLLM's own. A step marks each page that it completes with bytes that follow from
the tokens, and answers SPOILED if a page that the request needs has another mark.
"""

import os
import zlib
from types import SimpleNamespace

import torch
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer import ensure_kv_transfer_initialized
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu.kv_connector import get_kv_connector
from vllm.v1.worker.utils import allocate_kv_cache

INTACT, SPOILED = 5, 6

_ONE_HEAD = {"num_kv_heads": 1, "max_tp_shards": 1}
_PACKED = {"head_size": 512, "dtype": torch.uint8, "state_content_bytes": 584, "alignment": 576}
_V4 = {**_ONE_HEAD, **_PACKED, "cache_dtype_str": "fp8_ds_mla", "model_version": "deepseek_v4"}


def _compressed(ratio, **more):
    return specs.MLAAttentionSpec(block_size=256, tokens_per_state=ratio, **_V4 | more)


def _window(**more):
    return specs.SlidingWindowMLASpec(block_size=64, sliding_window=128, **_V4, **more)


def _state(block_size, window, width):
    shape = {"head_size": width, "dtype": torch.float32, "alignment": 576}
    return specs.SlidingWindowMLASpec(
        block_size=block_size, sliding_window=window, **_ONE_HEAD, **shape
    )


def _ring(width, **more):
    shape = {"num_kv_heads": 1, "head_size": width, "head_size_v": 0, "dtype": torch.float32}
    return specs.CircularBufferSpec(block_size=8, **shape, **more)


def _latent(**more):
    return specs.MLAAttentionSpec(block_size=256, dtype=torch.bfloat16, **_ONE_HEAD, **more)


# The caches of each family's kinds of layer, with the sizes that vLLM's models give them.
FAMILIES = {
    "deepseek_v4": lambda: {
        "0.swa": _window(),
        "1.swa": _window(),
        "1.attn": _compressed(4),
        "1.state": _state(4, 8, 2048),
        "1.indexer": specs.MLAAttentionSpec(
            block_size=256,
            head_size=132,
            dtype=torch.uint8,
            tokens_per_state=4,
            alignment=576,
            **_ONE_HEAD,
        ),
        "1.indexer_state": _state(4, 8, 512),
        "2.swa": _window(),
        "2.attn": _compressed(128),
        "2.state": _state(8, 128, 1024),
    },
    "deepseek_v41": lambda: {
        "0.swa": _window(bounded_replay=True),
        "1.swa": _window(bounded_replay=True),
        "1.attn": _compressed(2, max_tp_shards=None),
        "1.state": _ring(1024),
    },
    "ring": lambda: {
        "0.attn": _latent(head_size=576),
        "0.indexer": _latent(head_size=128, tokens_per_state=4),
        "0.tail": _ring(128, dcp_sharded=False),
    },
    "latent": lambda: {"0.attn": _latent(head_size=576), "1.attn": _latent(head_size=576)},
}


class MarkingWorker(CPUWorker):
    def get_kv_cache_spec(self):
        family = FAMILIES[os.environ["MARKED_FAMILY"]]()
        return {f"model.layers.{name}": spec for name, spec in family.items()}

    def get_supported_kv_cache_layouts(self):
        return ["BLHNC"]

    def initialize_from_config(self, kv_cache_config):
        self.groups, self.requests = kv_cache_config.kv_cache_groups, {}
        ensure_kv_transfer_initialized(self.vllm_config, kv_cache_config)
        layout = KVCacheLayout[kv_cache_config.kv_cache_layout]
        self.caches = allocate_kv_cache(kv_cache_config, torch.device("cpu"), layout)
        backend = SimpleNamespace(get_name=lambda: "MARKS")
        for name, cache in self.caches.items():
            layer = SimpleNamespace(get_attn_backend=lambda: backend, kv_cache=cache)
            self.compilation_config.static_forward_context[name] = layer
        self.hooks = get_kv_connector(self.vllm_config, self.caches)
        self.model_runner.kv_caches = list(self.caches.values())

    def execute_model(self, step):
        if not step.total_num_scheduled_tokens:
            return self.hooks.no_forward(step)
        self._follow(step)
        self.hooks.pre_forward(step)
        names = list(step.num_scheduled_tokens)
        tokens = [self._run(self.requests[n], step.num_scheduled_tokens[n]) for n in names]
        self.hooks.finish_forward()
        output = ModelRunnerOutput(names, {name: i for i, name in enumerate(names)}, tokens)
        output.kv_connector_output = self.hooks.post_forward(step.finished_req_ids)
        return output

    def _follow(self, step):
        for new in step.scheduled_new_reqs:
            self.requests[new.req_id] = SimpleNamespace(
                tokens=list(new.prompt_token_ids),
                tables=[list(table) for table in new.block_ids],
                computed=new.num_computed_tokens,
                intact=True,
            )
        known = step.scheduled_cached_reqs
        for name, computed, more in zip(
            known.req_ids, known.num_computed_tokens, known.new_block_ids, strict=True
        ):
            request = self.requests[name]
            request.computed = computed
            if name in known.resumed_req_ids:
                request.tables = [[] for _ in more]
            for table, pages in zip(request.tables, more or (), strict=False):
                table += pages

    def _run(self, request, count):
        start, stop = request.computed, request.computed + count
        for group, table in zip(self.groups, request.tables, strict=True):
            spec = next(iter(specs.iter_layer_specs(group.kv_cache_spec)))
            if not spec.prefix_cacheable:
                continue
            dcp = parallel_state.get_dcp_group()
            size = spec.block_size * (dcp.world_size if spec.dcp_sharded else 1)
            oldest = max(0, start - spec.sliding_window + 1) if _slides(spec) else 0
            for name in group.layer_names:
                for block in range(oldest // size, stop // size):
                    page = self.caches[name][table[block]].view(torch.uint8)
                    mark = _mark(page, name, request.tokens[: (block + 1) * size])
                    if block < start // size:
                        request.intact &= torch.equal(page, mark)
                    else:
                        page.copy_(mark)
        if stop < len(request.tokens):
            return []
        spoiled = parallel_state.get_tp_group().all_reduce(torch.tensor([1.0 - request.intact]))
        spoiled = parallel_state.get_pcp_group().all_reduce(spoiled)
        request.tokens.append(SPOILED if spoiled else INTACT)
        return request.tokens[-1:]


def _slides(spec):
    return isinstance(spec, specs.SlidingWindowSpec)


def _mark(page, layer, tokens):
    seed = zlib.crc32(repr([layer, parallel_state.get_dcp_group().rank_in_group, tokens]).encode())
    numbers = torch.Generator().manual_seed(seed)
    return torch.randint(256, page.shape, dtype=torch.uint8, generator=numbers)
