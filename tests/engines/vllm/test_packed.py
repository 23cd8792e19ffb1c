"""Packed blocks in both connectors."""

import pytest

from tests.engines.vllm import direct, tiering
from tests.engines.vllm.harness import BLOCK

WAYS = {
    "whole": (lambda node: direct.connector(node, packed=True), direct.forget),
    "layerwise": (lambda node: direct.connector(node, packed=True, layerwise=True), direct.forget),
    "portable": (lambda node: direct.connector(node, packed=True, portable=True), direct.forget),
    "tier": (
        lambda node: tiering.ctxmem_tier(node.address, settings={"packed": True}),
        tiering.forget,
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_packed_blocks_give_the_answer_of_vllms_own_cache(
    start_engine, start_node, new_prompt, way
):
    (config, forget), node = WAYS[way], start_node(*direct.ROOMY)
    engine, prompt = (
        start_engine(kv_transfer_config=config(node), dtype="bfloat16"),
        new_prompt(4 * BLOCK + 3),
    )
    engine.answer(prompt)
    own = engine.answer(prompt, logprobs=0)
    forget(engine)
    loaded = engine.answer(prompt, logprobs=0)
    assert (loaded.cached, loaded.tokens, loaded.logprob) == (4 * BLOCK, own.tokens, own.logprob)
    for held in direct.holdings(node):
        assert held.identity.dtype.startswith("packed:")
        assert held.bytes < held.blocks * held.identity.block_bytes / 1.25
