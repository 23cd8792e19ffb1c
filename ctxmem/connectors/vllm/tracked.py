"""What the scheduler's half knows of one request."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctxmem.client.arguments import MAX_TEXT_BYTES, Keys
from ctxmem.client.session import HINTS
from ctxmem.connectors.vllm.groups import Group
from ctxmem.connectors.vllm.keys import Chain
from ctxmem.connectors.vllm.messages import Adapter


class Tracked:
    def __init__(
        self,
        request: Any,
        groups: Sequence[Group],
        epoch: str,
        lookahead: int,
        adapter_contents: "Future[str] | None",
    ) -> None:
        self.request, self.arrival = request, time.monotonic()
        params = request.kv_transfer_params
        self.params: dict[str, Any] = params if isinstance(params, dict) else {}
        self.session = _session(self.params.get("ctxmem_session"))
        self.hint = next((hint for hint in HINTS if hint == self.params.get("ctxmem_hint")), None)
        self.adapter_contents = adapter_contents
        self._epoch, self._lookahead = epoch, lookahead
        self._chains: dict[int, Chain] = {}
        # By group: the blocks that the node had when last asked, and the next one to save.
        self.stored: list[NDArray[np.bool_]] = [np.zeros(0, np.bool_) for _ in groups]
        self.next_to_save = [0 for _ in groups]
        self.local_tokens = 0  # vLLM's own hit
        self.admitted_tokens = 0  # beyond these it advances a token at a time
        self.scheduled_tokens = 0  # whose KV is in place once the steps under way have run
        self.fruitless_loads = 0
        self.saves_under_way = 0
        self.all_saved = True
        self.prompt_announced = False

    @property
    def adapter(self) -> Adapter | None:
        if self.adapter_contents is None:
            return None
        lora = self.request.lora_request
        return Adapter(lora.lora_name, lora.lora_int_id, self.adapter_contents.result())

    @property
    def nameable_tokens(self) -> int:
        """Blocks up to here have keys. A streaming session may yet take back what it sampled."""
        request = self.request
        known: int = request.num_prompt_tokens if request.resumable else request.num_tokens
        return max(0, known - self._lookahead)

    def keys(self, group: Group, blocks: int) -> Keys:
        if group.block_tokens not in self._chains:
            adapter = self.adapter
            variant = f"{self._epoch}{f'/{adapter.contents}' if adapter else ''}"
            chain = Chain(group.shards[0], self.request, variant, self._lookahead)
            self._chains[group.block_tokens] = chain
        return self._chains[group.block_tokens].keys(blocks)

    def doubt_the_node(self) -> None:
        """Offers every block again; the node takes only those that it lacks."""
        self.stored = [flags[:0] for flags in self.stored]
        self.next_to_save = [0 for _ in self.next_to_save]


def _session(value: object) -> str | None:
    """It comes from the API's caller, and a bad one must not cost the request anything."""
    if isinstance(value, str) and 0 < len(value.encode(errors="surrogatepass")) <= MAX_TEXT_BYTES:
        return value
    return None
