"""TLS on each port of a node, with the files that `ctxmem init` makes."""

import contextlib
import dataclasses
import http.client
import shutil
import socket
import ssl
import struct
import subprocess
import threading
from subprocess import PIPE

import numpy as np
import pytest

import ctxmem
from ctxmem.cluster.authority import Authority
from ctxmem.node import ipsec
from ctxmem.node.config import Config
from ctxmem.types.identity import Identity
from tests.support import WAIT_SECONDS, assert_blocks, eventually, new_keys, run_cli, wire
from tests.support.conversations import ask, is_whole, open_cache, put
from tests.support.trial import Trial
from tests.support.wire import Type, Wire


def port_of(address):
    return int(address.removesuffix("/metrics").rpartition(":")[2])


@pytest.fixture(scope="module")
def ports(tls_node, trial):
    (status,) = ask("status", "--node", tls_node.address, env=trial.env("admin"))["nodes"]
    assert status["metrics_url"].startswith("https://")
    return {name: port_of(status[name]) for name in ("address", "control_address", "metrics_url")}


def context_of(trial, certificate=True):
    tls = trial.credentials("admin").tls
    context = ssl.create_default_context(cafile=tls.ca)
    context.set_alpn_protocols(["h2", "http/1.1"])
    if certificate:
        context.load_cert_chain(tls.cert, tls.key)
    return context


def handshake(context, port):
    plain = socket.create_connection(("127.0.0.1", port), WAIT_SECONDS)
    return context.wrap_socket(plain, server_hostname="127.0.0.1")


@pytest.mark.parametrize("block_bytes", [1, 511, 16385, 3 << 20])
def test_blocks_pass_whole(tls_node, trial, transport, block_bytes):
    with trial.connect(tls_node.address, transport=transport, timeout=WAIT_SECONDS) as client:
        cache = open_cache(client, block_bytes=block_bytes)
        keys = put(cache, new_keys(min(5000, (12 << 20) // block_bytes)))
        assert is_whole(cache, keys)
        pages = np.zeros((2 * len(keys), block_bytes), np.uint8)
        assert cache.get(keys, ctxmem.Pages([pages[::2]])).ok.all()
        assert_blocks(keys, pages[::2].copy(), block_bytes)


@pytest.mark.parametrize("name", ["address", "control_address", "metrics_url"])
def test_each_port_demands_tls_1_3_and_a_certificate(ports, trial, name):
    context = context_of(trial)
    with handshake(context, ports[name]) as secure:
        assert secure.version() == "TLSv1.3"
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    with pytest.raises((ssl.SSLError, ConnectionError)):
        handshake(context, ports[name])
    with (
        handshake(context_of(trial, certificate=False), ports[name]) as secure,
        contextlib.suppress(ssl.SSLError, ConnectionError),
    ):
        assert secure.recv(1) == b""  # a port that took it would wait, or send its settings


@pytest.mark.parametrize(
    "suite", ["TLS_AES_128_GCM_SHA256", "TLS_AES_256_GCM_SHA384", "TLS_CHACHA20_POLY1305_SHA256"]
)
def test_openssls_own_client_agrees_on_records_padding_and_key_updates(tls_node, trial, suite):
    credentials, space = trial.credentials("tenants/alpha"), Identity("m", "u8", 1, 8).encode()
    tls = credentials.tls
    command = [
        "openssl",
        "s_client",
        "-brief",
        "-connect",
        tls_node.address,
        "-ciphersuites",
        suite,
    ]
    command += ["-record_padding", "300", "-CAfile", tls.ca, "-cert", tls.cert, "-key", tls.key]
    ours, theirs = socket.socketpair()
    with ours, theirs, subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=PIPE) as tool:
        try:
            peer = Wire(ours)
            peer.greet(token=credentials.token.encode())
            for update in (b"k\n", b"K\n", b"K\n"):  # the capital asks the node to update too
                peer.send(update)
                next(line for line in tool.stderr if b"KEYUPDATE" in line)
                peer.send(
                    wire.frame(Type.PEEK, wire.text(space) + wire.listing(bytes(400_000), 16))
                )
                assert peer.expect(Type.PRESENCE) == wire.listing(b"\1" * 25_000, 1)
        finally:
            tool.kill()


def test_metrics_are_served_over_tls(ports, trial):
    scraper = http.client.HTTPSConnection(
        "127.0.0.1", ports["metrics_url"], timeout=WAIT_SECONDS, context=context_of(trial)
    )
    bearer = f"Bearer {trial.credentials('monitor').token}"
    scraper.request("GET", "/metrics", headers={"Authorization": bearer})
    with scraper.getresponse() as page:
        assert b"ctxmem_dram_blocks" in page.read()


def test_each_mismatch_is_named(tls_node, shared_node, trial, tmp_path):
    good = trial.credentials("tenants/alpha").tls
    stranger = Trial(tmp_path, "--mutual").credentials("admin").tls
    by_name = tls_node.address.replace("127.0.0.1", "localhost")
    for address, tls, words in [
        (tls_node.address, False, "the node needs TLS"),
        (shared_node.address, good, "the node does not use TLS"),
        (tls_node.address, good.ca, "certificate required"),
        (tls_node.address, dataclasses.replace(good, ca=stranger.ca), "certificate verify failed"),
        (tls_node.address, dataclasses.replace(stranger, ca=good.ca), "TLS: .*alert"),
        (by_name, good, "hostname mismatch"),
        (tls_node.address, tmp_path / "absent", "absent as a PEM authority: No such file"),
        (tls_node.address, dataclasses.replace(good, key=stranger.key), "key values mismatch"),
    ]:
        with pytest.raises(ctxmem.Error, match=words):
            trial.connect(address, tls=tls)


def test_a_certificate_for_another_address_or_for_a_client_is_refused(start_node, tmp_path):
    authority = Authority.create("test")
    (tmp_path / "ca.pem").write_text(authority.pem.cert)
    config = f'[tls]\ncert = "{tmp_path}/cert"\nkey = "{tmp_path}/key"'

    def install(*hosts):
        for name, text in authority.issue("127.0.0.1", hosts)._asdict().items():
            (tmp_path / name).write_text(text)

    install("127.0.0.2")
    node = start_node(config=config)
    for words in ("IP address mismatch", "unsuitable certificate purpose"):
        with pytest.raises(ctxmem.ConnectError, match=words):
            ctxmem.connect(node.address, tls=tmp_path / "ca.pem")
        install()
        node.reload()


def test_sighup_takes_new_certificates_and_keeps_open_connections(start_node, tmp_path):
    old, new = Trial(tmp_path / "old"), Trial(tmp_path / "new")
    node = start_node(config=old.config(etcd=False))
    with old.connect(node.address, transport="tcp") as client:
        keys = put(open_cache(client), new_keys(2))
        (old.directory / "node1/node.pem").write_text("half written")
        assert "not reloaded: tls: cannot use" in node.reload()
        for name in ("node.pem", "node.key"):
            shutil.copy(new.directory / "node1" / name, old.directory / "node1")
        assert "not" not in node.reload()
        assert is_whole(open_cache(client), keys)
    env = old.env("admin") | {"CTXMEM_TLS_CA": str(new.directory / "ca.pem")}
    assert ask("ls", "--node", node.address, env=env)["total"] == 1


def test_a_byte_changed_on_the_wire_is_a_miss(tls_node, trial):
    def pump(source, target, flip_at):
        with source, target:
            passed = 0
            while data := bytearray(source.recv(1 << 16)):
                if passed <= flip_at < passed + len(data):
                    data[flip_at - passed] ^= 1
                passed += len(data)
                target.sendall(data)

    def quietly(work, *args):
        def run():
            try:
                work(*args)
            except OSError:
                return

        threading.Thread(target=run, daemon=True).start()

    def accept():
        while True:
            near = listener.accept()[0]
            far = socket.create_connection(("127.0.0.1", port_of(tls_node.address)))
            quietly(pump, near.dup(), far.dup(), -1)
            quietly(pump, far, near, 50_000)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        quietly(accept)
        with trial.connect(f"127.0.0.1:{listener.getsockname()[1]}", transport="tcp") as client:
            cache = open_cache(client)
            keys = put(cache, new_keys(8))
            assert not is_whole(cache, keys)
            eventually(lambda: cache.lookup(keys) == 8)
        listener.shutdown(socket.SHUT_RDWR)


def test_an_idle_connection_gives_way_inside_tls(start_node, trial):
    node = start_node(config="max_connections = 1\n" + trial.config(etcd=False))
    with (
        trial.connect(node.address, transport="tcp") as one,
        trial.connect(node.address, transport="tcp") as two,
    ):
        keys = new_keys(1)
        assert one.namespace("m", "u8", 1, 8).put(keys, bytes(8)).ok.all()
        for client in (two, one, two):
            assert client.namespace("m", "u8", 1, 8).lookup(keys) == 1


def test_no_secret_reaches_the_log_or_the_status(start_node, trial):
    tls_node = start_node(config=trial.config(etcd=False))  # a shared one's log may be silenced
    with pytest.raises(ctxmem.ConnectError) as caught:
        trial.connect(tls_node.address, token=trial.secrets()[0] + "x")
    eventually(lambda: "does not know that token" in tls_node.log())
    status = run_cli("status", "--json", "--node", tls_node.address, env=trial.env("admin"))
    shown = tls_node.log() + status.stdout + str(caught.value) + repr(trial.credentials("admin"))
    assert "alpha" in status.stdout
    assert [secret for secret in [*trial.secrets(), "PRIVATE KEY"] if secret in shown] == []
    assert "RDMA is off, since it would bypass TLS" in tls_node.log()


def test_init_keeps_secrets_private_and_overwrites_nothing(trial):
    secret = [f for f in trial.directory.rglob("*") if f.suffix in (".key", ".token")]
    assert {file.stat().st_mode & 0o777 for file in secret} == {0o600}
    done = run_cli("init", trial.directory)
    assert (done.returncode, "is not empty" in done.stderr) == (1, True)


def policy(direction, protocol=socket.IPPROTO_ESP, optional=0, offload=4, interface=2):
    """As the kernel dumps one; tests/hosts checks the layout against the kernel itself."""
    template = struct.pack("=HH20xB29xB13x", 68, 5, protocol, optional)
    return (
        struct.pack("=160xBB6x", direction, 0)
        + template
        + struct.pack("=HHiB3x", 12, 28, interface, offload)
    )


def test_ipsec_counts_only_if_the_nic_must_encrypt_both_ways():
    assert ipsec.offloading_interfaces([policy(0), policy(1)]) == {2}
    for weaker in ({"offload": 0}, {"optional": 1}, {"protocol": 51}, {"interface": 3}):
        assert not ipsec.offloading_interfaces([policy(0), policy(1, **weaker)])
    assert not ipsec.offloading_interfaces([policy(0), policy(0)])


@pytest.fixture
def two_nics(tmp_path, monkeypatch):
    """The policies cover the first one's interface. Returns what a node with `rdma` may use."""
    for number in (2, 3):
        folder = tmp_path / f"nic{number}" / "ports" / "1" / "gid_attrs" / "ndevs"
        folder.mkdir(parents=True)
        (folder / "0").write_text(f"eth{number}\n")
    monkeypatch.setattr(ipsec, "RDMA_DEVICES", tmp_path)
    monkeypatch.setattr(socket, "if_nametoindex", lambda name: int(name[-1]))
    monkeypatch.setattr(ipsec, "read_policies", lambda: [policy(0), policy(1)])
    tls = {"cert": "node.pem", "key": "node.key", "rdma": "ipsec"}
    return lambda rdma: ipsec.allowed_rdma(Config.model_validate({"tls": tls, "rdma": rdma}))


def test_rdma_is_limited_to_the_nics_that_must_encrypt(two_nics):
    assert two_nics("auto") == two_nics(["nic2"]) == (("nic2", None, None),)
    with pytest.raises(ctxmem.Error, match="nic3 has no ESP policy"):
        two_nics(["nic2", "nic3"])


def test_rdma_stays_off_if_nobody_has_checked_the_policies(two_nics, monkeypatch):
    def unprivileged():
        raise PermissionError

    monkeypatch.setattr(ipsec, "read_policies", unprivileged)
    assert two_nics("auto") == two_nics(["nic2"]) == "off"
    monkeypatch.setenv(ipsec.CHECKED_DEVICES, "nic2")
    assert two_nics("auto") == (("nic2", None, None),)
    with pytest.raises(ctxmem.Error, match="nic3 has no ESP policy"):
        two_nics(["nic3"])
