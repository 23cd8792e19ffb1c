import functools
import threading

import numpy as np
import pytest

import ctxmem
from ctxmem.workload.replay import live
from tests.workload.support import agent_sessions, figures, refusal, request, session, write_lines
from tests.workload.trace_clock import OneTurnAtATime, TraceClock

BLOCK_BYTES, CAPACITY = 4096, 512
DRAM = ["--dram", BLOCK_BYTES * CAPACITY]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("trace") / "t.jsonl", agent_sessions(24, 30))


@pytest.fixture
def start_on_trace_clock(start_node, tmp_path, monkeypatch):
    """Starts a node that shares the trace's clock with the replay. Replay at a scale of 1."""
    clock = TraceClock(tmp_path / "clock")
    monkeypatch.setattr(live, "time", clock)
    monkeypatch.setattr(live, "ThreadPoolExecutor", OneTurnAtATime)
    return functools.partial(start_node, wrapper=clock.node_wrapper)


def replayed(path, node, *options, scale=1_000_000):
    return figures("replay", path, "--node", node.address, "--time-scale", scale, *options)


def simulated(path, *options):
    return figures("replay", path, "--simulate", "--capacity-blocks", CAPACITY, *options)


@pytest.mark.parametrize("policy", ["lru", "adaptive"])
def test_live_and_simulated_hit_rates_agree(path, start_on_trace_clock, policy):
    node = start_on_trace_clock(*DRAM, "--policy", policy)
    report, expected = (
        replayed(path, node, "--hints", scale=1),
        simulated(path, "--hints", "--policy", policy),
    )
    assert report["setup"]["dram_blocks"] == CAPACITY
    assert 0.2 < expected["hit_rate"] < expected["ideal_hit_rate"] - 0.1
    assert report["hit_blocks"] == expected["hit_blocks"]
    assert report["ordinary_loads"]["p50_ms"] > 0 and report["live"]["failed_blocks"] == 0
    assert node.counters()["get_hit_blocks_total"] >= report["hit_blocks"]


def test_replays_never_warm_each_other_and_leave_nothing(path, node, transport, monkeypatch):
    monkeypatch.setattr(live, "WINDOW_BYTES", 10 * BLOCK_BYTES)
    options = ["--sessions", 4, "--transport", transport]
    first = replayed(path, node, *options)
    assert first["hit_rate"] == pytest.approx(first["ideal_hit_rate"])
    assert node.counters()["dram_blocks"] == 0

    monkeypatch.setattr("ctxmem.cli.replay._purge", lambda *_: None)
    for _ in range(2):
        assert replayed(path, node, *options)["hit_blocks"] == first["hit_blocks"]
    assert node.counters()["dram_blocks"] == 2 * first["trace"]["unique_blocks"]


def test_a_node_serves_only_what_hbm_missed(path, start_on_trace_clock):
    node = start_on_trace_clock(*DRAM, "--policy", "lru")
    engines = ["--engines", 3, "--hbm-blocks", 100, "--routing", "random"]
    report = replayed(path, node, *engines, scale=1)
    expected = simulated(path, "--policy", "lru", *engines)
    assert report["hits"]["hbm"] == expected["hits"]["hbm"] > 0
    # A live turn looks up its whole prompt, and a simulated one only what HBM missed.
    assert report["gain_over_hbm"] == pytest.approx(expected["gain_over_hbm"], abs=0.001)


def test_hits_and_writes_on_flash_are_counted(tmp_path, start_node):
    node = start_node(*DRAM, "--flash", f"{tmp_path / 'flash'}:64MiB", "--policy", "lru")
    first, second = range(300), range(1000, 1600)
    turns = request(0, first), request(10, second[:300]), request(20, second), request(90, first)
    report = replayed(write_lines(tmp_path / "t.json", [session("a", *turns)]), node)
    assert report["hits"] == {"hbm": 0, "dram": 300, "flash": 300}
    assert report["resumed_loads"]["turns"] == report["ordinary_loads"]["turns"] == 1
    assert report["flash_written_blocks"] == pytest.approx(900, rel=0.2)


def test_sessions_spread_over_several_nodes(path, start_node):
    nodes = [start_node(), start_node()]
    addresses = ",".join(node.address for node in nodes)
    report = figures("replay", path, "--node", addresses, "--time-scale", 1e6, "--sessions", 4)
    assert report["hit_rate"] == pytest.approx(report["ideal_hit_rate"])
    stored = [node.counters()["put_stored_blocks_total"] for node in nodes]
    assert min(stored) > 0 and sum(stored) == report["trace"]["unique_blocks"]


def test_a_lane_waits_for_its_turn_and_the_clock_is_scaled(tmp_path, shared_node, monkeypatch):
    turns = [request(0, range(n)) for n in range(1, 200)] + [request(200, [0])]
    path = write_lines(tmp_path / "t.json", [session("a", *turns)])
    one_at_a_time, load = threading.Lock(), live._Cache.load

    def exclusive_load(*args):
        assert one_at_a_time.acquire(blocking=False)
        try:
            return load(*args)
        finally:
            one_at_a_time.release()

    monkeypatch.setattr(live._Cache, "load", exclusive_load)
    report = replayed(path, shared_node, scale=1000)
    assert report["hit_blocks"] == report["blocks"] - 199
    assert report["live"]["wall_seconds"] >= 0.2


@pytest.mark.parametrize("fault", ["flipped bit", "nothing written"])
def test_a_wrong_byte_stops_the_replay(tmp_path, shared_node, monkeypatch, fault):
    turns = [request(t, range(5)) for t in range(3)]
    path = write_lines(tmp_path / "t.json", [session("a", *turns)])
    get = ctxmem.Namespace.get

    def faulty_get(cache, keys, buffer):
        if fault == "nothing written":
            return get(cache, keys, np.empty_like(buffer))
        result = get(cache, keys, buffer)
        buffer[-1] ^= 1
        return result

    monkeypatch.setattr(ctxmem.Namespace, "get", faulty_get)
    message = refusal("replay", path, "--node", shared_node.address, "--time-scale", 1000)
    assert "bytes other than those put" in message


def test_an_absent_node_and_blocks_that_cannot_fit_are_refused(path, node):
    assert "more than" in refusal("replay", path, "--node", node.address, "--block-bytes", "1GiB")
    assert "multiple" in refusal("replay", path, "--node", node.address, "--block-bytes", 100)
    node.kill()
    assert "cannot connect to" in refusal("replay", path, "--node", node.address)
