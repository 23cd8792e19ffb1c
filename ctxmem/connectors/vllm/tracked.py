"""What the scheduler's half of either connector knows of a request."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctxmem.connectors.vllm.epoch import Epoch
from ctxmem.connectors.vllm.groups import Group
from ctxmem.connectors.vllm.keys import Chain, adapter_id, media_is_hashed
from ctxmem.connectors.vllm.messages import Adapter
from ctxmem.errors import Error
from ctxmem.logs import limited
from ctxmem.types.arguments import MAX_TEXT_BYTES, Keys
from ctxmem.types.keys import salt_digest
from ctxmem.types.sessions import HINTS

log = limited("ctxmem.requests")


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
        self.session = _session(self.params.get("ctxmem_session")) or _session(request.session_id)
        self.hint = next((hint for hint in HINTS if hint == self.params.get("ctxmem_hint")), None)
        self.is_hinted = False
        self.adapter_contents = adapter_contents
        self._groups, self._epoch, self._lookahead = groups, epoch, lookahead
        self._chains: dict[int, Chain] = {}
        # By group: the blocks that the node had when last asked, and the next one to save.
        self.stored: dict[int, NDArray[np.bool_]] = {
            group.number: np.zeros(0, np.bool_) for group in groups
        }
        self.next_to_save = dict.fromkeys(self.stored, 0)
        self.outcomes: NDArray[np.uint32] | None = (
            None  # of the first full-attention group's blocks
        )
        self.is_arriving = False  # a put was writing the first block that the node lacked
        # While it waits for another engine's puts: the hit so far, and the last sign of them.
        self.last_hit = 0
        self.last_progress: float | None = None
        self.local_tokens = 0  # vLLM's own hit
        self.admitted_tokens = 0  # its length when admitted; later tokens are decoded one by one
        self.scheduled_tokens = 0  # whose KV is in place once the steps under way have run
        self.load_attempts = 0
        self.saves_under_way = 0
        self.all_saved = True
        self.prompt_announced = False

    @property
    def adapter(self) -> Adapter | None:
        if self.adapter_contents is None:
            return None
        return Adapter(self.request.lora_request, self.adapter_contents.result())

    @property
    def hashing_its_adapter(self) -> bool:
        return self.adapter_contents is not None and not self.adapter_contents.done()

    @property
    def nameable_tokens(self) -> int:
        """The number of leading tokens whose blocks can be given keys.

        Sampled tokens of a streaming session are left out, since it may still discard them.
        """
        request = self.request
        known: int = request.num_prompt_tokens if request.resumable else request.num_tokens
        return max(0, known - self._lookahead)

    def keys(self, group: Group, blocks: int) -> Keys:
        if group.block_tokens not in self._chains:
            adapter = self.adapter
            variant = f"{self._epoch}{f'/{adapter.contents}' if adapter else ''}"
            chain = Chain(group.shards[0], self.request, variant, self._lookahead, group.portable)
            self._chains[group.block_tokens] = chain
        return self._chains[group.block_tokens].keys(blocks)

    def derive_keys(self) -> bool:
        """Returns False if the keys cannot be derived, and the request must bypass the cache."""
        try:
            if not self._chains:  # reject a bad salt now, even if no block is full yet
                salt_digest(self.request.cache_salt or "")
            for group in self._groups:
                self.keys(group, self.nameable_tokens // group.block_tokens)
        except (Error, OSError) as error:
            log.warning("request %s is not cached: %s", self.request.request_id, error)
            return False
        return True

    def forget_stored(self) -> None:
        """Forgets what the node had, so all blocks are saved again.

        It takes only those it lacks.
        """
        self.stored = {number: flags[:0] for number, flags in self.stored.items()}
        self.next_to_save = dict.fromkeys(self.stored, 0)


class Tracker:
    def __init__(self, config: Any, groups: Sequence[Group], epoch: Epoch, lookahead: int) -> None:
        self._config, self._groups, self._epoch, self._lookahead = config, groups, epoch, lookahead
        self._adapter_hasher = ThreadPoolExecutor(1, "ctxmem-adapters")

    def track(self, request: Any) -> Tracked | None:
        """Returns None if the request must bypass the cache."""
        epoch = self._epoch.name
        if epoch is None or (request.mm_features and not media_is_hashed(self._config)):
            return None
        lora = request.lora_request
        contents = self._adapter_hasher.submit(adapter_id, lora) if lora else None
        return Tracked(request, self._groups, epoch, self._lookahead, contents)

    def close(self) -> None:
        self._adapter_hasher.shutdown(wait=False, cancel_futures=True)


def _session(value: object) -> str | None:
    """Returns the session id if it is valid. An API caller's bad one must not fail the request."""
    if isinstance(value, str) and 0 < len(value.encode(errors="surrogatepass")) <= MAX_TEXT_BYTES:
        return value
    return None
