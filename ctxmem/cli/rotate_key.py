"""`ctxmem rotate-key`: make a new master key the current one."""

from pathlib import Path

import click


@click.command()
@click.argument("key_file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def rotate_key(key_file: Path) -> None:
    """Add a new master key to KEY_FILE (a node's key_file, or master.key in its state directory).

    A running node notices within seconds, and rewrites its segments under the new key.
    """
    from ctxmem.tiers.disk import OwnerPreservingDisk
    from ctxmem.tiers.keyring import add_key

    add_key(key_file, OwnerPreservingDisk())
    click.echo(
        "Added a key. The lines before the last can be deleted once `ctxmem status` shows "
        "neither segments under an old key (old_key_segments) nor a failing volume."
    )
