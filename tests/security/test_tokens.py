"""Who gets in, and for how long."""

import http.client
import socket

import grpc
import pytest

import ctxmem
from ctxmem.connectors.settings import Settings
from ctxmem.credentials import read_tokens
from ctxmem.node.config import ConfigError, load_config
from ctxmem.types.identity import Identity
from tests.security.support import call, connect, table, tenants, token
from tests.support import WAIT_SECONDS, eventually, new_keys, run_cli, wire
from tests.support.conversations import ask, is_whole, open_cache, put
from tests.support.wire import Code, Type, Wire


@pytest.fixture(scope="module")
def node(start_lasting_node):
    config = "stall_timeout = 1\n" + tenants(alpha="", beta="", few="max_connections = 2")
    return start_lasting_node(config=config)


def ports(node):
    return call(node, "admin", "GetNodeInfo")


@pytest.mark.parametrize(("given", "words"), [(None, "needs a token"), ("x", "does not know")])
@pytest.mark.parametrize("required", [True, False])
def test_a_wrong_token_is_a_mistake(node, given, words, required):
    with pytest.raises(ctxmem.ConnectError, match=words):
        ctxmem.connect(node.address, token=given, required=required)


@pytest.mark.parametrize("kind", [kind for kind in Type if kind > Type.HELLO])
def test_nothing_comes_before_the_greeting(node, kind):
    with Wire(node.address) as peer:
        peer.send(wire.frame(kind))
        assert peer.refusal()[0] == Code.MALFORMED


def test_a_stranger_gets_little_room_and_time(node):
    with Wire(node.address) as peer:
        peer.send(wire.HEADER.pack(wire.MAGIC, Type.HELLO, 4097))
        assert peer.refusal() == (Code.LIMIT, "a greeting is larger than 4 KiB")
    with Wire(node.address) as silent:
        assert silent.drain() == 0


@pytest.mark.parametrize("name", ["admin", "monitor"])
def test_an_operators_token_reaches_no_blocks(node, name):
    with Wire(node.address) as peer:
        peer.greet(token=token(name).encode())
        peer.send(wire.put(Identity("m", "u8", 1, 8).encode(), new_keys(1), [8]))
        assert peer.refusal()[0] == Code.DENIED
    with pytest.raises(ctxmem.ConnectError, match="operator's"):
        connect(node, name)


def test_the_unix_socket_takes_no_token(node):
    with Wire(node.address) as peer:
        name = peer.greet(token=token("alpha").encode()).shm_socket
    for shown in (b"", token("alpha").encode()):
        with socket.socket(socket.AF_UNIX) as local:
            local.connect(b"\0" + name)
            local.sendall(wire.hello(token=shown))
            assert b"does not know that token" in local.recv(4096)


def test_a_tenant_cannot_take_every_connection(node):
    with Wire(node.address) as one, Wire(node.address) as two, Wire(node.address) as three:
        for peer in (one, two):
            peer.greet(token=token("few").encode())
        three.send(wire.hello(token=token("few").encode()))
        assert three.refusal() == (Code.LIMIT, "the tenant has reached its max_connections")
        connect(node, "alpha").close()


def test_grpc_needs_a_token_and_a_monitor_only_watches(node):
    with grpc.insecure_channel(f"127.0.0.1:{ports(node).control_port}") as channel:
        for metadata in ([], [("authorization", "Bearer x")], [("authorization", token("admin"))]):
            with pytest.raises(grpc.RpcError) as caught:
                channel.unary_unary("/ctxmem.v1.Control/GetStatus")(b"", metadata=metadata)
            assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert {"alpha", "beta"} <= set(call(node, "monitor", "GetStatus").tenants)
    for method in ("ListBlocks", "Locate", "Lookup", "Purge", "Drain"):
        with pytest.raises(ctxmem.UsageError, match=f"{method} needs"):
            call(node, "monitor", method)


def test_metrics_show_a_tenant_only_its_own(node):
    def scrape(name):
        scraper = http.client.HTTPConnection("127.0.0.1", ports(node).metrics_port, WAIT_SECONDS)
        scraper.request("GET", "/metrics", headers={"Authorization": f"Bearer {token(name)}"})
        with scraper.getresponse() as page:
            return page.status, [s for s in page.read().decode().splitlines() if s[0] != "#"]

    with connect(node, "beta") as client:
        put(open_cache(client), new_keys(3))
    assert scrape("nobody") == (401, ["the node needs a token that it knows"])
    assert {'ctxmem_tenant_blocks{tenant="beta"} 3.0', "ctxmem_pins 0.0"} <= set(
        scrape("monitor")[1]
    )
    samples = scrape("alpha")[1]
    assert samples
    assert all('tenant="alpha"' in sample for sample in samples)


def test_tokens_rotate_and_are_revoked_through_their_file(start_node, tmp_path, transport):
    (file := tmp_path / "token").write_text(token("old"))
    node = start_node(config=f'[tenants.alpha]\ntoken_file = "{file}"\n' + table("admin"))
    with connect(node, "old", transport) as old:
        keys = put(open_cache(old), new_keys(2))
        file.write_text(f"{token('old')}\n{token('new')}\n")
        eventually(lambda: "read the token files again" in node.log())
        with connect(node, "new", transport) as new:
            assert is_whole(open_cache(old), keys)
            file.write_text(token("new"))
            eventually(lambda: not is_whole(open_cache(old), keys))
            assert is_whole(open_cache(new), keys)
            file.unlink()
            eventually(lambda: not is_whole(open_cache(new), keys))
    assert "-token" not in node.log()


def test_sighup_takes_new_tenants_and_survives_a_bad_file(start_node):
    node = start_node(config=tenants(alpha="", beta=""))
    with connect(node, "alpha") as alpha, connect(node, "beta") as beta:
        keys = put(open_cache(beta), put(open_cache(alpha), new_keys(2)))
        for text in ("", "[tenants.alpha", tenants(alpha='token_file = "/absent"')):
            node.config.write_text(text)
            assert "not reloaded" in node.reload()
        assert is_whole(open_cache(beta), keys)

        node.config.write_text(tenants(alpha="", gamma='quota = "1MiB"'))
        assert "not" not in node.reload()
        assert is_whole(open_cache(alpha), keys)
        assert not is_whole(open_cache(beta), keys)
    assert call(node, "gamma", "GetStatus").counters["quota_bytes"] == 1 << 20
    assert call(node, "admin", "Purge", selector={"tenant": "beta"}).blocks == 2


def test_commands_and_connectors_read_a_token_file(node, tmp_path):
    (file := tmp_path / "token").write_bytes(f"\ufeff {token('alpha')} \r\n\r\n".encode())
    (status,) = ask("status", "--node", node.address, "--token-file", file)["nodes"]
    assert list(status["tenants"]) == ["alpha"]
    table = run_cli("status", env={"CTXMEM_NODE": node.address, "CTXMEM_TOKEN": token("admin")})
    assert "beta" in table.stdout
    with Settings.read({"address": node.address, "token_file": str(file)}).connect() as client:
        put(open_cache(client), new_keys(1))
    flags = run_cli("connect", "vllm", "--no-check", "--token-file", file).stdout
    assert str(file) in flags
    assert token("alpha") not in flags


@pytest.mark.parametrize("data", [b"\n", "hunter2".encode("utf-16"), b"hunter2" * 200])
def test_a_bad_token_file_is_named_and_not_shown(tmp_path, data):
    (file := tmp_path / "token").write_bytes(data)
    with pytest.raises(ctxmem.UsageError, match=str(file)) as caught:
        read_tokens(file)
    assert "hunter2" not in str(caught.value)


ALPHA = '[tenants.a]\ntoken_file = "t"\n'
TLS = '[tls]\ncert = "c"\nkey = "k"\n'


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[tenants.a]", "tenants.a: it needs a token_file or a token_sha256"),
        ('[tenants.a]\ntoken = "hunter2"', "unknown setting 'tenants.a.token'"),
        ('[tenants.a]\ntoken_sha256 = "hunter2"', "SHA-256 in 64 hex digits"),
        ("[tenants.a]\ntoken_sha256 = hunter2", "not valid TOML"),
        ("[tenants.a]\nhunter2", "not valid TOML"),
        ('[tenants]\na = "hunter2"', "should be a table, headed [tenants.a]"),
        ('admin = "hunter2"', "should be a table, headed [admin]"),
        ('[tenants."a b"]\ntoken_file = "t"', "is not a name"),
        (ALPHA + "quota = 0", "tenants.a.quota: it must be above 0"),
        (ALPHA + 'dram = "8M"', "it belongs above the first [table]"),
        ('[admin]\ntoken_file = "t"', "need at least one [tenants.NAME]"),
        ('etcd = "http://e:1"\n' + ALPHA, "needs [peers]"),
        ('etcd = "e:1"', "is not a URL"),
        ('etcd = "http://root:hunter2@e:1"', "takes no credentials"),
        ('etcd = "http://e:1"\n' + TLS, "must start with https"),
        ('etcd = "http://e:1"\nlisten = "0.0.0.0:1"\ninsecure = true', "set advertise"),
        ('advertise = "0.0.0.0"', "not an address that others can connect to"),
        ('demote_to = "127.0.0.1:7420"', "names this node itself"),
        ('demote_to = "h:1"\nflash = ["/a:1G"]', "for a node without flash"),
        ('listen = "0.0.0.0:1"\n' + TLS, "--insecure"),
        ('[tls]\ncert = "c"', "tls.key: Field required"),
        (TLS + "mutual = true", "needs tls.ca"),
        ('rdma = ["mlx5_0"]\n' + TLS, "RDMA bypasses TLS"),
        ('object = "s3://b"\nencryption = false\n' + TLS, "a bucket needs encryption"),
    ],
)
def test_a_mistake_in_the_settings_is_named_without_a_secret(tmp_path, text, words):
    (file := tmp_path / "node.toml").write_text(text)
    with pytest.raises(ConfigError) as caught:
        load_config(file)
    assert words in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_two_roles_cannot_share_a_token(tmp_path):
    (file := tmp_path / "node.toml").write_text(table("tenants.admin") + table("admin"))
    done = run_cli("serve", "--config", file, "--listen", "127.0.0.1:0", "--dram", "1M")
    assert "tenants.admin and admin have the same token" in done.stderr
