"""`ctxmem doctor`: what is wrong, and what to do about it."""

import itertools
import json
import os
import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import click
from click.core import ParameterSource

import ctxmem
from ctxmem.cli.options import json_option, node_option
from ctxmem.cli.output import as_plain
from ctxmem.cli.remote import WALK_SECONDS, call, cluster_status, describe
from ctxmem.credentials import Credentials, read_tokens
from ctxmem.doctor import hits, round_trips
from ctxmem.errors import DeniedError
from ctxmem.node import index_limit, machine
from ctxmem.node.config import ConfigError, load_config
from ctxmem.node.host_checks import check_certificates, check_host
from ctxmem.text import printable
from ctxmem.types.findings import failed, ok, warning
from ctxmem.v1 import control_pb2 as pb
from ctxmem.v1.control_pb2 import Finding

HERE, CLUSTER = "this host", "cluster"
_COLOURS = {Finding.OK: "green", Finding.WARNING: "yellow", Finding.FAILED: "red"}
_MARGIN = 25


@click.command()
@node_option
@click.option(
    "--config",
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="Check this host against a node's settings. It then asks a node only if --node names one.",
)
@click.option(
    "--tenant-token-file",
    metavar="FILE",
    help="The token that sends blocks, where --token-file is the admin's.",
)
@click.option("--strict", is_flag=True, help="Fail on a warning too.")
@json_option
@click.pass_context
def doctor(
    context: click.Context,
    node: str,
    config: Path | None,
    tenant_token_file: str | None,
    strict: bool,
    as_json: bool,
) -> None:
    """Check this host and every node, and name the remedy for each problem.

    It looks at RDMA, memlock, huge pages, direct I/O, certificates and versions, sends a block
    through each transport and tier, and explains a namespace that never hits. Exits with status 1
    if a check fails.
    """
    named = context.get_parameter_source("node") != ParameterSource.DEFAULT
    sender = Credentials.of(read_tokens(tenant_token_file)[-1] if tenant_token_file else None)
    findings: list[Finding] = []

    def note(more: Iterable[Finding]) -> None:
        for finding in more:
            if not as_json:
                _show(finding, heading=not findings or findings[-1].node != finding.node)
            findings.append(finding)

    note(_about(HERE, _check_here(config)))
    has_rdma = any(one.check == "GID" for one in findings)
    if named or not config:
        note(_check_cluster(node, named, sender, has_rdma))
    if as_json:
        rows = [as_plain(one) | {"verdict": _verdict(one)} for one in findings]
        click.echo(json.dumps({"findings": rows}, indent=2))
    counts = Counter(finding.verdict for finding in findings)
    summary = f"{counts[Finding.FAILED]} failed, {counts[Finding.WARNING]} with a warning"
    if counts[Finding.FAILED] or (strict and counts[Finding.WARNING]):
        raise click.ClickException(f"of {len(findings)} checks, {summary}")
    if not as_json:
        click.echo(f"\nOf {len(findings)} checks, {summary}.")


def _check_here(file: Path | None) -> Iterator[Finding]:
    try:
        config = load_config(file) if file else None
        yield from check_host(config)
        if config:
            limits = index_limit.limits_of(config, machine.memory_limit())
            yield ok("index", index_limit.describe(config, limits.entries))
    except ConfigError as error:
        yield failed("settings", str(error), "correct it; docs/configuration.md lists the settings")
    for variable in ("CTXMEM_TLS_CERT", "CTXMEM_TLS_CA"):
        if name := os.environ.get(variable):
            yield check_certificates(Path(name))


def _check_cluster(
    addresses: str, named: bool, sender: Credentials, has_rdma: bool
) -> Iterator[Finding]:
    try:
        statuses, missed = cluster_status(addresses)
    except ctxmem.Error as error:
        remedy = "start a node or name one with --node; one with TLS needs --tls-ca and a token"
        yield from _about(CLUSTER, [(failed if named else warning)("node", str(error), remedy)])
        return
    nodes = {describe(status, host)["address"]: status for status, host in statuses}
    try:
        reply = call(addresses, "Diagnose", pb.DiagnoseRequest(), pb.DiagnoseResponse, WALK_SECONDS)
        own, unchecked = list(reply.findings), []
        missed += [one for one in reply.missed if one.node in nodes]
    except ctxmem.Error as error:
        own, unchecked = [], [_unchecked("nodes", error, "--token-file, the admin's")]
    for address, status in nodes.items():
        # A standalone node labels its findings with its listen address, which may differ from this
        # one.
        itself = [one for one in own if one.node == address or not status.info.name]
        sent = _send_blocks(address, status, sender, has_rdma)
        yield from _about(address, itertools.chain(itself, sent))
    away = "start it; if it is gone for good, run `ctxmem forget`"
    absent = [failed("node", f"{one.node} has not answered: {one.cause}", away) for one in missed]
    yield from _about(CLUSTER, [*unchecked, *absent, _check_versions(nodes.values())])
    yield from _about(CLUSTER, _check_hits(addresses))


def _send_blocks(
    address: str, status: pb.NodeStatus, sender: Credentials, has_rdma: bool
) -> Iterator[Finding]:
    try:
        round_trips.require_tenant(address, sender)
    except ctxmem.Error as error:
        yield _unchecked("movers", error, "--tenant-token-file")
    else:
        yield from round_trips.check_node(address, status, sender, has_rdma)


def _check_versions(statuses: Iterable[pb.NodeStatus]) -> Finding:
    versions = sorted({ctxmem.__version__, *(status.info.version for status in statuses)})
    if len(versions) == 1:
        return ok("versions", f"this host and every node run {versions[0]}")
    return warning("versions", f"{' and '.join(versions)} are in use", "finish the upgrade")


def _check_hits(addresses: str) -> Iterator[Finding]:
    request, reply = pb.ListNamespacesRequest(), pb.ListNamespacesResponse
    try:
        listed = call(addresses, "ListNamespaces", request, reply, WALK_SECONDS).namespaces
    except ctxmem.Error as error:
        yield _unchecked("hits", error, "--token-file, a tenant's or the admin's")
    else:
        yield from hits.explain(listed)


def _unchecked(check: str, error: ctxmem.Error, token: str) -> Finding:
    if isinstance(error, DeniedError):
        return warning(check, f"not checked: {error}", f"give {token}")
    return failed(check, str(error), "check the token, and that the node's gRPC port is open")


def _about(subject: str, findings: Iterable[Finding]) -> Iterator[Finding]:
    for finding in findings:
        finding.node = subject
        yield finding


def _verdict(finding: Finding) -> str:
    return str(Finding.Verdict.Name(finding.verdict)).lower()


def _show(finding: Finding, heading: bool) -> None:
    if heading:
        click.secho(printable(finding.node), bold=True)
    verdict = click.style(f"{_verdict(finding):8}", fg=_COLOURS[finding.verdict])
    texts = [finding.detail, *([f"Remedy: {finding.remedy}"] if finding.remedy else [])]
    columns = shutil.get_terminal_size().columns if sys.stdout.isatty() else 10_000
    width = max(30, columns - _MARGIN)
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    lines = [line for text in texts for line in wrapper.wrap(printable(text))]
    click.echo(f"  {verdict}{printable(finding.check):15}" + f"\n{'':{_MARGIN}}".join(lines))
