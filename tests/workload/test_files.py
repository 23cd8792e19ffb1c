import bz2
import gzip
import json
import lzma

import cramjam
import pytest

import ctxmem
from tests.workload.support import agent_sessions, chains, mooncake, read, request, session

RECORDS = {
    "weka": list(agent_sessions(3, 6)),
    "mooncake": [mooncake(10 * n, range(n + 1)) for n in range(4)],
}
COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: bytes(cramjam.zstd.compress(data)),
}


def lines(records, end="\n", **style):
    return "".join(json.dumps(record, **style) + end for record in records)


SAVED_AS = {
    "bom": lambda records: lines(records).encode("utf-8-sig"),
    "joined boms": lambda records: b"".join(lines([r]).encode("utf-8-sig") for r in records),
    "utf-16": lambda records: lines(records, "\r\n").encode("utf-16"),
    "crlf": lambda records: lines(records, "\r\n").encode(),
    "blank lines": lambda records: ("\n \n" + lines(records, "\n\n\t\n")).encode(),
    "no last newline": lambda records: lines(records).rstrip().encode(),
    "compact": lambda records: lines(records, separators=(",", ":")).encode(),
    "indented": lambda records: lines(records, indent="\t", sort_keys=True).encode(),
    "array": lambda records: json.dumps(records).encode(),
    "indented array": lambda records: json.dumps(records, indent=2).encode(),
    "extra fields": lambda records: lines(
        {"note": 'caf\xe9 "hash_ids": [7]', "more": {"hash_ids": ["x"]}, **r} for r in records
    ).encode(),
}


def essence(trace):
    return chains(trace), trace.time_ms.tolist(), trace.input_tokens.tolist(), trace.hint.tolist()


@pytest.fixture(params=RECORDS)
def records(request):
    return RECORDS[request.param]


@pytest.fixture
def clean(records, tmp_path):
    (tmp_path / "clean.jsonl").write_text(lines(records))
    return essence(read(tmp_path / "clean.jsonl"))


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, records, clean, form):
    (tmp_path / "t.jsonl").write_bytes(SAVED_AS[form](records))
    assert essence(read(tmp_path / "t.jsonl")) == clean


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_folder_gives_its_compressed_files_and_no_others(tmp_path, records, clean, suffix):
    folder = tmp_path / "folder"
    (folder / "day1").mkdir(parents=True)
    (folder / "day1" / f"t.jsonl{suffix}").write_bytes(COMPRESSORS[suffix](lines(records).encode()))
    for other in ("README.md", "._t.jsonl", ".DS_Store"):
        (folder / other).write_bytes(b"\0 no trace")
    assert essence(read(folder)) == clean


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_compressed_file_that_is_cut_short_is_refused(tmp_path, suffix):
    path = tmp_path / f"t.jsonl{suffix}"
    path.write_bytes(COMPRESSORS[suffix](lines(RECORDS["weka"]).encode())[:-20])
    with pytest.raises(ctxmem.UsageError, match=f"t.jsonl{suffix}: "):
        read(path)


GOOD = lines([mooncake(0, [1, 2])])
BROKEN = [
    (GOOD + '{"timestamp": 1, "hash_ids": [1, 2', "line 2: the JSON is cut short"),
    (GOOD + '{"timestamp": 1, "hash_ids": [1,\n' + GOOD, "line 2: the JSON is cut short"),
    ('{"timestamp": 1,\n' + GOOD, "line 1: the JSON is cut short"),
    (GOOD + "\n{timestamp: 1}\n", "line 3: invalid JSON at column 2"),
    (GOOD + '{"hash_ids": [1]}', "line 2: timestamp: missing"),
    (GOOD + '{"timestamp": 1}', "line 2: hash_ids: missing"),
    (GOOD + '{"timestamp": NaN, "hash_ids": [1]}', "line 2: timestamp: "),
    (GOOD + '{"timestamp": -1, "hash_ids": [1]}', "line 2: timestamp: .* not -1"),
    (GOOD + '{"timestamp": 1, "hash_ids": [1 2]}', "line 2: hash_ids: '1 2' is not a whole"),
    (GOOD + '{"timestamp": 1, "hash_ids": [1, 2.5]}', "line 2: hash_ids: '2.5' is not a whole"),
    (GOOD + '{"timestamp": 1, "hash_ids": [1, null]}', "line 2: hash_ids: 'null' is not"),
    (GOOD + '{"timestamp": 1, "hash_ids": [1,,2]}', "line 2: hash_ids: '' is not"),
    (GOOD + '{"timestamp": 1, "hash_ids": ["a"]}', "line 2: hash_ids: .* list of whole numbers"),
    (GOOD + '{"timestamp": true, "hash_ids": [1]}', "line 2: timestamp: .* not be True"),
    (GOOD + '{"timestamp": 1, "hash_ids": "\\ud800"}', "line 2: hash_ids: "),
    (GOOD + "17", "line 2: expected a JSON object"),
    (GOOD + lines([session("a")]), "line 2: this record is weka, but the trace is mooncake"),
    (lines([session("a"), session("b") | {"block_size": 16}]), "line 2: block_size: 16, but"),
    ('{"hidden_size": 8}', "line 1: not a trace"),
    ("version https://git-lfs.github.com/spec/v1\n", "line 1: this is a Git LFS pointer"),
    (gzip.compress(GOOD.encode(), mtime=0), "line 1: not text"),
    ("[" * 100_000, "nested too deeply"),
    ("\n", "holds no request"),
    (lines([session("a", request(0, []))]), "holds no request"),
]


@pytest.mark.parametrize(("text", "message"), BROKEN, ids=[message for _, message in BROKEN])
def test_a_broken_file_gets_its_name_line_and_cause(tmp_path, text, message):
    path = tmp_path / "t.jsonl"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(ctxmem.UsageError, match=rf"t\.jsonl.*{message}"):
        read(path)


@pytest.mark.parametrize("form", [*SAVED_AS, "plain"])
def test_it_does_not_matter_where_a_batch_ends(tmp_path, records, clean, form, monkeypatch):
    (tmp_path / "t.jsonl").write_bytes(SAVED_AS.get(form, lambda r: lines(r).encode())(records))
    for characters in (1, 100, 300):
        monkeypatch.setattr("ctxmem.workload.records._BATCH_CHARACTERS", characters)
        monkeypatch.setattr("ctxmem.workload.records._BATCH_RECORDS", 2)
        assert essence(read(tmp_path / "t.jsonl")) == clean


def test_a_fault_after_many_batches_gets_its_own_line(tmp_path):
    (tmp_path / "t.jsonl").write_text(GOOD * 20_000 + "\n" + GOOD * 20_000 + '{"timestamp": 1}')
    with pytest.raises(ctxmem.UsageError, match="line 40002: hash_ids: missing"):
        read(tmp_path / "t.jsonl")


def test_a_fault_deep_in_an_indented_file_gets_its_own_line(tmp_path):
    subagent = {"t": 1, "type": "subagent", "requests": [request(0, [1]), request("noon", [1])]}
    text = json.dumps(session("a", request(0, [1, 2, 3]), subagent), indent=2)
    (tmp_path / "t.json").write_text("\n" + text)
    line = 2 + text[: text.index("noon")].count("\n")
    with pytest.raises(ctxmem.UsageError, match=rf"line {line}: requests\[1\].requests\[1\].t: "):
        read(tmp_path / "t.json")


def test_a_folder_without_traces_is_refused(tmp_path):
    with pytest.raises(ctxmem.UsageError, match="holds no file"):
        read(tmp_path)
