"""`ctxmem serve --check`: what can be told of a node's settings without starting it."""

from ctxmem.node import machine
from ctxmem.node.access import token_problems
from ctxmem.node.certificates import Certificates, as_client, files_of
from ctxmem.node.config import Config, ConfigError
from ctxmem.sizes import format_size


def check(config: Config) -> list[str]:
    """Raises ConfigError for a file that cannot be used. Returns what only this machine lacks.

    The check is often made in CI, which has neither the node's secrets nor its memory.
    """
    secrets = [*config.tenants.values(), config.admin, config.monitor, config.peers]
    tokens = [secret.token_file for secret in secrets if secret and secret.token_file]
    missing = [file for file in dict.fromkeys(tokens + files_of(config)) if not file.exists()]
    for problem in token_problems(config):
        if not any(str(file) in problem for file in missing):
            raise ConfigError(problem)
    if set(missing).isdisjoint(files_of(config)):
        if config.tls:
            Certificates(config.tls)
        if config.etcd_tls:
            as_client(config.etcd_tls, "etcd_tls")
    lacks = [f"{file} is not on this machine, so it was not checked" for file in missing]
    if config.dram >= machine.memory_limit():
        lacks.append(f"dram: {format_size(config.dram)} would not fit on this machine")
    return lacks
