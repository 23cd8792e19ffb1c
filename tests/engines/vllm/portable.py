"""What the tests of portable blocks share."""

import ctxmem
from ctxmem.cli.output import as_plain
from ctxmem.types.portable_keys import PortableChain
from tests.engines.vllm.direct import holdings, purge

PORTABLE = {"portable": True}


def swap_heads(node, prompt, swap=True):
    """Stores the blocks of a model with two KV heads again, each under the other head's name."""
    with ctxmem.connect(node.address) as client:
        caches = [client.namespace(**as_plain(each.identity)) for each in holdings(node)]
        keys = PortableChain(caches[0].block_tokens).extend(prompt[:-1])
        blocks = [bytearray(len(keys) * cache.block_bytes) for cache in caches]
        for cache, data in zip(caches, blocks, strict=True):
            assert cache.get(keys, data).ok.all()
        purge(node, tenant="default")
        for number, cache in enumerate(caches):
            assert cache.put(keys, blocks[number ^ swap]).ok.all()
