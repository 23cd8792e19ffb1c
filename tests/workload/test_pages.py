"""Each report opens with its conclusion, and says how it was made."""

import json
import re
import shlex

import pytest

import ctxmem
from ctxmem.cli import progress
from tests.support import run_cli
from tests.workload.support import Page, agent_sessions, write_lines

PRICES = ["--dram-price", 0.3, "--flash-price", 0.005, "--engine-price", 20]


@pytest.fixture
def trace(tmp_path):
    return write_lines(tmp_path / "t.jsonl", agent_sessions(6, 12))


def report(tmp_path, *args):
    """Returns a command's page and its JSON, once the page has passed the checks for all."""
    args = [*map(str, args), "--json", "--html", str(tmp_path / "page.html")]
    done = run_cli(*args)
    assert done.returncode == 0, done.stderr
    page = Page((tmp_path / "page.html").read_text())
    assert page.tags[page.tags.index("style") + 1] == "h1"
    assert page.headline.endswith(".") and ". " not in page.headline
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d UTC", page.facts["Date"][0])
    assert page.facts["Versions"][0].startswith(f"ctxmem {ctxmem.__version__}")
    assert "cores of" in page.facts["Run from"][0]
    if args[0] != "compare":
        assert shlex.split(page.facts["Command"][0]) == ["ctxmem", *args]
    return page, json.loads(done.stdout)


def test_a_simulation_concludes_in_bytes_and_money(tmp_path, trace):
    sizes = ["--block-bytes", "10MB", "--dram", "1GB", "--flash", "5GB", "--hbm", "200MB"]
    page, got = report(tmp_path, "replay", trace, "--simulate", *sizes, *PRICES)
    net = got["savings"]["monthly_cost"]["net_saving"]
    assert page.headline == (
        "With 1 GB of DRAM and 5 GB of flash, ctxmem would raise this trace's hit rate from "
        f"{got['hbm_alone_hit_rate']:.1%} to {got['hit_rate']:.1%}, "
        f"a net saving of {net:,.0f} a month."
    )
    assert any(text.startswith("Simulated, not measured") for text in page.texts)
    assert page.facts["Hardware"][0].startswith("Modelled")


def test_a_live_replay_names_its_nodes_release_and_hardware(tmp_path, trace, start_node):
    options = ["--node", start_node().address, "--time-scale", 1e6, "--hardware", "<2 DPUs>"]
    page, got = report(tmp_path, "replay", trace, *options)
    assert f"raised this trace's hit rate from 0.0% to {got['hit_rate']:.1%}" in page.headline
    assert page.facts["Hardware"] == ["<2 DPUs>"]
    assert page.facts["Versions"][0].endswith(f"nodes {ctxmem.__version__}")


@pytest.mark.parametrize(
    ("load", "start"),
    [
        (
            ["--token-rate", 100, "--ttl", "1h"],
            "This load takes 1 memory node or 1 DPU, and the cache",
        ),
        (["--token-rate", 1e4, "--ttl", "1h"], "This load cannot work as described, though 2 mem"),
        (["--token-rate", 1e8, "--ttl", "1h"], "This load cannot work as described."),
        (["--generate", "--sessions", 3], "This load takes 1 memory node"),
        ([], "A token's KV takes 256KiB, and loading it from DRAM beats recomputing from 12 "),
    ],
    ids=str,
)
def test_a_plan_concludes_with_its_nodes_or_that_it_cannot_work(tmp_path, load, start):
    page, _ = report(tmp_path, "plan", "--token-bytes", "256KiB", *load, *PRICES)
    assert page.headline.startswith(start)
    assert "Every figure here is modelled, not measured." in page.texts
    assert ("svg" in page.tags) == ("--generate" in load)


def test_a_comparison_keeps_how_each_run_was_made(tmp_path, trace, endpoint):
    runs = {name: tmp_path / f"{name}.json" for name in ("alone", "cached")}
    for name, file in runs.items():
        options = ["--engine", endpoint.url, "--time-scale", 1e6, "--hardware", f"{name} H100"]
        page, _ = report(tmp_path, "replay", trace, "--turns", 2, *options, "--out", file)
        assert page.headline.startswith("The engine answered 12 of 12 requests")
    page, got = report(tmp_path, "compare", *runs.values())
    wait = got["runs"][1]["ratios"]["ttft_mean_seconds"]
    assert page.headline.startswith(f'Against "alone", "cached" waits {wait:.2f}x as long')
    assert page.facts["Hardware"] == ["alone H100", "cached H100"]
    assert page.facts["Versions"] == [f"ctxmem {ctxmem.__version__}, stand-in 1.2"]


def test_progress_gives_the_time_left(monkeypatch, capsys):
    monkeypatch.setattr(progress.time, "monotonic", iter([0, 5, 30]).__next__)
    with progress.progress("Reading", 100) as advance:
        advance(5)
        advance(15)
    assert capsys.readouterr().err == "Reading\nReading: 20%, about 2 min left\n"
