import re
from collections import OrderedDict
from dataclasses import replace

import pytest

from ctxmem.text import printable
from ctxmem.workload.replay.curves import Estimator
from ctxmem.workload.replay.outcome import Engines, Setup
from ctxmem.workload.replay.simulation import hbm_hits, hit_rate
from ctxmem.workload.traces import sampling
from ctxmem.workload.traces.generator import generate
from ctxmem.workload.traces.sampling import sampled
from ctxmem.workload.traces.schedule import schedule
from tests.support import run_cli
from tests.workload.support import (
    Page,
    agent_sessions,
    chains,
    figures,
    invoke,
    read,
    refusal,
    request,
    session,
    write_lines,
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("trace") / "t.jsonl", agent_sessions(24, 40))


def simulated(path, blocks, *options):
    return figures("replay", path, "--simulate", "--capacity-blocks", blocks, *options)


def lru_hits(prompts, capacity):
    """A request hits its stored prefix and is stored, tail first; then the cache is cut."""
    cache, hits = OrderedDict(), 0
    for prompt in prompts:
        hits += next((n for n, block in enumerate(prompt) if block not in cache), len(prompt))
        for block in reversed(prompt):
            cache[block] = cache.pop(block, None)
        while len(cache) > capacity:
            cache.popitem(last=False)
    return hits


@pytest.mark.parametrize("capacity", [50, 300, 700, 10_000])
def test_lru_hits_what_the_textbook_one_does(path, capacity):
    prompts = chains(read(path, lanes=16, max_gap=120))
    report = simulated(path, capacity, "--policy", "lru", "--lanes", 16, "--max-gap", 120)
    assert report["blocks"] == sum(map(len, prompts))
    assert report["hit_blocks"] == report["hits"]["dram"] == lru_hits(prompts, capacity)
    assert report["recomputed_tokens"] == 64 * (report["blocks"] - report["hit_blocks"])


def test_the_default_policy_beats_lru_under_pressure_and_takes_hints():
    options = ["replay", "--generate", "--sessions", 100, "--simulate", "--capacity-blocks", 6000]
    lru, default = figures(*options, "--policy", "lru"), figures(*options)
    assert default["hit_rate"] > lru["hit_rate"] + 0.02
    assert figures(*options, "--hints")["hit_blocks"] != default["hit_blocks"]


def test_engines_keep_their_own_hbm_and_the_node_adds_to_it(path):
    trace, reports = read(path), {}
    for routing in ("sticky", "random"):
        engines = ["--engines", 3, "--hbm-blocks", 250, "--routing", routing]
        report = reports[routing] = simulated(path, 10_000, *engines)
        assert report["hit_rate"] == pytest.approx(report["ideal_hit_rate"])
        alone = report["hbm_alone_hit_rate"]
        assert report["gain_over_hbm"] == pytest.approx(report["hit_rate"] - alone)
    prompts = list(zip(chains(trace), trace.session % 3, strict=True))
    by_engine = [[prompt for prompt, engine in prompts if engine == n] for n in range(3)]
    assert reports["sticky"]["hits"]["hbm"] == sum(lru_hits(own, 250) for own in by_engine)
    assert reports["random"]["hits"]["hbm"] < reports["sticky"]["hits"]["hbm"]


@pytest.mark.parametrize("seed", range(20))
def test_an_engines_cache_hits_what_the_textbook_lru_does(tmp_path, seed):
    trace = read(write_lines(tmp_path / "t.jsonl", agent_sessions(5, 25, seed)))
    engines = Engines(1 + seed % 3, 1 + seed**2, "random", seed)
    hits, route = hbm_hits(trace, engines), engines.route(trace)
    for engine in range(engines.count):
        own = [chain for chain, to in zip(chains(trace), route, strict=True) if to == engine]
        assert hits[route == engine].sum() == lru_hits(own, engines.hbm_blocks)


@pytest.mark.parametrize("step", [2, 3, 8])
def test_a_sample_keeps_one_block_in_each_step_of_every_chain(path, step):
    trace = read(path)
    numbers = {}
    for whole, part in zip(chains(trace), chains(sampled(trace, step)), strict=True):
        for block, number in zip(whole[(step - 1) // 2 :: step], part, strict=True):
            assert numbers.setdefault(block, number) == number
    assert len(set(numbers.values())) == len(numbers)


def test_a_large_traces_curve_is_estimated_within_a_point(monkeypatch):
    monkeypatch.setattr(sampling, "_ENOUGH_BLOCKS", 100_000)
    trace, setup = schedule(generate(40)), Setup(0, engines=Engines(2, 600))
    estimator = Estimator(trace, setup)
    assert estimator.step >= 3
    for blocks in (1500, 6000):
        exact = hit_rate(trace, replace(setup, dram_blocks=blocks, policy="lru"))
        assert estimator.hit_rate(blocks, "lru") == pytest.approx(exact, abs=0.01)


def test_capacities_in_bytes_equal_those_in_blocks(path, tmp_path):
    latent = {"num_hidden_layers": 1, "kv_lora_rank": 448, "qk_rope_head_dim": 64}
    model = ["--model", write_lines(tmp_path / "config.json", [latent]), "--tp", 2, "--engines", 2]
    # A block takes 64 KiB on the node, and on each of an engine's two ranks. Flash is 80% live.
    sizes = ["--dram", "8MiB", "--flash", "80MiB", "--hbm", "8MiB"]
    in_bytes = figures("replay", path, "--simulate", *model, *sizes)
    assert in_bytes == simulated(path, 128, *model, "--flash-blocks", 1024, "--hbm-blocks", 64)
    assert in_bytes["block_bytes"] == 64 << 10
    explained = figures("explain", path, *model[:2], "--dram", "8MiB")
    assert (
        explained == figures("explain", path, "--capacity-blocks", 128) != figures("explain", path)
    )


def test_a_resumed_turn_loads_from_flash(tmp_path):
    idler = session("idler", request(0, range(8)), request(1, range(8)), request(200, range(8)))
    other = session("other", request(0, []), request(50, range(8)))
    path = write_lines(tmp_path / "t.jsonl", [idler, other])
    rates = ["--block-bytes", "1MB", "--link-bandwidth", "4GB/s", "--flash-bandwidth", "1GB/s"]
    report = simulated(path, 8, "--flash-blocks", 100, "--policy", "lru", *rates)
    assert report["hits"] == {"hbm": 0, "dram": 8, "flash": 8}
    assert (report["flash_written_blocks"], report["flash_written_bytes"]) == (16, 16e6)
    assert list(report["ordinary_loads"].values()) == pytest.approx([1, 2, 2, 2])
    assert list(report["resumed_loads"].values()) == pytest.approx([1, 8, 8, 8])


def test_the_command_shows_progress_apart_from_its_table(path):
    done = run_cli("replay", path, "--simulate", "--capacity-blocks", 500)
    assert done.returncode == 0 and "Simulating" in done.stderr
    assert re.search(rf"All hits +{simulated(path, 500)['hit_blocks']:,} ", done.stdout)
    assert "Modelled, not measured" in " ".join(done.stdout.split())


def test_the_html_report_stands_alone_and_keeps_a_traces_text_as_text(tmp_path):
    name, model = "</td><script>[bold]\x1b[2J", '"><img src=x>'
    records = list(agent_sessions(4, 20))
    records[0]["id"], records[0]["requests"][0]["model"] = name, model
    path, html = write_lines(tmp_path / "<b>.jsonl", records), tmp_path / "report.html"
    done = invoke("replay", path, "--simulate", "--capacity-blocks", 64, "--html", html)
    assert "<script>[bold]" in done.stdout and "\x1b" not in done.stdout

    page = Page(html.read_text())
    assert not {"script", "img", "b", "link"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert printable(name) in page.texts and any(printable(model) in text for text in page.texts)
    assert not any("\x1b" in text for text in page.texts)
    assert (page.tags.count("svg"), page.tags.count("polyline")) == (2, 3)
    lru = simulated(path, 32, "--policy", "lru")["hit_rate"]
    assert f"LRU, 268 MB: {lru:.2%}" in page.texts
    rates = {}
    for curve, blocks, rate in re.findall(r"([\w ]+), ([\d.]+ \w+): (\S+)%", "\n".join(page.texts)):
        rates.setdefault(blocks, {})[curve] = float(rate)
    assert len(rates) > 3 and all(
        one["Offline optimum"] == max(one.values()) for one in rates.values()
    )


def test_a_trace_of_one_request_has_a_report(tmp_path):
    path = write_lines(tmp_path / "t.json", [session("a", request(0, [1]))])
    report = simulated(path, 1, "--html", tmp_path / "report.html")
    assert (report["blocks"], report["hit_blocks"]) == (1, 0)
    assert "nan" not in (tmp_path / "report.html").read_text()


def test_ids_of_another_size_than_the_formats_get_a_warning(tmp_path):
    path = write_lines(
        tmp_path / "t.jsonl", [{"timestamp": 0, "input_length": 64, "hash_ids": [1]}]
    )
    options = ["replay", path, "--simulate", "--capacity-blocks", 1]
    assert "give --block-tokens" in invoke(*options).stderr
    assert "Warning" not in invoke(*options, "--block-tokens", 64).stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--simulate"], "needs --capacity-blocks"),
        (["--capacity-blocks", 9], "needs --simulate"),
        (["--simulate", "--dram", "1GB"], "needs --model"),
        (["--simulate", "--capacity-blocks", 9, "--hbm", "1GB"], "needs --model"),
        (["--simulate", "--capacity-blocks", 9, "--tp", 2], "needs --model"),
        (["--simulate", "--block-bytes", "1MB", "--dram", "1KB"], "must hold 1 to"),
        (["--simulate", "--block-bytes", "1MB", "--dram", "1GB", "--capacity-blocks", 9], "same"),
        (["--price", 1], "needs --engine or --simulate"),
        (["--simulate", "--capacity-blocks", 9, "--time-scale", 2], "for a live replay"),
        (["--simulate", "--capacity-blocks", 9, "--generate"], "either"),
        (["--simulate", "--capacity-blocks", 9, "--engines", 2], "without --hbm-blocks"),
        (["--simulate", "--capacity-blocks", 9, "--max-gap", "nan"], "not between"),
        (["--simulate", "--capacity-blocks", 9, "--html", "no/such/report.html"], "no folder"),
    ],
    ids=str,
)
def test_a_mistaken_option_is_refused(path, options, message):
    assert message in refusal("replay", path, *options)
