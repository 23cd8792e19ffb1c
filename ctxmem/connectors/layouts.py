"""Layout names from which `ctxmem doctor` can tell how two engines differ."""

import hashlib
import re
from collections.abc import Mapping


def described(identifier: str, settings: Mapping[str, str]) -> str:
    """Only `identifier` keeps blocks apart, so it must cover the settings and all else."""
    return ",".join([identifier, *(f"{name}={_brief(text)}" for name, text in settings.items())])


def _brief(text: str) -> str:
    """A layout travels with every request."""
    legible = re.fullmatch(r"[\w./+-]{0,24}", text, re.ASCII)
    return text if legible else hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]
