import resource
import signal
import socket

import pytest

import ctxmem
from ctxmem.cli.remote import call
from ctxmem.node.config import load_config
from ctxmem.node.node import Node
from ctxmem.v1 import control_pb2 as pb
from tests.client.common import assert_hits, new_cache, store
from tests.support import WAIT_SECONDS, eventually, free_port, run_cli
from tests.support.wire import Wire


def info(address):
    return call(address, "GetNodeInfo", pb.GetNodeInfoRequest(), pb.NodeInfo)


def refusal(*flags):
    """The one line with which a node declines to start."""
    done = run_cli("serve", "--listen", "127.0.0.1:0", "--dram", "8M", *flags)
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    return line


def listener(port):
    return socket.create_server(("127.0.0.1", port))


def test_version_and_help():
    assert run_cli("--version").stdout == f"ctxmem {ctxmem.__version__}\n"
    assert {"bench", "serve", "status"} <= set(run_cli("--help").stdout.split())
    assert "No such command" in run_cli("options").stderr


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_cleanly_with_a_client_connected(node, how):
    with ctxmem.connect(node.address):
        node.process.send_signal(how)
        assert node.process.wait(WAIT_SECONDS) == 0
    assert node.process.stdout.read() == ""
    assert node.log().endswith(' level=info part=cli.serve msg="stopped"\n')
    assert not node.state.exists()


def test_a_taken_port_is_one_line(shared_node):
    line = refusal("--listen", shared_node.address)
    assert line == f"Error: cannot listen on {shared_node.address}: Address already in use"


@pytest.mark.parametrize("setting", ["control_port", "metrics_port"])
def test_a_configured_port_must_bind(shared_node, tmp_path, setting):
    port = getattr(info(shared_node.address), setting)
    (tmp_path / "node.toml").write_text(f'rdma = "off"\n{setting} = {port}')
    line = refusal("--config", tmp_path / "node.toml")
    assert line == f"Error: {setting}: cannot listen on 127.0.0.1:{port}: Address already in use"


def test_the_other_ports_are_the_next_two_unless_they_are_taken():
    port = free_port()
    config = load_config(listen=f"127.0.0.1:{port}", dram="8M")
    with Node(config) as node:
        ports = info(node.address)
        assert (ports.control_port, ports.metrics_port) == (port + 1, port + 2)
    with listener(port + 1), listener(port + 2), Node(config) as node:
        ports = info(node.address)
        assert not {ports.control_port, ports.metrics_port} & {0, port + 1, port + 2}


def test_a_named_rdma_device_must_work(tmp_path):
    (tmp_path / "node.toml").write_text('rdma = ["absent0"]')
    assert refusal("--config", tmp_path / "node.toml").startswith("Error: rdma: ")


def test_it_serves_without_the_verbs_library(start_node, tmp_path):
    (tmp_path / "libibverbs.so.1").touch()  # the loader stops at it, and so finds no real one
    node = start_node(wrapper=["env", f"LD_LIBRARY_PATH={tmp_path}"])
    assert "RDMA is off: no verbs library" in node.log()
    with ctxmem.connect(node.address, "tcp", timeout=WAIT_SECONDS) as client:
        cache = new_cache(client)
        assert_hits(cache, store(cache, 2))


def test_a_bad_setting_is_one_line():
    assert "--dram: 900PiB does not fit" in refusal("--dram", "900P")


def test_it_raises_its_descriptor_limit(start_node):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    node = start_node(wrapper=["prlimit", "--nofile=512:"])
    assert resource.prlimit(node.process.pid, resource.RLIMIT_NOFILE) == (hard, hard)


def test_the_log_has_the_rdma_choice_and_the_cores_warnings(node):
    assert "RDMA is o" in node.log()
    before = node.log()
    with Wire(node.address) as peer:
        peer.send(b"GET / HTTP/1.1\r\n\r\n")
        peer.drain()
    eventually(lambda: "level=warning" in node.log().removeprefix(before))
