"""The options of an RDMA fabric, which a node and a client each take as a table."""

from collections.abc import Mapping
from typing import NamedTuple

from ctxmem.errors import UsageError
from ctxmem.types.arguments import as_count

# An ACK timeout of 0 would mean that a request to a dead peer never fails.
_RANGES = {
    "traffic_class": (0, 255),
    "service_level": (0, 15),
    "partition_key": (0, 0xFFFF),
    "ack_timeout": (1, 31),
}


class Fabric(NamedTuple):
    """None stands for the default: on a node the built-in one, and in a client the node's."""

    traffic_class: int | None = None
    service_level: int | None = None
    partition_key: int | None = None
    ack_timeout: int | None = None
    relaxed_ordering: bool | None = None


def as_fabric(table: object) -> Fabric:
    if table is None or isinstance(table, Fabric):
        return table or Fabric()
    known = ", ".join(Fabric._fields)
    if not isinstance(table, Mapping):
        raise UsageError(f"fabric must be a table with some of {known}, not {table!r}")
    for name, value in table.items():
        if name not in Fabric._fields:
            raise UsageError(f"fabric has no option {name!r}; its options are {known}")
        if isinstance(value, bool) == (name in _RANGES):
            kind = "a number" if name in _RANGES else "true or false"
            raise UsageError(f"{name} must be {kind}, not {value!r}")
        if name in _RANGES:
            as_count(value, name, *_RANGES[name])
    return Fabric(**table)
