"""Runs the proxy and its trace writer."""

import asyncio
import json
import logging
import signal
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ctxmem.errors import Error
from ctxmem.workload.capture.exchange import Exchange
from ctxmem.workload.capture.proxy import Proxy

MAX_BACKLOG_BYTES = 256 << 20

log = logging.getLogger(__name__)


async def record(
    upstream: str,
    listen: tuple[str, int],
    folder: Path,
    block_tokens: int,
    estimate: bool,
    ready: Callable[[int], None],
) -> dict[str, Any]:
    """Records until SIGINT or SIGTERM. Returns counts of requests, sessions and omissions."""
    writer = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "ctxmem.workload.capture.trace_writer"),
        *(folder, str(block_tokens), "" if estimate else upstream),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        start_new_session=True,  # so that Ctrl-C does not kill it before its backlog is written
    )
    pipe, left_out = writer.stdin, Counter[str]()
    assert pipe and writer.stdout

    def skip(cause: str) -> None:
        if not left_out[cause]:
            log.warning("a request is left out, since %s", cause)
        left_out[cause] += 1

    def enqueue(exchange: Exchange) -> None:
        if pipe.is_closing() or pipe.transport.get_write_buffer_size() > MAX_BACKLOG_BYTES:
            skip("the trace writer has ended" if pipe.is_closing() else "tokenizing is far behind")
        else:
            pipe.write(exchange.encode())

    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    try:
        async with Proxy(upstream, enqueue, skip).serving(*listen) as port:
            ready(port)
            await stopping.wait()
            log.info("finishing the requests under way; another Ctrl-C gives up those not written")
            asyncio.get_running_loop().add_signal_handler(signal.SIGINT, pipe.transport.abort)
    finally:
        pipe.close()
        report = await writer.stdout.read()
    if await writer.wait():
        raise Error(f"the process that writes the trace has died; {folder} has what came before")
    counts: dict[str, Any] = json.loads(report)
    counts["left_out"] |= left_out
    return counts
