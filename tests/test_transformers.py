import copy
import shutil
import subprocess
import sys

import numpy as np
import peft
import pytest
import torch
import transformers as hf

import ctxmem
from ctxmem.connectors.transformers import PrefixCache

# Its successor, cache=, is missing from the releases of transformers for Python 3.10.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

BLOCK = 8
SMALL = {
    "vocab_size": 100,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}


def build(kind="llama", seed=0, **settings):
    torch.manual_seed(seed)
    config = hf.AutoConfig.for_model(kind, **(SMALL | settings))
    return hf.AutoModelForCausalLM.from_config(config).eval()


def with_lora(model, seed=0, alpha=8):
    torch.manual_seed(seed)
    config = peft.LoraConfig(target_modules=["k_proj"], lora_alpha=alpha, init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


def prefill(model, tokens):
    with torch.no_grad():
        return model(tokens, use_cache=True).past_key_values


def greedy(model, tokens, cache=None):
    return model.generate(tokens, past_key_values=cache, do_sample=False, max_new_tokens=8).tolist()


def assert_prefix(restored, computed, length):
    assert restored.get_seq_length() == length
    for got, want in zip(restored.layers, computed.layers, strict=True) if length else ():
        assert torch.equal(got.keys, want.keys[:, :, :length])
        assert torch.equal(got.values, want.values[:, :, :length])


@pytest.fixture
def tokens():
    """Four blocks and a bit, which no other test has stored."""
    return torch.from_numpy(np.random.default_rng().integers(100, size=(1, 4 * BLOCK + 3)))


@pytest.fixture
def attach(node):
    with ctxmem.connect(node.address) as client:
        yield lambda model: PrefixCache(model, client, block_tokens=BLOCK)


MODELS = {
    "grouped heads": build,
    "bfloat16": lambda: build().bfloat16(),
    "learned positions": lambda: build("gpt2"),
    "lora": lambda: with_lora(build()),
    "more heads than Pages has parts": lambda: build(
        hidden_size=1100, num_attention_heads=1100, num_key_value_heads=1100, head_dim=2
    ),
    "keys and values of different widths": lambda: build(
        "deepseek_v3",
        num_key_value_heads=4,
        q_lora_rank=8,
        kv_lora_rank=16,
        qk_rope_head_dim=4,
        qk_nope_head_dim=8,
        v_head_dim=8,
    ),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_another_instance_restores_the_exact_bytes(attach, tokens, make):
    writer, reader = make(), make()
    computed = prefill(writer, tokens)
    assert attach(writer).save(tokens, computed) == 4 * BLOCK
    restored = attach(reader).restore(tokens)
    assert_prefix(restored, computed, 4 * BLOCK)
    computed.crop(-3)
    assert greedy(reader, tokens, restored) == greedy(writer, tokens, computed)


def test_strided_tensors_are_stored_in_the_same_layout(attach, tokens):
    model = build()
    store, computed = attach(model), prefill(model, tokens)
    for layer in computed.layers:
        layer.keys = layer.keys.transpose(1, 2).contiguous().transpose(1, 2)
    store.save(tokens, computed)
    assert_prefix(store.restore(tokens), computed, 4 * BLOCK)


def test_cpu_tensors_are_not_copied(attach, tokens, monkeypatch):
    model = build()
    store, computed = attach(model), prefill(model, tokens)
    first_parts, pages = [], ctxmem.Pages.__init__

    def spy(self, parts):
        first_parts.append(parts[0].data_ptr())
        pages(self, parts)

    monkeypatch.setattr(ctxmem.Pages, "__init__", spy)
    store.save(tokens, computed)
    restored = store.restore(tokens)
    assert first_parts == [cache.layers[0].keys.data_ptr() for cache in (computed, restored)]


@pytest.mark.parametrize(
    ("length", "hit"), [(0, 0), (1, 0), (BLOCK, 0), (BLOCK + 1, BLOCK), (4 * BLOCK, 3 * BLOCK)]
)
def test_one_token_is_left_to_compute(attach, tokens, length, hit):
    model = build()
    store = attach(model)
    store.save(tokens, prefill(model, tokens))
    assert store.restore(tokens[0, :length].tolist()).get_seq_length() == hit


def test_a_conversation_grows_and_forks(attach, tokens):
    model = build()
    store = attach(model)
    cache = store.restore(tokens)
    assert store.save(tokens, cache) == 0
    assert store.save(tokens, prefill(model, tokens[:, : 2 * BLOCK])) == 2 * BLOCK
    cache = store.restore(tokens)
    # The last token generated never enters the cache, so the fifth block is not whole.
    output = model.generate(tokens, past_key_values=cache, do_sample=False, max_new_tokens=5)
    assert store.save(output, cache) == 4 * BLOCK
    assert_prefix(store.restore(output), cache, 4 * BLOCK)
    output[0, BLOCK] = (output[0, BLOCK] + 1) % 100
    assert_prefix(store.restore(output), cache, BLOCK)


def test_salts_do_not_share(attach, tokens):
    model = build()
    store = attach(model)
    store.save(tokens, prefill(model, tokens), salt="a")
    hits = [store.restore(tokens, salt=salt).get_seq_length() for salt in ("a", "b", "")]
    assert hits == [4 * BLOCK, 0, 0]


def test_labels_reach_blocks_that_are_already_stored(attach, tokens, monkeypatch):
    model = build()
    store, computed = attach(model), prefill(model, tokens)
    store.save(tokens, computed, salt="a")
    calls, put = [], ctxmem.Namespace.put

    def spy(self, keys, buffer, **options):
        calls.append((len(keys), options["salt"], options["session"], options["ttl"]))
        return put(self, keys, buffer, **options)

    monkeypatch.setattr(ctxmem.Namespace, "put", spy)
    store.save(tokens, computed, salt="a")
    store.save(tokens, computed, salt="a", session="chat", ttl=60)
    assert calls == [(4, "a", "chat", 60)]


def edit_one_weight(model):
    with torch.no_grad():
        model.model.layers[0].self_attn.k_proj.weight[0, 1] += 1


CHANGES = {
    "one weight": edit_one_weight,
    "reloaded weights": lambda model: model.load_state_dict(build(seed=1).state_dict()),
    "dtype": lambda model: model.half(),
    "attention": lambda model: model.set_attn_implementation("eager"),
    "config": lambda model: model.config.update({"rms_norm_eps": 0.1}),
    "rope table": lambda model: model.model.rotary_emb.bfloat16().float(),
    "adapter": with_lora,
    "merged adapter": lambda model: with_lora(model).merge_and_unload(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_the_live_model_misses(attach, tokens, change):
    model = build()
    store = attach(model)
    assert store.save(tokens, prefill(model, tokens))
    change(model)
    assert store.restore(tokens).get_seq_length() == 0


def test_rope_scaling_and_autocast_miss(attach, tokens):
    model = build()
    store = attach(model)
    assert store.save(tokens, prefill(model, tokens))
    scaled = build(rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4})
    assert attach(scaled).restore(tokens).get_seq_length() == 0
    with torch.autocast("cpu"):
        assert store.restore(tokens).get_seq_length() == 0


def test_adapters_do_not_share(attach, tokens):
    model = with_lora(build())
    model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
    store = attach(model.eval())
    assert store.save(tokens, prefill(model, tokens))
    with model.disable_adapter():
        assert store.restore(tokens).get_seq_length() == 0
    model.set_adapter("other")
    assert store.restore(tokens).get_seq_length() == 0
    model.set_adapter("default")
    assert store.restore(tokens).get_seq_length() == 4 * BLOCK


@pytest.mark.parametrize("difference", [{"seed": 1}, {"alpha": 16}])
def test_an_adapter_is_known_by_more_than_its_name(attach, tokens, difference):
    model = with_lora(build())
    assert attach(model).save(tokens, prefill(model, tokens))
    assert attach(with_lora(build(), **difference)).restore(tokens).get_seq_length() == 0


READER = """
import sys, transformers
from ctxmem.connectors.transformers import PrefixCache
folder, address, block, *tokens = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(folder)
with PrefixCache(model, address, block_tokens=int(block)) as store:
    print(store.restore([int(token) for token in tokens]).get_seq_length())
"""


def test_a_folder_is_known_by_its_contents(node, attach, tokens, tmp_path):
    folder = tmp_path / "model"
    build().save_pretrained(folder)
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    attach(model).save(tokens, prefill(model, tokens))

    moved = shutil.copytree(folder, tmp_path / "elsewhere" / "model")
    arguments = map(str, [moved, node.address, BLOCK, *tokens[0].tolist()])
    assert int(subprocess.check_output([sys.executable, "-c", READER, *arguments])) == 4 * BLOCK

    build(seed=1).save_pretrained(moved)
    retrained = hf.AutoModelForCausalLM.from_pretrained(moved)
    assert attach(retrained).restore(tokens).get_seq_length() == 0


@pytest.mark.parametrize("lost", range(4))
def test_a_failed_block_ends_the_prefix(attach, tokens, monkeypatch, lost):
    model = build()
    store, computed = attach(model), prefill(model, tokens)
    store.save(tokens, computed)
    get = ctxmem.Namespace.get

    def lose_one(self, keys, buffer):
        keys = keys.copy()
        keys[lost] ^= 0xFF
        return get(self, keys, buffer)

    monkeypatch.setattr(ctxmem.Namespace, "get", lose_one)
    restored = store.restore(tokens)
    assert_prefix(restored, computed, lost * BLOCK)
    torch.testing.assert_close(
        model(tokens[:, lost * BLOCK :], past_key_values=restored).logits[:, -1],
        model(tokens).logits[:, -1],
    )


def test_an_outage_is_a_miss(node, attach, tokens):
    model = build()
    store, computed = attach(model), prefill(model, tokens)
    assert store.save(tokens, computed)
    node.kill()
    with PrefixCache(model, node.address, block_tokens=BLOCK) as started_while_down:
        for each in (store, started_while_down):
            assert each.save(tokens, computed) == 0
            assert greedy(model, tokens, each.restore(tokens)) == greedy(model, tokens)
    node.start()


UNSUPPORTED = {
    "SlidingWindow": lambda: build("mistral", sliding_window=4),
    "LinearAttention": lambda: build("mamba"),
    "dynamic RoPE": lambda: build(
        rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    ),
    "decoder-only": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=100, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    ).eval(),
    "prompt-learning": lambda: peft.get_peft_model(
        build(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ).eval(),
    "eval": lambda: build().train(),
    "offloaded": lambda: build().to("meta"),
}


@pytest.mark.parametrize(("reason", "make"), UNSUPPORTED.items(), ids=UNSUPPORTED)
def test_unsupported_models_are_refused_at_the_start(attach, reason, make):
    with pytest.raises(ctxmem.UsageError, match=reason):
        attach(make())


def test_unsupported_caches_are_refused(attach, tokens):
    model = build()
    store, batch = attach(model), tokens.repeat(2, 1)
    caches = {
        "StaticCache": hf.StaticCache(config=model.config, max_cache_len=64),
        # Its constructor needs a quantisation library.
        "QuantizedCache": object.__new__(hf.QuantizedCache),
        "batch of one": prefill(model, batch),
        "not this model's": prefill(build().half(), tokens),
    }
    for reason, cache in caches.items():
        with pytest.raises(ctxmem.UsageError, match=reason):
            store.save(tokens, cache)
    with pytest.raises(ctxmem.UsageError, match="batch of one"):
        store.restore(batch)


@pytest.fixture
def checkpoint(tmp_path):
    build().save_pretrained(tmp_path / "tiny")
    return lambda **options: hf.AutoModelForCausalLM.from_pretrained(tmp_path / "tiny", **options)


def test_portable_blocks_are_those_of_the_checkpoint(checkpoint, node):
    def open_store(model, **options):
        return PrefixCache(model, node.address, block_tokens=BLOCK, portable=True, **options)

    tokens, model = torch.arange(3 * BLOCK + 1)[None], checkpoint()
    computed = prefill(model, tokens)
    with open_store(model) as store:
        assert store.save(tokens, computed) == 3 * BLOCK
        with open_store(checkpoint(attn_implementation="eager")) as other:
            assert_prefix(other.restore(tokens), computed, 3 * BLOCK)
            assert other.restore(tokens, salt="other").get_seq_length() == 0
        with open_store(checkpoint(rms_norm_eps=0.1)) as other:
            assert other.restore(tokens).get_seq_length() == 0
        with torch.no_grad():
            model.model.layers[0].self_attn.k_proj.weight.mul_(2)
        assert store.restore(tokens).get_seq_length() == 0
    with pytest.raises(ctxmem.UsageError, match=r"k_proj\.weight is not as in the safetensors"):
        open_store(model)
    with open_store(model, weights_id="tuned") as store:
        assert store.restore(tokens).get_seq_length() == 0


def test_packed_blocks(node, tokens):
    model = build(hidden_size=256).to(torch.bfloat16)
    with PrefixCache(model, node.address, block_tokens=BLOCK, packed=True) as store:
        computed = prefill(model, tokens)
        assert store.save(tokens, computed) == 4 * BLOCK
        assert_prefix(store.restore(tokens), computed, 4 * BLOCK)
    assert node.counters()["bytes"] < 4 * BLOCK * 2 * 2 * 128 * 2 / 1.2
