"""Each alert fires on its fault, and not without it."""

import json

import pytest
import yaml

from tests.deploy.support import DEPLOY, PROMTOOL, run

FILE = DEPLOY / "monitoring/alerts.yaml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(FILE.read_text())["groups"][0]["rules"]}

ZERO, ONE, FAST, SLOW = "0+0x99", "1+0x99", "0+1000x99", "0+1x99"
ASKED = {"ctxmem_lookup_blocks_total{}": FAST}
SAVES = 'ctxmem_connector_blocks_total{call="save",outcome="%s"}'
# The series at fault, its values when all is well and when not, and any other series.
CASES = {
    "NodeDown": ("up{}", ONE, ZERO, {}),
    "DataPlaneFailing": ("ctxmem_data_plane_failing{}", ZERO, ONE, {}),
    "VolumeFailing": (
        "ctxmem_object_volumes_failing{}", ZERO, ONE, {"ctxmem_flash_volumes_failing{}": ZERO}
    ),
    "DamagedBlocks": ("ctxmem_damaged_blocks_total{}", ONE, SLOW, {}),
    "EtcdUnreachable": ("ctxmem_etcd_failing{}", ZERO, ONE, {}),
    "PeerUnreachable": ("ctxmem_peer_failing{}", ZERO, ONE, {}),
    "LeftDrained": ("ctxmem_draining{}", ZERO, ONE, {}),
    "NoHits": ('ctxmem_lookup_hit_blocks_total{tier="dram"}', FAST, SLOW, ASKED),
    "TooSmall": ('ctxmem_lookup_missed_blocks_total{reason="evicted"}', SLOW, FAST, ASKED),
    "IndexTooSmall": (
        "ctxmem_index_limits_capacity{}", ZERO, ONE,
        {"ctxmem_index_entries{}": ONE, "ctxmem_index_max_entries{}": ONE},
    ),
    "LateReads": (
        "ctxmem_get_late_blocks_total{}", SLOW, FAST, {"ctxmem_get_hit_blocks_total{}": FAST}
    ),
    "WritesLost": (
        "ctxmem_unwritten_blocks_total{}", SLOW, FAST, {"ctxmem_put_stored_blocks_total{}": FAST}
    ),
    "DriveWear": ("ctxmem_flash_dwpd{}", ONE, "4+0x99", {}),
    "CertificateExpiring": (
        "ctxmem_certificate_expiry_timestamp_seconds{}", "9000000+0x99", "900000+0x99", {}
    ),
    "SavesDropped": (SAVES % "dropped", SLOW, FAST, {SAVES % "ok": FAST}),
}  # fmt: skip


def test_promtool_accepts_the_rules_and_the_scrape_settings():
    run(PROMTOOL, "check", "rules", "--lint-fatal", FILE)
    run(PROMTOOL, "check", "config", "--syntax-only", FILE.with_name("prometheus.yaml"))


@pytest.mark.parametrize("alert", RULES)
def test_it_fires_on_its_fault_alone(alert, tmp_path):
    culprit, sound, faulty, others = CASES[alert.removeprefix("Ctxmem")]
    firing = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}})'

    def case(values, expected):
        series = [
            {"series": name.replace("{", '{job="ctxmem",instance="a",'), "values": numbers}
            for name, numbers in ({culprit: values} | others).items()
        ]
        check = {"expr": firing, "eval_time": "8h", "exp_samples": expected}
        return {"interval": "5m", "input_series": series, "promql_expr_test": [check]}

    tests = [case(sound, []), case(faulty, [{"labels": "{}", "value": 1}])]
    plan = {"rule_files": [str(FILE)], "evaluation_interval": "5m", "tests": tests}
    (tmp_path / "plan.yaml").write_text(json.dumps(plan))
    run(PROMTOOL, "test", "rules", tmp_path / "plan.yaml")
