"""A trained model behind stock `vllm serve`, with the flag that `ctxmem connect vllm` prints."""

import contextlib
import http.client
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ctxmem.connectors import meter
from tests.engines.support import MODEL, ROOT, engine_env
from tests.engines.vllm.direct import connector, holdings
from tests.engines.vllm.harness import BLOCK, WAIT_SECONDS, download, nixl_variables
from tests.engines.vllm.server import serving
from tests.support import eventually, free_port, run_cli
from tests.workload.endpoint import Recorder, send

pytestmark = pytest.mark.slow

FLAGS = ("--kv-cache-memory-bytes=268435456", "--max-model-len=1024", "--max-num-seqs=2")


class Server:
    def __init__(self, port):
        self._port, self.url = port, f"http://127.0.0.1:{port}"

    def post(self, path, headers=None, **body):
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=WAIT_SECONDS)
        with contextlib.closing(connection):
            request = json.dumps({"model": "tested", **body})
            connection.request(
                "POST", path, request, {"Content-Type": "application/json"} | (headers or {})
            )
            response = connection.getresponse()
            answer = response.read()
        assert response.status == 200, answer
        return answer and json.loads(answer)

    def metrics(self):
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=WAIT_SECONDS)
        with contextlib.closing(connection):
            connection.request("GET", "/metrics")
            return connection.getresponse().read().decode()

    def blocks(self, call):
        """How many the connector has moved, by the server's metrics."""
        families = text_string_to_metric_families(self.metrics())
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


@pytest.fixture
def beside_nixl(node, tmp_path):
    printed = run_cli("connect", "vllm", "--node", node.address, "--nixl", "prefill", "--json")
    flags = *FLAGS, *json.loads(printed.stdout)["args"]
    variables = nixl_variables(free_port()) | {"VLLM_SERVER_DEV_MODE": "1"}
    with serving(tmp_path / "log", *flags, **variables) as port:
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


def test_a_server_in_a_multi_connector_through_its_whole_life(beside_nixl, node):
    server = beside_nixl
    sources = {
        "cluster.md": {"headers": {"X-Session-ID": "cluster.md"}},
        "client.md": {"session_id": "client.md"},
        "storage.md": {"prompt_cache_key": "storage.md"},
    }
    for page, session in sources.items():
        tokens, _ = server.chat(question(page), **session)
        eventually(lambda page=page: holdings(node, session=page))

    for calls in (["/sleep?level=1", "/wake_up"], ["/pause", "/resume"]):
        for path in calls:
            server.post(path)
        again, cached = server.chat(question(page))
        assert (again, cached > 4 * BLOCK) == (tokens, True)

    with ThreadPoolExecutor(2) as pool:
        load = [pool.submit(server.chat, question(page)) for _ in range(6)]
        for _ in range(12):
            answer = server.post("/reset_prefix_cache?reset_running_requests=true")
            assert answer["success"]
            server.post("/v1/completions", prompt="Hi", max_tokens=2)
        assert [each.result()[0] for each in load] == [tokens] * 6
    assert 'source="host"' in server.metrics()


def test_the_hint_follows_from_how_the_answer_ends(start_engine, node):
    model = download(MODEL)
    arguments = {"skip_tokenizer_init": False, "kv_transfer_config": connector(node)}
    engine = start_engine(model, **arguments)
    engine.call("probes.watch_hints")
    prompt = list(range(100, 100 + BLOCK))
    (first,) = engine.answer(prompt, max_tokens=1, session="cut short").tokens
    engine.answer(prompt, session="stopped", stop_token_ids=[first])
    assert [hint for hint, *_ in eventually(lambda: engine.call("probes.hints"))] == ["person"]

    call = '{"name": "read_file", "arguments": {"path": "README.md", "first_line": 1}}'
    ends = ["</tool_call>", "<|call|>", "<|eom_id|>", "</minimax:tool_call>", "<|observation|>"]
    answers = [(call + end, "FINISHED_STOPPED", False) for end in ends]
    answers += [(f"[TOOL_CALLS]{call}", "FINISHED_STOPPED", True)]
    answers += [("<tool_call> opens one. " + "Then " * 30, "FINISHED_STOPPED", True)]
    answers += [("Done.", "FINISHED_STOPPED", False), (answers[0][0], "FINISHED_ABORTED", True)]
    hints = engine.call("probes.derived_hints", model, answers)
    assert hints == [*["tool_call"] * 6, "person", None, None]


def test_record_follows_the_messages_and_responses_apis(tmp_path):
    flags = *FLAGS, "--enable-auto-tool-choice", "--tool-call-parser=hermes"
    clients = engine_env("vllm") / "bin/python", ROOT / "tests/engines/vllm/agent_clients.py"
    with serving(tmp_path / "log", *flags, VLLM_ENABLE_RESPONSES_API_STORE="1") as port:
        recorder = Recorder(tmp_path / "trace", f"http://127.0.0.1:{port}", "--block-tokens", 16)
        command = [*clients, recorder.url, question("cluster.md")[0]["content"]]
        subprocess.run(command, check=True, timeout=WAIT_SECONDS, env={"PYTHONSAFEPATH": "1"})
        assert recorder.stop() == {"requests": 4, "sessions": 2, "left_out": {}}, recorder.log
    for session in recorder.sessions():
        one, two = session["requests"]
        assert (one["type"], two["type"]) == ("n", "s") and min(one["out"], two["out"]) > 0
        assert len(set(one["hash_ids"]) & set(two["hash_ids"])) >= len(one["hash_ids"]) - 1 > 10
