"""The arguments of calls on a session."""

from ctxmem._native import SessionAction
from ctxmem.errors import UsageError
from ctxmem.types.arguments import as_seconds, as_text

MAX_PIN_SECONDS = 86_400


HINTS = {"tool_call": SessionAction.TOOL_CALL, "person": SessionAction.PERSON}


def as_session(name: object) -> bytes:
    if not (encoded := as_text(name, "session")):
        raise UsageError("a session needs a name")
    return encoded


def as_pin_seconds(seconds: object) -> float:
    if (checked := as_seconds(seconds, "a pin")) > MAX_PIN_SECONDS:
        raise UsageError(f"a pin lasts at most {MAX_PIN_SECONDS:,} seconds; renew it for longer")
    return checked
