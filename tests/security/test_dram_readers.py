"""A mapping of the arena shows every tenant's blocks, so only trusted peers get one."""

import os

import numpy as np
import pytest

import ctxmem
from ctxmem.credentials import Credentials
from ctxmem.doctor import round_trips
from ctxmem.node.config import ConfigError, load_config
from ctxmem.types.identity import Identity
from ctxmem.v1 import control_pb2 as pb
from tests.security.support import tenants, token
from tests.support import WAIT_SECONDS, assert_blocks, contents, new_keys, wire
from tests.support.processes import exit_status, forked
from tests.support.wire import Code, Type, Wire

OTHER_USER = 54321
BLOCK = 4096
DENIED = (Code.DENIED, "this connection may not map the arena")

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture(scope="module")
def node(start_lasting_node):
    return start_lasting_node(config='dram_readers = ["alpha"]\n' + tenants(alpha="", beta=""))


def maps(node, name=None):
    """Whether a get takes the one-copy path. The block must arrive in either case."""
    with ctxmem.connect(node.address, "shm", name and token(name), timeout=WAIT_SECONDS) as client:
        cache, keys = client.namespace("m", "u8", 1, BLOCK), new_keys(1)
        buffer = np.empty(BLOCK, np.uint8)
        assert cache.put(keys, contents(keys, BLOCK)).ok.all() and cache.get(keys, buffer).ok.all()
        assert_blocks(keys, buffer, BLOCK)
        return client.counters()["mapped_bytes"] > 0


def assert_as_another_user(condition):
    if os.geteuid() != 0:
        pytest.skip("only root can become another user")

    def check():
        os.setuid(OTHER_USER)
        assert condition()

    with forked(check) as child:
        assert exit_status(child) == 0


def refusals(connect):
    """The node's answers to MAP and to LEASE, each on a new connection."""
    space = Identity("m", "u8", 1, BLOCK, "", "", "").encode()
    answers = []
    for request in (wire.frame(Type.MAP), wire.lease(space, bytes(16))):
        with connect() as peer:
            peer.send(request)
            answers.append(peer.refusal())
    return answers


def test_the_nodes_own_user_maps_it_with_any_tenants_token(node):
    assert maps(node, "beta")


def test_another_user_maps_it_only_as_a_named_tenant(node):
    assert maps(node, "alpha")  # also imports what the other user may be unable to read
    assert_as_another_user(lambda: maps(node, "alpha") and not maps(node, "beta"))


@pytest.mark.parametrize("name", ["beta", "peers"])
def test_asking_without_the_offer_is_refused(node, name):
    def connect():
        return wire.over_unix_socket(node.address, token(name).encode())

    assert refusals(lambda: greeted_over_tcp(node, name)) == [DENIED] * 2
    assert_as_another_user(lambda: refusals(connect) == [DENIED] * 2)


def greeted_over_tcp(node, name):
    peer = Wire(node.address)
    peer.greet(token=token(name).encode())
    return peer


def test_doctor_tells_another_user_about_the_setting(node):
    def remedy(name):
        credentials = Credentials(token(name))
        findings = round_trips.check_node(node.address, pb.NodeStatus(), credentials, False)
        return next(finding.remedy for finding in findings if finding.check == "one copy")

    assert not remedy("beta")
    assert_as_another_user(lambda: "dram_readers" in remedy("beta") and not remedy("alpha"))


def test_a_node_without_tenants_has_the_tenant_default_and_reloads_the_setting(start_node):
    node = start_node(config="")
    assert maps(node)
    assert_as_another_user(lambda: not maps(node))
    node.config.write_text('dram_readers = ["default"]')
    node.reload()
    assert_as_another_user(lambda: maps(node))


@pytest.mark.parametrize("tables", ["", tenants(alpha="")])
def test_a_reader_must_be_a_tenant(tmp_path, tables):
    (file := tmp_path / "ctxmem.toml").write_text('dram_readers = ["alfa"]\n' + tables)
    with pytest.raises(ConfigError, match="dram_readers: there is no tenant 'alfa'"):
        load_config(file)
