"""`ctxmem rotate-key`: make a new master key the current one."""

from pathlib import Path

import click


@click.command()
@click.argument("key_file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def rotate_key(key_file: Path) -> None:
    """Add a new master key to KEY_FILE (by default master.key in a node's state directory).

    A running node notices within seconds, and rewrites its segments under the new key.
    """
    from ctxmem.tiers.disk import Disk
    from ctxmem.tiers.keyring import add_key

    add_key(key_file.resolve(), Disk())
    click.echo("Added a key. Once old_key_segments is 0, the lines before the last can be deleted.")
