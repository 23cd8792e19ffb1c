"""Each check, on a host that the test describes."""

import datetime
import ipaddress
import time

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from ctxmem.connectors.layouts import described
from ctxmem.doctor import hits
from ctxmem.node import host_checks, rdma_checks
from ctxmem.node.values import Drive
from ctxmem.v1 import control_pb2 as pb
from ctxmem.v1.control_pb2 import Finding

OK, WARNING, FAILED = Finding.OK, Finding.WARNING, Finding.FAILED


def gid(
    address, number=0, fabric=rdma_checks.Fabric.ROCE_V2, device="mlx5_0", mtu=4096, active=True
):
    return rdma_checks.Gid(
        device, 1, number, fabric, ipaddress.IPv6Address(address).packed, mtu, active
    )


def verdicts(findings):
    findings = list(findings)
    assert all(bool(one.remedy) == (one.verdict != OK) for one in findings)
    return {one.check: one.verdict for one in findings}


GOOD = [gid("fe80::1", 0, rdma_checks.Fabric.ROCE_V1), gid("fe80::1", 1), gid("::ffff:10.0.0.1", 3)]
ALL_WELL = {"RDMA": OK, "GID": OK, "MTU": OK}


@pytest.mark.parametrize(
    ("gids", "named", "expected"),
    [
        (GOOD, [], ALL_WELL),
        ([gid("fe80::1", fabric=rdma_checks.Fabric.INFINIBAND)], [], ALL_WELL),
        ([*GOOD, gid("fe80::2", device="mlx5_1", active=False)], [], ALL_WELL),
        ([*GOOD, gid("fe80::2", device="mlx5_1", active=False)], ["mlx5_1"], {"RDMA": WARNING}),
        (GOOD[:2], [], ALL_WELL | {"GID": WARNING}),
        (
            [gid("::ffff:10.0.0.1", fabric=rdma_checks.Fabric.ROCE_V1)],
            [],
            ALL_WELL | {"GID": WARNING},
        ),
        ([gid("::ffff:10.0.0.1", mtu=1024)], [], ALL_WELL | {"MTU": WARNING}),
        (GOOD, ["mlx5_9"], {"RDMA": FAILED}),
        ([], [], {"RDMA": WARNING}),
    ],
)
def test_ports(gids, named, expected):
    assert verdicts(rdma_checks.check_ports(gids, named)) == expected


@pytest.mark.parametrize(
    ("limit", "arena", "verdict"),
    [(None, 9, OK), (8, 9, FAILED), (10, 9, WARNING), (18, 9, OK), (1 << 23, None, WARNING)],
)
def test_memlock(limit, arena, verdict):
    assert verdicts([rdma_checks.check_memlock(limit, arena)]) == {"memlock": verdict}


@pytest.mark.parametrize(
    ("reserved", "mode", "verdict"),
    [(0, "always [madvise] never", OK), (511, "always [never]", WARNING), (512, "[never]", OK)],
)
def test_huge_pages(tmp_path, reserved, mode, verdict):
    files = {
        "hugepages/hugepages-2048kB/nr_hugepages": reserved,
        "transparent_hugepage/enabled": mode,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert verdicts([host_checks.check_huge_pages(1 << 30, tmp_path)]) == {"huge pages": verdict}


def test_a_drive_too_small_for_its_setting(tmp_path):
    assert (
        verdicts(host_checks.check_drive(Drive(tmp_path / "new", 1 << 60)))["flash space"]
        == WARNING
    )
    assert "flash space" not in verdicts(host_checks.check_drive(Drive(tmp_path, 1 << 24)))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("start", "end", "verdict", "text"),
    [
        (-1, 90, OK, "valid until"),
        (-1, 5, WARNING, "expires"),
        (-9, -1, FAILED, "expired"),
        (1, 90, FAILED, "valid only from"),
    ],
)
def test_certificates(tmp_path, start, end, verdict, text):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name([])
    now = datetime.datetime.now(datetime.timezone.utc)
    days = (now + datetime.timedelta(days) for days in (start, end))
    built = x509.CertificateBuilder(name, name, key.public_key(), 1, *days).sign(
        key, hashes.SHA256()
    )
    (tmp_path / "a.pem").write_bytes(built.public_bytes(serialization.Encoding.PEM))
    finding = host_checks.check_certificates(tmp_path / "a.pem")
    assert finding.verdict == verdict
    assert text in finding.detail


def usage(blocks=0, asked=0, found=0, tenant="a", **fields):
    identity = {"model": "org/m@1", "dtype": "bfloat16", "block_tokens": 16, **fields}
    return pb.NamespaceUsage(
        identity=identity, blocks=blocks, asked_blocks=asked, found_blocks=found, tenant=tenant
    )


def engine(digest, rank="0/1", backend="FLASH_ATTN"):
    layout = described(f"vllm/{digest}", {"backend": backend, "architecture": "f" * 32})
    return {"layout": layout, "shard": f"tp={rank},pp=0/1"}


@pytest.mark.parametrize(
    ("stored", "sought", "difference"),
    [
        ({}, {"dtype": "float16"}, "dtype is 'float16' here and 'bfloat16' there"),
        ({}, {"block_tokens": 64}, "block_tokens is 64 here and 16 there"),
        ({}, {"model": "m@2"}, "model is 'm@2' here and 'org/m@1' there"),
        ({}, {"tenant": "b"}, "tenant is 'b' here and 'a' there"),
        ({}, {"layout": "x"}, "layout is 'x' here and '' there"),
        (engine(1), engine(2, "0/2"), "shard.tp is '0/2' here and '0/1' there"),
        (engine(1), engine(2, backend="X"), "layout.backend is 'X' here and 'FLASH_ATTN' there"),
        (engine(1), engine(2), "layout is 'vllm/2' here and 'vllm/1' there"),
    ],
)
def test_a_zero_hit_rate_is_put_down_to_the_field_that_differs(stored, sought, difference):
    farther = usage(blocks=9, dtype="int8", block_tokens=1, layout="y", block_bytes=7)
    (finding,) = hits.explain([farther, usage(blocks=9, **stored), usage(asked=5, **sought)])
    assert finding.verdict == WARNING
    assert finding.detail.endswith(f"has blocks, but {difference}")


def test_other_ranks_groups_and_models_are_not_blamed():
    own = [usage(9, 5, **engine(rank, f"{rank}/2")) for rank in range(2)]
    others = [usage(9, group="window", **engine(3, "0/2")), usage(9, model="org/other@1")]
    (finding,) = hits.explain(own + others)
    assert "timestamp" in finding.remedy


def test_a_hit_on_any_node_is_a_hit():
    assert verdicts(hits.explain([usage(asked=5), usage(9, 5, 5)])) == {"hits": OK}


def test_replicas_with_different_identities_are_reported_while_both_are_in_use():
    def hitting(idle_seconds=0, **fields):
        one = usage(9, 5, 5, **fields)
        one.asked_unix_ms = int(1000 * (time.time() - idle_seconds))
        return one

    ranks = [hitting(**engine(rank, f"{rank}/2")) for rank in range(2)]
    other = engine(7, "0/2", backend="X")
    split, _ = hits.explain([*ranks, hitting(**other)])
    assert (
        split.verdict == WARNING and "layout.backend is 'FLASH_ATTN' here and 'X'" in split.detail
    )
    heads = [hitting(model="p", shard=f"heads={n}-{n + 1}/4") for n in (0, 2)]
    for more in ([hitting(7200, **other)], [hitting(tenant="b", **other)], heads):
        assert verdicts(hits.explain(ranks + more)) == {"hits": OK}
