import os

import pytest

from tests.support import NodeProcess
from tests.support.memory import tmpfs_directory

pytest.register_assert_rewrite("tests.tiers.support")

for name in ("HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"):
    os.environ[name] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
for name in [
    name for name in os.environ if name.startswith(("CTXMEM_TOKEN", "CTXMEM_TLS", "CTXMEM_NODE"))
]:
    del os.environ[name]


def pytest_addoption(parser):
    parser.addoption(
        "--transport",
        action="append",
        choices=["shm", "tcp", "rdma"],
        help="a transport to test; may be repeated (default: shm and tcp)",
    )


def transports(config):
    return config.getoption("transport") or ["shm", "tcp"]


def pytest_generate_tests(metafunc):
    if "transport" in metafunc.fixturenames:
        metafunc.parametrize("transport", transports(metafunc.config), scope="session")


def pytest_ignore_collect(collection_path, config):
    if collection_path == config.rootpath / "tests" / "rdma" and "rdma" not in transports(config):
        return True
    return None


def node_starter(tmp_path_factory):
    """The body of a fixture of any scope that starts nodes, and ends them afterwards."""
    nodes = []

    def start(*flags, config=None, **options):
        nodes.append(NodeProcess(tmp_path_factory.mktemp("node"), flags, config, **options))
        return nodes[-1].start()

    yield start
    crashes = [node.log() for node in nodes if node.crashed()]
    for node in nodes:
        node.kill()
    assert not crashes, "a node crashed:\n" + "\n".join(crashes)


@pytest.fixture
def start_node(tmp_path_factory):
    """`start_node(*flags, config="TOML text")` gives a node that lasts for the test."""
    yield from node_starter(tmp_path_factory)


@pytest.fixture(scope="session")
def start_lasting_node(tmp_path_factory):
    """Like `start_node`, for nodes that several tests share."""
    yield from node_starter(tmp_path_factory)


@pytest.fixture
def node(start_node):
    """An empty node of the test's own."""
    return start_node()


@pytest.fixture(scope="session")
def shared_node(start_lasting_node):
    """Saves a start. Use keys that no other test has, and leave it running."""
    return start_lasting_node()


@pytest.fixture
def dram_file():
    """A path on tmpfs at which nothing lies yet."""
    with tmpfs_directory() as directory:
        yield directory / "dram"
