"""A checksum of a worker's weights, which shows a write that went past vLLM's own methods.

It is computed at start-up, at each reset, resume and new weight version, and before the first
request after any of those.
"""

import hashlib
import logging
import secrets
from collections.abc import Iterator
from typing import Any

import torch

from ctxmem.connectors.vllm.messages import WeightStatus

log = logging.getLogger("ctxmem")

# Each run of this many bytes is summed where it lies, so a GPU takes about as long as for a token.
_RUN_BYTES = 32 << 10


class WeightHistory:
    def __init__(self, worker: Any) -> None:
        self.updated = False
        self._last = _checksum(worker)
        self._first: str | None = self._last

    def review(self, worker: Any) -> WeightStatus:
        checksum, updated, self.updated = _checksum(worker), self.updated, False
        # An update may have changed only what the checksum leaves out. vLLM empties a parameter
        # once a CPU's kernel has packed it.
        empties = (not parameter.numel() for _, parameter in _parameters(worker))
        is_unsure = updated and (_has_own_experts(worker) or any(empties))
        changed, self._last = is_unsure or checksum != self._last, checksum
        if is_unsure:
            self._first = None
        return WeightStatus(checksum, updated, changed, original=checksum == self._first)


def _parameters(worker: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for model in (worker.get_model(), worker.get_draft_model()):
        if model is not None:
            yield from model.named_parameters()


def _has_own_experts(worker: Any) -> bool:
    """Each replica then holds other experts, and they may move between ranks."""
    return bool(worker.vllm_config.parallel_config.enable_expert_parallel)


def _checksum(worker: Any) -> str:
    """Returns a random one if the weights cannot be read, so that they count as changed."""
    digest, skips_experts = hashlib.sha256(), _has_own_experts(worker)
    try:
        for name, parameter in _parameters(worker):
            if not (skips_experts and ".experts." in name):
                digest.update(_sums(parameter.detach()))
    except (RuntimeError, TypeError) as error:
        log.warning("cannot check the weights, so a pause or a reset ends the sharing: %s", error)
        return secrets.token_hex(32)
    return digest.hexdigest()


def _sums(tensor: torch.Tensor) -> bytes:
    in_memory_order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])
    flat = tensor.permute(in_memory_order).reshape(-1).contiguous()
    # A tensor of one element counts as contiguous whatever its stride, which view() rejects.
    data = flat.as_strided(flat.shape, (1,)).view(torch.uint8)
    whole = len(data) - len(data) % _RUN_BYTES
    rest = data[whole:].cpu().numpy().tobytes()
    if not whole:
        return rest
    runs = data[:whole].view(torch.int64).view(-1, _RUN_BYTES // 8)
    return runs.sum(1).cpu().numpy().tobytes() + rest
