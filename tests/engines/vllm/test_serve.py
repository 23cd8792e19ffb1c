"""A trained model behind stock `vllm serve`, with the flag that `ctxmem connect vllm` prints."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ctxmem.connectors import meter
from tests.engines.support import MODEL, ROOT, engine_env, environment
from tests.engines.vllm.direct import connector, holdings
from tests.engines.vllm.harness import BLOCK, ON_CPU, PATIENCE, download
from tests.support import eventually, run_cli

pytestmark = pytest.mark.slow

FLAGS = (
    f"--host 127.0.0.1 --served-model-name tested --block-size {BLOCK} --dtype float32 "
    "--enforce-eager --gpu-memory-utilization 0.05 --kv-cache-memory-bytes 268435456 "
    "--max-model-len 1024 --max-num-seqs 2 --enable-prompt-tokens-details"
).split()


class Server:
    def __init__(self, port):
        self._port = port

    def post(self, path, **body):
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=PATIENCE)
        with contextlib.closing(connection):
            request = json.dumps({"model": "tested", **body})
            connection.request("POST", path, request, {"Content-Type": "application/json"})
            response = connection.getresponse()
            answer = response.read()
        assert response.status == 200, answer
        return json.loads(answer)

    def blocks(self, call):
        """How many the connector has moved, by the server's metrics."""
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=PATIENCE)
        with contextlib.closing(connection):
            connection.request("GET", "/metrics")
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        wanted = {"call": call, "transport": "shm", "outcome": "ok"}.items()
        samples = (s for family in families for s in family.samples if s.name == meter.NAME)
        return sum(sample.value for sample in samples if wanted <= sample.labels.items())

    def chat(self, messages, **body):
        body |= {"temperature": 0, "max_tokens": 16, "ignore_eos": True, "return_token_ids": True}
        answer = self.post("/v1/chat/completions", messages=messages, **body)
        details = answer["usage"]["prompt_tokens_details"]
        return answer["choices"][0]["token_ids"], details["cached_tokens"]


@pytest.fixture
def server(node, tmp_path):
    printed = run_cli("connect", "vllm", "--node", node.address, "--json").stdout
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [engine_env("vllm") / "bin/vllm", "serve", download(MODEL), "--port", str(port)]
    log = tmp_path / "log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, *FLAGS, *json.loads(printed)["args"]],
            cwd=tmp_path,
            env=environment("vllm", **ON_CPU, HF_HUB_OFFLINE="1", PYTHONHASHSEED="17"),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

    def serving():
        assert process.poll() is None, log.read_text()
        return "Application startup complete" in log.read_text()

    try:
        eventually(serving, PATIENCE)
        yield Server(port)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def question(page):
    text = (ROOT / "docs" / page).read_text()[:1000]
    return [{"role": "user", "content": f"{text}\n\nWhat is this page about?"}]


def test_a_server_and_another_process_reuse_each_others_blocks(server, launcher, node):
    first, second = question("architecture.md"), question("storage.md")
    prompts = [server.post("/tokenize", messages=each)["tokens"] for each in (first, second)]
    reusable = [(len(prompt) - 1) // BLOCK * BLOCK for prompt in prompts]
    tokens, cached = server.chat(first, kv_transfer_params={"ctxmem_session": "over HTTP"})
    assert cached == 0
    blocks = (len(prompts[0]) + len(tokens) - 1) // BLOCK
    eventually(lambda: [each.blocks for each in holdings(node, session="over HTTP")] == [blocks])

    arguments = {"kv_transfer_config": connector(node), "kv_cache_memory_bytes": 256 << 20}
    with launcher.start(download(MODEL), **arguments) as engine:
        hit, miss = (engine.answer(prompt, max_tokens=16) for prompt in prompts)
    assert (hit.tokens, hit.cached) == (tokens, reusable[0])
    assert miss.cached == 0
    assert server.chat(second) == (miss.tokens, reusable[1])
    assert server.blocks("load") == reusable[1] // BLOCK
    assert server.blocks("save") >= blocks
