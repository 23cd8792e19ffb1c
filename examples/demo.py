"""One process reads a long prompt; others get its KV cache from a node and skip the prefill."""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

READY = "ctxmem ready on "
QUIET = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TRANSFORMERS_VERBOSITY": "error",
}


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: list[int]
    prompt_tokens: int
    restored_tokens: int
    restore_seconds: float
    first_token_seconds: float


@contextmanager
def node(*options: str) -> Iterator[str]:
    """Runs a node and yields its address."""
    program = Path(sysconfig.get_path("scripts"), "ctxmem")
    command = [str(program), "serve", "--listen", "127.0.0.1:0", "--dram", "512MiB", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            ready = next((line for line in process.stdout or () if line.startswith(READY)), None)
            if ready is None:
                sys.exit("The node did not start.")
            yield ready.removeprefix(READY).strip()
        finally:
            process.terminate()


def ask(title: str, address: str) -> Answer:
    """Answers the question in a new process."""
    print(f"\n{title}", flush=True)
    command = [sys.executable, str(Path(__file__).with_name("answer.py")), address]
    run = subprocess.run(command, stdout=subprocess.PIPE, env=QUIET | os.environ)
    if run.returncode:
        sys.exit(f"answer.py failed with status {run.returncode}.")
    answer = Answer(**json.loads(run.stdout.splitlines()[-1]))
    print(f"  answer       {answer.text}")
    print(f"  restored     {answer.restored_tokens:,} of {answer.prompt_tokens:,} prompt tokens")
    print(
        f"  first token  {answer.first_token_seconds * 1e3:,.0f} ms, "
        f"of which the restore took {answer.restore_seconds * 1e3:,.0f} ms"
    )
    return answer


def compare(cached: Answer, computed: Answer) -> None:
    if not cached.restored_tokens:
        sys.exit("Nothing was restored from the node.")
    if cached.tokens != computed.tokens:
        sys.exit(f"The greedy tokens differ:\n  {computed.tokens}\n  {cached.tokens}")
    speedup = computed.first_token_seconds / cached.first_token_seconds
    print(f"  The same {len(cached.tokens)} greedy tokens, the first {speedup:.1f}x sooner.")


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="ctxmem-demo-") as directory:
        flash = "--flash", f"{directory}/flash:1GiB", "--state", f"{directory}/state"
        with node(*flash) as address:
            computed = ask("Process 1 reads the prompt and saves its KV cache", address)
            compare(ask("Process 2 restores it from the node's DRAM", address), computed)
        with node(*flash) as address:
            compare(
                ask("The node restarts, and process 3 restores it from flash", address), computed
            )


if __name__ == "__main__":
    main()
