"""What goes wrong. Each fault lasts for a `with` block, and takes its choices from `rng`."""

import contextlib
import errno
import os
import shutil
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

from tests.chaos.cluster import DRAM
from tests.chaos.leases import frozen_copies
from tests.hosts.etcd import PORT

HEADER_AREA = 2 << 20


@dataclass(frozen=True)
class Fault:
    name: str
    strikes: str  # a key of the targets in schedule.py; a "store" is a node with a drive
    during: Callable
    ends_process: bool
    may_lose_blocks: bool  # by damage, or because flash drops what the object tier cannot take


FAULTS = []


def fault(strikes, ends_process=False, may_lose_blocks=False):
    def add(function):
        name, during = function.__name__.replace("_", " "), contextlib.contextmanager(function)
        FAULTS.append(Fault(name, strikes, during, ends_process, may_lose_blocks))

    return add


@contextlib.contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def damage(path, rng):
    with contextlib.suppress(FileNotFoundError), path.open("r+b", buffering=0) as file:
        at = rng.randrange(1 + file.seek(0, os.SEEK_END))
        how = rng.choice(["flip", "flip", "zero", "misdirect", "truncate", "delete"])
        if how == "flip":
            byte = os.pread(file.fileno(), 1, at)
            os.pwrite(file.fileno(), bytes(b ^ 1 << rng.randrange(8) for b in byte), at)
        elif how in ("zero", "misdirect"):
            first, old = (os.pread(file.fileno(), 4096, offset) for offset in (0, at))
            os.pwrite(
                file.fileno(), first[: len(old)] if how == "misdirect" else bytes(len(old)), at
            )
        elif how == "truncate":
            file.truncate(at)
        else:
            path.unlink()


@fault("node", ends_process=True)
def kill_node(node, rng):
    node.kill()
    yield
    node.start()


@fault("node", ends_process=True)
def restart_node(node, rng):
    assert node.terminate() == 0, node.log()
    yield
    node.start()


@fault("changing", ends_process=True)
def change_release(node, rng):
    if rng.random() < 0.5:
        node.kill()
    else:
        assert node.terminate() == 0, node.log()
    yield
    node.released = not node.released
    node.start()


@fault("dram file", ends_process=True, may_lose_blocks=True)
def damage_dram_file(node, rng):
    node.kill()
    with node.dram_file.open("r+b", buffering=0) as file:
        # The header is spared, since a node rightly refuses to start on a damaged one.
        arena, records = HEADER_AREA, HEADER_AREA + DRAM
        for start, length in [(arena, DRAM)] * 50 + [(records, 32 << 10)] * 10:
            os.pwrite(file.fileno(), rng.randbytes(8), start + rng.randrange(length))
    yield
    node.start()


@fault("store", ends_process=True)
def lose_index(node, rng):
    node.kill()
    if rng.random() < 0.5:
        shutil.rmtree(node.state / "index")
    else:
        damage(rng.choice(sorted((node.state / "index").iterdir())), rng)
    yield
    node.start()


@fault("node", may_lose_blocks=True)
def freeze_node(node, rng):
    # It stutters first. Else the freeze would hold nearly every turn at its lookup, not in a copy.
    for _ in range(rng.randint(3, 8)):
        with frozen(node.process):
            time.sleep(0.05)
        time.sleep(rng.uniform(0, 0.001))
    with frozen(node.process):
        yield


@fault("node", may_lose_blocks=True)
def cut_link(node, rng):
    with node.host.cut_off():
        yield


@fault("node")
def cut_link_to_etcd(node, rng):
    with node.host.cut_off(only_port=PORT):
        yield


@fault("store", may_lose_blocks=True)
def fill_drive(node, rng):
    node.pid_at_full_drive = node.process.pid
    filler = node.drive / "filler"
    with filler.open("wb", buffering=0) as file:
        try:
            while file.write(bytes(1 << 20)):
                pass
        except OSError as error:
            assert error.errno == errno.ENOSPC
    yield
    filler.unlink()


@fault("store", may_lose_blocks=True)
def corrupt_drive(node, rng):
    files = sorted((node.drive / "flash").glob("*.segment"))
    for path in [*rng.sample(files, len(files) // 4), node.drive / "flash/tombstones"]:
        damage(path, rng)
    yield


@fault("crowd", ends_process=True)
def kill_clients(crowd, rng):
    crowd.check()
    crowd.kill()
    yield
    crowd.start()


@fault("crowd")
def freeze_clients(crowd, rng):
    with frozen(crowd.process):
        yield


@fault("current node")
def freeze_copies(node, rng):
    with frozen_copies(node, rng):
        yield


@fault("bucket", may_lose_blocks=True)
def stall_object_store(bucket, rng):
    bucket.mode = rng.choice(["slow", "busy", "down"])
    yield
    bucket.mode = "up"


@fault("etcd")
def freeze_etcd(etcd, rng):
    with frozen(etcd.process):
        yield


# A released node does not write its keys again, and so would stay out of the cluster.
@fault("etcd of current nodes")
def delete_keys_in_etcd(etcd, rng):
    etcd.ctl("del", "--prefix", rng.choice(["/ctxmem/", "/ctxmem/default/members/"]))
    yield


@fault("etcd")
def kill_etcd(etcd, rng):
    etcd.kill()
    yield
    etcd.start()
