"""Times as people type them."""

import re

_DURATION = re.compile(r"([0-9]{0,12}\.?[0-9]{1,9}) *([a-z]*)")
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}


def parse_duration(text: str) -> float:
    """Returns seconds, or raises ValueError."""
    match = _DURATION.fullmatch(text.strip().lower())
    if match is None or match[2] not in _SECONDS or not float(match[1]):
        raise ValueError(f"{text!r} is not a time above 0, such as 90, 500ms, 15m or 1.5h")
    return float(match[1]) * _SECONDS[match[2]]
