"""OpenAI's /v1/responses, in the terms of /v1/chat/completions, into which vLLM turns it."""

import json
from collections import OrderedDict
from typing import Any

from ctxmem.workload.replies import Reply, as_count

Json = dict[str, Any]

MAX_REMEMBERED_BYTES = 256 << 20


class UnknownResponseError(Exception):
    """A request goes on from a response that this recording has not seen, or has forgotten."""


class Responses:
    """Remembers each response's conversation, as the engine does for `previous_response_id`."""

    def __init__(self) -> None:
        self._items: OrderedDict[str, str] = OrderedDict()
        self._bytes = 0

    def as_chat(self, body: Json, response: Json) -> Json:
        """`response` is what the request was answered with, or empty."""
        given = body["input"]
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        if previous := body.get("previous_response_id"):
            if previous not in self._items:
                raise UnknownResponseError
            items = json.loads(self._items[previous]) + items
        if response.get("id") and body.get("store") is not False:
            self._remember(response["id"], json.dumps(items + (response.get("output") or [])))

        instructions = body.get("instructions")
        messages = [{"role": "system", "content": instructions}] if instructions else []
        for item in items:
            _add(messages, item)
        chat = {name: value for name, value in body.items() if name not in ("tools", "prompt")}
        if tools := [tool for tool in body.get("tools") or () if tool["type"] == "function"]:
            chat["tools"] = [
                {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
                for tool in tools
            ]
        if effort := (body.get("reasoning") or {}).get("effort"):
            chat["reasoning_effort"] = effort
        if body.get("truncation") == "auto":
            chat["truncate_prompt_tokens"] = -1
        return chat | {"messages": messages}

    def _remember(self, name: str, text: str) -> None:
        self._bytes += len(text) - len(self._items.get(name, ""))
        self._items[name] = text
        while self._bytes > MAX_REMEMBERED_BYTES:
            self._bytes -= len(self._items.popitem(last=False)[1])


def _add(messages: list[Json], item: Json) -> None:
    """An assistant's reasoning, text and calls are separate items, and make one message."""

    def assistant(free_field: str) -> Json:
        if not messages or messages[-1]["role"] != "assistant" or free_field in messages[-1]:
            messages.append({"role": "assistant"})
        return messages[-1]

    match item.get("type", "message"):
        case "function_call":
            function = {"name": item["name"], "arguments": item["arguments"]}
            call = {"id": item["call_id"], "type": "function", "function": function}
            assistant("").setdefault("tool_calls", []).append(call)
        case "function_call_output":
            content = _content(item["output"])
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": content})
        case "reasoning":
            parts = item.get("content") or item.get("summary") or []
            assistant("reasoning")["reasoning"] = "".join(part["text"] for part in parts)
        case _ if item["role"] == "assistant":
            assistant("content")["content"] = _content(item["content"])
        case _:
            messages.append({"role": item["role"], "content": _content(item["content"])})


def _content(content: str | list[Json]) -> str | list[Json]:
    return content if isinstance(content, str) else list(map(_part, content))


def _part(part: Json) -> Json:
    if part["type"] == "input_image":
        named = {"uuid": part["uuid"]} if part.get("uuid") else {}
        return {"type": "image_url", "image_url": {"url": part.get("image_url")}} | named
    return {"type": "text", "text": part["text"]} if "text" in part else part


def take(reply: Reply, response: Json) -> None:
    called = any(item.get("type") == "function_call" for item in response.get("output") or ())
    cut_short = response.get("status") == "incomplete"
    reply.finish_reason = "length" if cut_short else "tool_calls" if called else "stop"
    usage = response.get("usage") or {}
    reply.prompt_tokens = as_count(usage.get("input_tokens"))
    reply.output_tokens = as_count(usage.get("output_tokens"))
    reply.cached_tokens = as_count((usage.get("input_tokens_details") or {}).get("cached_tokens"))
