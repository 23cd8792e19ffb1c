"""How two namespaces differ."""

import re

from ctxmem.v1 import control_pb2 as pb

_RANK = re.compile(r"\d+(-\d+)?(?=/\d)")  # the 1 of tp=1/2, or the 2-3 of heads=2-3/8


def are_parts_of_one_engine(ours: pb.Identity, theirs: pb.Identity) -> bool:
    """Returns whether these are different ranks or cache groups, which never share blocks."""
    split_alike = _RANK.sub("", ours.shard) == _RANK.sub("", theirs.shard)
    return split_alike and (ours.shard, ours.group) != (theirs.shard, theirs.group)


def family_of(identity: pb.Identity) -> str:
    """The model, whatever its revision, and whether it came from a hub or a folder."""
    return identity.model.partition("@")[0].rpartition("/")[2].lower()


def are_rivals(ours: pb.Identity, theirs: pb.Identity) -> bool:
    """Returns whether these hold the same part of one model, and yet share no blocks."""
    # LMCache has a namespace for each size of chunk, and those differ in nothing else.
    only_sizes = set(differing(ours, theirs)) <= {"block_bytes"} and ours.group == "data"
    return family_of(ours) == family_of(theirs) and not (
        ours == theirs or only_sizes or are_parts_of_one_engine(ours, theirs)
    )


def differences(here: pb.Identity, there: pb.Identity) -> list[str]:
    return [contrast(name, *values) for name, values in differing(here, there).items()]


def differing(here: pb.Identity, there: pb.Identity) -> dict[str, tuple[object, object]]:
    ours, theirs = _fields(here), _fields(there)
    names = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    # The layout's digest differs whenever a setting does, so omit it if another field differs.
    if len(names) > 1 and "layout" in names and any(n.startswith("layout.") for n in ours):
        names.remove("layout")
    return {name: (ours.get(name, ""), theirs.get(name, "")) for name in names}


def contrast(name: str, here: object, there: object) -> str:
    return f"{name} is {here!r} here and {there!r} there"


def _fields(identity: pb.Identity) -> dict[str, object]:
    """Returns the identity's fields, with `a=1,b=2` in a layout or a shard split into settings."""
    fields: dict[str, object] = {}
    for name in (field.name for field in identity.DESCRIPTOR.fields):
        fields[name] = value = getattr(identity, name)
        if name in ("layout", "shard"):
            parts = [part.partition("=") for part in value.split(",")]
            fields |= {f"{name}.{key}": text for key, equals, text in parts if equals}
            fields[name] = ",".join(key for key, equals, _ in parts if not equals)
    return fields
