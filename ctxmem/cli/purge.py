"""`ctxmem purge`: erase blocks from every tier."""

import json

import click

from ctxmem.cli.options import json_option, node_option, one_selector, selector_options
from ctxmem.cli.output import as_plain
from ctxmem.cli.remote import WALK_SECONDS, call
from ctxmem.text import printable
from ctxmem.v1 import control_pb2 as pb

# Added to --wait, since the node may first wait for other purges or for a drive that hangs.
SLACK_SECONDS = 120
MAX_MATCHES = 5
# The node purges itself and then asks the others, and does both again if blocks are moving between
# nodes.
ROUNDS = 4


@click.command()
@node_option
@selector_options
@click.option(
    "--wait",
    metavar="SECONDS",
    type=click.IntRange(1, 3600),
    default=60,
    show_default=True,
    help="How long to wait for the bytes to be erased.",
)
@json_option
def purge(node: str, wait: int, as_json: bool, **chosen: str | None) -> None:
    """Hide blocks at once, and erase them from every tier of every node.

    Exits with status 1, and names the node or the tier, if one has not erased them.
    """
    selector, tenant = one_selector(chosen)
    request = pb.PurgeRequest(selector=selector, tenant=tenant, wait_seconds=wait)
    reply = call(node, "Purge", request, pb.PurgeResponse, ROUNDS * (wait + SLACK_SECONDS))
    report = {name: as_plain(getattr(reply, name)) for name in ("blocks", "failures", "missed")}
    click.echo(json.dumps(report, indent=2) if as_json else f"Purged {reply.blocks:,} blocks.")
    problems = [f"not erased yet on {'; '.join(reply.failures)}"] if reply.failures else []
    if (
        selector.model
        and not reply.blocks
        and (near := _near_matches(node, selector.model, tenant))
    ):
        problems.append(f"no model is named {selector.model}; did you mean {' or '.join(near)}?")
    if reply.missed:
        nodes = ", ".join(f"{one.node} ({one.cause})" for one in reply.missed)
        outlook = "each purges as it returns" if reply.recorded else "purge again when it is back"
        problems.append(f"missed {nodes}; {outlook}")
    if problems:
        raise click.ClickException(printable("; ".join(problems)))


def _near_matches(node: str, model: str, tenant: str) -> list[str]:
    """Returns stored models that `model` abbreviates, or that differ from it only in case.

    Another revision does not match, because repeating a purge finds nothing and must still succeed.
    """
    listed = call(
        node, "ListNamespaces", pb.ListNamespacesRequest(), pb.ListNamespacesResponse, WALK_SECONDS
    )
    stored = {
        one.identity.model for one in listed.namespaces if one.blocks and tenant in ("", one.tenant)
    }
    typed = model.casefold()

    def is_near(other: str) -> bool:
        name, _, revision = other.casefold().partition("@")
        wanted_name, _, wanted_revision = typed.partition("@")
        short_commit = len(revision) >= 32 and revision.startswith(wanted_revision)
        same_name = wanted_name in (name, name.rpartition("/")[2])
        return same_name and (wanted_revision in ("", revision) or short_commit)

    return sorted(filter(is_near, stored - {model}))[:MAX_MATCHES]
