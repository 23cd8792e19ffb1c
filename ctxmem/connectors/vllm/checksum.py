"""A checksum of a worker's weights, which shows a write that went past vLLM's own methods."""

import hashlib
import logging
import secrets
from typing import Any

import torch

log = logging.getLogger("ctxmem")

# Each run of this many bytes is summed where it lies, so a GPU takes about as long as for a token.
_RUN_BYTES = 32 << 10


def weights_checksum(worker: Any) -> str:
    """Returns a random one if the weights cannot be read, so that they count as changed."""
    # Each replica holds other experts, and they may move between ranks.
    has_own_experts = worker.vllm_config.parallel_config.enable_expert_parallel
    digest = hashlib.sha256()
    try:
        for model in filter(None, (worker.get_model(), worker.get_draft_model())):
            for name, parameter in model.named_parameters():
                if not (has_own_experts and ".experts." in name):
                    digest.update(_sums(parameter.detach()))
    except (RuntimeError, TypeError) as error:
        log.warning("cannot check the weights, so a pause or a reset ends the sharing: %s", error)
        return secrets.token_hex(32)
    return digest.hexdigest()


def _sums(tensor: torch.Tensor) -> bytes:
    in_memory_order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride(axis))
    flat = tensor.permute(in_memory_order).reshape(-1).contiguous()
    # A tensor of one element counts as contiguous whatever its stride, which view() rejects.
    data = flat.as_strided(flat.shape, (1,)).view(torch.uint8)
    whole = len(data) - len(data) % _RUN_BYTES
    rest = data[whole:].cpu().numpy().tobytes()
    if not whole:
        return rest
    runs = data[:whole].view(torch.int64).view(-1, _RUN_BYTES // 8)
    return runs.sum(1).cpu().numpy().tobytes() + rest
