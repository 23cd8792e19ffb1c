"""Changing a cluster that `ctxmem init` has set up, and the audit lines that this leaves."""

import re
import shlex

import pytest
from click.testing import CliRunner

import ctxmem
from ctxmem.cli import main
from ctxmem.cluster.authority import Authority
from ctxmem.cluster.remote import Remote
from ctxmem.errors import DeniedError
from ctxmem.node import certificates
from ctxmem.node.config import load_config
from ctxmem.v1 import control_pb2 as pb
from tests.support import WAIT_SECONDS, eventually, new_keys
from tests.support.conversations import is_whole, open_cache, put
from tests.support.trial import Trial


def change(command, trial, *arguments, status=0):
    done = CliRunner().invoke(main, ["cluster", command, str(trial.directory), *arguments])
    assert done.exit_code == status, done.output
    return done.output


def audit_lines(node):
    lines = (line for line in node.log().splitlines() if "part=audit" in line)
    return [dict(word.split("=", 1) for word in shlex.split(line)) for line in lines]


def ask_as(trial, holder, node, method, request, reply):
    return Remote(node.address, trial.credentials(holder)).call(
        method, request, reply, WAIT_SECONDS
    )


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    return Trial(tmp_path_factory.mktemp("own"), "--mutual")


@pytest.fixture(scope="module")
def served(start_lasting_node, own):
    node = start_lasting_node(config=own.config(etcd=False))

    def deploy():
        node.config.write_text(own.config(etcd=False))
        assert "not reloaded" not in node.reload()

    node.deploy = deploy
    return node


def test_a_token_is_rotated_with_no_client_locked_out(own, served):
    old = own.credentials("tenants/alpha").token
    assert "rotate it first" in change("rotate-token", own, "alpha", "--finish", status=1)
    with own.connect(served.address) as running:
        keys = put(open_cache(running), new_keys(2))
        change("rotate-token", own, "alpha")
        served.deploy()
        assert own.credentials("tenants/alpha").token != old and is_whole(open_cache(running), keys)
    with own.connect(served.address) as restarted:
        change("rotate-token", own, "alpha", "--finish")
        served.deploy()
        assert is_whole(open_cache(restarted), keys)
    with pytest.raises(ctxmem.ConnectError):
        own.connect(served.address, token=old)
    lines = [(line["msg"], line["what"].split(",")[0]) for line in audit_lines(served)[-2:]]
    assert lines == [("grant", "tenant alpha"), ("revoke", "tenant alpha")]
    assert old not in served.log()


def test_a_tenant_and_a_node_are_added_and_edits_stay(own, served):
    first = own.directory / "node1/ctxmem.toml"
    first.write_text(first.read_text().replace('# quota = "64GiB"', 'quota = "8GiB"  # ours', 1))
    change("add-tenant", own, "team.x")
    assert "already" in change("add-tenant", own, "team.x", status=1)
    assert "node4/ctxmem.toml" in change("add-node", own, "localhost:7450")
    assert "already" in change("add-node", own, "localhost:7450", status=1)
    served.deploy()
    with own.connect(served.address, "team.x") as client:
        put(open_cache(client), new_keys(1))
    old, new = load_config(first), load_config(own.directory / "node4/ctxmem.toml")
    assert (new.tenants, new.admin, new.etcd) == (old.tenants, old.admin, old.etcd)
    assert new.tenants["alpha"].quota == 8 << 30 and "# ours" in first.read_text()
    certificates.Certificates(new.tls)
    nodes = "127.0.0.1:7420,127.0.0.1:7430,127.0.0.1:7440,localhost:7450"
    assert own.env("admin")["CTXMEM_NODE"] == own.env("tenants/team.x")["CTXMEM_NODE"] == nodes


def test_certificates_are_renewed_and_taken_with_no_signal(own, served, tmp_path):
    def findings():
        reply = ask_as(own, "admin", served, "Diagnose", pb.DiagnoseRequest(), pb.DiagnoseResponse)
        return [one.detail for one in reply.findings if one.check == "certificate"]

    file, old_ca = own.directory / "node1/node.pem", tmp_path / "ca.pem"
    old_ca.write_bytes((own.directory / "ca.pem").read_bytes())
    change("renew", own)
    serial = f"serial {certificates.read(file)[0].serial_number:x}"
    eventually(lambda: serial in served.log())
    tls = own.credentials("tenants/beta").tls
    own.connect(served.address, "beta", tls=ctxmem.Tls(old_ca, tls.cert, tls.key)).close()
    assert not any("keeps its old" in detail for detail in findings())

    good = file.read_text()
    file.write_text(Authority.create("other").issue("node", ["127.0.0.1"]).cert)
    eventually(lambda: "keeping the old certificates" in served.log())
    assert any("holds another certificate" in detail for detail in findings())
    file.write_text(good)


def test_one_name_in_a_certificate_serves_any_address(start_node, tmp_path):
    authority = Authority.create("pool")
    cert, key = authority.issue("node", ["pool.example"])
    for name, text in {"ca": authority.pem.cert, "cert": cert, "key": key}.items():
        (tmp_path / name).write_text(text)
    node = start_node(config=f'[tls]\ncert = "{tmp_path}/cert"\nkey = "{tmp_path}/key"')
    for name in (None, "other.example"):
        with pytest.raises(ctxmem.ConnectError, match="mismatch"):
            ctxmem.connect(node.address, tls=ctxmem.Tls(tmp_path / "ca", server_name=name))
    env = {"CTXMEM_TLS_CA": str(tmp_path / "ca"), "CTXMEM_TLS_SERVER_NAME": "pool.example"}
    assert CliRunner().invoke(main, ["status", "--node", node.address], env=env).exit_code == 0


def test_a_tenant_purges_only_its_own_sessions_and_salts(own, served):
    def purge(holder, tenant="", **by):
        request = pb.PurgeRequest(selector=pb.Selector(**by), tenant=tenant)
        return ask_as(own, holder, served, "Purge", request, pb.PurgeResponse).blocks

    with own.connect(served.address, "alpha") as alpha, own.connect(served.address, "beta") as beta:
        keys = new_keys(5)
        for cache in map(open_cache, (alpha, beta)):
            put(cache, keys[:3], session="s\nlevel=error")
            put(cache, keys[3:], salt="pepper")
        assert purge("tenants/alpha", session="s\nlevel=error") == 3
        assert purge("tenants/alpha", salt="pepper") == 2
        for tenant, by in (("beta", {"salt": "pepper"}), ("", {"model": "cluster"})):
            with pytest.raises(DeniedError):
                purge("tenants/alpha", tenant, **by)
        assert open_cache(beta).exists(keys).all()
    lines = audit_lines(served)[-4:]
    assert all(re.match(r"tenant alpha \(token \w{8}\) from ipv4:127", one["who"]) for one in lines)
    outcomes = [(one["msg"], one["count"], one["outcome"].split(":")[0]) for one in lines]
    assert outcomes == [
        ("purge", "3", "ok"),
        ("purge", "2", "ok"),
        *[("purge", "0", "refused")] * 2,
    ]
    assert "pepper" not in served.log()


@pytest.mark.parametrize(("holder", "words"), [("tenants/beta", ""), ("admin", "an operator's")])
def test_connect_tries_the_token(own, served, holder, words):
    done = CliRunner().invoke(
        main, ["connect", "vllm", "--node", served.address], env=own.env(holder)
    )
    assert done.exit_code == 0 and "CtxmemConnector" in done.stdout
    assert words in done.stderr and bool(words) == bool(done.stderr)


def test_explain_tells_the_admin_to_name_a_tenant(own, served):
    arguments = ["explain", "--session", "s", "--node", served.address]
    assert "--tenant is missing" in CliRunner().invoke(main, arguments, env=own.env("admin")).output


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize(("port", "words"), [("control_port", "gRPC"), ("metrics_port", "metrics")])
def test_another_port_of_the_node_is_named(own, served, shared_node, secure, port, words):
    credentials = own.credentials("tenants/beta") if secure else ctxmem.credentials.Credentials()
    remote = Remote((served if secure else shared_node).address, credentials)
    info = remote.call("GetNodeInfo", pb.GetNodeInfoRequest(), pb.NodeInfo, WAIT_SECONDS)
    with pytest.raises(ctxmem.ConnectError, match=f"{words} port; give the node's data port"):
        ctxmem.connect(f"127.0.0.1:{getattr(info, port)}", timeout=0.3, **vars(credentials))
