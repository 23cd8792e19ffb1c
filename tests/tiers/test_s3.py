"""The object tier, against a real S3 server."""

import errno
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest

import ctxmem
from ctxmem.tiers.bucket import PART_BYTES, Bucket
from ctxmem.tiers.buffers import Scratch
from tests.support import eventually, s3
from tests.tiers.inspection import cli, found_in, hand_down
from tests.tiers.support import BLOCK, MIB, put, segments


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with s3.S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def proxy(server, rig, monkeypatch):
    s3.isolate(monkeypatch)
    with s3.Proxy(server) as proxy:
        for name, value in proxy.environment.items():
            monkeypatch.setenv(name, value)
        yield proxy
        proxy.mode = "up"
        rig.stop()


def start(rig, proxy, **settings):
    return rig.start(**{"object": proxy.url, "object_size": "256MiB"} | settings)


def test_a_bucket_is_a_flat_set_of_files(proxy):
    bucket, neighbour = Bucket(proxy.url), Bucket(proxy.url + "-2")
    neighbour.write("theirs", [b"x"])
    Bucket(proxy.url + "/below").write("theirs", [b"x"])
    data = np.random.default_rng().bytes(PART_BYTES + 5000)
    bucket.write("large", [data[:PART_BYTES], data[PART_BYTES:]])
    assert bucket.sizes() == {"large": len(data)}
    for offset in (0, PART_BYTES - 50, len(data) - 10, len(data), len(data) + 10):
        assert bucket.read("large", offset, 100, Scratch()).tobytes() == data[offset:][:100]
    for _ in range(2):
        bucket.delete("large")
    with pytest.raises(FileNotFoundError):
        bucket.read("large", 0, 1, Scratch())


def test_an_upload_whose_source_fails_leaves_nothing(proxy):
    def chunks():
        yield from (bytes(PART_BYTES), bytes(10))
        raise OSError(errno.EIO, "the drive failed")

    bucket = Bucket(proxy.url)
    with pytest.raises(OSError, match="the drive failed"):
        bucket.write("torn", chunks())
    assert bucket.sizes() == {}


def test_whole_segments_go_up_and_ranges_come_down(rig, proxy, server):
    keys = start(rig, proxy).store(30)
    rig.stop()
    on_flash = {path.name: path.read_bytes() for path in segments(rig.flash)}
    hand_down(rig.start())
    stored = server.objects(proxy.url)
    assert on_flash.items() <= {(n.rpartition("/")[2], data) for n, data in stored.items()}
    assert not any(found_in(stored, keys))

    rig.start()
    proxy.requests.clear()
    assert rig.get(keys[7:8]).all()
    (asked,) = [r for how, path, r in proxy.requests if how == "GET" and path.endswith("segment")]
    first, last = map(int, asked.removeprefix("bytes=").split("-"))
    assert last + 1 - first == BLOCK + 16
    assert rig.get(keys).all()


def test_a_bucket_and_the_key_are_enough_to_start_from(rig, proxy):
    keys = start(rig, proxy, flash=[]).store(100)
    assert rig.start().get(keys).all()
    assert (rig["object_blocks"], rig["flash_blocks"]) == (100, 0)
    rig.stop()
    shutil.rmtree(rig.state / "index")
    assert rig.start().get(keys).all()


def test_the_size_limit_holds(rig, proxy, server):
    first = start(rig, proxy, flash=[], object_size="16MiB").store(64)
    for _ in range(20):
        last = rig.store(64)
        assert rig["object_file_bytes"] <= 16 * MIB
    assert rig["cold_evicted_blocks_total"] > 0
    rig.stop()
    assert 8 * MIB < sum(map(len, server.objects(proxy.url).values())) <= 16 * MIB
    assert rig.start().get(last).all()
    assert not rig.get(first).all()


@pytest.mark.parametrize("mode", ["down", "busy", "slow"])
def test_an_outage_is_a_counted_miss_and_ends_by_itself(rig, proxy, monkeypatch, mode):
    cold = start(rig, proxy, flash=[]).store(8)
    if mode == "slow":
        monkeypatch.setattr("ctxmem.tiers.bucket.IO_TIMEOUT", timedelta(seconds=0.5))
    warm = rig.start(flash=[f"{rig.flash}:16MiB"]).store(8)
    rig.start()
    eventually(lambda: rig["object_volumes_failing"] == 0 and rig["object_blocks"] == 8)

    proxy.mode = mode
    assert not rig.get(cold).any()
    assert rig["get_unreadable_blocks_total"] + rig["get_missed_blocks_total"] == 8
    assert rig["object_errors_total"] > 0
    eventually(lambda: rig["object_volumes_failing"] == 1 and rig.cache.lookup(cold) == 0)
    assert rig.get(warm).all()
    assert rig.get(rig.store(8)).all()

    proxy.mode = "up"
    eventually(lambda: rig["object_volumes_failing"] == 0 and rig.get(cold).all())


def test_flash_keeps_turning_over_while_the_bucket_is_down(rig, proxy):
    start(rig, proxy)
    proxy.mode = "down"
    for _ in range(20):
        last = rig.store(64)
    assert (rig["object_blocks"], rig["object_volumes_failing"]) == (0, 1)
    assert rig.get(last).all()
    proxy.mode = "up"
    eventually(lambda: rig["object_volumes_failing"] == 0)
    eventually(lambda: len(rig.store(64)) and rig["object_blocks"])


def test_a_flush_is_false_until_the_bucket_is_back(rig, proxy):
    start(rig, proxy, flash=[])
    proxy.mode = "busy"
    keys = put(rig.cache, 4)
    assert not rig.client.flush()
    assert rig.get(keys).all()
    proxy.mode = "up"
    eventually(lambda: rig["object_volumes_failing"] == 0)
    keys = rig.store(4)
    assert rig.start().get(keys).all()


def test_a_node_starts_without_its_bucket_and_a_purge_catches_up(rig, proxy, server):
    purged = start(rig, proxy, flash=[], encryption=False).store(4, session="s")
    kept = rig.store(4)
    rig.stop()
    proxy.mode = "busy"
    done = cli("purge", "--node", rig.start().node.address, "--session", "s")
    assert done.exit_code == 1
    assert f"not erased yet on object {proxy.url}: it answers 503" in done.stderr
    assert all(found_in(server.objects(proxy.url), purged))

    proxy.mode = "up"
    eventually(lambda: rig.get(kept).all())
    assert not rig.get(purged).any()
    eventually(lambda: not any(found_in(server.objects(proxy.url), purged)))


def test_a_purge_has_erased_the_objects_when_it_returns(rig, proxy, server):
    purged = put(start(rig, proxy, flash=[], encryption=False).cache, 4, session="s")
    kept = rig.store(4)
    assert rig.purge(session="s").failures == []
    stored = server.objects(proxy.url)
    assert (found_in(stored, purged), found_in(stored, kept)) == ([False] * 4, [True] * 4)


def test_wrong_credentials_stop_the_start_and_are_not_shown(rig, proxy, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped-secret")
    with pytest.raises(ctxmem.Error, match=r"403.*check the credentials") as caught:
        start(rig, proxy)
    assert proxy.url in str(caught.value)
    assert "mistyped" not in str(caught.value)


def test_a_missing_bucket_stops_the_start(rig, proxy):
    with pytest.raises(ctxmem.Error, match="s3://absent/kv: the bucket does not exist"):
        start(rig, proxy, object="s3://absent/kv")


def test_overlapping_purges_succeed_where_a_name_takes_one_write_a_second(rig, proxy):
    written = {}

    def refuse(method, path):
        if method in ("PUT", "DELETE"):
            if time.monotonic() < written.get(path, 0) + 1:
                return 429, "SlowDown"
            written[path] = time.monotonic()
        return None

    start(rig, proxy, flash=[])
    chains = [rig.store(2, session=f"s{number}") for number in range(8)]
    proxy.refuse = refuse
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda number: rig.purge(session=f"s{number}"), range(8)))
    assert [(reply.blocks, list(reply.failures)) for reply in replies] == [(2, [])] * 8
    assert rig["object_errors_total"] == 0
    assert not rig.get(np.concatenate(chains)).any()


def test_a_store_without_bulk_delete_is_erased(rig, proxy, server):
    proxy.refuse = lambda method, path: (501, "NotImplemented") if "?delete" in path else None
    start(rig, proxy, flash=[]).store(4, session="s")
    assert not rig.purge(session="s").failures
    assert Bucket(proxy.url).sizes().keys() == {"tombstones"}


@pytest.mark.parametrize("code", ["ExpiredToken", "InvalidToken", "AuthorizationHeaderMalformed"])
def test_bad_credentials_stop_the_start_although_they_are_a_400(rig, proxy, code):
    proxy.refuse = lambda method, path: (400, code)
    with pytest.raises(ctxmem.Error, match=f"{code}.*check the credentials"):
        start(rig, proxy)


def test_a_wrong_clock_does_not_stop_the_start_although_it_is_a_403(rig, proxy, caplog):
    proxy.refuse = lambda method, path: (403, "RequestTimeTooSkewed")
    assert start(rig, proxy)["object_volumes_failing"] == 1
    assert "set this host's clock" in caplog.text
    proxy.refuse = lambda method, path: None
    rig.healthy()


@pytest.mark.parametrize("version", [None, "null", "3HL4kqtJlcpXroDTDmJ"])
def test_doctor_warns_of_a_versioned_bucket(rig, proxy, version):
    proxy.more_headers = [("x-amz-version-id", version)] if version else []
    report = cli("doctor", "--node", start(rig, proxy).node.address).stdout
    assert ("is versioned" in " ".join(report.split())) == (version not in (None, "null"))
