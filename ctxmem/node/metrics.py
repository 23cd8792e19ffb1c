"""A node's figures as Prometheus metrics."""

import itertools
from collections.abc import Iterator, Mapping

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

import ctxmem
from ctxmem import _native
from ctxmem.node.access import Caller
from ctxmem.node.metric_descriptions import PART_LABELS, description_of
from ctxmem.node.status import Stats


class Metrics(Collector):
    """Covers only the figures that the caller may see."""

    def __init__(self, stats: Stats, caller: Caller) -> None:
        self._stats, self._caller = stats, caller

    def collect(self) -> Iterator[Metric]:
        yield from _families("ctxmem_", [], {(): self._stats.of_node(self._caller)})
        tenants = self._stats.of_tenants(self._caller)
        yield from _families("ctxmem_tenant_", ["tenant"], {(t,): c for t, c in tenants.items()})
        if not self._caller.scope:
            yield _durations(self._stats.latencies())
            yield InfoMetricFamily("ctxmem_build", "The release.", {"version": ctxmem.__version__})


def _families(
    prefix: str, labels: list[str], owners: Mapping[tuple[str, ...], Mapping[str, float]]
) -> Iterator[Metric]:
    """Leaves out a total whose parts have labels, or a sum would count it twice."""
    families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
    for owner, figures in owners.items():
        for figure in sorted(figures.keys() - PART_LABELS.keys()):
            name, *part = figure.split(".")
            if name not in families:
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                names = [*labels, PART_LABELS[name]] if part else labels
                families[name] = kind(prefix + name, description_of(name), labels=names)
            families[name].add_metric([*owner, *part], figures[figure])
    return iter(families.values())


def _durations(latencies: Mapping[str, tuple[list[int], float]]) -> Metric:
    family = HistogramMetricFamily(
        "ctxmem_request_duration_seconds",
        "How long the node took over a request, its payload included.",
        labels=["call"],
    )
    for call, (counts, seconds) in latencies.items():
        ends = [round(_native.FIRST_LATENCY_BOUND * 2**i, 9) for i in range(len(counts) - 1)]
        bounds = [*map(floatToGoString, ends), "+Inf"]
        buckets = list(zip(bounds, itertools.accumulate(counts), strict=True))
        family.add_metric([call], buckets, seconds)
    return family
