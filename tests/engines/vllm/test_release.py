"""Blocks that the released connectors stored are hits for these."""

import pytest

from tests.engines.vllm.harness import BLOCK
from tests.engines.vllm.tiering import CONNECTORS
from tests.release.builds import release_folder


@pytest.mark.parametrize("kind", CONNECTORS)
def test_what_the_released_connector_stored_is_loaded(
    kind, launcher, start_engine, node, new_prompt
):
    prompt, site = new_prompt(4 * BLOCK + 5), str(release_folder() / "site")
    lora = {"lora_name": "a", "lora_int_id": 1, "lora_path": launcher.lora(launcher.model())}
    requests = [{}, {"salt": "pepper"}, {"lora": lora}]
    arguments = {"kv_transfer_config": CONNECTORS[kind](node), "enable_lora": True}

    with launcher.fork() as released:
        assert released.call("imports.prefer", site).startswith(site)
        released.start(launcher.model(), **arguments)
        computed = [released.answer(prompt, **options) for options in requests]
    assert [reply.cached for reply in computed] == [0, 0, 0]

    current = start_engine(**arguments)
    loaded = [current.answer(prompt, **options) for options in requests]
    assert [reply.cached for reply in loaded] == [4 * BLOCK] * 3
    assert [reply.tokens for reply in loaded] == [reply.tokens for reply in computed]
