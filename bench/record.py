"""What `ctxmem record` adds to the first token of a long prompt. See docs/performance.md."""

from __future__ import annotations

import http.client
import json
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

import click

from tests.workload.endpoint import Endpoint, Recorder

WORDS = 100_000  # each is one token of the stand-in endpoint
PAUSE_SECONDS = 0.1  # lets the recorder finish tokenizing the previous request


def first_token_ms(connection: http.client.HTTPConnection, body: bytes) -> float:
    time.sleep(PAUSE_SECONDS)
    began = time.perf_counter()
    connection.request("POST", "/v1/chat/completions", body)
    response = connection.getresponse()
    response.readline()
    elapsed = time.perf_counter() - began
    response.read()
    return 1000 * elapsed


@click.command()
@click.option(
    "--pairs", type=click.IntRange(2), default=300, show_default=True, help="Of requests."
)
def main(pairs: int) -> None:
    """Ask a stand-in endpoint directly and through the recorder, in turns."""
    text = " ".join(f"{number % 4096:03x}" for number in range(WORDS))
    body = json.dumps({"messages": [{"role": "user", "content": text}], "stream": True}).encode()
    with closing(Endpoint()) as endpoint, tempfile.TemporaryDirectory() as folder:
        recorder = Recorder(Path(folder), endpoint.url)
        try:
            urls = endpoint.url, recorder.url
            direct, proxied = (http.client.HTTPConnection(u.removeprefix("http://")) for u in urls)
            times: list[list[float]] = [[], []]
            for _ in range(pairs):
                for each, connection in zip(times, (direct, proxied), strict=True):
                    endpoint.prompts.clear()
                    each.append(first_token_ms(connection, body))
        finally:
            counts = recorder.stop()
    click.echo(f"{WORDS:,} tokens in {len(body):,} bytes; {counts['requests']} of {pairs} recorded")
    for percent in (50, 90, 99):
        alone, through = (statistics.quantiles(each, n=100)[percent - 1] for each in times)
        click.echo(
            f"p{percent}: {alone:.1f} ms directly and {through:.1f} through the recorder, "
            f"{through - alone:.1f} more (target 5)"
        )


if __name__ == "__main__":
    main()
