"""Formats figures for people, in the terminal or on a web page."""

from dataclasses import dataclass

_DECIMAL_UNITS = ("B", "kB", "MB", "GB", "TB", "PB")
_TIME_UNITS = (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1), ("ms", 0.001))


@dataclass(frozen=True)
class Table:
    """The first column is text and the others are figures. No cell is markup."""

    headings: list[str]
    rows: list[list[str]]
    note: str = ""


def number(value: float | None) -> str:
    """Formats to three significant digits, or as a whole number from 1,000 up."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: float) -> str:
    return f"{100 * share:.2f}%"


def decimal_size(size: float) -> str:
    """Formats a size in powers of 1,000, as drives and links are rated."""
    for unit in _DECIMAL_UNITS:
        if size < 999.5 or unit == _DECIMAL_UNITS[-1]:
            break
        size /= 1000
    return f"{number(size)} {unit}"


def duration(seconds: float) -> str:
    unit, length = next((u for u in _TIME_UNITS if seconds >= u[1]), _TIME_UNITS[-1])
    return f"{number(seconds / length)} {unit}"
