"""`ctxmem connect`. The engines' own tests run what it prints."""

import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from ctxmem.cli import main
from ctxmem.connectors.settings import Settings
from tests.support import run_python


def value_of(printed, flag):
    return json.loads(printed["args"][printed["args"].index(flag) + 1])


def vllm_extra(printed):
    return value_of(printed, "--kv-transfer-config")["kv_connector_extra_config"]


def lmcache_extra(printed):
    extra = json.loads(printed["env"]["LMCACHE_EXTRA_CONFIG"])
    return {name.removeprefix("remote_storage_plugin.ctxmem."): extra[name] for name in extra}


# Where each engine hands settings to its connector.
SETTINGS_IN = {
    "vllm": vllm_extra,
    "vllm --tier 1GiB": lambda printed: vllm_extra(printed)["secondary_tiers"][0],
    "dynamo": vllm_extra,
    "sglang": lambda printed: value_of(printed, "--hicache-storage-backend-extra-config"),
    "lmcache": lmcache_extra,
    "lmcache --l2": lambda printed: value_of(printed, "--l2-adapter")["adapter_params"],
}


def connect(*args):
    return CliRunner().invoke(main, ["connect", *args, "--no-check"], catch_exceptions=False)


def printed_by(*args):
    done = connect(*args, "--json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


@pytest.mark.parametrize("way", SETTINGS_IN)
def test_the_connector_is_told_its_settings(way):
    def settings(*flags):
        given = SETTINGS_IN[way](printed_by(*way.split(), *flags))
        return Settings.read({name: given[name] for name in given if name in Settings.model_fields})

    assert settings() == Settings()
    assert settings("--node", "kv1:7420, [::1]:9", "--weights-id", "step-7") == Settings(
        address="kv1:7420,[::1]:9", weights_id="step-7"
    )
    assert settings("--replicas", "2", "--packed") == Settings(replicas=2, packed=True)


@pytest.mark.parametrize("way", SETTINGS_IN)
def test_a_shell_reads_the_line_as_the_json_has_it(way, tmp_path):
    args = [*way.split(), "--weights-id", 'it\'s "$(touch a)" `touch b` \\ ; * é\n!']
    expected, line = printed_by(*args), connect(*args).stdout.removesuffix("\n")
    assert "\n" not in line
    show = '"$0" -c "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"'
    command = f"{line} {show}" if expected["env"] else f"{show} {line}"
    output = subprocess.check_output(["sh", "-c", command, sys.executable], cwd=tmp_path)
    got_args, got_env = json.loads(output)
    assert got_args == expected["args"]
    assert got_env.items() >= expected["env"].items()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("engine", ["vllm", "dynamo"])
def test_vllm_recomputes_after_a_failed_load(engine):
    transfer = value_of(printed_by(engine), "--kv-transfer-config")
    assert transfer["kv_load_failure_policy"] == "recompute"


def test_lmcache_users_are_told_to_name_their_weights():
    assert "--weights-id" in connect("lmcache").stderr
    assert connect("lmcache", "--weights-id", "step-7").stderr == ""


def test_the_tier_gets_its_host_pool_in_bytes():
    assert vllm_extra(printed_by("vllm", "--tier", "1.5GiB"))["cpu_bytes_to_use"] == 3 << 29


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["sglang", "--node", "http://kv1:7420"], "is not HOST:PORT"),
        (["sglang", "--node", "kv1:7420,"], "is not HOST:PORT"),
        (["lmcache", "--weights-id", ""], "must not be empty"),
        (["vllm", "--tier", "lots"], "is not a size"),
        (["vllm", "--tier", "0"], "more than 0"),
        (["vllm", "--replicas", "3"], "not in the range"),
        (["tgi"], "No such command"),
    ],
)
def test_a_mistake_is_named_and_prints_no_flags(args, cause):
    done = connect(*args)
    assert done.exit_code != 0
    assert cause in done.stderr
    assert done.stdout == ""


def test_it_imports_no_engine():
    done = run_python("-X", "importtime", "-m", "ctxmem", "connect", "sglang", "--no-check")
    assert done.returncode == 0, done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "sglang", "vllm", "lmcache"}


@pytest.mark.parametrize("engine", ["vllm", "dynamo"])
@pytest.mark.parametrize(
    ("role", "kv_role"), [("prefill", "kv_producer"), ("decode", "kv_consumer")]
)
def test_beside_nixl_both_roles_store_and_load(engine, role, kv_role):
    nixl, ours = vllm_extra(printed_by(engine, "--nixl", role, "--portable"))["connectors"]
    assert nixl == {"kv_connector": "NixlConnector", "kv_role": kv_role}
    assert (ours["kv_role"], ours["kv_connector_extra_config"]["portable"]) == ("kv_both", True)


def test_the_tier_is_not_portable():
    assert "excludes --tier" in connect("vllm", "--tier", "1GiB", "--portable").output
