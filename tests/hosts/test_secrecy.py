"""What a cluster from `ctxmem init` shows to someone with the wire, the drives and the bucket."""

import contextlib
import secrets
import socket
import ssl
import subprocess
import sys

import numpy as np
import pytest

import ctxmem
from tests.hosts.etcd import PORT, EtcdProcess
from tests.hosts.network import capture, run
from tests.support import WAIT_SECONDS, eventually, new_keys, s3
from tests.support.conversations import BLOCK, ask, open_cache
from tests.support.trial import Trial

MARKER = secrets.token_hex(16).encode()


def store_marked(client, count):
    cache, keys = open_cache(client), new_keys(count)
    blocks = np.frombuffer(secrets.token_bytes(count * BLOCK), np.uint8).reshape(count, -1).copy()
    blocks[:, 100 : 100 + len(MARKER)] = np.frombuffer(MARKER, np.uint8)
    assert cache.put(keys, blocks, session=MARKER.decode()).ok.all()
    return keys, blocks


def holds(client, keys, blocks):
    buffer = np.empty_like(blocks)
    return open_cache(client).get(keys, buffer).ok.all() and (buffer == blocks).all()


def test_without_tls_the_capture_finds_the_marker(add_node):
    with ctxmem.connect(add_node().address, timeout=WAIT_SECONDS) as client, capture() as packets:
        store_marked(client, 8)
    assert packets.count(MARKER) > 8


def test_the_marker_is_on_no_wire_drive_or_bucket(network, start_node, tmp_path, monkeypatch):
    s3.isolate(monkeypatch)
    *hosts, etcd_host = (network.add_host() for _ in range(3))
    # The node with the bucket is on the bridge's own host, where the S3 server listens.
    addresses = ["10.77.0.1:7420", *(f"{host.ip}:7420" for host in hosts)]
    trial = Trial(
        tmp_path / "trial",
        "--mutual",
        "--nodes",
        ",".join(addresses),
        "--etcd",
        f"{etcd_host.ip}:{PORT}",
    )
    admin = trial.env("admin")
    for name in ("s3", "etcd"):
        (tmp_path / name).mkdir()
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(s3.S3Server(tmp_path / "s3"))
        bucket = stack.enter_context(s3.Proxy(server))
        for name, value in bucket.environment.items():
            monkeypatch.setenv(name, value)
        packets = stack.enter_context(capture())
        etcd = EtcdProcess(tmp_path / "etcd", etcd_host, trial.directory / "etcd/etcd.yaml").start()
        stack.callback(etcd.kill)

        def start(number, *flags):
            wrapper = hosts[number - 2].wrapper if number > 1 else ()
            config = trial.config(number)
            return start_node(*flags, config=config, address=addresses[number - 1], wrapper=wrapper)

        cold = start(1, "--flash", f"{tmp_path}/flash1:16MiB", "--object", bucket.url)
        pool = start(2, "--dram", "4MiB", "--demote-to", cold.address)
        client = stack.enter_context(
            trial.connect(pool.address, transport="tcp", timeout=WAIT_SECONDS)
        )
        stored = [store_marked(client, 64) for _ in range(20)]
        assert client.flush()
        objects = eventually(
            lambda: [o for o in server.objects(bucket.url).values() if len(o) > BLOCK]
        )
        assert all(holds(client, *one) for one in stored)
        drives = [file.read_bytes() for file in (tmp_path / "flash1").iterdir()]

        spare = start(3, "--flash", f"{tmp_path}/flash3:64MiB")
        eventually(lambda: len(ask("status", "--node", cold.address, env=admin)["nodes"]) == 3)
        assert ask("drain", "--node", cold.address, env=admin)["state"] == "empty"
        eventually(lambda: spare.address in client.nodes)
        assert all(holds(client, *one) for one in stored)
        drives += [file.read_bytes() for file in (tmp_path / "flash3").iterdir()]
        assert ask("ls", "--node", pool.address, env=admin)["groups"][0]["tenant"] == "alpha"
        assert ask("ls", "--node", pool.address, env=trial.env("tenants/beta"))["groups"] == []
        with trial.connect(spare.address, "beta") as other:
            assert not open_cache(other).exists(stored[0][0]).any()

        tenant = trial.credentials("tenants/alpha").tls
        context = ssl.create_default_context(cafile=trial.directory / "etcd/ca.pem")
        context.load_cert_chain(tenant.cert, tenant.key)
        plain = socket.create_connection((etcd_host.ip, PORT), WAIT_SECONDS)
        with context.wrap_socket(plain, server_hostname=etcd_host.ip) as secure:
            assert secure.version() == "TLSv1.3"
            with pytest.raises(ssl.SSLError, match=r"(?i)certificate"):
                secure.recv(1)
        cold.kill()

    assert len(packets) > 3 * 20 * 64 * BLOCK
    assert sum(map(len, drives)) > 20 * 64 * BLOCK
    for seen in (packets, *drives, *objects):
        assert not [x for x in (MARKER, *map(str.encode, trial.secrets()), b"/v3/kv") if x in seen]


def test_a_declared_ipsec_offload_is_checked_against_the_kernel(network, tmp_path):
    host = network.add_host()
    for direction in ("in", "out"):
        policy = f"src 10.77.0.0/24 dst 10.77.0.0/24 dir {direction} tmpl proto esp mode transport"
        run(*host.wrapper, "ip", "xfrm", "policy", "add", *policy.split())
    trial = Trial(tmp_path / "trial")
    file = tmp_path / "node.toml"
    file.write_text(trial.config(etcd=False).replace("[tls]", '[tls]\nrdma = "ipsec"'))
    command = [*host.wrapper, sys.executable]
    done = subprocess.run(
        [*command, "-m", "ctxmem", "serve", "--config", file, "--dram", "1M"],
        capture_output=True, text=True, timeout=WAIT_SECONDS,
    )  # fmt: skip
    assert "no ESP policy with packet offload" in done.stderr

    # No device here can offload, so the kernel's own policies get that one attribute added.
    script = (
        "import struct; from ctxmem.node import ipsec\n"
        "offload = struct.pack('=HHiB3x', 12, 28, 2, 4)\n"
        "print(ipsec.offloading_interfaces([each + offload for each in ipsec.read_policies()]))"
    )
    assert run(*command, "-c", script) == "{2}\n"
