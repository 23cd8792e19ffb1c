"""vLLM's host pool as ctxmem's blocks: a row holds one chunk of one cache group, for all ranks."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import vllm

import ctxmem
from ctxmem.connectors.vllm.groups import Group, kind_of
from ctxmem.connectors.vllm.identity import digest
from ctxmem.connectors.vllm.messages import Handshake


def pool_groups(
    client: ctxmem.Client,
    spec: Any,
    kv_cache_config: Any,
    manager: Any,
    handshakes: Sequence[Handshake],
) -> Iterator[Group]:
    """Yields the cache groups, with one of vLLM's chunks as a block and one shard for all ranks."""
    offloading = spec.config
    copies = 1 if spec.replicated_layout else offloading.parallel.world_size
    # All groups share the pool's rows, so each group's layout depends on all the others.
    layout = digest(
        [
            {digest(item) for each in handshakes for item in each.identities.items()},
            [copies, spec.cpu_page_size_per_worker, spec.blocks_per_chunk],
            [offloading.canonical_layout, offloading.kv_cache_layout, vllm.__version__],
        ]
    )
    managers = manager.coordinator.single_type_managers
    for number, (group, own) in enumerate(zip(offloading.groups, managers, strict=True)):
        ranks = [each.identities[number] for each in handshakes if number in each.identities]
        chunk_tokens = group.tokens_per_block * spec.blocks_per_chunk
        identity = dataclasses.replace(
            min(ranks, key=digest),
            block_tokens=chunk_tokens,
            block_bytes=spec.kv_bytes_per_chunk,
            layout=f"pool/{layout}",
            tp="all",
            pp="all",
            dcp="all",
            pcp="all",
        )
        kind = kind_of(kv_cache_config.kv_cache_groups[number])
        shards = [identity.namespace(client)]
        yield Group(number, kind, chunk_tokens, shards, own.get_num_skipped_tokens, chunk_tokens)
