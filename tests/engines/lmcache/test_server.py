"""`lmcache server` with the printed flag, driven by LMCache's own `bench server`."""

import contextlib
import http.client
import re
import subprocess
import sys

import pytest

from tests.engines.lmcache.flags import l2_flags
from tests.engines.vllm.direct import ROUNDING
from tests.engines.vllm.harness import Launcher, random_prompt
from tests.support import eventually, free_port, run_python

pytestmark = pytest.mark.timeout(400)

LMCACHE = ["-m", "lmcache.cli.main"]
LOAD = """
    --mode cpu --end 1 --interval 0 --num-tokens 1024 --num-blocks 128
    --kvcache-shape-spec (2,128,16,2,32):float16:3
"""


def healthy(port):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        try:
            connection.request("GET", "/healthcheck")
        except ConnectionError:
            return False
        return connection.getresponse().status == 200


@contextlib.contextmanager
def serving(node):
    """Yields its RPC port and its HTTP port."""
    rpc, web = free_port(), free_port()
    flags = f"""
        --host 127.0.0.1 --port {rpc} --http-host 127.0.0.1 --http-port {web}
        --l1-size-gb 0.03 --no-l1-use-lazy --eviction-policy LRU --disable-observability
        --supported-transfer-mode engine_driven
    """.split()
    command = [sys.executable, *LMCACHE, "server", *flags, *l2_flags(node.address)]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: process.poll() is not None or healthy(web))
            assert process.poll() is None
            yield rpc, web
        finally:
            process.terminate()


@contextlib.contextmanager
def server(node):
    """Gives the report of one request, made twice."""
    with serving(node) as (rpc, web):
        urls = ["--rpc-url", f"tcp://127.0.0.1:{rpc}", "--url", f"http://127.0.0.1:{web}"]
        done = run_python(*LMCACHE, "bench", "server", *urls, *LOAD.split())
        assert done.returncode == 0, done.stdout + done.stderr
        print(done.stdout)
        yield done.stdout


def found(pattern, report):
    return re.search(pattern, report)[1]


def test_a_fresh_server_serves_what_another_stored(node):
    with server(node) as first:
        eventually(lambda: node.counters()["dram_blocks"] == 2 * 4)
    with server(node) as second:
        assert found(r"cold\] LOOKUP: (\S+)", first) == "0/4"
        assert found(r"cold\] LOOKUP: (\S+)", second) == "4/4"
        assert found(r"warm\] CHECKSUM: (\S+)", second) == found(r"cold\] CHECKSUM: (\S+)", first)


@pytest.mark.brief
@pytest.mark.timeout(1800)
def test_a_fresh_vllm_and_server_answer_from_the_node(node, tmp_path):
    prompt, replies = random_prompt(2 * 256 + 9, seed=1), []
    with Launcher(tmp_path, "lmcache") as launcher:
        for _ in range(2):
            with serving(node) as (rpc, _):
                place = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": rpc}
                transfer = {
                    "kv_connector": "LMCacheMPConnector",
                    "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
                    "kv_role": "kv_both",
                    "kv_connector_extra_config": place,
                }
                with launcher.start(
                    kv_transfer_config=transfer, prepare=["probes.replace_triton_first"]
                ) as engine:
                    replies.append(engine.answer(prompt, logprobs=0))
                    eventually(lambda: node.counters()["dram_blocks"] == 2 * 2)
    cold, warm = replies
    assert (cold.cached, warm.cached) == (0, 2 * 256)
    assert (warm.tokens, warm.logprob) == (cold.tokens, pytest.approx(cold.logprob, abs=ROUNDING))
