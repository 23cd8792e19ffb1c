"""examples/gateway.py, in front of a node that demands TLS, a certificate and a token."""

import os
import subprocess
import sys

from tests.support import eventually, new_keys
from tests.support.conversations import ask
from tests.tiers.test_gateway import GATEWAY, echo, post  # noqa: F401


def test_it_prefetches_its_tenants_session(start_node, trial, tmp_path, echo):  # noqa: F811
    node = start_node("--flash", f"{tmp_path / 'flash'}:64MiB", config=trial.config(etcd=False))
    with trial.connect(node.address) as client:
        cache = client.namespace("model", "any", 16, 64)
        assert cache.put(new_keys(6), bytes(6 * 64), session="s").ok.all()
    node.terminate()
    node.start()

    def status():
        return ask("status", "--node", node.address, env=trial.env("admin"))["nodes"][0]

    control, env = status()["control_address"], os.environ | trial.env("tenants/alpha")
    command = [sys.executable, GATEWAY, "--engine", echo, "--control", control, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as gateway:
        try:
            assert status()["counters"]["dram_blocks"] == 0
            assert post(gateway.stdout.readline().split()[-1], "{}")[0] == 200
            eventually(lambda: status()["counters"]["dram_blocks"] == 6)
        finally:
            gateway.kill()
