"""`ctxmem completion`: a shell's script for completing commands and flags."""

import click
from click.shell_completion import shell_complete


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the completion script of a shell.

    \b
    bash:  eval "$(ctxmem completion bash)"
    zsh:   eval "$(ctxmem completion zsh)"
    fish:  ctxmem completion fish | source
    """
    shell_complete(context.find_root().command, {}, "ctxmem", "_CTXMEM_COMPLETE", f"{shell}_source")
