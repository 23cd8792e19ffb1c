"""vLLM's Mooncake store connector, made to run without a GPU. Only the engine imports this."""

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.store.connector import (
    MooncakeStoreConnector,
)

__all__ = ["MooncakeStoreConnector"]


class _Event:
    """On a CPU, the forward pass has ended before a save begins."""

    def record(self) -> None:
        pass

    def synchronize(self) -> None:
        pass


torch.cuda.Event = _Event  # type: ignore[misc, assignment]
