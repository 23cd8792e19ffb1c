import hashlib
import math
import random

import pytest

from ctxmem.workload.traces.files import read_trace
from ctxmem.workload.traces.forest import Forest
from ctxmem.workload.traces.trace import Hint
from tests.workload.support import chains, mooncake, read, refusal, request, session, write_lines


@pytest.mark.parametrize("seed", range(5))
def test_the_forest_numbers_blocks_as_a_plain_trie_does(seed):
    chance, forest, trie, earlier = random.Random(seed), Forest(), {}, [[]]
    for _ in range(400):
        base = chance.choice(earlier[-3:] if chance.random() < 0.7 else earlier)
        ids = base[: chance.choice([len(base), chance.randint(0, len(base))])]
        ids += chance.choices([1, 11, 12, 112, -1, 2**64], k=chance.randint(0, 4))
        earlier.append(ids)
        block = -1
        for one in ids:
            block = trie.setdefault((block, one), len(trie))
        separator = chance.choice([",", ", ", " ,\n\t"])
        assert forest.add_ids(separator.join(map(str, ids))) == block
        assert forest.depth(block) == len(ids)
    assert forest.arrays()[0].tolist() == [parent for parent, _ in trie]


def test_weka_sessions_share_no_blocks(tmp_path):
    turns = request(0, [1, 2]), request(3, [1, 2, 3]), request(4, [1, 9])
    trace = read(write_lines(tmp_path / "t.jsonl", [session(n, *turns) for n in "ab"]))
    assert trace.blocks.tolist() == [2, 3, 2] * 2
    assert len(trace.parent) == 8
    first, second, fork = chains(trace)[:3]
    assert second[:2] == first and fork[0] == first[0] and fork[1] not in second


def test_a_weka_request_gives_its_tokens_and_hint(tmp_path):
    turns = [
        request(0, [1], stop="tool_use", api_time=2.0005, out=7),
        request(1, [1], stop="end_turn", api_time=None),
        {"t": 2, "hash_ids": [1, 2], "stop": ""},
        request(3, [], stop="max_tokens", **{"in": 30}),
    ]
    trace = read(write_lines(tmp_path / "t.json", [{"block_size": 16, "requests": turns}]))
    assert trace.hint.tolist() == [Hint.TOOL_CALL, Hint.PERSON, Hint.NONE, Hint.NONE]
    assert trace.response_ms.tolist() == [2001, 0, 0, 0]
    assert trace.input_tokens.tolist() == [64, 64, 32, 30]
    assert trace.output_tokens.tolist() == [7, 10, 0, 10]
    assert trace.blocks.tolist() == [1, 1, 2, 0]


@pytest.mark.parametrize("inner_times", [(0, 15), (10, 25)], ids=["relative", "absolute"])
def test_subagents_interleave_with_their_parent(tmp_path, inner_times):
    inner = [request(inner_times[0], [1, 5]), request(inner_times[1], [1, 5, 6, 7])]
    subagent = {"t": 10, "type": "subagent", "total_tokens": None, "requests": inner}
    idle = {"t": 11, "type": "subagent", "requests": None}
    record = session("a", request(0, [1]), subagent, idle, request(20, [1, 2, 3]))
    trace = read(write_lines(tmp_path / "t.json", [record]))
    assert trace.time_ms.tolist() == [0, 10_000, 20_000, 25_000]
    assert trace.blocks.tolist() == [1, 2, 3, 4]
    assert len(trace.parent) == 6


def test_sessions_queue_for_lanes_in_the_order_of_their_names_digests(tmp_path):
    names = sorted("abcd", key=lambda name: hashlib.sha256(f"{name}.json".encode()).hexdigest())
    times = dict(zip(names, [(0, 4), (7, 1007), (0, 0), (0, 2)], strict=True))
    records = [session(n, *(request(t, [1]) for t in times[n])) for n in "abcd"]
    (tmp_path / "folder").mkdir()
    for record in records:
        write_lines(tmp_path / "folder" / f"{record['id']}.json", [record])

    for path in (tmp_path / "folder", write_lines(tmp_path / "all.jsonl", records)):
        trace = read(path, lanes=2, max_gap=300)
        assert trace.session_names == names
        # Both lanes are free at 5 s. The lower goes first, and ties keep the sessions' order.
        assert (trace.time_ms / 1000).tolist() == [0, 4, 5, 5, 5, 6, 8, 305]
        assert trace.session.tolist() == [0, 0, 1, 2, 2, 3, 3, 1]
        assert trace.lane.tolist() == [0, 0, 0, 1, 1, 1, 1, 0]
        assert (trace.pause_ms / 1000).tolist() == [0, 4, 0, 0, 0, 0, 2, 300]
        assert read(path, lanes=2, max_gap=math.inf).seconds == 1005


def test_only_the_first_sessions_and_their_blocks_are_kept(tmp_path):
    prompts = [[0, 1, 2], [0, 7, 8, 9], [0, 1, 2, 3], [0, 5]]
    path = write_lines(tmp_path / "t.jsonl", map(mooncake, range(4), prompts))
    trace = read(path, sessions=1)
    assert chains(trace) == [[0, 1, 2], [0, 1, 2, 3]]
    assert len(trace.parent) == 4


def test_mooncake_keeps_its_times_and_order_and_infers_conversations(tmp_path):
    prompts = [[0, 1, 2], [0, 3, 4], [0, 3, 5, 6], [0, 1, 7], [0, 8]]
    path = write_lines(tmp_path / "t.jsonl", map(mooncake, [0, 0, 9e5, 9e5, 9e5], prompts))
    trace = read(path, lanes=1, max_gap=1)
    assert (trace.format, trace.block_tokens, trace.named_sessions) == ("mooncake", 512, False)
    assert chains(trace) == prompts
    assert trace.time_ms.tolist() == [0, 0, 900_000, 900_000, 900_000]
    assert trace.session.tolist() == [0, 1, 1, 0, 2]


def test_bailian_ids_are_chained_and_chats_are_sessions(tmp_path):
    def chat(number, parent, timestamp, ids):
        return {
            "chat_id": number,
            "parent_chat_id": parent,
            "timestamp": timestamp,
            "hash_ids": ids,
        }

    records = [chat(0, -1, 0.5, [1, 2, 2]), chat(1, -1, 1, [3, 2]), chat(2, 0, 61.25, [1, 2, 2, 3])]
    trace = read(write_lines(tmp_path / "t.jsonl", records))
    assert (trace.format, trace.block_tokens, trace.named_sessions) == ("bailian", 16, True)
    assert chains(trace) == [[0, 1, 2], [3, 4], [0, 1, 2, 5]]
    assert trace.time_ms.tolist() == [0, 500, 60_750]
    assert trace.session.tolist() == [0, 1, 0]


def test_mooncake_without_times_is_played_in_order_but_not_planned(tmp_path):
    path = write_lines(tmp_path / "t.jsonl", [{"hash_ids": list(range(n))} for n in (2, 3, 4)])
    trace = read(path)
    assert (trace.reusable_blocks.tolist(), trace.time_ms.tolist()) == ([0, 2, 3], [0, 1000, 2000])
    assert "has no times" in refusal("plan", "--token-bytes", "1KB", "--trace", path)


@pytest.mark.parametrize("whole_prompts", [False, True])
def test_aiperf_turns_continue_their_session(tmp_path, whole_prompts):
    def turn(session, ids, new, **when):
        given = ids if whole_prompts else ids[-new:]
        return {"session_id": session, "hash_ids": given, "input_length": 512 * len(given), **when}

    turns = [
        turn("a", [0, 1, 2], 3, timestamp=0),
        turn(7, [0, 9], 2, timestamp=100),
        turn("a", [0, 1, 2, 3], 1, delay=1500.0),
        {"hash_ids": [0, 1], "input_length": 1024, "timestamp": 1600},
        turn(7, [0, 9, 3], 1, delay=2000),
    ]
    trace = read(write_lines(tmp_path / "t.jsonl", turns))
    assert trace.time_ms.tolist() == [0, 100, 1500, 1600, 2100]
    assert trace.reusable_blocks.tolist() == [0, 1, 3, 2, 2]
    assert (trace.input_tokens == 512 * trace.blocks).all()


def test_whole_prompts_in_sessions_stay_whole_after_an_edit(tmp_path):
    prompts = [[9], [1, 2], [1, 2, 3], [7, 8], [7, 8, 4]]
    lone, *turns = map(mooncake, range(5), prompts)
    path = write_lines(tmp_path / "t.jsonl", [lone, *(t | {"session_id": "a"} for t in turns)])
    assert read(path).blocks.tolist() == list(map(len, prompts))
    assert not read_trace([path]).warnings
    write_lines(path, (turn | {"session_id": "a"} for turn in [lone, *turns]))
    assert "ambiguous" in read_trace([path]).warnings[0]
