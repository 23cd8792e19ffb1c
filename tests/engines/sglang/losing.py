"""The backend, with a page that its lookups find and its loads do not."""

import dataclasses
import json
from pathlib import Path

from ctxmem.connectors.sglang import CtxmemStorage


class LosingStorage(CtxmemStorage):
    """The setting `orders` names a file with [pool, index]: the last rank loses that page."""

    def __init__(self, config, kwargs):
        self._orders = Path(config.extra_config.pop("orders"))
        self._last_rank = config.tp_rank == config.tp_size - 1
        super().__init__(config, kwargs)

    def _get(self, transfer):
        pool, index = json.loads(self._orders.read_text())
        keys = list(transfer.keys)
        if self._last_rank and transfer.name == pool:
            keys[index] = "0" * 64
        return super()._get(dataclasses.replace(transfer, keys=keys))
