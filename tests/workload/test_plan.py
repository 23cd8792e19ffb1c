import json
import random

import pytest

from ctxmem.workload.plan import hardware
from ctxmem.workload.plan.estimates import Assumptions, make_plan
from ctxmem.workload.plan.shape import Shape
from ctxmem.workload.plan.traffic import steady_traffic
from ctxmem.workload.replay.simulation import Bandwidths
from tests.workload.support import agent_sessions, figures, invoke, mooncake, refusal, write_lines

PUBLISHED = ["--kv-dtype", "fp8", "--token-rate", 4200, "--ttl", "1h"]
PUBLISHED += ["--write-rate", "1.9GB/s", "--drives", 8, "--drive-size", "12.8TB"]
MB_TOKENS = ["plan", "--token-bytes", "1MB"]


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(
        json.dumps({"num_hidden_layers": 62, "num_key_value_heads": 8, "head_dim": 128})
    )
    return path


def test_the_published_case(config):
    plan = figures("plan", config, *PUBLISHED)
    assert plan["token_bytes"] == 124 * 1024
    assert plan["traffic"]["flash_bytes"] == pytest.approx(1.92e12, rel=1e-3)
    assert plan["endurance"]["dwpd_striped"] == pytest.approx(1.6, abs=0.01)
    assert plan["endurance"]["dwpd_mirrored"] == pytest.approx(3.2, abs=0.01)
    text = invoke("plan", config, *PUBLISHED).stdout
    for figure in ("modelled, not measured", "124KiB", "1.92 TB", "1.60", "3.21"):
        assert figure in text


def test_a_steady_load_gives_sizes_rates_and_costs():
    load = ["--token-rate", 1000, "--ttl", "1d", "--dram-ttl", 100, "--hit-rate", 0.8]
    prices = ["--dram-price", 2, "--flash-price", 0.01, "--engine-price", 36]
    plan = figures(*MB_TOKENS, *load, *prices, "--prefill-rate", 2000)
    traffic = plan["traffic"]
    assert (traffic["dram_bytes"], traffic["flash_bytes"]) == (100e9, 86.4e12)
    assert (traffic["write_bytes_per_s"], traffic["read_bytes_per_s"]) == pytest.approx((1e9, 4e9))
    assert plan["flash_provisioned_bytes"] == pytest.approx(108e12)
    assert plan["endurance"]["dwpd_striped"] == pytest.approx(0.8)
    saved = 2 * 730 * 36  # two engines' worth of prefill
    costs = {"dram": 200, "flash": 1080, "prefill_saved": saved, "net_saving": saved - 1280}
    assert plan["monthly_cost"] == pytest.approx(costs)
    # A token costs 5e-6 to prefill, and 2e-3 a month in DRAM.
    assert plan["break_even"]["dram_keep_seconds"] == pytest.approx(730 * 3600 / 400)
    assert figures(*MB_TOKENS, *load, *prices[:2])["monthly_cost"]["net_saving"] is None


def test_flash_is_priced_at_the_size_that_bears_the_writes():
    load = [*MB_TOKENS, "--token-rate", 1000, "--ttl", "1h", "--flash-price", 0.01]
    assert figures(*load)["monthly_cost"]["flash"] == pytest.approx(864)  # a day's writes
    assert figures(*load, "--drive-size", "10TB")["monthly_cost"]["flash"] == pytest.approx(100)


def test_a_packed_namespace_needs_less_dram_and_link_but_the_same_flash():
    load = [*MB_TOKENS, "--token-rate", 1000, "--ttl", "1d"]
    plain, packed = figures(*load)["traffic"], figures(*load, "--packed")["traffic"]
    for name, ratio in {"dram_bytes": 1.4, "read_bytes_per_s": 1.4, "flash_bytes": 1}.items():
        assert plain[name] / packed[name] == pytest.approx(ratio)


def test_packed_dram_holds_more_of_a_trace(tmp_path):
    trace = ["--trace", write_lines(tmp_path / "t.jsonl", agent_sessions(24, 30)), "--simulate"]

    def hits(blocks, *more):
        return figures("replay", *trace[1:], "--capacity-blocks", blocks, *more)["hit_rate"]

    assert hits(200) < hits(200, "--packed") == hits(280)


def test_it_says_when_the_index_limits_capacity():
    drives = ["--write-rate", "1GB/s", "--drives", 8, "--drive-size", "15TB"]
    small = ["plan", "--token-bytes", "1KB", *drives]
    index = figures(*small)["index"]
    assert (index["block_bytes"], index["entries"], index["nodes"]) == (16e3, 6e9, 12)
    text = " ".join(invoke(*small).stdout.split())
    assert "The index limits capacity" in text
    assert "fill 8.3% of the tiers. Use 12 nodes, or blocks of 192 tokens" in text
    index = figures(*small, "--page-tokens", 192)["index"]
    assert (index["entries"], index["nodes"]) == (500e6, 1)
    assert index["memory_bytes"] == pytest.approx(500e6 * 60 / 0.75)
    assert "limits capacity" not in invoke(*small, "--page-tokens", 192).stdout


def test_reloading_wins_from_some_length_on_or_never():
    links = ["--link-bandwidth", "2GB/s", "--flash-bandwidth", "0.9GB/s", "--latency", "10.1ms"]
    even = figures(*MB_TOKENS, *links, "--prefill-rate", 1000)["break_even"]
    assert (even["bytes_per_s"], even["dram_tokens"], even["flash_tokens"]) == (1e9, 21, None)


def test_a_trace_gives_the_token_ratio_before_and_after_hits(tmp_path):
    requests = [mooncake(20_000 * n, range(n + 1), output=128) for n in range(4)]
    path = write_lines(tmp_path / "t.jsonl", [*requests, mooncake(100_000, range(4), output=0)])
    plan = figures(*MB_TOKENS, "--trace", path, "--dram", "10GB")
    before, after = plan["trace"]["ratio_before"], plan["trace"]["ratio_after"]
    assert (before["overall"], before["p50"], before["shares"]) == (10, 10, [0, 0.5, 0.5, 0, 0])
    assert (after["overall"], after["p99"], after["shares"]) == (4, 4, [0, 1, 0, 0, 0])
    block = 512e6
    assert plan["traffic"]["write_bytes_per_s"] == pytest.approx(4 * block / 100)
    assert plan["traffic"]["read_bytes_per_s"] == pytest.approx(10 * block / 100)
    assert plan["traffic"]["peak_read_bytes_per_s"] == pytest.approx(7 * block / 60)


def test_the_sizes_for_a_trace_reach_their_goals_behind_hbm(tmp_path):
    path = write_lines(tmp_path / "t.jsonl", agent_sessions(24, 30))
    engines = ["--engines", 4, "--hbm-blocks", 60, "--routing", "random", "--policy", "lru"]
    found = figures(*MB_TOKENS, "--trace", path, *engines)["trace"]
    alone, possible = found["hbm_alone_hit_rate"], found["ideal_hit_rate"]
    assert 0 < alone < found["hit_rate"] <= possible

    def part_gained(blocks):
        replayed = figures("replay", path, "--simulate", "--capacity-blocks", blocks, *engines)
        return replayed["gain_over_hbm"] / (possible - alone)

    for tier, goal in (("dram_blocks", 0.8), ("flash_blocks", 0.99)):
        blocks = found["setup"][tier]
        assert part_gained(int(blocks / 1.2)) < goal <= part_gained(blocks)
    assert "After HBM's" in invoke(*MB_TOKENS, "--trace", path, *engines).stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--token-rate", 10], "both --token-rate and --ttl"),
        (["--token-rate", "nan", "--ttl", 1], "not between"),
        (["--token-rate", "4,200", "--ttl", 1], "not a number"),
        (["--token-rate", 10, "--ttl", "1 week"], "not a time"),
        (["--link-bandwidth", "200Gb/s"], "may mean bits"),
        (["--drives", 8], "needs --drive-size"),
        (["--write-rate", "1GB/s"], "--drive-size"),
        (["--hbm-blocks", 8], "needs --trace"),
        (["--generate", "--ttl", 60], "not for a trace"),
        (["--generate", "--sessions", 1, "--dram", "1KB"], "--dram must hold"),
        (["--token-bytes", "1KB"], "either"),
    ],
    ids=str,
)
def test_an_option_that_is_wrong_or_would_do_nothing_is_refused(config, options, message):
    assert message in refusal("plan", config, *options)


def test_a_load_that_the_link_cannot_carry_is_named():
    load = ["plan", "--token-bytes", "256KiB", "--ttl", "1h", "--token-rate"]
    assert figures(*load, 2000)["problems"] == []
    text = " ".join(invoke(*load, 20_000).stdout.split())
    assert text.startswith("This load cannot work as described")
    assert "The load moves 99.6 GB/s" in text and "it takes 4." in text


def test_rates_leave_out_the_fading_tail(tmp_path):
    def session(number, turns):
        requests = [{"t": t, "hash_ids": [t]} for t in range(turns)]
        return {"id": str(number), "requests": requests}

    path = write_lines(tmp_path / "t.jsonl", [session(n, 300 if n else 3000) for n in range(4)])
    traffic = figures(*MB_TOKENS, "--trace", path, "--dram", "1GB")["traffic"]
    assert traffic["write_bytes_per_s"] == pytest.approx(4 * 64e6, rel=0.05)


@pytest.mark.parametrize("seed", range(60))
def test_a_plan_stays_within_its_bounds(seed):
    rng = random.Random(seed)
    token_bytes, rate, ttl = (10 ** rng.uniform(low, low + 3) for low in (3.5, 2, 2))
    traffic = steady_traffic(token_bytes, rate, ttl, 300, rng.random(), 1)
    engines = rng.randint(1, 50)
    given = Assumptions(
        1, 1, 20, 1e4, engines, 2048, 16, 1e-3, Bandwidths(25e9, 7e9), None, 1, None
    )
    plan = make_plan(Shape("", round(token_bytes)), given, traffic, None)
    assert 0 <= plan.monthly_cost.prefill_saved <= engines * 730 * 20
    assert any("Even with the cache" in one for one in plan.problems) == (rate > engines * 1e4)
    for kind, design in zip(hardware.KINDS, plan.designs, strict=True):
        flash = design.nodes * design.drives * hardware.DRIVE_BYTES
        assert design.drives <= hardware.DRIVES and design.dram_bytes <= kind.arena_bytes
        assert design.nodes * kind.link_bytes_per_s >= traffic.read_bytes_per_s
        assert flash >= max(traffic.flash_bytes / 0.8, traffic.write_bytes_per_s * 86_400)
        assert design.nodes - 1 < design.nodes_by_limit[design.limit] <= design.nodes


@pytest.mark.parametrize(
    ("declared", "value_bytes"),
    [
        ({"kv_cache_scheme": {"num_bits": 8, "type": "float"}}, 1),
        ({"quantization": {"kv_cache_quant_algo": "FP8"}}, 1),
        ({"quant_method": "fp8", "kv_cache_scheme": None}, 2),
        ({"kv_cache_quant_algo": "NVFP4"}, None),
    ],
)
def test_a_checkpoint_may_declare_its_kv_type(tmp_path, declared, value_bytes):
    model = {"num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8}
    path = write_lines(tmp_path / "config.json", [model | {"quantization_config": declared}])
    assert figures("plan", path, "--kv-dtype", "fp32")["token_bytes"] == 64
    if value_bytes:
        assert figures("plan", path)["token_bytes"] == 16 * value_bytes
    else:
        assert "not modelled" in refusal("plan", path)


def test_each_ranks_share_of_an_engines_block_takes_an_index_entry(tmp_path):
    model = {"num_hidden_layers": 2, "num_attention_heads": 16, "num_key_value_heads": 4}
    config = write_lines(tmp_path / "config.json", [model | {"head_dim": 64}])
    trace = write_lines(tmp_path / "t.jsonl", [mooncake(1000 * n, [n]) for n in range(3)])

    def entries(*more):
        return figures("plan", config, "--trace", trace, "--dram", "32MiB", *more)["index"][
            "entries"
        ]

    assert entries() == (32 << 20) / (2048 * 16)  # vLLM's blocks, not the trace's 512 tokens
    assert entries("--tp", 4) == entries("--page-tokens", 4) == 4 * entries()


@pytest.mark.parametrize("seed", range(8))
def test_a_traces_plan_stays_within_its_bounds_and_agrees_with_a_replay(tmp_path, seed):
    rng = random.Random(seed)
    path = write_lines(tmp_path / "t.jsonl", agent_sessions(12, 20, seed))
    engines = rng.randint(1, 4)
    given = ["--engines", engines, "--hbm-blocks", rng.randint(5, 80), "--engine-price", 20]
    given += [
        "--dram-price",
        0.3,
        "--flash-price",
        0.005,
        "--prefill-rate",
        10 ** rng.uniform(1, 4),
    ]
    plan = figures(*MB_TOKENS, "--trace", path, *given)
    found, traffic, cost = plan["trace"], plan["traffic"], plan["monthly_cost"]
    assert found["hbm_alone_hit_rate"] <= found["hit_rate"] <= found["ideal_hit_rate"] + 1e-9
    assert 0 <= cost["prefill_saved"] <= engines * 730 * 20
    assert traffic["flash_read_bytes_per_s"] <= traffic["read_bytes_per_s"]
    assert traffic["read_bytes_per_s"] <= traffic["peak_read_bytes_per_s"]

    sizes = ["--capacity-blocks", found["setup"]["dram_blocks"], "--block-bytes", "64MB"]
    sizes += ["--flash-blocks", found["setup"]["flash_blocks"]]
    replayed = figures("replay", path, "--simulate", *sizes, *given)
    for part in ("dram", "prefill_saved"):
        assert replayed["savings"]["monthly_cost"][part] == pytest.approx(cost[part])


def test_rates_leave_out_the_time_in_which_lanes_open(tmp_path):
    turns = [{"t": t, "hash_ids": [t], "in": 40} for t in range(50)]
    path = write_lines(tmp_path / "t.jsonl", [{"requests": turns}] * 128)
    plan = figures(*MB_TOKENS, "--trace", path, "--dram", "1GB", "--lanes", 32)
    assert plan["trace"]["facts"]["sessions_at_once"] == 32
    assert plan["traffic"]["write_bytes_per_s"] == pytest.approx(32 * 64e6, rel=0.03)
    assert plan["traffic"]["computed_tokens_per_s"] == pytest.approx(32 * 40, rel=0.03)


def test_packing_shrinks_a_traces_dram_but_not_its_flash(tmp_path):
    load = [*MB_TOKENS, "--trace", write_lines(tmp_path / "t.jsonl", agent_sessions(24, 30))]
    plain, packed = (figures(*load, *more)["trace"]["setup"] for more in ([], ["--packed"]))
    assert packed["flash_blocks"] == plain["flash_blocks"] > 0
    assert plain["dram_blocks"] / packed["dram_blocks"] == pytest.approx(1.4, rel=0.01)


def test_a_sliding_window_is_read_only_once_a_load(tmp_path):
    model = {"num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8, "sliding_window": 512}
    config = write_lines(tmp_path / "config.json", [model | {"model_type": "mistral"}])
    trace = write_lines(tmp_path / "t.jsonl", [mooncake(1000 * n, range(10)) for n in range(5)])
    traffic = figures("plan", config, "--trace", trace, "--dram", "1GB")["traffic"]
    assert traffic["read_bytes_per_s"] == pytest.approx(512 * 32)


def test_drives_that_would_wear_out_are_named_and_a_write_rate_sizes_the_nodes():
    load = [*MB_TOKENS, "--token-rate", 500, "--ttl", "1h", "--hit-rate", 0.5]
    (problem,) = figures(*load, "--drive-size", "20TB")["problems"]
    assert "written 2.16 times a day" in problem
    assert not figures(*load, "--drive-size", "20TB", "--dwpd", 3)["problems"]
    design = figures(*load, "--write-rate", "20GB/s")["designs"][0]
    assert (design["nodes"], design["limit"]) == (15, "endurance")
    assert "serves 50.0% of the tokens" in " ".join(invoke(*load).stdout.split())
