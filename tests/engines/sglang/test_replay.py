"""`ctxmem replay --engine` against SGLang, and the connector's counter in SGLang's metrics."""

import re

import pytest

from ctxmem.connectors import meter
from tests.engines.inside import ctxmem_json
from tests.engines.sglang.models import VOCABULARY
from tests.engines.sglang.server import PAGE, connect_flags, download
from tests.support import eventually
from tests.workload.support import request, session, write_lines

pytestmark = pytest.mark.timeout(900)


def test_a_replay_reaches_its_floor_and_is_counted(model, server, node, tmp_path):
    turns = [request(turn, range(2 + turn)) for turn in range(3)]
    trace = write_lines(tmp_path / "trace.jsonl", [session("s", *turns)])
    flags = *connect_flags(node.address), "--enable-cache-report", "--enable-metrics"
    flags += "--tokenizer-path", download("*.json", "*.txt")
    with server(model(), *flags) as engine:
        options = "--vocabulary", str(VOCABULARY), "--page-tokens", str(PAGE)
        summary = ctxmem_json("replay", str(trace), "--engine", engine.url, *options)["summary"]
        saved = rf'^{meter.NAME}{{call="save",outcome="ok",transport="shm"}} [1-9]'
        eventually(lambda: re.search(saved, engine.call("GET", "/metrics").text, re.MULTILINE))
    assert (summary["answered"], summary["failures"]) == (3, {})
    assert summary["recomputed_share"] == summary["floor_share"] == pytest.approx(4 / 9)
