"""The node's figures, as far as a caller may see them."""

from collections.abc import Callable, Mapping

from ctxmem import _native
from ctxmem.node.access import Caller
from ctxmem.types.identity import DEFAULT_TENANT, tenant_suffix
from ctxmem.v1 import control_pb2 as pb

TIERS = ("dram", "flash", "object")


class Stats:
    def __init__(
        self,
        store: _native.Store,
        server: _native.Server,
        counters: Callable[[], Mapping[str, int]],
        dwpd: Callable[[], float],
        has_tenants: bool,
    ) -> None:
        self._store, self._counters, self._dwpd = store, counters, dwpd
        self._has_tenants, self.latencies = has_tenants, server.latencies

    def of_node(self, caller: Caller) -> dict[str, float]:
        if caller.scope:
            return {}
        figures: dict[str, float] = {**self._counters(), "flash_dwpd": self._dwpd()}
        for tier in TIERS:
            if stored := figures.get(f"{tier}_stored_bytes"):
                figures[f"{tier}_compression_ratio"] = figures[f"{tier}_bytes"] / stored
        return figures

    def of_tenants(self, caller: Caller) -> dict[str, dict[str, int]]:
        accounts = self._store.tenant_counters() if self._has_tenants else {}
        # The store always has an account for the default tenant.
        named = {
            name or DEFAULT_TENANT: c for name, c in accounts.items() if name or any(c.values())
        }
        if caller.scope:
            return {caller.scope: named.get(caller.scope, accounts[""])}
        return named

    def status(self, caller: Caller) -> pb.NodeStatus:
        tenants, counters = self.of_tenants(caller), self._counters()
        status = pb.NodeStatus(tenants={n: pb.Counters(values=c) for n, c in tenants.items()})
        if caller.scope:
            status.counters.update(tenants[caller.scope])
            capacities = {n: v for n, v in counters.items() if n.endswith("_capacity_bytes")}
            counters = capacities | self._store.tier_usage(tenant_suffix(caller.scope))
        else:
            status.counters.update(counters)
            status.flash_dwpd = self._dwpd()
        for tier in TIERS:
            size = counters.get(f"{tier}_bytes", 0)
            usage = pb.TierUsage(
                blocks=counters.get(f"{tier}_blocks", 0),
                bytes=size,
                stored_bytes=counters.get(f"{tier}_stored_bytes", size),
                capacity_bytes=counters.get(f"{tier}_capacity_bytes", 0),
            )
            status.tiers[tier].CopyFrom(usage)
        return status
