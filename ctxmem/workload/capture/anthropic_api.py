"""Anthropic's /v1/messages, in the terms of /v1/chat/completions, into which vLLM turns it."""

import json
from collections.abc import Iterator
from typing import Any

from ctxmem.workload.replies import Reply, as_count

Json = dict[str, Any]

# Claude Code starts its system prompt with this, differently each time, and vLLM leaves it out.
_BILLING = "x-anthropic-billing-header"
_FINISHES = {"end_turn": "stop", "tool_use": "tool_calls", "max_tokens": "length"}


def as_chat(body: Json) -> Json:
    system = [{"role": "system", "content": body["system"]}] if body.get("system") else []
    chat = {name: value for name, value in body.items() if name not in ("system", "tools")}
    chat["messages"] = [one for given in system + body["messages"] for one in _messages(given)]
    if tools := body.get("tools"):
        chat["tools"] = [{"type": "function", "function": _function(tool)} for tool in tools]
    if effort := (body.get("output_config") or {}).get("effort"):
        chat["reasoning_effort"] = effort
    return chat


def _function(tool: Json) -> Json:
    described = {"name": tool["name"], "description": tool.get("description")}
    return described | {"parameters": tool.get("input_schema")}


def _messages(message: Json) -> Iterator[Json]:
    role, blocks = message["role"], _blocks(message["content"])
    if role == "system":
        texts = [text for text in _texts(blocks) if not text.startswith(_BILLING)]
        yield from [{"role": role, "content": "".join(texts)}] if texts else ()
        return
    for result in _of_type(blocks, "tool_result"):
        inner = _blocks(result.get("content") or "")
        text = "\n".join(_texts(inner))
        yield {"role": "tool", "tool_call_id": result["tool_use_id"], "content": text}
        if images := _of_type(inner, "image"):
            yield {"role": "user", "content": list(map(_part, images))}
    parts = [_part(one) for one in blocks if one["type"] == "image" or one.get("text")]
    is_plain = [part["type"] for part in parts] == ["text"]
    fields = {
        "content": parts[0]["text"] if is_plain else parts,
        "reasoning": "".join(one["thinking"] for one in _of_type(blocks, "thinking")),
        "tool_calls": list(map(_call, _of_type(blocks, "tool_use"))),
    }
    if any(fields.values()):
        yield {"role": role} | {name: value for name, value in fields.items() if value}


def _blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _of_type(blocks: list[Json], kind: str) -> list[Json]:
    return [block for block in blocks if block["type"] == kind]


def _texts(blocks: list[Json]) -> list[str]:
    return [block["text"] for block in _of_type(blocks, "text")]


def _part(block: Json) -> Json:
    if block["type"] != "image":
        return {"type": "text", "text": block["text"]}
    source = block["source"]
    url = source.get("url") or f"data:{source['media_type']};base64,{source['data']}"
    return {"type": "image_url", "image_url": {"url": url}}


def _call(block: Json) -> Json:
    function = {"name": block["name"], "arguments": json.dumps(block.get("input") or {})}
    return {"id": block["id"], "type": "function", "function": function}


def take(reply: Reply, event: Json) -> None:
    """Takes in a whole answer, or one event of a stream."""
    message = event.get("message") or event
    if reason := (event.get("delta") or message).get("stop_reason"):
        reply.finish_reason = _FINISHES.get(reason, reason)
    usage = {name: as_count(count) for name, count in (message.get("usage") or {}).items()}
    reply.output_tokens = usage.get("output_tokens", reply.output_tokens)
    # Here `input_tokens` counts only what was neither read from a cache nor written to one.
    parts = [count for name, count in usage.items() if name.endswith("input_tokens") and count]
    if parts:
        reply.prompt_tokens, reply.cached_tokens = sum(parts), usage.get("cache_read_input_tokens")
