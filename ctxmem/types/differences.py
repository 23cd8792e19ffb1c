"""How two namespaces differ."""

import re

from ctxmem.v1 import control_pb2 as pb

_RANK = re.compile(r"\d+(?=/\d)")  # the 1 of tp=1/2


def are_parts_of_one_engine(ours: pb.Identity, theirs: pb.Identity) -> bool:
    """Different ranks or cache groups, which never share blocks."""
    split_alike = _RANK.sub("", ours.shard) == _RANK.sub("", theirs.shard)
    return split_alike and (ours.shard, ours.group) != (theirs.shard, theirs.group)


def differences(here: pb.Identity, there: pb.Identity) -> list[str]:
    ours, theirs = _fields(here), _fields(there)
    names = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    # An engine's digest differs whenever a setting does, and says nothing beside one.
    if len(names) > 1 and "layout" in names and any(n.startswith("layout.") for n in ours):
        names.remove("layout")
    return [contrast(name, ours.get(name, ""), theirs.get(name, "")) for name in names]


def contrast(name: str, here: object, there: object) -> str:
    return f"{name} is {here!r} here and {there!r} there"


def _fields(identity: pb.Identity) -> dict[str, object]:
    """A text such as `a=1,b=2` counts as a field for each setting."""
    fields: dict[str, object] = {}
    for name in (field.name for field in identity.DESCRIPTOR.fields):
        fields[name] = value = getattr(identity, name)
        if name in ("layout", "shard"):
            parts = [part.partition("=") for part in value.split(",")]
            fields |= {f"{name}.{key}": text for key, equals, text in parts if equals}
            fields[name] = ",".join(key for key, equals, _ in parts if not equals)
    return fields
