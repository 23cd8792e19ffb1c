"""Tables and JSON for replies from a node."""

from collections.abc import Sequence
from typing import Any

from google.protobuf.message import Message

from ctxmem.text import printable


def as_plain(value: Any) -> Any:
    """Converts a message to plain Python values.

    Protobuf's own JSON is not used, since it writes 64-bit integers as strings and bytes as base64.
    """
    if isinstance(value, Message):
        return {
            field.name: as_plain(getattr(value, field.name)) for field in value.DESCRIPTOR.fields
        }
    if isinstance(value, bytes):
        return value.hex()
    return value if isinstance(value, str | int | float) else [as_plain(item) for item in value]


def print_table(texts: list[str], figures: list[str], rows: Sequence[Sequence[str | int]]) -> None:
    """`texts` and `figures` are the headings of the left-aligned and right-aligned columns."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD)
    for heading in texts:
        table.add_column(heading, overflow="fold")
    for heading in figures:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(
            *(Text(f"{cell:,}" if isinstance(cell, int) else printable(cell)) for cell in row)
        )
    console = Console()
    if not console.is_terminal:
        console.width = 10_000  # one line a row, for grep
    console.print(table)


def where_columns(listed: Sequence[Any]) -> list[str]:
    """Returns which of the columns `node` and `tenant` are worth showing for these rows."""
    usual = {"node": {row.node for row in listed[:1]}, "tenant": {"", "default"}}
    return [name for name in usual if {getattr(row, name) for row in listed} - usual[name]]
