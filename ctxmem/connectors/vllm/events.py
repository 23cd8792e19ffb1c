"""KV events in vLLM's format, which tell cache-aware routers what the node holds."""

from collections.abc import Iterator, Sequence

from vllm.distributed.kv_events import MEDIUM_STORAGE, BlockRemoved, BlockStored, KVCacheEvent
from vllm.v1.core.kv_cache_utils import (
    generate_block_hash_extra_keys,
    maybe_convert_block_hash,
    to_event_extra_keys,
)
from vllm.v1.request import Request

from ctxmem.connectors.vllm.announced import AnnouncedBlocks, Exists
from ctxmem.types.arguments import Keys


class BlockEvents:
    """Events for one full-attention cache group. Used on the scheduler's thread; never blocks.

    `hash_tokens` is the number of tokens between two of a request's `block_hashes`. One key covers
    `blocks_a_key` of vLLM's blocks. `exists(keys)` returns for each key whether every rank has it;
    it runs on another thread, may block, and must not count as a use of the blocks.
    """

    def __init__(
        self, exists: Exists, group: int, block_tokens: int, hash_tokens: int, blocks_a_key: int
    ) -> None:
        self._announced: AnnouncedBlocks[Sequence[bytes]] = AnnouncedBlocks(exists)
        self._blocks_a_key = blocks_a_key
        self._group, self._block_tokens = group, block_tokens
        self._hashes_a_block = block_tokens // hash_tokens
        self._stored: list[KVCacheEvent] = []

    def held(self, request: Request, keys: Keys) -> None:
        """Announces the request's first blocks as stored, skipping those already announced."""
        # Routers know a block by the hash that vLLM's own events give it, not by our key.
        hashes = request.block_hashes[self._hashes_a_block - 1 :: self._hashes_a_block]
        each = self._blocks_a_key
        keys = keys[: len(hashes) // each]
        names = [hashes[index * each : (index + 1) * each] for index in range(len(keys))]
        for run in _runs(self._announced.add(keys, names)):
            blocks = range(run.start * each, run.stop * each)
            self._stored.append(self._describe(request, hashes, blocks))

    def lost(self, keys: Keys | None = None) -> None:
        """Withdraws blocks that failed to load, or all blocks if `keys` is None."""
        self._announced.drop(keys)

    def take(self) -> list[KVCacheEvent]:
        """Returns the events since the last call, for the connector's `take_events`."""
        events, self._stored = self._stored, []
        if lost := self._announced.take_lost():
            hashes = [maybe_convert_block_hash(one) for name in lost for one in name]
            events.append(BlockRemoved(hashes, MEDIUM_STORAGE, group_idx=self._group))
        return events

    def close(self) -> None:
        self._announced.close()

    def _describe(self, request: Request, hashes: Sequence[bytes], run: range) -> BlockStored:
        size, lora = self._block_tokens, request.lora_request
        extras, next_media = [], 0
        for block in run:
            extra, next_media = generate_block_hash_extra_keys(
                request, block * size, (block + 1) * size, next_media
            )
            extras.append(extra)
        parent = maybe_convert_block_hash(hashes[run.start - 1]) if run.start else None
        return BlockStored(
            block_hashes=[maybe_convert_block_hash(hashes[block]) for block in run],
            parent_block_hash=parent,
            token_ids=request.all_token_ids[run.start * size : run.stop * size],
            block_size=size,
            lora_id=lora.adapter_id if lora else None,
            medium=MEDIUM_STORAGE,
            lora_name=lora.name if lora else None,
            extra_keys=to_event_extra_keys(extras),
            group_idx=self._group,
            kv_cache_spec_kind="full_attention",
        )


def _runs(indices: Sequence[int]) -> Iterator[range]:
    start = 0
    for end in range(1, len(indices) + 1):
        if end == len(indices) or indices[end] != indices[end - 1] + 1:
            yield range(indices[start], indices[end - 1] + 1)
            start = end
