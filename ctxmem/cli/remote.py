"""Sends a command's requests to the nodes that it names, which forward them to their cluster."""

from typing import Any

import click
from google.protobuf.message import Message

from ctxmem.addresses import format_address, split_addresses
from ctxmem.cli.output import as_plain
from ctxmem.cluster import gather
from ctxmem.cluster.remote import Remote, Reply
from ctxmem.credentials import Credentials
from ctxmem.errors import ConnectError, UsageError
from ctxmem.text import printable
from ctxmem.v1 import control_pb2 as pb

GREETING_SECONDS = 5.0
TIMEOUT_SECONDS = 10.0
WALK_SECONDS = 120.0


def call(
    addresses: str,
    method: str,
    request: Message,
    reply: type[Reply],
    timeout: float = TIMEOUT_SECONDS,
) -> Reply:
    """Calls a method of ctxmem.v1.Control. Raises ConnectError or UsageError.

    A method whose reply has a `missed` field covers the whole cluster, and needs only one node to
    answer.
    """
    if "missed" not in reply.DESCRIPTOR.fields_by_name:
        if len(split_addresses(addresses)) > 1 and method != "Forget":  # That goes to etcd.
            raise UsageError("--node must name one node here")
        return _greet(addresses)[0][0].call(method, request, reply, timeout)
    answers, missed = _ask_all(addresses, method, request, reply, timeout)
    merged: Reply = gather.merge([answer for _, answer in answers], missed, request)
    return merged


def warn_of(missed: Any) -> None:
    for one in missed:
        click.echo(printable(f"Warning: {one.node} has not answered: {one.cause}"), err=True)


def cluster_status(addresses: str) -> tuple[list[tuple[pb.NodeStatus, str]], list[pb.Missed]]:
    """Returns each node's status with the host that relayed it, and the nodes that gave none."""
    answers, missed = _ask_all(
        addresses, "GetClusterStatus", pb.GetStatusRequest(), pb.ClusterStatus, WALK_SECONDS
    )
    nodes = [(one, remote.host) for remote, answer in answers for one in answer.nodes]
    return nodes, list(gather.merge([answer for _, answer in answers], missed).missed)


def node_status(addresses: str) -> dict[str, Any]:
    """What `ctxmem status --json` prints."""
    nodes, missed = cluster_status(addresses)
    return {"nodes": [describe(*node) for node in nodes], "missed": as_plain(missed)}


def describe(status: pb.NodeStatus, reached_by: str) -> dict[str, Any]:
    info = status.info
    host = reached_by if info.host in ("0.0.0.0", "::") else info.host
    host = info.name.rpartition(":")[0].strip("[]") or host
    scheme = "https" if info.tls else "http"
    return {
        "address": info.name or format_address(host, info.port),
        "control_address": format_address(host, info.control_port),
        "metrics_url": f"{scheme}://{format_address(host, info.metrics_port)}/metrics",
        "version": info.version,
        "state": pb.DrainResponse.State.Name(status.state).lower(),
        "demote_to": status.demote_to or None,
        "tiers": {name: as_plain(tier) for name, tier in sorted(status.tiers.items())},
        "flash_dwpd": status.flash_dwpd,
        "counters": dict(sorted(status.counters.items())),
        "tenants": {n: dict(sorted(c.values.items())) for n, c in sorted(status.tenants.items())},
    }


def _greet(addresses: str) -> tuple[list[Remote], list[pb.Missed]]:
    credentials = Credentials.of()
    credentials.native_tls()  # raises here for a bad TLS file, so that no node is blamed
    remotes, missed = gather.ask_each(
        split_addresses(addresses), lambda one: Remote(one, credentials, GREETING_SECONDS)
    )
    if not remotes:
        causes = "; ".join(f"{one.node}: {one.cause}" for one in missed)
        raise ConnectError(f"cannot connect to {causes}")
    return remotes, missed


def _ask_all(
    addresses: str, method: str, request: Message, reply: type[Reply], timeout: float
) -> tuple[list[tuple[Remote, Reply]], list[pb.Missed]]:
    """Asks the named nodes in turn.

    Each answers for the members it knows that are not yet covered.
    """
    remotes, missed = _greet(addresses)
    answers, covered = [], set[str]()
    for remote in sorted(remotes, key=lambda remote: -len(remote.members)):
        if remote.name in covered:
            continue
        try:
            answers.append((remote, remote.call(method, request, reply, timeout, covered)))
            covered |= {remote.name, *remote.members}
        except ConnectError as error:
            missed.append(pb.Missed(node=remote.address, cause=str(error)))
    if not answers:
        raise ConnectError(missed[-1].cause)
    return answers, missed
