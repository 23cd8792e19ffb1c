"""`vllm serve` on the CPU."""

import contextlib
import os
import signal
import subprocess

from tests.engines.support import MODEL, engine_env, environment
from tests.engines.vllm.harness import BLOCK, ON_CPU, WAIT_SECONDS, download
from tests.support import eventually, free_port

FLAGS = (
    f"--host 127.0.0.1 --served-model-name tested --block-size {BLOCK} --dtype float32 "
    "--enforce-eager --gpu-memory-utilization 0.05 --enable-prompt-tokens-details"
).split()
# By default vLLM closes a connection after 5 idle seconds, which fails a request that a client
# such as AIPerf is just then sending on it.
_ENV = {"HF_HUB_OFFLINE": "1", "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600"}


@contextlib.contextmanager
def serving(log, *flags, **variables):
    """Yields its port."""
    port = free_port()
    command = [engine_env("vllm") / "bin/vllm", "serve", download(MODEL), "--port", str(port)]
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, *FLAGS, *flags],
            cwd=log.parent,
            env=environment("vllm", **ON_CPU | _ENV | variables),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

    def started():
        assert process.poll() is None, log.read_text()
        return "Application startup complete" in log.read_text()

    try:
        eventually(started, WAIT_SECONDS)
        yield port
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
