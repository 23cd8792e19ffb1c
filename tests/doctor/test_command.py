"""`ctxmem doctor` against real nodes."""

import json
import shutil

import ctxmem
from tests.support import eventually, new_keys, run_cli
from tests.support.trial import Trial
from tests.tiers.support import namespace, put


def doctor(*flags, env=None):
    """The exit status, and the findings by their subject and check."""
    done = run_cli("doctor", "--json", *flags, env=env)
    assert "Traceback" not in done.stderr
    findings = json.loads(done.stdout)["findings"]
    assert all(bool(one["remedy"]) == (one["verdict"] != "ok") for one in findings)
    return done.returncode, {(one["node"], one["check"]): one for one in findings}


def test_a_block_goes_through_every_mover_and_tier(start_node, tmp_path, transport):
    flash, bucket = tmp_path / "flash", tmp_path / "object"
    node = start_node("--flash", f"{flash}:64MiB", "--object", f"file://{bucket}")
    status, findings = doctor("--node", node.address)
    assert status == 0
    for check in (transport, "flash tier", "flash volume", "object volume", "versions"):
        assert findings[node.address, check]["verdict"] == "ok"
    if transport == "rdma":
        for check in ("RDMA", "GID", "MTU", "memlock"):
            assert findings[node.address, check]["verdict"] == "ok"
    counters = node.counters()
    assert counters["get_cold_blocks_total"] == 1
    assert counters["lookup_blocks_total"] == counters["saved_tokens_total"] == 0
    assert not list(tmp_path.rglob("doctor*"))


def test_a_lost_drive_fails_with_its_remedy(start_node, tmp_path):
    node = start_node("--flash", f"{tmp_path}/flash:64MiB")
    shutil.rmtree(tmp_path / "flash")
    done = run_cli("doctor", "--node", node.address)
    assert done.returncode == 1
    assert "failed  flash volume" in done.stdout
    assert "Remedy: check the drive" in done.stdout
    assert len(done.stderr.splitlines()) == 1


def test_a_pool_node_is_checked_with_the_node_behind_it(start_node, tmp_path):
    behind = start_node("--flash", f"{tmp_path}:64MiB")
    pool = start_node("--demote-to", behind.address)
    status, findings = doctor("--node", pool.address)
    assert status == 0
    assert findings[pool.address, "peer tier"]["verdict"] == "ok"
    assert findings[behind.address, "flash volume"]["verdict"] == "ok"
    behind.kill()
    eventually(lambda: pool.counters()["peer_failing"])
    status, findings = doctor("--node", pool.address)
    assert status == 1
    assert findings[pool.address, "demote_to"]["verdict"] == "failed"
    assert behind.address in findings["cluster", "node"]["detail"]


def test_it_explains_why_an_engine_never_hits(node):
    with ctxmem.connect(node.address) as client:
        keys = put(namespace(client, dtype="bfloat16"), 3)
        assert namespace(client, dtype="float16").lookup(keys) == 0
        assert namespace(client, model="\x1b[2J").lookup(new_keys(1)) == 0
    done = run_cli("doctor", "--node", node.address)
    assert done.returncode == 0
    assert "dtype is 'float16' here and 'bfloat16' there" in done.stdout
    assert "\x1b" not in done.stdout
    assert run_cli("doctor", "--node", node.address, "--strict").returncode == 1


def test_each_token_checks_what_it_may(start_node, tmp_path):
    trial = Trial(tmp_path / "trial")
    node = start_node(config=trial.config(etcd=False))
    own, sent = (node.address, "certificate"), (node.address, "tcp")

    _, findings = doctor("--node", node.address, env=trial.env("admin"))
    assert (own in findings, sent in findings) == (True, False)
    assert "--tenant-token-file" in findings[node.address, "movers"]["remedy"]
    _, findings = doctor("--node", node.address, env=trial.env("tenants/alpha"))
    assert (own in findings, sent in findings) == (False, True)
    both = "--tenant-token-file", trial.directory / "tenants/alpha.token"
    status, findings = doctor("--node", node.address, *both, env=trial.env("admin"))
    assert (status, findings[own]["verdict"], findings[sent]["verdict"]) == (0, "ok", "ok")

    status, findings = doctor("--node", node.address)
    assert status == 1
    assert "--tls-ca" in findings["cluster", "node"]["remedy"]


def test_settings_are_checked_without_a_node(tmp_path):
    config = tmp_path / "node.toml"
    config.write_text(f'rdma = "off"\nflash = ["{tmp_path}/new:16MiB"]')
    status, findings = doctor("--config", config)
    assert (status, {subject for subject, _ in findings}) == (0, {"this host"})
    assert ("this host", "direct I/O") in findings
    assert "the index has room for" in findings["this host", "index"]["detail"]
    config.write_text("drma = 1")
    status, findings = doctor("--config", config)
    assert status == 1
    assert "unknown setting 'drma'" in findings["this host", "settings"]["detail"]
