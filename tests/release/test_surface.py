"""All that the release offers by name is still there, and means the same."""

import functools
import json
import re

import pytest

from tests.release.builds import CURRENT, HERE, RELEASED, release_folder
from tests.security.support import connect, tenants, token
from tests.support import new_keys
from tests.support.conversations import open_cache, put


@functools.cache
def surface(build):
    return json.loads(build.run(HERE / "surface.py"))


def test_the_two_builds_differ():
    where = ("-c", "import ctxmem._native as n, ctxmem; print(ctxmem.__file__, n.__file__)")
    assert all(file.startswith(str(release_folder())) for file in RELEASED.run(*where).split())
    assert str(release_folder()) not in CURRENT.run(*where)


@pytest.mark.parametrize("part", ["python_api", "commands", "settings", "rpcs"])
def test_nothing_is_removed_or_changed(part):
    released, current = surface(RELEASED)[part], surface(CURRENT)[part]
    assert len(released) > 50
    assert {name: current.get(name, "gone") for name in released} == released


@pytest.mark.parametrize("part", ["python_api", "commands", "settings"])
def test_nothing_new_is_required(part):
    released, current = surface(RELEASED)[part], surface(CURRENT)[part]

    def owner(name):
        return re.sub(r"(\(\w+\)| \S+|\.\w+)$", "", name)

    owners = set(map(owner, released))
    added = {name: one for name, one in current.items() if name not in released}
    assert not [n for n, one in added.items() if owner(n) in owners and "required" in str(one)]


def test_metrics_and_status_keep_their_names(start_node, tmp_path):
    def names(build):
        folder = tmp_path / build.name
        tiers = ("--flash", f"{folder}/flash:64MiB", "--object", f"file://{folder}/object")
        node = start_node(*tiers, config=tenants(alpha=""), python=build.python)
        with connect(node, "alpha") as client:
            put(open_cache(client), new_keys(4))
            assert client.flush()
        page = node.fetch("/metrics", token("admin"))[1]
        metrics = re.findall(r"^(?:# TYPE ctxmem_.*|ctxmem_\S+)", page, re.MULTILINE)
        status = build.command(
            "status", "--node", node.address, env={"CTXMEM_TOKEN": token("admin")}
        )
        return {re.sub('version=".*"', "", one) for one in metrics} | set(paths(status))

    released = names(RELEASED)
    assert len(released) > 200
    assert not released - names(CURRENT)


def paths(value, path=""):
    yield path
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from paths(inner, f"{path}/{name}")
    elif isinstance(value, list):
        for inner in value:
            yield from paths(inner, path)
