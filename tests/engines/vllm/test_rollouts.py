"""Files that change under a starting engine never give another engine a wrong hit."""

import shutil

import pytest

from tests.engines.vllm.harness import BLOCK
from tests.engines.vllm.tiering import CONNECTORS

EACH = pytest.mark.parametrize("kind", CONNECTORS)


@EACH
def test_a_link_that_moves_after_the_load(kind, launcher, start_engine, node, tmp_path, new_prompt):
    link, prompt = tmp_path / "current", new_prompt(4 * BLOCK + 5)
    link.symlink_to(launcher.model())
    transfer = {"kv_transfer_config": CONNECTORS[kind](node)}
    with launcher.fork() as old:
        old.call("probes.move_link_after_loading", str(link), launcher.model(seed=1))
        old.start(str(link), **transfer)
        old.answer(prompt)
        assert "changed while the weights were being loaded" in old.log()
    assert node.counters()["blocks"]
    assert [start_engine(str(link), **transfer).answer(prompt).cached for _ in "ab"] == [
        0,
        4 * BLOCK,
    ]


@EACH
def test_an_adapter_replaced_under_its_first_request(
    kind, launcher, start_engine, node, tmp_path, new_prompt
):
    """The blocks are the old adapter's, so the rest must be computed with it too."""
    old, new = (launcher.lora(launcher.model(), seed) for seed in (1, 2))
    lora = {
        "lora_name": "a",
        "lora_int_id": 1,
        "lora_path": str(shutil.copytree(old, tmp_path / "a")),
    }
    arguments = {"kv_transfer_config": CONNECTORS[kind](node), "enable_lora": True}
    prompt = new_prompt(4 * BLOCK + 5)
    right = start_engine(**arguments).answer(prompt, lora=lora)

    engine = start_engine(**arguments)
    name, gets = engine.submit(prompt, lora=lora), node.counters()["get_hit_blocks_total"]
    while engine.step()[name] != "WAITING_FOR_REMOTE_KVS":
        pass
    shutil.copytree(new, tmp_path / "a", dirs_exist_ok=True)
    (reply,) = engine.finish(name)
    assert node.counters()["get_hit_blocks_total"] > gets
    assert (reply.cached, reply.tokens) == (4 * BLOCK, right.tokens)
