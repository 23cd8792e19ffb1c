"""Real SGLang servers, each in processes of its own."""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import psutil
import requests

from tests.engines.inside import ctxmem_json
from tests.engines.sglang.models import VOCABULARY
from tests.engines.support import MODEL
from tests.support import WAIT_SECONDS, eventually, free_port, run_python

PAGE = 16
ADMIN_KEY = "test"
START_SECONDS = 400

CPU_FLAGS = f"""
    --device cpu --dtype float32 --attention-backend torch_native --sampling-backend pytorch
    --grammar-backend none --skip-server-warmup --disable-overlap-schedule
    --max-total-tokens 4096 --max-running-requests 8 --page-size {PAGE}
    --disable-custom-all-reduce --hicache-io-backend direct --hicache-mem-layout page_first_direct
""".split()


class Answer(NamedTuple):
    tokens: list[int]
    loaded: int  # prompt tokens that came from the node


def new_prompt(seed, length=330):
    return random.Random(seed).choices(range(3, VOCABULARY), k=length)


def download(*patterns):
    """The folder of the trained model, with those of its files."""
    fetch = f"print(snapshot_download({MODEL!r}, allow_patterns={list(patterns)!r}))"
    online = {"HF_HUB_OFFLINE": "0"}
    done = run_python("-c", f"from huggingface_hub import snapshot_download; {fetch}", env=online)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def connect_flags(address, *options, **settings):
    """What `ctxmem connect` prints, with more settings in its extra config."""
    *flags, extra = ctxmem_json("connect", "sglang", "--node", address, *options)["args"]
    # A busy machine must not turn a hit into a miss.
    return [*flags, json.dumps(json.loads(extra) | {"timeout": WAIT_SECONDS} | settings)]


def next_turn(prompt, answer):
    """The conversation's next prompt, and how many of its tokens the answer has computed."""
    return [*prompt, *answer.tokens, 5, 6, 7], len(prompt) + len(answer.tokens) - 1


class Launcher:
    """A process that has imported SGLang, and forks servers."""

    def __init__(self, hash_seed):
        replies, theirs = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("on_cpu.py"), str(theirs)],
            env=os.environ | {"PYTHONHASHSEED": str(hash_seed)},
            stdin=subprocess.PIPE,
            pass_fds=[theirs],
            text=True,
        )
        os.close(theirs)
        self._replies = os.fdopen(replies)

    def launch(self, log, args):
        print(json.dumps([log, args]), file=self._process.stdin, flush=True)
        return psutil.Process(int(self._replies.readline()))

    def close(self):
        self._process.kill()
        self._process.communicate()
        self._replies.close()


class Server:
    def __init__(self, launcher, model, *flags):
        """Without --tokenizer-path among the flags, it takes and gives only token ids."""
        flags += ("--skip-tokenizer-init",) * ("--tokenizer-path" not in flags)
        port = free_port()
        self._launcher = launcher
        self.url = f"http://127.0.0.1:{port}"
        self._http = requests.Session()
        self._http.trust_env = False
        self._http.headers["Authorization"] = f"Bearer {ADMIN_KEY}"
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._args = [
            *("--model-path", model, "--host", "127.0.0.1", "--port", port),
            *("--admin-api-key", ADMIN_KEY, *CPU_FLAGS),
            # By default SGLang gives up on a slow load, and the hits would depend on the machine.
            *("--hicache-storage-prefetch-policy", "wait_complete", *flags),
        ]

    def __enter__(self):
        self._process = self._launcher.launch(self._log.name, list(map(str, self._args)))
        try:
            eventually(self._ready, START_SECONDS)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        os.killpg(self._process.pid, signal.SIGKILL)
        print(self.log())  # pytest shows it after a failure
        self._log.close()
        self._http.close()

    def log(self):
        return Path(self._log.name).read_text()

    def call(self, method, path, **body):
        return self._http.request(method, self.url + path, json=body, timeout=WAIT_SECONDS)

    def generate(self, prompt, new_tokens=12, **more):
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        reply = self.call("POST", "/generate", input_ids=prompt, sampling_params=sampling, **more)
        assert reply.ok, reply.text
        output = reply.json()
        details = output["meta_info"].get("cached_tokens_details") or {}
        return Answer(output["output_ids"], details.get("storage", 0))

    def score(self, prompt, **more):
        """Returns the answer and its log-probability, and leaves the pages only on the node."""
        sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True, **more}
        output = self.call("POST", "/generate", **body).json()
        self.forget()
        info = output["meta_info"]
        loaded = (info.get("cached_tokens_details") or {}).get("storage", 0)
        logprob = sum(each[0] for each in info["output_token_logprobs"])
        return Answer(output["output_ids"], loaded), logprob

    def forget(self):
        """Empties SGLang's own caches. It refuses until its writes to the node have ended."""
        eventually(lambda: self.call("POST", "/flush_cache").ok)

    def answer(self, prompt, **more):
        """Generates, and leaves the prompt's pages only on the node."""
        answer = self.generate(prompt, **more)
        self.forget()
        return answer

    def _ready(self):
        ended = self._process.status() == psutil.STATUS_ZOMBIE
        assert not ended, f"the server ended:\n{self.log()[-3000:]}"
        try:
            return self.call("GET", "/ready").ok
        except requests.ConnectionError:
            return False
