"""One run of `aiperf profile`, and its figures."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

from bench.agentx.workload import MODEL_NAME
from ctxmem.workload.speed import MeasurementError, Stats
from ctxmem.workload.traces.trace import Trace
from tests.engines.support import MODEL, QUIET
from tests.engines.vllm.harness import download

SECONDS = 3600  # only ends a run that hangs
# Answers have the trace's lengths. Their token is a word, since AIPerf fails one without text.
_SAMPLING = {"ignore_eos": True, "temperature": 0, "allowed_token_ids": [260]}
_FLAGS = (
    f"--model {MODEL_NAME} --endpoint-type chat --streaming "
    "--use-server-token-count --custom-dataset-type weka_trace --no-fixed-schedule "
    "--dataset-sampling-strategy sequential --random-seed 0 --ui-type none --workers-max 1 "
    "--record-processor-service-count 1 --no-gpu-telemetry --no-server-metrics"
).split()
# Without the second, AIPerf would split a session that forks, and run more than the lanes at once.
_ENV = {
    "AIPERF_DATASET_MMAP_CACHE_ENABLED": "false",
    "AIPERF_DATASET_WEKA_SPLIT_FLATTENED_AGENTS": "false",
}


def profile(program: Path, url: str, trace: Trace, sessions: Path, out: Path) -> Stats:
    """Plays each of the trace's sessions once, from the files in `sessions`."""
    count = len(trace.session_names)
    command = [str(program), "profile", *_FLAGS, f"--url={url}", f"--input-file={sessions}"]
    command += [f"--conversation-num={count}", f"--num-dataset-entries={count}"]
    command += [f"--concurrency={min(trace.lanes, count)}", f"--output-artifact-dir={out}"]
    command += [f"--extra-inputs={json.dumps(_SAMPLING)}", f"--tokenizer={download(MODEL)}"]
    # Told that it is offline, AIPerf takes the tokenizer's folder for a name on the hub.
    env = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    with (log := out / "aiperf.log").open("w") as output:
        process = subprocess.Popen(
            command,
            cwd=out,
            env=env | QUIET | _ENV,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        if process.wait(SECONDS):
            raise MeasurementError(f"AIPerf failed; see {log}")
    except subprocess.TimeoutExpired:
        raise MeasurementError(f"AIPerf was stopped after {SECONDS} s; see {log}") from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return read_figures(out / "profile_export_aiperf.json", len(trace))


def read_figures(export: Path, requests: int) -> Stats:
    """Refuses a run that did not answer all requests, since its times would look better."""
    report = json.loads(export.read_text())
    if (answered := report.get("request_count", {}).get("avg", 0)) != requests:
        raise MeasurementError(f"{answered:.0f} of {requests} requests were answered; see {export}")
    ttft = report["time_to_first_token"]
    return {
        **{f"ttft_{name}": ttft[name] / 1000 for name in ("avg", "p50", "p90", "p99")},
        "tokens_per_s": report["total_token_throughput"]["avg"],
        "prompt_tokens": report["total_usage_prompt_tokens"]["avg"],
        "output_tokens": report["total_usage_completion_tokens"]["avg"],
    }
