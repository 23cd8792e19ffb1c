"""Byte counts as people type and read them."""

import re
from fractions import Fraction

_PREFIXES = "KMGTP"
_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate(_PREFIXES.lower(), start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?|\.[0-9]{1,20})\s*([a-z]*)")


def parse_size(text: str) -> int:
    """KB, MB, GB and so on are decimal; KiB and a bare K, M or G are binary."""
    if re.search(r"[0-9],[0-9]", text):
        raise ValueError(f"{text!r} is ambiguous; write it without a comma, as in 1.5G or 1500M")
    match = _SIZE.fullmatch(text.strip().lower())
    if match is None or match[2] not in _UNITS:
        raise ValueError(f"{text!r} is not a size, such as 512MiB, 64G or 1.5TB")
    number, unit = Fraction(match[1]), _UNITS[match[2]]
    if unit == 1 and "." in match[1]:
        raise ValueError(f"{text!r} needs a unit, as in {match[1]}GiB")
    return int(number * unit)


def parse_rate(text: str) -> int:
    """Bytes a second, as a size with or without `/s`."""
    if re.search("(b|bits?)(/s|ps)$", text.strip()):
        raise ValueError(f"{text!r} may mean bits; give bytes a second, as in 25GB/s")
    return parse_size(text.strip().removesuffix("/s"))


def format_size(size: int) -> str:
    """In binary units, to at most two decimals."""
    value, unit = float(size), "B"
    for prefix in _PREFIXES:
        if round(value, 2) < 1024:
            break
        value, unit = value / 1024, f"{prefix}iB"
    return f"{value:.2f}".rstrip("0").rstrip(".") + unit
