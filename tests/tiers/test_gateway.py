"""examples/gateway.py, between a real node and a server that echoes in place of an engine."""

import contextlib
import http.client
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from ctxmem.cli.remote import node_status
from tests.support import WAIT_SECONDS, eventually

GATEWAY = Path(__file__).parents[2] / "examples" / "gateway.py"


class Echo(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def echo():
    with HTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def post(address, body):
    with contextlib.closing(
        http.client.HTTPConnection(address, timeout=WAIT_SECONDS)
    ) as connection:
        connection.request("POST", "/v1/completions", body, {"X-Session-Id": "s"})
        answer = connection.getresponse()
        return answer.status, answer.read()


def test_a_request_prefetches_its_session_and_outlives_the_node(rig, echo):
    rig.start().store(6, session="s")
    control = node_status(rig.start().node.address)["nodes"][0]["control_address"]
    command = [sys.executable, GATEWAY, "--engine", echo, "--control", control, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as gateway:
        try:
            address = gateway.stdout.readline().split()[-1]
            forwarded = json.loads(post(address, '{"prompt": "p"}')[1])
            assert forwarded == {"prompt": "p", "kv_transfer_params": {"ctxmem_session": "s"}}
            eventually(lambda: rig["dram_blocks"] == 6)
            assert post(address, "[]")[0] == 400
            rig.stop()
            assert post(address, "{}")[0] == 200
        finally:
            gateway.kill()
