"""Arm, under QEMU, and x86 read each other's frames and flash. Run by `make test-arm`."""

import subprocess
from pathlib import Path

import pytest

from tests.arm import client
from tests.support import WAIT_SECONDS
from tests.support.trial import Trial

ARM = Path(__file__).parents[2] / "build/arm"
PYTHON = (ARM / "python").resolve()


@pytest.fixture(params=[4096, 65536])
def page(request):
    return request.param


def test_an_arm_client_and_an_x86_client_share_blocks(
    start_node, tmp_path, page, transport, monkeypatch
):
    flags = "--flash", f"{tmp_path}/flash:64MiB"
    if transport == "shm":
        # A client with a token needs sock_diag for shared memory, which QEMU does not pass on.
        node = start_node(*flags)
    else:
        trial = Trial(tmp_path / "trial")
        node = start_node(*flags, config=trial.config(etcd=False))
        for name, value in trial.env("tenants/alpha").items():
            monkeypatch.setenv(name, value)
    assert client.visit(node.address, transport, "x86_64") == []
    command = [ARM / f"run-{page}", PYTHON, client.__file__, node.address, transport, "aarch64"]
    said = subprocess.check_output(command, text=True, timeout=WAIT_SECONDS)
    assert said.split() == ["aarch64", str(page), "x86_64"]
    assert client.visit(node.address, transport, "x86_64") == ["x86_64", "aarch64"]


def test_an_arm_node_and_an_x86_node_open_the_same_flash(start_node, tmp_path, page):
    flags = "--flash", f"{tmp_path}/flash:64MiB", "--state", tmp_path / "state"
    x86 = start_node(*flags)
    assert client.visit(x86.address, "tcp", "x86_64") == []
    assert x86.terminate() == 0

    arm = start_node(*flags, wrapper=[ARM / f"run-{page}"], python=PYTHON)
    assert client.visit(arm.address, "tcp", "aarch64") == ["x86_64"]
    # No kernel has two page sizes, as this client and a node with 64K pages would need.
    assert client.visit(arm.address, "shm" if page == 4096 else "tcp", "aarch64") == [
        "x86_64",
        "aarch64",
    ]
    assert arm.terminate() == 0

    assert client.visit(x86.start().address, "tcp", "x86_64") == ["x86_64", "aarch64"]
    counters = x86.counters()
    assert counters["flash_stored_bytes"] < 0.9 * counters["flash_bytes"]
    assert counters["index_resets_total"] == counters["damaged_blocks_total"] == 0
