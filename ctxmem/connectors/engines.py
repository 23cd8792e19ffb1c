"""What every connector does about its engine: using its log, and naming an unknown release."""

import contextlib
import importlib
import logging
from collections.abc import Iterable, Iterator
from importlib import metadata
from typing import Any

import ctxmem

TESTED = {"vllm": "0.31.0 and 0.33.0", "sglang": "0.5.23", "lmcache": "0.5.6 and 0.5.7"}

log = logging.getLogger("ctxmem")


@contextlib.contextmanager
def interface_of(engine: str) -> Iterator[None]:
    """Turns a missing module, attribute or argument into one sentence.

    It is for a connector's imports and start-up, which touch most of what it needs of the engine.
    """
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        try:
            release = metadata.version(engine)
        except metadata.PackageNotFoundError:
            raise error from None
        raise ctxmem.UsageError(
            f"ctxmem is tested with {engine} {TESTED[engine]}, "
            f"and does not know the interface of {release} ({error})"
        ) from error


def load_connector(engine: str, module: str, name: str) -> Any:
    with interface_of(engine):
        connector = getattr(importlib.import_module(module), name)
        if missing := sorted(getattr(connector, "__abstractmethods__", ())):
            raise TypeError(f"it wants the method {missing[0]}")
    return connector


def log_through(engine_logger: logging.Logger) -> None:
    """Gives our lines the engine's handlers, format and level."""
    log.parent = engine_logger
    log.setLevel(log.level)  # this clears the levels that loggers have cached


def log_start(client: ctxmem.Client, namespaces: Iterable[ctxmem.Namespace]) -> None:
    """Logs all that an operator needs in order to compare two engines."""
    first, *others = (namespace._identity for namespace in namespaces)
    log.info(
        "ctxmem: nodes %s, transport %s; model %s, %s, blocks of %d tokens, layout %s; "
        "%d namespaces",
        ",".join(client.nodes) or "none yet",
        client.transport or "none yet",
        first.model,
        first.dtype,
        first.block_tokens,
        first.layout,
        1 + len(others),
    )
