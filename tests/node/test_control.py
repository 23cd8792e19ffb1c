import dataclasses
from unittest import mock

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import ctxmem
from ctxmem.cli.remote import call, node_status
from ctxmem.node.control import MAX_LISTED, MAX_LOOKUP_KEYS, Control
from ctxmem.types.identity import Identity
from ctxmem.v1 import control_pb2 as pb
from tests.support import WAIT_SECONDS, contents, new_keys, wire

NAME = {"model": "org/m@1", "dtype": "bfloat16", "block_tokens": 16, "block_bytes": 4096}


@pytest.fixture
def channel(shared_node):
    address = node_status(shared_node.address)["nodes"][0]["control_address"]
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield channel


def put(client, count, session=None, **differences):
    keys = new_keys(count)
    cache = client.namespace(**NAME | differences)
    assert cache.put(keys, contents(keys, 4096), session=session).ok.all()
    return keys


def lookup(node, keys, **differences):
    request = pb.LookupRequest(identity=NAME | differences, keys=keys)
    return call(node.address, "Lookup", request, pb.LookupResponse).blocks


def namespaces(node):
    request = pb.ListNamespacesRequest()
    return call(node.address, "ListNamespaces", request, pb.ListNamespacesResponse)


@pytest.mark.parametrize("service", ["", "ctxmem.v1.Control"])
def test_health(channel, service):
    request = health_pb2.HealthCheckRequest(service=service)
    reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=WAIT_SECONDS)
    assert reply.status == reply.SERVING


def test_reflection_describes_the_service(channel):
    requests = [
        reflection_pb2.ServerReflectionRequest(list_services=""),
        reflection_pb2.ServerReflectionRequest(file_containing_symbol="ctxmem.v1.Control"),
    ]
    stub = reflection_pb2_grpc.ServerReflectionStub(channel)
    listing, described = stub.ServerReflectionInfo(iter(requests), timeout=WAIT_SECONDS)
    assert "ctxmem.v1.Control" in [s.name for s in listing.list_services_response.service]
    proto = described.file_descriptor_response.file_descriptor_proto[0]
    assert "Lookup" in [m.name for m in FileDescriptorProto.FromString(proto).service[0].method]


def test_node_info(shared_node):
    info = call(shared_node.address, "GetNodeInfo", pb.GetNodeInfoRequest(), pb.NodeInfo)
    assert f"{info.host}:{info.port}" == shared_node.address
    assert info.version == ctxmem.__version__
    assert 1 <= info.oldest_protocol <= info.newest_protocol


def test_the_message_has_every_field_of_an_identity():
    fields = dataclasses.fields(Identity)
    assert {field.name for field in fields} == set(pb.Identity.DESCRIPTOR.fields_by_name)


def test_lookup_finds_the_prefix_that_a_client_stored(shared_node):
    with ctxmem.connect(shared_node.address) as client:
        keys = put(client, 5).tobytes()
    assert lookup(shared_node, keys) == 5
    assert lookup(shared_node, keys[:32] + bytes(16) + keys[48:]) == 2
    assert lookup(shared_node, keys.ljust(16 * MAX_LOOKUP_KEYS)) == 5
    assert lookup(shared_node, keys, shard="1/2") == 0
    assert lookup(shared_node, b"") == 0


@pytest.mark.parametrize(
    ("key_bytes", "differences", "why"),
    [
        (17, {}, "multiple of 16"),
        (16 * (MAX_LOOKUP_KEYS + 1), {}, "at most 131072"),
        (16, {"block_bytes": 0}, "block_bytes"),
        (16, {"model": "m" * 5000}, "model is longer"),
    ],
)
def test_a_bad_lookup_is_an_invalid_argument(shared_node, key_bytes, differences, why):
    with pytest.raises(ctxmem.UsageError, match=why) as caught:
        lookup(shared_node, bytes(key_bytes), **differences)
    assert caught.value.__cause__.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_garbled_request_is_an_invalid_argument(channel):
    with pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary("/ctxmem.v1.Control/Lookup")(b"\xff\xff", timeout=WAIT_SECONDS)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_the_largest_namespaces_are_listed_with_their_sessions_summed(node):
    with ctxmem.connect(node.address) as client:
        for shard in range(MAX_LISTED):
            put(client, 1, shard=str(shard))
        put(client, 2, session="a")
        put(client, 3, session="b")
    reply = namespaces(node)
    assert reply.namespaces[0] == pb.NamespaceUsage(
        identity=NAME, blocks=5, bytes=5 * 4096, node=node.address, tenant="default"
    )
    assert len(reply.namespaces) == MAX_LISTED == reply.total - 1


def test_a_namespace_whose_name_is_not_utf8_is_still_listed(node):
    space = Identity(**NAME).encode().replace(b"@", b"\xff")
    with wire.Wire(node.address) as peer:
        peer.greet()
        peer.send(wire.put(space, new_keys(1), [64]))
        peer.expect(wire.Type.PUT_STATE)
        peer.send(wire.fill() + bytes(64))
        peer.expect(wire.Type.PUT_STATE)
    (listed,) = namespaces(node).namespaces
    assert listed.identity.model == "org/m\N{REPLACEMENT CHARACTER}1"


def test_a_purge_reports_a_move_that_has_ended_meanwhile():
    inventory, repair = mock.Mock(), mock.Mock(copying=True)
    neighbours = mock.Mock(membership=None, clustered=False, backing=None)

    def purge(_selector, _wait):
        repair.copying = False
        return 0, (True, [])

    inventory.purge = purge
    store, stats, access, diagnosis = (mock.Mock() for _ in range(4))
    drain, caller = mock.Mock(closed=False), mock.Mock(scope="")
    control = Control(store, inventory, stats, access, neighbours, drain, repair, diagnosis, None)
    request = pb.PurgeRequest(selector=pb.Selector(session="s"))
    assert [control.Purge(request, caller).moving for _ in range(2)] == [True, False]
