"""What a released node has stored opens whole in this one."""

import shutil

import pytest

from tests.release.builds import CURRENT, RELEASED
from tests.support import NodeProcess, eventually, s3
from tests.support.trial import Trial

# Together they overflow the flash, so some are handed down to the object tier.
NAMES = [f"chat-{number}" for number in range(20)]
BY_CODEC = {"float16": ["half"], "float8_e4m3": ["eighth"], "uint8": ["raw"]}


@pytest.fixture
def object_url(request, tmp_path, monkeypatch):
    if request.param == "directory":
        yield f"file://{tmp_path}/object"
        return
    s3.isolate(monkeypatch)
    (tmp_path / "s3").mkdir()
    with s3.S3Server(tmp_path / "s3") as server, s3.Proxy(server) as bucket:
        for name, value in bucket.environment.items():
            monkeypatch.setenv(name, value)
        yield bucket.url


@pytest.mark.parametrize(
    ("ending", "object_url", "settings"),
    [
        ("stop", "directory", ""),
        ("kill", "bucket", ""),
        ("kill and lose the index", "directory", "encryption = false\n"),
    ],
    indirect=["object_url"],
)
def test_every_directory_opens_whole(ending, object_url, settings, tmp_path, request):
    trial = Trial(tmp_path / "trial")
    alpha, beta, admin = map(trial.env, ("tenants/alpha", "tenants/beta", "admin"))
    flags = ("--dram", "8MiB", "--flash", f"{tmp_path}/flash:16MiB", "--object", object_url)

    def start(build):
        config = settings + trial.config(etcd=False)
        node = NodeProcess(tmp_path, flags, config, python=build.python)
        request.addfinalizer(node.kill)
        return node.start()

    def counters(node):
        return CURRENT.command("status", "--node", node.address, env=admin)["nodes"][0]["counters"]

    old = start(RELEASED)
    at = {"address": old.address}
    RELEASED.program("store", alpha, **at, names=[*NAMES, "doomed"], flush=True)
    RELEASED.command("purge", "--node", old.address, "--session", "doomed", env=admin)
    RELEASED.program("store", beta, **at, names=["chat-0", "later"], ttl=3600, flush=True)
    for dtype, names in BY_CODEC.items():
        RELEASED.program("store", alpha, **at, names=names, dtype=dtype, flush=ending != "stop")
    before = counters(old)
    assert before["flash_blocks"] and before["object_blocks"]
    if ending == "stop":
        assert old.terminate() == 0
    old.kill()
    if "index" in ending:
        shutil.rmtree(old.state / "index")

    new = start(CURRENT)
    at = {"address": new.address}
    asked = [*NAMES, "doomed", "later"]
    assert CURRENT.program("whole", alpha, **at, names=asked) == NAMES
    assert CURRENT.program("whole", beta, **at, names=asked) == ["chat-0", "later"]
    for dtype, names in BY_CODEC.items():
        assert CURRENT.program("whole", alpha, **at, names=names, dtype=dtype) == names
    after = counters(new)
    assert after["blocks"] == before["blocks"]
    assert after["damaged_blocks_total"] == after["index_resets_total"] == 0

    # The labels have come through too: a purge finds its blocks, and erases them.
    for selector in (("--session", "chat-1"), ("--salt", "salt of chat-2")):
        assert CURRENT.command("purge", "--node", new.address, *selector, env=admin)["blocks"] == 24
    eventually(lambda: counters(new)["unerased_segments"] == 0)
