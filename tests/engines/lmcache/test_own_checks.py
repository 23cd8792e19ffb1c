"""LMCache's own checks of a store, given the flags that `ctxmem connect lmcache` prints."""

import re
from importlib.util import find_spec

import pytest

from tests.engines.lmcache.flags import l2_flags, remote_variables
from tests.support import run_python

pytestmark = pytest.mark.timeout(300)

KEYS = 7
BASIC_CHECK = f"lmcache{'.inprocess' if find_spec('lmcache.inprocess') else ''}.v1.basic_check"


def basic_check(mode, address):
    """How many keys passed each of its four phases. Its exit status is 0 whatever it finds."""
    flags, env = [], remote_variables(address)
    if mode == "test_l2_adapter":
        flags, env = l2_flags(address), {}
    elif mode == "test_remote":  # This mode finds a plugin only by its URL.
        env["LMCACHE_REMOTE_URL"] = "plugin://ctxmem"
    check = ["-m", BASIC_CHECK, "--mode", mode, "--num-keys", KEYS]
    done = run_python(*check, *flags, env=env)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    return [int(passed) for passed in re.findall(rf"\| +(\d+)/{KEYS} \|", done.stdout)]


@pytest.mark.parametrize(
    "mode",
    [
        pytest.param("test_storage_manager", marks=pytest.mark.brief),
        "test_remote",
        "test_l2_adapter",
    ],
)
def test_basic_check(mode, node):
    assert basic_check(mode, node.address) == [KEYS] * 4
    assert node.counters()["dram_blocks"] == 2 * KEYS


def test_basic_check_finds_nothing_without_the_node(node):
    node.kill()
    absent, _, present, loaded = basic_check("test_storage_manager", node.address)
    assert (absent, present, loaded) == (KEYS, 0, 0)


def test_bench_l2_with_verification(transport, node):
    load = "--num-keys 16 --in-flight 2 --rounds 2 --data-size-kb 256 --lookup-max-hit-rate 1"
    bench = ["-m", "lmcache.cli.main", "bench", "l2", "--no-skip-verify", *load.split()]
    done = run_python(*bench, *l2_flags(node.address, transport=transport))
    assert done.returncode == 0, done.stdout + done.stderr
    assert "All 32 keys data verified OK" in done.stdout
    assert re.findall(r"Total success\D+(\d+)", done.stdout) == ["64"] * 3  # store, lookup, load
