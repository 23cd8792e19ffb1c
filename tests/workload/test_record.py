import http.client
import json

import psutil
import pytest

from tests.support import run_cli
from tests.workload.endpoint import Recorder, send
from tests.workload.support import chains, read

SYSTEM = " ".join(f"SECRET-rule-{number}" for number in range(20))


@pytest.fixture
def start(endpoint, tmp_path):
    started = []

    def start(*flags, **options):
        flags += ("--block-tokens", 4)
        started.append(Recorder(tmp_path / "trace", f"{endpoint.url}/v1/", *flags, **options))
        return started[-1]

    yield start
    for recorder in started:
        recorder.process.kill()


def chat(name, turns, system=SYSTEM, **more):
    said = [
        " ".join(f"SECRET-{name}-{turn}-{i}" for i in range(8)) for turn in range(2 * turns - 1)
    ]
    roles = ["user", "assistant"] * turns
    messages = [{"role": r, "content": text} for r, text in zip(roles, said, strict=False)]
    return {"model": "m", "messages": [{"role": "system", "content": system}, *messages], **more}


def status_of(url, body):
    response = send(url, body)
    response.read()  # a client that leaves before the answer's first byte is not recorded
    return response.status


@pytest.mark.parametrize("stream", [False, True])
def test_requests_and_answers_pass_unchanged(endpoint, start, stream):
    body, path = chat("a", 1, stream=stream), "/v1/chat/completions?x=%2F%zz&x=2"
    answers = []
    for url in (endpoint.url, start().url):
        endpoint.prompts.clear()
        response = send(url, body, path, Authorization="Bearer k", Accept_Encoding="gzip")
        headers = {k: v for k, v in response.getheaders() if k not in ("Date", "Connection")}
        answers.append((response.status, headers, response.read()))
    direct, proxied = (
        (path, {k: v for k, v in headers.items() if k not in ("Host", "Connection")}, raw)
        for path, headers, raw in endpoint.seen
    )
    assert (proxied, answers[1]) == (direct, answers[0])


def test_a_stream_is_passed_as_it_comes_and_a_break_as_a_break(endpoint, start):
    endpoint.fault, url = ["hold", "cut", 429].__getitem__, start().url
    response = send(url, chat("a", 1, stream=True))
    assert response.readline().startswith(b"data: ")
    endpoint.go.set()
    assert response.read().endswith(b"data: [DONE]\n\n")
    with pytest.raises(http.client.IncompleteRead):
        send(url, chat("a", 1, stream=True)).read()
    assert send(url, chat("a", 1)).status == 429


def test_an_endpoint_that_is_down_is_a_502(endpoint, start):
    recorder = start()
    endpoint.close()
    assert send(recorder.url, chat("a", 1)).status == 502
    assert recorder.stop()["requests"] == 0


def test_the_trace_has_sessions_prefixes_and_counts_and_no_text(start):
    recorder = start()
    for turn in (1, 2):
        send(recorder.url, chat("a", turn, stream=True, tools=["SECRET"])).read()
        send(recorder.url, chat("b", turn), Accept_Encoding="gzip").read()
    for prompt in ([1, 2, 3, 4, 5], "SECRET b c d"):
        body = {"model": "m", "prompt": prompt}
        send(recorder.url, body, "/v1/completions", X_Session_Id="SECRET").read()
    assert recorder.stop() == {"requests": 6, "sessions": 3, "left_out": {}}

    a, b, named = (session["requests"] for session in recorder.sessions())
    facts = [(r["in"], r["out"], r["type"], r["stop"], r["cached"]) for r in a + b]
    assert facts == [
        (28, 7, "s", "tool_use", 0),
        (44, 7, "s", "tool_use", 28),
        (28, 7, "n", "end_turn", 20),
        (44, 7, "n", "end_turn", 28),
    ]
    assert [request["in"] for request in named] == [5, 4]
    assert "SECRET" not in json.dumps(recorder.sessions()) + recorder.log

    trace = read(recorder.folder)
    assert trace.session.tolist() == [0, 1, 0, 1, 2, 2]
    assert trace.reusable_blocks.tolist() == [0, 5, 7, 7, 0, 0]
    assert [len(chain) for chain in chains(trace)] == [7, 7, 11, 11, 1, 1]


def test_two_recordings_share_no_hash(endpoint, tmp_path):
    ids = []
    for name in "ab":
        recorder = Recorder(tmp_path / name, endpoint.url, "--block-tokens", 4)
        send(recorder.url, chat("a", 1)).read()
        recorder.stop()
        ids.append(set(recorder.sessions()[0]["requests"][0]["hash_ids"]))
    assert ids[0] and not ids[0] & ids[1]
    again = run_cli("record", tmp_path / "a", "--engine", endpoint.url)
    assert "holds a trace already" in again.stderr


def test_without_tokenize_it_estimates(endpoint, start):
    endpoint.tokenizes, recorder = False, start()
    for turn in (1, 2):
        send(recorder.url, chat("a", turn)).read()
    assert recorder.stop()["sessions"] == 1
    trace = read(recorder.folder)
    assert trace.reusable_blocks[1] == trace.blocks[0] > 0


def test_what_it_cannot_parse_passes_all_the_same(start):
    recorder = start()
    odd = [b"\xff\x00 SECRET", b"[" * 100_000, b'{ "prompt": [-1]}', b'{ "messages": "SECRET"}']
    for body in odd:
        assert json.load(send(recorder.url, body)) == {"took": len(body)}
    send(recorder.url, chat("a", 1)).read()
    counts = recorder.stop()
    assert (counts["requests"], sum(counts["left_out"].values())) == (1, len(odd))
    assert "SECRET" not in recorder.log


def test_a_full_disk_costs_only_the_trace_its_end(start):
    # Python would keep a .pyc file that the limit has cut short, and later imports would fail.
    recorder = start(wrapper=["env", "PYTHONDONTWRITEBYTECODE=1", "prlimit", "--fsize=1000"])
    assert [status_of(recorder.url, chat("a", turn)) for turn in range(1, 7)] == [200] * 6
    counts = recorder.stop()
    (session,) = recorder.sessions()
    assert 0 < len(session["requests"]) == counts["requests"] < 6
    assert counts["left_out"] == {"it was not written: File too large": 6 - counts["requests"]}


def test_traffic_outlasts_the_trace_writer(start):
    recorder = start()
    (writer,) = psutil.Process(recorder.process.pid).children()
    writer.kill()
    assert [status_of(recorder.url, chat("a", turn)) for turn in (1, 2, 3)] == [200] * 3


def test_explain_finds_a_timestamp_in_the_system_prompt(start):
    recorder = start()
    for turn in (1, 2, 3):
        send(recorder.url, chat("steady", turn)).read()
        stamped = SYSTEM.replace("SECRET-rule-9", f"12:00:0{turn}")
        send(recorder.url, chat("stamped", turn, stamped)).read()
    recorder.stop()
    done = run_cli("explain", recorder.folder)
    assert done.stdout.startswith("Session session_000002"), done.stderr
    found = "diverged at block 2 of 7 (tokens 8 to 11): the system prompt or the tools changed"
    assert found in done.stdout
    steady = run_cli("explain", recorder.folder, "--session", "session_000001", "--json").stdout
    turns = [(turn["hit_blocks"], turn["reason"]) for turn in json.loads(steady)["turns"]]
    assert turns == [(0, "new"), (7, "new"), (11, "new")]
