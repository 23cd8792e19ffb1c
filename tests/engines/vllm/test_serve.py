"""A trained model behind stock `vllm serve`, with the flag that `ctxmem connect vllm` prints."""

import contextlib
import http.client
import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ctxmem.connectors import meter
from tests.engines.support import MODEL, ROOT
from tests.engines.vllm.direct import connector, holdings
from tests.engines.vllm.harness import BLOCK, WAIT_SECONDS, download
from tests.engines.vllm.server import serving
from tests.support import eventually, run_cli
from tests.workload.endpoint import Recorder, send

pytestmark = pytest.mark.slow

FLAGS = ("--kv-cache-memory-bytes=268435456", "--max-model-len=1024", "--max-num-seqs=2")


class Server:
    def __init__(self, port):
        self._port, self.url = port, f"http://127.0.0.1:{port}"

    def post(self, path, **body):
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=WAIT_SECONDS)
        with contextlib.closing(connection):
            request = json.dumps({"model": "tested", **body})
            connection.request("POST", path, request, {"Content-Type": "application/json"})
            response = connection.getresponse()
            answer = response.read()
        assert response.status == 200, answer
        return json.loads(answer)

    def blocks(self, call):
        """How many the connector has moved, by the server's metrics."""
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=WAIT_SECONDS)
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
    flags = *FLAGS, *json.loads(printed)["args"]
    with serving(tmp_path / "log", *flags, PYTHONHASHSEED="17") as port:
        yield Server(port)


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


def test_a_timestamp_is_found_in_a_recording_and_live(server, node, tmp_path):
    recorder, (rules,) = Recorder(tmp_path / "trace", server.url), question("cluster.md")
    dialogue = [{"role": "user", "content": "Hello"}]
    for second in range(3):
        system = f"{rules['content'][:500]} It is 12:00:0{second}. {rules['content'][500:]}"
        body = {"model": "tested", "messages": [{"role": "system", "content": system}, *dialogue]}
        body |= {"max_tokens": 2, "stream": True, "stream_options": {"include_usage": True}}
        body["kv_transfer_params"] = {"ctxmem_session": "stamped"}
        assert (
            send(recorder.url, body, Content_Type="application/json").read().endswith(b"[DONE]\n\n")
        )
        dialogue += [{"role": "assistant", "content": "Yes?"}, {"role": "user", "content": "Hm"}]
    assert recorder.stop() == {"requests": 3, "sessions": 1, "left_out": {}}
    for where in ([recorder.folder], ["--node", node.address, "--session", "stamped"]):
        turns = json.loads(run_cli("explain", "--json", *where).stdout)["turns"]
        assert [turn["reason"] for turn in turns] == ["new", "diverged", "diverged"]

    done = run_cli("replay", recorder.folder, "--engine", server.url, "--json")
    assert json.loads(done.stdout)["summary"]["answered"] == 3
