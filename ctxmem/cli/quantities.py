"""Option types for sizes, rates, durations, other numbers and URLs."""

from collections.abc import Callable
from urllib.parse import urlsplit

import click

from ctxmem.durations import parse_duration
from ctxmem.sizes import parse_rate, parse_size

LARGEST = 1e15  # keeps every product of a few options finite


def size(text: str) -> int:
    return _positive(parse_size, text)


def rate(text: str) -> int:
    return _positive(parse_rate, text)


def _positive(parse: Callable[[str], int], text: str) -> int:
    try:
        count = parse(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from error
    if not count:
        raise click.BadParameter("it must be more than 0")
    return count


def duration(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from error


def url(text: str) -> str:
    """Parses the URL of an OpenAI-compatible endpoint, and strips a trailing /v1."""
    parts = urlsplit(text.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or "@" in text:
        raise click.BadParameter("it must be a URL such as http://127.0.0.1:8000, without secrets")
    if parts.port == 0:  # reading `port` raises ValueError if it is invalid
        raise click.BadParameter("its port is 0")
    return text.strip().rstrip("/").removesuffix("/v1")


def between(low: float, high: float = LARGEST) -> Callable[[str], float]:
    """Returns an option type for a number in a range. Click's FloatRange would accept NaN."""

    def number(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            raise click.BadParameter(f"{text!r} is not a number, such as 4200 or 0.5") from None
        if not low <= value <= high:
            raise click.BadParameter(f"{text} is not between {low:g} and {high:g}")
        return value

    return number
