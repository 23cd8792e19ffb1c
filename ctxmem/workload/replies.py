"""Reading what an OpenAI-compatible endpoint has answered."""

import json
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, Field

Count = Annotated[int, Field(ge=0, le=2**32)]


class _Details(BaseModel):
    cached_tokens: Count | None = None


class _Usage(BaseModel):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: _Details | None = None


class _Choice(BaseModel):
    finish_reason: str | None = None


class _Message(BaseModel):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


@dataclass
class Reply:
    begun: bool = False
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    error: str | None = None

    def take_line(self, line: bytes) -> None:
        """Takes in one line of server-sent events. Raises ValueError if its data is malformed."""
        if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
            self.take(data)

    def take(self, body: bytes) -> None:
        message = _Message.model_validate(json.loads(body))
        if message.error:
            self.error = error_message_in(body)
        for choice in message.choices or ():
            self.begun, self.finish_reason = True, choice.finish_reason or self.finish_reason
        if usage := message.usage:
            self.prompt_tokens, self.output_tokens = usage.prompt_tokens, usage.completion_tokens
            details = usage.prompt_tokens_details
            self.cached_tokens = details.cached_tokens if details else None


def as_count(value: object) -> int | None:
    return value if isinstance(value, int) and 0 <= value <= 2**32 else None


def error_message_in(body: bytes) -> str:
    try:
        parsed = json.loads(body)
        return str(parsed.get("error", parsed)["message"])[:300]
    except (ValueError, AttributeError, KeyError, TypeError):
        return body[:300].decode(errors="replace").strip()
