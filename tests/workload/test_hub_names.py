"""Models that `ctxmem plan` is given by name, from a stand-in for the hub on loopback."""

import hashlib
import http.server
import json
import threading

import pytest
from huggingface_hub import constants

import ctxmem
from ctxmem.workload.plan.shape import read_shape

CONFIG = {"num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 64}
FILES = {
    "org/plain": {"config.json": CONFIG},
    "org/fp8": {"config.json": CONFIG, "hf_quant_config.json": {"kv_cache_quant_algo": "FP8"}},
    "org/gguf": {},
}
REFUSALS = {"org/gated": (401, "GatedRepo"), "org/blocked": (403, "")}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.agents.append(self.headers["User-Agent"])
        model, _, name = self.path[1:].partition("/resolve/main/")
        status, code = REFUSALS.get(model, (404, "RepoNotFound"))
        if model in FILES:
            status, code = (200, "") if name in FILES[model] else (404, "EntryNotFound")
        body = json.dumps(FILES[model][name]).encode() if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.agents, address = [], f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": False,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("model", "value_bytes"), [("org/plain", 2), ("org/fp8", 1)])
def test_a_name_is_fetched_and_then_works_offline(hub, monkeypatch, model, value_bytes):
    found = read_shape(model, None, 1)
    assert found.token_bytes == 2 * 2 * 4 * 64 * value_bytes
    # With telemetry on, the library names the other libraries that are installed.
    assert hub.agents and not any("torch" in agent for agent in hub.agents)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_shape(model, None, 1) == found
    with pytest.raises(ctxmem.UsageError, match=r"cannot be fetched .*offline"):
        read_shape("org/other", None, 1)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("org/typo", "no file or folder, and the hub has no such model"),
        ("org/gated", "is gated: .* HF_TOKEN"),
        ("org/gguf", "has no config.json on the hub"),
        ("org/blocked", "HTTP 403"),
        ("org/a--b", "allows no such name"),
    ],
)
def test_a_model_that_cannot_be_had_gets_its_cause_in_one_line(model, message):
    with pytest.raises(ctxmem.UsageError, match=rf"\A{model} .*{message}.*\Z"):
        read_shape(model, None, 1)


@pytest.mark.parametrize("path", ["confg.json", "models/confg.json", "./model", "a/b/c", "x" * 300])
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, path):
    with pytest.raises(ctxmem.UsageError, match="no such file or folder"):
        read_shape(path, None, 1)
    assert not hub.agents


def test_a_folder_comes_before_a_name(hub, tmp_path):
    (tmp_path / "org/plain").mkdir(parents=True)
    (tmp_path / "org/plain/config.json").write_text(json.dumps(CONFIG | {"head_dim": 1}))
    assert read_shape("org/plain", None, 1).token_bytes == 32
    assert not hub.agents
