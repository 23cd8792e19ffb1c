"""Real vLLM engines in processes of their own, which a test steps through driver.py."""

import contextlib
import itertools
import json
import os
import random
import signal
import socket
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.engines.support import engine_env, environment

BLOCK = 32
VOCABULARY = 512
WAIT_SECONDS = 600.0

ON_CPU = {
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TORCHDYNAMO_DISABLE": "1",  # or vLLM compiles a few functions even in eager mode
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_TARGET_DEVICE": "cpu",
}

# In float32, rounding does not tip a greedy choice when the work is split differently.
ARGUMENTS = {
    "block_size": BLOCK,
    "disable_log_stats": True,
    "dtype": "float32",
    "enable_prefix_caching": True,
    "enforce_eager": True,
    "gpu_memory_utilization": 0.05,
    "kv_cache_memory_bytes": 64 << 20,
    "max_model_len": 1024,
    "max_num_batched_tokens": 1024,
    "max_num_seqs": 8,
    "skip_tokenizer_init": True,
}

# The kernels have the head sizes 32, 64 and 128.
TINY = {
    "model_type": "llama",
    "head_dim": 64,
    "hidden_size": 128,
    "intermediate_size": 256,
    "max_position_embeddings": 4096,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "tie_word_embeddings": False,
    "vocab_size": VOCABULARY,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def nixl_variables(port):
    """Keeps NixlConnector on loopback, with its side channel on that port."""
    channel = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port)}
    return channel | {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}


def random_prompt(length, seed=None):
    """Without a seed, one that no cache has seen."""
    return random.Random(seed).choices(range(3, VOCABULARY), k=length)


def download(model):
    """The folder of a model from the hub."""
    from huggingface_hub import snapshot_download

    return snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])


class EngineError(Exception):
    """The engine raised, died or hung."""


@dataclass
class Reply:
    tokens: list
    cached: int  # prompt tokens that vLLM took from any cache, its own included
    finish_reason: str
    first_token_seconds: float
    preemptions: int
    logprob: float | None  # of all the tokens, if `logprobs=0` was asked for
    params: dict | None  # the kv_transfer_params of the answer


class Engine:
    """It moves only while a method runs, so a test can put a fault between any two steps.

    Options of a request: `salt`, `lora` (the arguments of LoRARequest), `params`
    (kv_transfer_params), `session`, `prompt` (more fields of the prompt) and those of
    SamplingParams.
    """

    def __init__(self, connection, log, env):
        connection.settimeout(WAIT_SECONDS)
        self._connection, self._lines, self._log = connection, connection.makefile("r"), log
        self._names = map(str, itertools.count())
        self.pid = self._ask("enter", log=str(log), env=env)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def start(self, model, **arguments):
        self._ask("start", arguments={**ARGUMENTS, "model": model, **arguments})

    def generate(self, prompts, settle=True, **options):
        """Runs the prompts together. Each is a list of tokens, or a dict with `tokens` in it."""
        prompts = [p if isinstance(p, dict) else {"tokens": p} for p in prompts]
        requests = [{"name": next(self._names), **options, **prompt} for prompt in prompts]
        replies = self._ask("generate", requests=requests)
        if settle:
            self.settle()
        return [Reply(**reply) for reply in replies]

    def answer(self, prompt, **options):
        return self.generate([prompt], **options)[0]

    def submit(self, prompt, **options):
        """Queues a request without a step, and returns its name."""
        name = next(self._names)
        self._ask("submit", name=name, tokens=prompt, **options)
        return name

    def step(self, count=1):
        """Returns the name of each submitted request's RequestStatus."""
        return self._ask("step", count=count)

    def finish(self, *names):
        return [Reply(**reply) for reply in self._ask("finish", names=names)]

    def abort(self, name):
        self._ask("abort", name=name)

    def settle(self):
        """Steps for as long as a server would: until no request or transfer keeps it busy."""
        self._ask("settle")

    def reset(self, running=False, connector=False):
        """Empties vLLM's own prefix cache. `running` preempts requests to do so."""
        assert self._ask("reset", running=running, connector=connector)

    def events(self):
        """The KV events since the last call, as dicts, if `kv_events_config` enables them."""
        return self._ask("events")

    def call(self, function, *arguments):
        """Runs `module.function(driver, *arguments)` in the engine. The module lies beside this."""
        return self._ask("call", function=function, arguments=arguments)

    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def close(self):
        if self._lines.closed:
            return
        self._connection.settimeout(30)
        with contextlib.suppress(EngineError):
            self._ask("stop")
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._lines.close()
        self._connection.close()

    def _ask(self, method, /, **arguments):
        try:
            self._connection.sendall(json.dumps([method, arguments], default=str).encode() + b"\n")
            answer = json.loads(self._lines.readline() or '{"error": "the engine died"}')
        except OSError as error:
            answer = {"error": repr(error)}
        if "error" in answer:
            raise EngineError(f"{answer['error']}\nThe end of its log:\n{self.log()[-4000:]}")
        return answer["value"]


class Launcher:
    """An interpreter that has imported vLLM but not ctxmem, and forks engines.

    Its engines share Python's hash seed, and whatever vLLM reads from `env` on import.
    """

    def __init__(self, folder, engine="vllm", env=None):
        self._folder = Path(folder)
        self._models = {}
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [
                    engine_env(engine) / "bin/python",
                    Path(__file__).with_name("driver.py"),
                    str(theirs.fileno()),
                ],
                cwd=folder,
                env=environment(engine, **ON_CPU, VLLM_ENABLE_V1_MULTIPROCESSING="0") | (env or {}),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._control.close()
        self._process.kill()
        self._process.wait()

    def start(self, model=None, env=None, prepare=(), **arguments):
        """`arguments` are those of vLLM's EngineArgs. The model defaults to the tiny Llama.

        `prepare` names functions to `call` before the engine is built.
        """
        model = model or self.model()
        with contextlib.ExitStack() as on_failure:
            engine = on_failure.enter_context(self.fork(env))
            for function in prepare:
                engine.call(function)
            engine.start(model, **arguments)
            on_failure.pop_all()
        return engine

    def fork(self, env=None):
        """A process with no engine in it, for `call`."""
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        return Engine(ours, self._new_folder() / "log", env or {})

    def model(self, seed=0, **config):
        """The folder of a model with random weights. `config` amends TINY; None drops a field."""
        config = {name: value for name, value in (TINY | config).items() if value is not None}
        return self._save("save_model", config, seed)

    def lora(self, model, seed=0):
        """The folder of a random adapter for a model like TINY."""
        return self._save("save_lora", model, seed)

    def _save(self, function, *arguments):
        name = repr((function, arguments))
        if name not in self._models:
            folder = self._new_folder() / "tiny"
            folder.mkdir()
            with self.fork() as process:
                process.call(f"random_weights.{function}", folder, *arguments)
            self._models[name] = str(folder)
        return self._models[name]

    def _new_folder(self):
        return Path(tempfile.mkdtemp(dir=self._folder))
