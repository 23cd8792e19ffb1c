import json
import os
import pty
import signal
import subprocess
import sys
import termios
import threading

import pytest

import ctxmem
from ctxmem.cluster.activity import activity
from tests.support import WAIT_SECONDS, run_cli
from tests.tiers.support import BLOCK, get, namespace, put

HEEDING = ("env", "--default-signal=INT")  # which a job in the background ignores


def reading(**nodes):
    listed = [
        {"address": name, "state": "serving", "tiers": {}, "counters": counters}
        for name, counters in nodes.items()
    ]
    return {"nodes": listed, "missed": []}


def counters(dram, evicted, read=0, **more):
    return {
        "lookup_blocks_total": dram + evicted,
        "lookup_hit_blocks_total": dram,
        "lookup_hit_blocks_total.dram": dram,
        "lookup_missed_blocks_total.evicted": evicted,
        "get_bytes_total": read,
        **more,
    }


def test_rates_cover_the_interval_even_if_nodes_restart_or_join():
    before = reading(a=counters(10, 10, 100), b=counters(50, 0, 900))
    after = reading(a=counters(40, 20, 300), b=counters(0, 0, 40), c=counters(9, 9, etcd_failing=1))
    view = activity(before, after, 2)
    assert (view["hit_rate"], view["hits"], view["misses"]) == (0.75, {"dram": 30}, {"evicted": 10})
    assert [node["get_bytes_per_s"] for node in view["nodes"]] == [100, 20, 0]
    assert view["nodes"][2]["state"] == "etcd failing"


@pytest.fixture
def busy_node(node):
    stopping = threading.Event()
    with ctxmem.connect(node.address) as client:
        cache = namespace(client)
        keys = put(cache, 5, session="[red]large\x1b")
        put(cache, 2, session="small")

        def work():
            while not stopping.wait(0.005):
                get(cache, keys[: cache.lookup(keys)])

        worker = threading.Thread(target=work)
        worker.start()
        yield node
        stopping.set()
        worker.join()


def test_json_is_one_view(busy_node):
    view = json.loads(
        run_cli("top", "--node", busy_node.address, "--json", "--interval", 0.5).stdout
    )
    assert view["hit_rate"] == 1
    assert view["get_bytes_per_s"] > 0 == view["put_bytes_per_s"]
    assert [one["bytes"] for one in view["sessions"]] == [5 * BLOCK, 2 * BLOCK]


def test_in_a_terminal_it_outlasts_an_outage_and_ends_on_ctrl_c(busy_node):
    terminal, screen = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "ctxmem",
        "top",
        "--interval=0.2",
        f"--node={busy_node.address}",
    ]
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120", "LINES": "40"}
    with (
        subprocess.Popen([*HEEDING, *command], stdout=screen, env=env) as top,
        os.fdopen(terminal, "rb", 0) as out,
    ):
        os.close(screen)

        def wait_for(text):
            shown = b""
            while text not in shown:
                shown += out.read(65536)

        try:
            wait_for(b"Hit rate 100%")
            wait_for(rb"[red]large\x1b")
            busy_node.kill()
            wait_for(b"retrying")
            top.send_signal(signal.SIGINT)
            wait_for(b"\x1b[?1049l")  # leaves the alternate screen
            assert top.wait(WAIT_SECONDS) == 0
        finally:
            top.kill()


def test_it_shows_the_hit_rate_since_the_start():
    totals = {"lookup_blocks_total": 8, "lookup_hit_blocks_total": 2}
    view = activity(
        reading(a=totals), reading(a=totals, b=totals | {"lookup_hit_blocks_total": 6}), 1
    )
    assert (view["hit_rate"], view["hit_rate_since_start"]) == (None, 0.5)


def test_it_quits_on_q(shared_node):
    terminal, screen = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "ctxmem",
        "top",
        "--interval=0.1",
        "--node",
        shared_node.address,
    ]
    with (
        subprocess.Popen(command, stdin=screen, stdout=screen, env={"TERM": "xterm"}) as top,
        os.fdopen(terminal, "r+b", 0) as user,
    ):
        try:
            shown = b""
            while b"since" not in shown:
                shown += user.read(65536)
            user.write(b"q")
            while b"\x1b[?1049l" not in shown:
                shown += user.read(65536)
            assert top.wait(WAIT_SECONDS) == 0
            assert termios.tcgetattr(screen)[3] & termios.ICANON
        finally:
            top.kill()
            os.close(screen)
