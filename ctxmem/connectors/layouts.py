"""Layout names from which `ctxmem doctor` can tell how two engines differ."""

import hashlib
import re
from collections.abc import Mapping


def described(identifier: str, settings: Mapping[str, str]) -> str:
    """Appends readable settings to `identifier`.

    The settings are abbreviated, so `identifier` alone must cover everything that affects the
    bytes.
    """
    return ",".join([identifier, *(f"{name}={_brief(text)}" for name, text in settings.items())])


def _brief(text: str) -> str:
    """Shortens a value, since the layout is sent with every request."""
    legible = re.fullmatch(r"[\w./+-]{0,24}", text, re.ASCII)
    return text if legible else hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]
