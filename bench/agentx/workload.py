"""A trace made small enough for a CPU, in the weka format that AIPerf reads."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import click
import numpy as np

from ctxmem.workload.traces.schedule import schedule
from ctxmem.workload.traces.trace import Hint, Recording, Trace

MODEL_NAME = "tested"
MAX_BLOCKS = 4096  # of a prompt: 256k tokens in weka's blocks

_STOPS = {Hint.NONE: "", Hint.TOOL_CALL: "tool_use", Hint.PERSON: "end_turn"}


def select(recording: Recording, sessions: int, turns: int, lanes: int) -> Trace:
    """Takes the first turns of the first sessions in which those all fit the model."""
    fitting = Recording(
        recording.format, recording.block_tokens, recording.forest, shared_clock=False
    )
    for name, own in recording.sessions():
        first = sorted(own, key=lambda turn: turn.time_ms)[:turns]
        if all(0 < recording.forest.depth(turn.leaf) <= MAX_BLOCKS for turn in first):
            fitting.add_session(name, first)
    if not fitting.session_names:
        raise click.ClickException(f"no session's prompts all have 1 to {MAX_BLOCKS} blocks")
    return schedule(fitting, lanes, sessions=sessions)


def output_lengths(trace: Trace) -> list[int]:
    return [max(1, round(tokens / trace.block_tokens)) for tokens in trace.output_tokens.tolist()]


def write(trace: Trace, time_scale: float, folder: Path) -> None:
    """Writes a file for each session. Each block becomes one token, so its turns share alike."""
    outputs = output_lengths(trace)
    for number in range(len(trace.session_names)):
        own = np.flatnonzero(trace.session == number).tolist()
        requests: list[dict[str, Any]] = [
            {
                "t": int(trace.time_ms[request] - trace.time_ms[own[0]]) / 1000 / time_scale,
                "type": "s",
                "model": MODEL_NAME,
                "in": int(trace.blocks[request]),
                "out": outputs[request],
                "hash_ids": trace.chain(int(trace.leaf[request])).tolist(),
                "stop": _STOPS[Hint(trace.hint[request])],
                "api_time": int(trace.response_ms[request]) / 1000 / time_scale,
            }
            for request in own
        ]
        name = f"session_{number:05}"
        header = {"id": name, "models": [MODEL_NAME], "block_size": 1, "hash_id_scope": "local"}
        (folder / f"{name}.json").write_text(json.dumps({**header, "requests": requests}))
