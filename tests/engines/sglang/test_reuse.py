"""One server stores a prompt, and a fresh one answers from it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engines.sglang.models import FLAGS, save_adapter
from tests.engines.sglang.server import PAGE, connect_flags, download, new_prompt, next_turn
from tests.engines.support import MODEL

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [("mha", 1), ("mla", 1), ("window", 1), ("recurrent", 1), ("mha", 2), ("mla", 2)],
)
def test_a_fresh_server_reuses_every_full_page(kind, ranks, model, server, node):
    flags = [*connect_flags(node.address), *FLAGS[kind], "--tp-size", ranks]
    prompt = new_prompt(1)
    with server(model(kind), *flags) as writer:
        turn, computed = next_turn(prompt, writer.answer(prompt))
        stored = node.counters()["dram_blocks"]
        uncached = writer.answer(turn, cache_salt="another user")
    assert uncached.loaded == 0

    with server(model(kind), *flags, hash_seed=2) as reader:
        reused = reader.generate(turn)
    assert reused.tokens == uncached.tokens
    assert reused.loaded == (computed if kind == "recurrent" else computed // PAGE * PAGE)
    if kind in ("mha", "mla"):
        assert stored == computed // PAGE * (1 if kind == "mla" else ranks)


def test_a_trained_model_from_the_hub(server, node):
    download("config.json", "model.safetensors")
    flags, prompt = connect_flags(node.address), new_prompt(1)
    with server(MODEL, *flags) as writer:
        cold = writer.answer(prompt)
    with server(MODEL, *flags, hash_seed=2) as reader:
        assert reader.generate(prompt) == (cold.tokens, len(prompt) // PAGE * PAGE)
    assert cold.loaded == 0


def test_an_adapter_misses_the_base_model_and_its_own_earlier_weights(
    model, server, node, tmp_path
):
    folder, prompt = save_adapter(tmp_path / "tuned", seed=1), new_prompt(1)
    lora = ["--lora-paths", f"tuned={folder}", "--lora-backend", "torch_native"]
    with server(model(), *connect_flags(node.address), *lora) as live:
        base, first = live.answer(prompt), live.answer(prompt, lora_path="tuned")
        assert live.answer(prompt, lora_path="tuned") == (first.tokens, len(prompt) // PAGE * PAGE)

        assert live.call("POST", "/unload_lora_adapter", lora_name="tuned").ok
        save_adapter(folder, seed=2)
        assert live.call("POST", "/load_lora_adapter", lora_name="tuned", lora_path=str(folder)).ok
        second = live.answer(prompt, lora_path="tuned")
    assert base.loaded == first.loaded == second.loaded == 0
    assert base.tokens != first.tokens != second.tokens


def test_the_tokens_depend_on_the_loaded_pages(model, server, node):
    """Or equal tokens would prove nothing. Giving other weights the same name forces a bad hit."""
    flags, prompt = connect_flags(node.address, "--weights-id", "same"), new_prompt(1)
    with server(model(seed=1), *flags) as writer:
        writer.answer(prompt)
    with server(model(), *flags) as reader:
        misled, uncached = reader.answer(prompt), reader.answer(prompt, cache_salt="another user")
    assert misled.loaded > 0
    assert misled.tokens != uncached.tokens


def test_concurrent_conversations_with_chunked_prefill(model, server, node):
    prompts = [new_prompt(seed, length=300 + 9 * seed) for seed in range(8)]
    flags = [*connect_flags(node.address), "--chunked-prefill-size", 128]
    with server(model()) as plain, server(model(), *flags) as cached, ThreadPoolExecutor(8) as pool:
        held = [0] * len(prompts)
        for _ in range(3):
            answers = list(pool.map(cached.generate, prompts))
            cached.forget()
            assert [one.tokens for one in answers] == [plain.answer(p).tokens for p in prompts]
            assert [one.loaded for one in answers] == [count // PAGE * PAGE for count in held]
            prompts, held = zip(*map(next_turn, prompts, answers), strict=True)


def test_a_weight_update_turns_the_backend_off_until_the_weights_are_named(model, server, node):
    prompt, path = new_prompt(1), "/hicache/storage-backend"

    def attach(*options):
        assert live.call("DELETE", path).ok
        extra = connect_flags(node.address, *options)[-1]
        return live.call(
            "PUT",
            path,
            hicache_storage_backend="dynamic",
            hicache_storage_backend_extra_config_json=extra,
        )

    with server(model(), *connect_flags(node.address)) as live:
        old = live.answer(prompt)
        assert live.answer(prompt).loaded > 0
        blocks = node.counters()["dram_blocks"]

        assert live.call("POST", "/update_weights_from_disk", model_path=str(model(seed=1))).ok
        new = live.answer(prompt)
        assert new.loaded == 0
        assert new.tokens != old.tokens
        live.answer(new_prompt(2))
        assert node.counters()["dram_blocks"] == blocks

        assert "weights_id" in attach().text
        assert attach("--weights-id", "step-2").ok
        assert live.answer(prompt) == new
        again = live.answer(prompt)
        assert again.loaded > 0
        assert again.tokens == new.tokens
