"""What coding agents send: other APIs, images, and fields that shape the prompt."""

import json

import numpy as np
import pytest

from ctxmem.workload.capture.exchange import Exchange
from ctxmem.workload.capture.requests import Tokenizer
from ctxmem.workload.capture.trace_writer import SkippedError, TraceWriter
from tests.workload.endpoint import Recorder, send
from tests.workload.support import read

WORDS = " ".join(f"word{number}" for number in range(40))


class WordTokenizer(Tokenizer):
    """A word is a token, and every image is the same four."""

    def __init__(self):
        super().__init__("unused")
        self.asked = []

    def _ask(self, body, authorization):
        self.asked.append(body)
        words = body.get("prompt", "").split()
        for message in body.get("messages", ()):
            content = message.get("content") or ""
            for part in [{"text": content}] if isinstance(content, str) else content:
                words += part.get("text", "<image> " * 4).split()
            words += [call["function"]["name"] for call in message.get("tool_calls", ())]
        return np.array([hash(word) % 2**32 for word in words], np.uint32)


@pytest.fixture
def writer(tmp_path):
    writer = TraceWriter(tmp_path, 4, tokenizer := WordTokenizer())
    writer.asked, clock = tokenizer.asked, iter(range(1000))

    def take(path, body, *answer):
        events = "".join(f"event: e\ndata: {json.dumps(one)}\n\n" for one in answer)
        streamed = len(answer) > 1
        tail = events if streamed else json.dumps(answer[0] if answer else {})
        times = {"started_at": next(clock), "ttft": 0.1, "seconds": 0.2, "events": len(answer)}
        rest = {"gzipped": False, "session": None, "authorization": None, "streamed": streamed}
        request = json.dumps({"model": "m", **body}).encode()
        writer.write(Exchange(path, **times, **rest, request=request, answer_tail=tail.encode()))

    writer.take = take
    return writer


def requests_in(folder):
    return [
        one for file in sorted(folder.iterdir()) for one in json.loads(file.read_text())["requests"]
    ]


def test_messages_with_tools_make_one_session(writer, tmp_path):
    def body(number, messages):
        texts = f"x-anthropic-billing-header: {number}", WORDS
        system, tools = [{"type": "text", "text": t} for t in texts], [{"name": "ls"}]
        return {"system": system, "tools": tools, "messages": messages}

    said = [{"role": "user", "content": "a b c d"}]
    usage = {"input_tokens": 44, "output_tokens": 3}
    writer.take("/v1/messages", body(1, said), {"stop_reason": "tool_use", "usage": usage})
    said += [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "ls"}]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": "x y z"}],
        },
    ]
    start = {"message": {"usage": {"input_tokens": 4, "cache_read_input_tokens": 44}}}
    end = {"delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 9}}
    writer.take("/v1/messages", body(2, said), start, *[{"delta": {"text": "t"}}] * 50, end)
    facts = [(r["in"], r["out"], r["stop"], r.get("cached")) for r in requests_in(tmp_path)]
    assert facts == [(44, 3, "tool_use", None), (48, 9, "end_turn", 44)]
    assert writer.sessions.count == 1 and read(tmp_path).reusable_blocks.tolist() == [0, 11]
    assert [m["role"] for m in writer.asked[-1]["messages"]] == [
        "system",
        "user",
        "assistant",
        "tool",
    ]
    assert writer.miscounted == 0


def test_a_response_goes_on_from_the_one_before(writer, tmp_path):
    call = {"type": "function_call", "call_id": "1", "name": "ls", "arguments": "{}"}
    first = {"id": "r1", "output": [call], "usage": {"input_tokens": 40, "output_tokens": 2}}
    writer.take(
        "/v1/responses", {"input": WORDS}, {"type": "response.created"}, {"response": first}
    )
    result = [{"type": "function_call_output", "call_id": "1", "output": "x y z"}]
    writer.take("/v1/responses", {"input": result, "previous_response_id": "r1"}, {"id": "r2"})
    assert [(r["in"], r["stop"]) for r in requests_in(tmp_path)] == [
        (40, "tool_use"),
        (44, "end_turn"),
    ]
    assert writer.sessions.count == 1 and read(tmp_path).reusable_blocks.tolist() == [0, 10]
    with pytest.raises(SkippedError, match="previous_response_id"):
        writer.take("/v1/responses", {"input": "hm", "previous_response_id": "r0"})


def test_images_separate_blocks_from_their_message_on(writer, tmp_path):
    for url in ("one", "two", "one"):
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": WORDS}]
        messages = [{"role": "system", "content": WORDS}, {"role": "user", "content": parts}]
        writer.take("/v1/chat/completions", {"messages": messages})
    assert read(tmp_path).reusable_blocks.tolist() == [0, 10, 21]


def image(url, **more):
    return {
        "type": "image_url",
        "image_url": {"url": url, "detail": more.pop("detail", None)},
    } | more


@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        ([image("a"), image("b")], [image("a"), image("c")], 11),
        ([image("a"), image("b")], [image("c"), image("b")], 0),
        ([image("a"), image("b")], [image("a", detail="auto"), image("b")], 22),
        ([image("a"), image("b", uuid="x")], [image("a"), image(None, uuid="x")], 22),
        ([image("a"), image("b", uuid="x")], [image("a"), image("b", uuid="y")], 11),
        (
            [image("a"), {"type": "input_audio", "input_audio": {"data": "b"}}],
            [image("a"), {"type": "input_audio", "input_audio": {"data": "c"}}],
            11,
        ),
    ],
    ids=["second", "first", "detail", "same uuid", "other uuid", "sound"],
)
def test_each_part_separates_blocks_from_its_own_place(writer, tmp_path, first, second, shared):
    text = {"type": "text", "text": WORDS}
    for one, two in (first, second):
        writer.take(
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": [one, text, two, text]}]},
        )
    assert read(tmp_path).reusable_blocks.tolist() == [0, shared]


def test_aliases_share_blocks_and_adapters_and_salts_do_not(writer, tmp_path):
    for more, answer in [
        ({"model": "m"}, {"model": "m"}),
        ({"model": "alias"}, {"model": "m"}),
        ({"model": "alias"}, {}),
        ({}, {"model": "m"}),
        ({"model": "adapter"}, {"model": "adapter"}),
        ({"lora_path": "adapter"}, {"model": "m"}),
        ({"cache_salt": "adapter"}, {"model": "m"}),
        ({"extra_key": "adapter"}, {"model": "m"}),
    ]:
        writer.take("/v1/completions", {"prompt": WORDS} | more, answer)
    assert read(tmp_path).reusable_blocks.tolist() == [0, 10, 10, 10, 0, 0, 0, 0]


def test_a_response_is_truncated_as_its_answer_says(writer, tmp_path):
    for start in ("one", "two"):
        body = {"input": f"{start} {WORDS}", "truncation": "auto"}
        writer.take("/v1/responses", body, {"usage": {"input_tokens": 20}})
    assert read(tmp_path).reusable_blocks.tolist() == [0, 5]


def test_the_tokenizer_gets_what_shapes_the_prompt(writer, tmp_path):
    messages, documents = [{"role": "user", "content": WORDS}], [{"text": "d"}]
    body = {"messages": messages, "documents": documents, "reasoning_effort": "none"}
    writer.take("/v1/chat/completions", body)
    expected = {"documents": documents, "reasoning_effort": "none", "enable_thinking": False}
    assert writer.asked[0]["chat_template_kwargs"] == expected
    writer.take("/v1/completions", {"prompt": [WORDS], "truncate_prompt_tokens": 8})
    writer.take("/v1/completions", {"prompt": " ".join(WORDS.split()[-8:])})
    assert read(tmp_path).reusable_blocks.tolist() == [0, 0, 2]


def test_a_count_that_differs_from_the_engines_is_reported(writer):
    for count in (41, 400):
        writer.take("/v1/completions", {"prompt": WORDS}, {"usage": {"prompt_tokens": count}})
    assert writer.miscounted == 1


def test_what_is_skipped_is_counted_by_reason_with_one_warning(endpoint, tmp_path):
    recorder, endpoint.fault = Recorder(tmp_path / "t", endpoint.url), lambda n: 429 if n else None
    for path in ("/generate", "/v1/completions", "/v1/completions", "/tokenize"):
        send(recorder.url, {"prompt": "a"}, path).read()
    assert recorder.stop()["left_out"] == {
        "its API is not one that is recorded": 1,
        "the endpoint answered with status 429": 2,
    }
    assert recorder.log.count("status 429") == 1
