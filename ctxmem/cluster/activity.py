"""What a cluster did between two readings of its status."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

_TRAFFIC = {
    "get_bytes_per_s": "get_bytes_total",
    "put_bytes_per_s": "put_bytes_total",
    "saved_tokens_per_s": "saved_tokens_total",
}


def activity(before: Mapping[str, Any], after: Mapping[str, Any], seconds: float) -> dict[str, Any]:
    """Both readings are as `ctxmem status --json` prints them."""
    earlier = {node["address"]: node["counters"] for node in before["nodes"]}
    nodes, total = [], Counter[str]()
    for node in after["nodes"]:
        # A new node's totals may cover a long time, so its growth counts as zero.
        growth = _growth(earlier.get(node["address"], node["counters"]), node["counters"])
        total.update(growth)
        shown = {"address": node["address"], "state": _state(node), "tiers": node["tiers"]}
        nodes.append(shown | _rates(growth, seconds))
    ever = sum((Counter(_growth({}, node["counters"])) for node in after["nodes"]), Counter[str]())
    return {
        "seconds": seconds,
        **_rates(total, seconds),
        "hit_rate_since_start": _rates(ever, seconds)["hit_rate"],
        "nodes": nodes,
        "missed": after["missed"],
    }


def _growth(before: Mapping[str, int], after: Mapping[str, int]) -> dict[str, int]:
    totals = {name: value for name, value in after.items() if "_total" in name}
    restarted = any(value < before.get(name, 0) for name, value in totals.items())
    return totals if restarted else {n: value - before.get(n, 0) for n, value in totals.items()}


def _rates(growth: Mapping[str, int], seconds: float) -> dict[str, Any]:
    def parts(whole: str) -> dict[str, int]:
        prefix = f"{whole}."
        return {n.removeprefix(prefix): v for n, v in growth.items() if n.startswith(prefix) and v}

    asked = growth.get("lookup_blocks_total", 0)
    return {
        "asked_blocks": asked,
        "hit_rate": growth["lookup_hit_blocks_total"] / asked if asked else None,
        "hits": parts("lookup_hit_blocks_total"),
        "misses": parts("lookup_missed_blocks_total"),
        **{rate: growth.get(counter, 0) / seconds for rate, counter in _TRAFFIC.items()},
    }


def _state(node: Mapping[str, Any]) -> str:
    failing = [n for n, value in node["counters"].items() if n.endswith("_failing") and value]
    return f"{failing[0].partition('_')[0]} failing" if failing else str(node["state"])
