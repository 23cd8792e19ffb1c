"""The engine's side of harness.py. It runs in the engine's environment, not under pytest.

Importing vLLM takes longer than starting a tiny model, so this imports it once and forks for each
socket that it is handed. The child answers JSON lines with the methods of `Driver`.
"""

import ctypes
import gc
import importlib
import json
import os
import signal
import socket
import sys
import time
import traceback

PR_SET_PDEATHSIG = 1
PRELOADED = (
    "vllm.v1.engine.llm_engine",
    "vllm.v1.engine.core",
    "vllm.v1.core.sched.scheduler",
    "vllm.v1.worker.cpu_worker",
    "vllm.model_executor.models.llama",
    "vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector",
    "transformers.models.llama.modeling_llama",
)


class Driver:
    """The scheduler lives in this process, and so does the worker unless there are several."""

    def __init__(self):
        self.llm = None
        self._replies = {}
        self._requests = {}
        self._events = []

    @property
    def scheduler(self):
        return self.llm.engine_core.engine_core.scheduler

    def start(self, arguments):
        from vllm import EngineArgs, LLMEngine
        from vllm.config import KVEventsConfig, KVTransferConfig

        kinds = {"kv_transfer_config": KVTransferConfig, "kv_events_config": KVEventsConfig}
        for name, kind in kinds.items():
            if arguments.get(name):
                arguments[name] = kind(**arguments[name])
        self.llm = LLMEngine.from_engine_args(EngineArgs(**arguments))
        self.scheduler.kv_event_publisher.publish = lambda batch: self._events.extend(batch.events)

    def submit(
        self, name, tokens, salt=None, lora=None, params=None, prompt=None, session=None, **sampling
    ):
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        prompt = ({"prompt_token_ids": tokens} if tokens else {}) | (prompt or {})
        if salt:
            prompt["cache_salt"] = salt
        sampling = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, **sampling}
        if params:
            sampling["extra_args"] = {"kv_transfer_params": params}
        self._replies[name] = {"tokens": [], "submitted": time.perf_counter()}
        inner_name = self.llm.add_request(
            name,
            prompt,
            SamplingParams(detokenize=False, **sampling),
            lora_request=lora and LoRARequest(**lora),
            session_id=session,
        )
        self._requests[name] = self.scheduler.requests[inner_name]

    def step(self, count=1):
        for _ in range(count):
            outputs = self.llm.step()
            for output in outputs:
                self._record(output)
            if not outputs:
                time.sleep(0.001)  # as vLLM's own loop does while requests wait for transfers
        return {name: request.status.name for name, request in self._requests.items()}

    def _record(self, output):
        reply, (choice,) = self._replies[output.request_id], output.outputs
        reply.setdefault("first_token_seconds", time.perf_counter() - reply["submitted"])
        reply.update(
            tokens=list(choice.token_ids),
            cached=output.num_cached_tokens,
            finish_reason=choice.finish_reason,
            logprob=choice.cumulative_logprob,
            params=output.kv_transfer_params,
        )

    def finish(self, names):
        while not all(self._requests[name].is_finished() for name in names):
            self.step()
        replies = [self._replies.pop(name) for name in names]
        for name, reply in zip(names, replies, strict=True):
            del reply["submitted"]
            reply["preemptions"] = self._requests.pop(name).num_preemptions
        return replies

    def generate(self, requests):
        for request in requests:
            self.submit(**request)
        return self.finish([request["name"] for request in requests])

    def settle(self):
        while self.scheduler.has_requests():
            self.step()

    def abort(self, name):
        self.llm.abort_request([name])
        del self._replies[name], self._requests[name]

    def reset(self, running, connector):
        return self.llm.reset_prefix_cache(running, connector)

    def events(self):
        import msgspec

        events, self._events[:] = msgspec.to_builtins(self._events), []
        return events

    def call(self, function, arguments):
        module, _, name = function.rpartition(".")
        return getattr(importlib.import_module(module), name)(self, *arguments)

    def stop(self):
        if self.llm:
            self.llm.engine_core.shutdown()

    def enter(self, log, env):
        os.environ.update(env)
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
        return os.getpid()


def serve(connection):
    os.setsid()  # so that the harness can end its workers with it
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # a hung engine reads no goodbye
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    driver = Driver()
    with connection.makefile("r") as lines:
        for line in lines:
            method, arguments = json.loads(line)
            try:
                answer = json.dumps({"value": getattr(driver, method)(**arguments)})
            except Exception:  # noqa: BLE001 - the harness raises it
                answer = json.dumps({"error": traceback.format_exc()})
            connection.sendall(answer.encode() + b"\n")


def main():
    control = socket.socket(fileno=int(sys.argv[1]))
    gc.disable()
    for module in PRELOADED:
        importlib.import_module(module)
    # vLLM would import itself once more, in a new process, for each architecture that it meets.
    sys.modules["vllm.model_executor.models.registry"]._run_in_subprocess = lambda work: work()
    gc.freeze()
    gc.unfreeze = lambda: None  # or each engine's shutdown walks all that is preloaded
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while files := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=files[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    serve(connection)
                finally:
                    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
