"""What the release does with the files and settings of this build."""

import json
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from tests.release.builds import CURRENT, RELEASED, Build
from tests.support import WAIT_SECONDS, NodeProcess

# Together they overflow the flash, so some are handed down to the object tier.
NAMES = [f"chat-{number}" for number in range(20)]

Start = Callable[..., NodeProcess]


@pytest.fixture
def start(tmp_path: Path) -> Iterator[Start]:
    """`start(build, *flags)` gives a node on the test's one set of directories."""
    tiers = ("--flash", f"{tmp_path}/flash:16MiB", "--object", f"file://{tmp_path}/object")
    nodes = []

    def start(build: Build, *flags: object) -> NodeProcess:
        nodes.append(NodeProcess(tmp_path, ("--dram", "8MiB", *tiers, *flags), python=build.python))
        return nodes[-1].start()

    yield start
    for node in nodes:
        node.kill()


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_going_back_and_forward_again(ending: str, start: Start, dram_file: Path) -> None:
    new = start(CURRENT, "--dram-file", dram_file)
    at = {"address": new.address}
    CURRENT.program("store", **at, names=["packed", "purged"], packed=True, flush=True)
    CURRENT.program("store", **at, names=["purged", *NAMES], flush=True)
    assert CURRENT.command("purge", "--node", new.address, "--session", "purged")["blocks"] == 48
    # A stop writes out what is only in the DRAM file, which the release cannot read.
    CURRENT.program("store", **at, names=["last"], flush=ending == "kill")
    tiers = new.status()["tiers"]
    assert tiers["flash"]["blocks"] and tiers["object"]["blocks"]
    if ending == "stop":
        assert new.terminate() == 0
    new.kill()

    old = start(RELEASED)
    at = {"address": old.address}
    asked = [*NAMES, "last", "purged"]
    assert RELEASED.program("whole", **at, names=asked) == [*NAMES, "last"]
    assert CURRENT.program("whole", **at, names=["packed", "purged"], packed=True) == ["packed"]
    after = old.counters()
    assert after["damaged_blocks_total"] == after["index_resets_total"] == 0
    assert RELEASED.command("purge", "--node", old.address, "--session", "last")["blocks"] == 24
    assert old.terminate() == 0

    # The DRAM file still has the blocks that the release has purged, but the tombstone hides them.
    new = start(CURRENT, "--dram-file", dram_file)
    assert CURRENT.program("whole", address=new.address, names=asked) == NAMES


def test_the_release_names_a_new_setting_and_does_not_start(tmp_path: Path) -> None:
    settings = tmp_path / "ctxmem.toml"
    settings.write_text(
        f"""
        listen = "127.0.0.1:0"
        state = {json.dumps(str(tmp_path / "state"))}
        flash = [{json.dumps(f"{tmp_path}/flash:16MiB")}]
        repair_rate = "1MB/s"
        """
    )
    command = ("-m", "ctxmem", "serve", "--config", settings)
    CURRENT.run(*command, "--check")
    done = subprocess.run(
        [RELEASED.python, *command], capture_output=True, text=True, timeout=WAIT_SECONDS
    )
    assert done.returncode != 0 and "repair_rate" in done.stderr
    assert list(tmp_path.iterdir()) == [settings]
