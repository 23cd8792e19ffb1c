"""Options that several commands share."""

import click

from ctxmem.addresses import DEFAULT_ADDRESS

node_option = click.option(
    "--node",
    metavar="HOST:PORT",
    default=DEFAULT_ADDRESS,
    show_default=True,
    help="The node's address, or several with commas between.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
