"""`python -m bench.directory`: what a turn costs as a cluster grows, and what a router can ask."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import click
import grpc
import numpy as np

import ctxmem
from bench import command, markdown, system
from bench.stores.node import Node, start_node
from ctxmem import _native
from ctxmem.cluster.remote import Remote
from ctxmem.credentials import Credentials
from ctxmem.v1 import control_pb2 as pb
from ctxmem.workload.speed import MIB, MeasurementError, Meter
from ctxmem.workload.traces import files, schedule
from tests.support.conversations import converse, joined, new_keys
from tests.support.routed import local_share

NODES, KEYS, ROOT_KEYS, BLOCK = 32, 2000, 200, 256
HELD, STEP, TURNS, CONVERSATIONS = 500, 8, 4, 150
CALLS = 1500
TRACE_BLOCKS = 32_000


def _cache(client: ctxmem.Client, model: str) -> ctxmem.Namespace:
    return client.namespace(model, "uint8", 64, BLOCK)


def _connect(nodes: Sequence[Node]) -> ctxmem.Client:
    return ctxmem.connect(joined(nodes), "tcp")


def _turn_cpu_us(nodes: Sequence[Node], model: str) -> float:
    """Of all nodes together. Each round's client has seen none of the conversations."""
    root, data = new_keys(20), np.ones((HELD + STEP * TURNS) * BLOCK, np.uint8)
    chains = [np.concatenate([root, new_keys(HELD + STEP * TURNS)]) for _ in range(CONVERSATIONS)]
    ours, all_of = Meter(), Meter([system.cpu_clock(node.process) for node in nodes])
    for end in range(HELD, HELD + STEP * TURNS + 1, STEP):
        with _connect(nodes) as client, contextlib.ExitStack() as meters:
            cache = _cache(client, model)
            for meter in (all_of, ours) if end > HELD else ():
                meters.enter_context(meter)
            for keys in chains:
                held = cache.lookup(keys[:end])
                got = cache.get(keys[:held], data).ok.sum()
                if got != end - STEP and end > HELD:
                    raise MeasurementError(f"a turn got {got} of {end - STEP} blocks")
                cache.put(keys[held:end], data, parent=keys[held - 1] if held else None)
    return (all_of.cpu - ours.cpu) / (TURNS * CONVERSATIONS) * 1e6


def _median_us(call: Callable[[int], int], expected: int) -> float:
    durations = []
    for number in range(CALLS):
        began = time.perf_counter()
        found = call(number)
        durations.append(time.perf_counter() - began)
        if found != expected:
            raise MeasurementError(f"a call found {found} of {expected}")
    return statistics.median(durations) * 1e6


def _calls_per_cpu_second(nodes: Sequence[Node], call: Callable[[int], int]) -> float:
    """The CPU time is that of the caller and of every node together."""
    with Meter([system.cpu_clock(node.process) for node in nodes]) as meter:
        _median_us(call, 64 * KEYS)
    return CALLS / meter.cpu


def _lookups(nodes: Sequence[Node], model: str) -> dict[str, float]:
    with _connect(nodes) as client:
        cache, size = _cache(client, model), len(nodes)
        chains = converse(cache, 16, ROOT_KEYS, 1, KEYS - ROOT_KEYS, seed=None)
        figures = {
            f"lookup_us_{size}": _median_us(lambda n: cache.lookup(chains[n % 16]), KEYS),
            f"find_prefix_{size}": _calls_per_cpu_second(
                nodes, lambda n: client.find_prefix(model, keys=chains[n % 16]).tokens
            ),
        }
    if size == 1:
        requests = [pb.FindPrefixRequest(model=model, keys=chain.tobytes()) for chain in chains]
        with Remote(nodes[0].address, Credentials()).open_channel() as channel:
            stub: grpc.UnaryUnaryMultiCallable[pb.FindPrefixRequest, pb.FindPrefixResponse] = (
                channel.unary_unary(
                    "/ctxmem.v1.Control/FindPrefix",
                    pb.FindPrefixRequest.SerializeToString,
                    pb.FindPrefixResponse.FromString,
                )
            )
            with Meter() as caller:
                both = _calls_per_cpu_second(nodes, lambda n: stub(requests[n % 16]).tokens)
            figures |= {"grpc": both, "grpc_node": CALLS / (CALLS / both - caller.cpu)}
    return figures


def _run(nodes: Sequence[Node], number: int) -> dict[str, float]:
    figures = {f"turn_{n}": _turn_cpu_us(nodes[-n:], f"turns-{n}-{number}") for n in (3, 24)}
    for size in (1, NODES):
        figures |= _lookups(nodes[:size], f"lookups-{size}-{number}")
    return figures


def _measured(runs: int) -> str:
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(start_node(96 * MIB)) for _ in range(NODES)]
        samples = [_run(nodes, number) for number in range(runs)]
        routed, in_turn = (
            local_share(nodes[1:5], *flags, conversations=41, seed=len(flags))
            for flags in ([], ["--round-robin"])
        )
    m = {name: statistics.median(sample[name] for sample in samples) for name in samples[0]}

    def pair(what: str, few: float, many: float, target: str) -> list[str]:
        return [what, f"{few:.0f} and {many:.0f} µs, {many / few:.2f}x", target]

    rows = [
        pair("The nodes' CPU for a turn, on 3 and 24", m["turn_3"], m["turn_24"], "1.5x"),
        pair("A lookup, on 1 and 32", m["lookup_us_1"], m[f"lookup_us_{NODES}"], "2x"),
        ["find_prefix on 32, calls a CPU second", f"{m[f'find_prefix_{NODES}']:,.0f}", "2,000"],
        ["FindPrefix by gRPC on 1, calls a CPU second", f"{m['grpc']:,.0f}", "2,000"],
        ["The same, without the caller's CPU", f"{m['grpc_node']:,.0f}", "2,000"],
        ["Hits on the engine's own node, of 4", f"{routed:.0%}, round robin {in_turn:.0%}", ""],
    ]
    return markdown.table(["", "Measured", "Target"], rows)


def _simulated(folder: Path) -> str:
    read = files.read_trace(files.trace_files([folder]), None, lambda _: None)
    trace, rows = schedule.schedule(read, lanes=64, max_gap=300), []
    for nodes, each in ((1, TRACE_BLOCKS), (4, TRACE_BLOCKS // 4), (256, TRACE_BLOCKS // 2)):
        played = _native.simulate_cluster(
            trace.parent,
            trace.time_ms,
            trace.leaf.astype(np.int32),
            nodes,
            each,
            trace.block_tokens,
        )
        hits, stored, reached = np.frombuffer(played, np.int64).reshape(-1, 3).T
        returning = reached[2 * hits > trace.blocks]
        shares = trace.share(hits), trace.share(stored), (returning <= 3).mean()
        rows.append([f"{nodes} of {each:,} blocks", *(f"{share:.2%}" for share in shares)])
    return markdown.table(["Nodes", "Hits", "Asking all", "Returning turns on 3 or fewer"], rows)


@click.command()
@command.runs_option
@click.option(
    "--trace",
    type=click.Path(exists=True, path_type=Path),
    help="Also play this trace through simulated clusters.",
)
def main(runs: int, trace: Path | None) -> None:
    """Measure the directory on 32 nodes. Run it on an idle machine with 6 GiB free."""
    click.echo(_measured(runs))
    if trace:
        click.echo(f"\n{_simulated(trace)}")


if __name__ == "__main__":
    main()
