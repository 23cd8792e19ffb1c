"""Stands in for what SGLang takes from a GPU. As a script, it launches servers on the CPU.

The scheduler, the radix tree, the cache controller and the pools are SGLang's own.
"""

import json
import multiprocessing
import os
import sys
import traceback
import types
from pathlib import Path

import torch


def _copy_to_host(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
    """A host buffer is (page, layer, token, ...), and its device layers follow one another."""
    layers = iter(src_ptrs)
    for host in dst_ptrs:
        for layer in host.unbind(1):
            layer[dst_indices // page_size, dst_indices % page_size] = next(layers)[src_indices]


def _copy_to_device(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
    for host, device in zip(src_ptrs, dst_ptrs, strict=True):
        device[dst_indices] = host[src_indices // page_size, layer_id, src_indices % page_size]


def replace_kernels():
    from sglang.srt.mem_cache.pool_host import common, mamba, mha, mla

    common._cuda_host_register = lambda *_, **__: None
    for module in (mamba, mha, mla):
        module.transfer_kv_all_layer_direct_lf_pf = _copy_to_host
        module.transfer_kv_per_layer_direct_pf_lf = _copy_to_device


def _read_windows_from_their_pool(attend):
    """SGLang's torch attention writes to the sliding layers' slots, but reads the others'."""

    def attend_in_window(backend, query, output, keys, values, slots, *args, **options):
        if backend.use_sliding_window_kv_pool and options["sliding_window_size"]:
            slots = backend.token_to_kv_pool.translate_loc_from_full_to_swa(slots.long())
        return attend(backend, query, output, keys, values, slots, *args, **options)

    return attend_in_window


def _ignore_pinning():
    """SGLang's LoRA code pins its small tensors, which takes a GPU's driver."""

    def unpinned(make):
        return lambda *args, pin_memory=False, **options: make(*args, **options)

    torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)
    torch.Tensor.pin_memory = lambda tensor: tensor


def _import_server():
    os.environ.update(TRITON_INTERPRET="1", TORCHDYNAMO_DISABLE="1")
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "0|0"  # or it wants a NUMA node for each rank
    os.environ["SGLANG_NCCL_SO_PATH"] = os.devnull  # Without NCCL, the ranks use Gloo.
    # SGLang imports this kernel on any CPU but Intel's AMX, and then does not call it.
    sys.modules["vllm._custom_ops"] = types.SimpleNamespace(rotary_embedding=None)
    torch.cpu.Event.__init__ = lambda *_, **__: None
    torch.cpu.Event.elapsed_time = lambda *_: 1.0
    replace_kernels()

    import sglang.srt.entrypoints.http_server  # noqa: F401
    from sglang.launch_server import run_server
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend as Backend
    from sglang.srt.mem_cache.utils import get_hash_str
    from sglang.srt.models.deepseek_common import attention_backend_handler as mla
    from sglang.srt.models.registry import ModelRegistry  # noqa: F401
    from sglang.srt.server_args import prepare_server_args

    for name in ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"):
        setattr(Backend, name, _read_windows_from_their_pool(getattr(Backend, name)))
    # Torch attention reads every key from the cache, so a prefill must use the latent form too.
    mla.AttentionBackendRegistry.register("torch_native", lambda *_: mla.AttnForwardMethod.MLA)
    _ignore_pinning()
    get_hash_str([0])  # compiles the hash here, rather than during a request

    # Forked, the ranks keep these stand-ins and need not import SGLang again.
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *_, **__: None
    return lambda args: run_server(prepare_server_args(args))


def _launch_servers(replies):
    """Forks a server for each line of input, since importing SGLang takes longer than a test.

    None is reaped, so the id of its process group stays its own until the test has killed it.
    """
    serve = _import_server()
    for line in sys.stdin:
        log, args = json.loads(line)
        if os.fork():
            continue
        try:
            os.setsid()
            os.write(replies, b"%d\n" % os.getpid())
            os.close(replies)
            output = os.open(log, os.O_WRONLY | os.O_APPEND)
            os.dup2(output, 1)
            os.dup2(output, 2)
            serve(args)
        except BaseException:  # noqa: BLE001
            traceback.print_exc()
        finally:
            os._exit(1)


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[3]))  # for backends that the tests define
    _launch_servers(replies=int(sys.argv[1]))
