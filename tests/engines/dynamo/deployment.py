"""Dynamo's frontend, KV router and vLLM workers, on loopback and without etcd or NATS."""

import contextlib
import json
import os
import signal
import subprocess
import urllib.error
import urllib.request
from pathlib import Path
from typing import NamedTuple

from tests.engines.inside import ctxmem_json
from tests.engines.support import engine_env, environment
from tests.engines.vllm.harness import BLOCK, ON_CPU, nixl_variables
from tests.support import WAIT_SECONDS, eventually, free_port

HOST = "127.0.0.1"
NAME = "model"
START_SECONDS = 600
DEVICE_BLOCKS = 12
ANSWER_TOKENS = 8

ON_LOOPBACK = {
    "DYN_DISCOVERY_BACKEND": "file",
    "DYN_REQUEST_PLANE": "tcp",
    "DYN_EVENT_PLANE": "zmq",
    "DYN_EVENT_PLANE_HOST": HOST,
    "DYN_SYSTEM_HOST": HOST,
    "DYN_TCP_RESPONSE_STREAM_HOST": HOST,
    "DYN_TCP_RPC_HOST": HOST,
    "HF_HUB_OFFLINE": "1",
}

WORKER_FLAGS = f"""
    --served-model-name {NAME} --dtype float32 --enforce-eager --block-size {BLOCK}
    --gpu-memory-utilization 0.05 --kv-cache-memory-bytes {64 << 20} --max-num-seqs 4
    --num-gpu-blocks-override {DEVICE_BLOCKS} --max-model-len {(DEVICE_BLOCKS - 2) * BLOCK}
""".split()


class Answer(NamedTuple):
    text: str
    cached: int


class Deployment(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder, self._processes = folder, {}
        self._env = environment("dynamo", **ON_CPU, **ON_LOOPBACK, DYN_FILE_KV=str(folder / "kv"))
        self._port = free_port()
        self._http = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def start(self, model, node):
        events = {"enable_kv_cache_events": True, "endpoint": f"ipc://@ctxmem-test-{self._port}"}
        self._run(
            "worker",
            *("-m", "dynamo.vllm", "--model", model, *WORKER_FLAGS),
            *("--kv-events-config", json.dumps(events)),
            *ctxmem_json("connect", "dynamo", "--node", node.address)["args"],
        )
        self.start_frontend("kv")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._run("router", Path(__file__).with_name("router.py"), BLOCK, **pipes)

    def start_frontend(self, router_mode):
        listening = ("--http-host", HOST, "--http-port", self._port)
        self._run("frontend", "-m", "dynamo.frontend", "--router-mode", router_mode, *listening)
        eventually(self._serves, START_SECONDS)

    def start_beside_nixl(self, name, model, node, role):
        printed = ctxmem_json("connect", "dynamo", "--node", node.address, "--nixl", role)["args"]
        command = "-m", "dynamo.vllm", "--model", model, *WORKER_FLAGS, *printed
        self._run(name, *command, env=self._env | nixl_variables(free_port()))

    def answer(self, prompt, headers=None, **fields):
        body = {"model": NAME, "prompt": prompt, "temperature": 0, "max_tokens": ANSWER_TOKENS}
        body |= {"ignore_eos": True, **fields}
        reply = self._call("/v1/completions", json.dumps(body).encode(), headers)
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return Answer(reply["choices"][0]["text"], cached)

    def overlap(self, prompt):
        """How far the router thinks that the worker has the prompt: on its device, and at all."""
        router = self._processes["router"]
        print(json.dumps(prompt), file=router.stdin, flush=True)
        line = router.stdout.readline()
        assert line, self.log("router")
        workers = json.loads(line)
        return tuple(sum(w[tier] for w in workers) for tier in ("device_blocks", "disk_blocks"))

    def log(self, name):
        return (self._folder / f"{name}.log").read_text()

    def _run(self, name, *arguments, **pipes):
        with (self._folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                [engine_env("dynamo") / "bin/python", *map(str, arguments)],
                cwd=self._folder,
                start_new_session=True,
                **{
                    "env": self._env,
                    "stdin": subprocess.DEVNULL,
                    "stdout": log,
                    "stderr": log,
                    **pipes,
                },
            )
        self._processes[name] = self.enter_context(process)
        self.callback(os.killpg, process.pid, signal.SIGKILL)

    def _serves(self):
        for name, process in self._processes.items():
            # Not reaped here, so that its group's id cannot be reused before the kill.
            ended = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            assert not ended, f"the {name} ended:\n{self.log(name)[-4000:]}"
        with contextlib.suppress(urllib.error.URLError):
            return self._call("/v1/models")["data"]
        return False

    def _call(self, path, body=None, more=None):
        url, headers = f"http://{HOST}:{self._port}{path}", {"Content-Type": "application/json"}
        with self._http.open(
            urllib.request.Request(url, body, headers | (more or {})), timeout=WAIT_SECONDS
        ) as reply:
            return json.load(reply)
