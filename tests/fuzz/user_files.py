"""The readers of traces and of models' configs, under atheris: python -m tests.fuzz.user_files

Any file gives a result or a UsageError. Most inputs are good records with some fields replaced,
since plain mutation seldom makes JSON.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ctxmem"]):
    from ctxmem.errors import UsageError
    from ctxmem.workload.plan.model.caches import KV_DTYPES
    from ctxmem.workload.plan.model.fields import Config
    from ctxmem.workload.plan.shape import read_shape
    from ctxmem.workload.traces.files import read_trace
    from ctxmem.workload.traces.schedule import schedule

FOLDER = tempfile.TemporaryDirectory()
FILE = Path(FOLDER.name) / "config.json"
TURN = {"t": 1, "hash_ids": [1, 2], "in": 128, "out": 1, "api_time": 1, "stop": "tool_use"}
REQUEST = {"timestamp": 1, "hash_ids": [1, 2], "input_length": 9, "output_length": 1}
RECORDS = [
    {
        "id": "a",
        "block_size": 64,
        "started_at": 0,
        "requests": [TURN, {"t": 2, "requests": [TURN]}],
    },
    REQUEST,
    REQUEST | {"session_id": "a", "delay": 5},
    REQUEST | {"chat_id": 1, "parent_chat_id": -1},
]
MODEL = {"num_hidden_layers": 4, "num_attention_heads": 8, "hidden_size": 512}
FAMILIES = ["llama", "deepseek_v4", "deepseek_v41", "gemma4_text", "zamba2", "qwen3_next", "falcon"]
WORDS = ["", "a", "global", "subagent", "full_attention", "sliding_attention", "mamba", "\ud800"]
NUMBERS = [None, True, -1, 0, 1, 2, 4, 128, 0.5, 1e13, 2**31, 2**70, float("nan")]


def any_value(given):
    if kind := given.ConsumeIntInRange(0, 4):
        return given.PickValueInList(WORDS if kind == 1 else NUMBERS)
    return [
        any_value(given) for _ in range(given.ConsumeIntInRange(0, 4) * bool(given.ConsumeBool()))
    ]


def changed(given, value):
    if given.ConsumeIntInRange(0, 9) == 9:
        return any_value(given)
    if isinstance(value, dict):
        kept = [name for name in value if given.ConsumeIntInRange(0, 19) < 19]
        return {name: changed(given, value[name]) for name in kept}
    return [changed(given, item) for item in value] if isinstance(value, list) else value


def save(given, values):
    indent = given.PickValueInList([None, None, 1])
    data = bytearray("".join(json.dumps(one, indent=indent) + "\n" for one in values).encode())
    while data and given.ConsumeIntInRange(0, 7) == 7:
        at = given.ConsumeIntInRange(0, len(data) - 1)
        data[at : at + given.ConsumeIntInRange(0, 9)] = given.ConsumeBytes(2)
    FILE.write_bytes(data)


def read_any_trace(given):
    record = given.PickValueInList(RECORDS)
    save(given, [changed(given, record) for _ in range(given.ConsumeIntInRange(1, 6))])
    limits = (given.PickValueInList([None, 1, 2]) for _ in range(2))
    trace = schedule(read_trace([FILE]), 2, 300, *limits)
    assert (trace.reusable_blocks <= trace.blocks).all() and (trace.pause_ms >= 0).all()
    assert 0 <= trace.ideal_hit_rate < 1


def read_any_model(given):
    config = MODEL | {"model_type": given.PickValueInList(FAMILIES)}
    for _ in range(given.ConsumeIntInRange(0, 12)):
        config[given.PickValueInList(list(Config.model_fields))] = any_value(given)
    save(given, [config])
    kv_dtype = given.PickValueInList([None, *KV_DTYPES])
    shape = read_shape(str(FILE), kv_dtype, given.PickValueInList([1, 2, 8]))
    assert shape.stored_token_bytes(2048) > 0 and shape.stored_shards > 0


def read_anything(data):
    given = atheris.FuzzedDataProvider(data)
    with contextlib.suppress(UsageError):
        given.PickValueInList([read_any_trace, read_any_model])(given)


atheris.Setup(sys.argv, read_anything)
atheris.Fuzz()
