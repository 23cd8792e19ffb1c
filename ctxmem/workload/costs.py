"""What a cache costs in a month, and what the prefill that it saves would have cost."""

from dataclasses import dataclass

from ctxmem.workload.tables import Table, number

GB, HOUR = 1e9, 3600
DAY, MONTH = 24 * HOUR, 730 * HOUR


@dataclass(frozen=True)
class MonthlyCost:
    """A field is None if a price that it needs is missing."""

    dram: float | None
    flash: float | None
    prefill_saved: float | None
    net_saving: float | None


@dataclass(frozen=True)
class Prices:
    dram_price: float | None  # per GB-month
    flash_price: float | None
    engine_price: float | None  # per hour, for an engine that does prefill_tokens_per_s
    prefill_tokens_per_s: float
    engines: int | None  # that there are, if the user has said

    @property
    def any_known(self) -> bool:
        return not self.dram_price is self.flash_price is self.engine_price is None

    def engines_freed(self, hit_tokens_per_s: float, computed_tokens_per_s: float) -> float:
        """A fleet cannot save more than it has beyond what it still needs."""
        freed = hit_tokens_per_s / self.prefill_tokens_per_s
        if self.engines is None:
            return freed
        spare = self.engines - computed_tokens_per_s / self.prefill_tokens_per_s
        return max(0.0, min(freed, spare))

    def monthly_cost(
        self, dram_bytes: float, flash_bytes: float, engines_freed: float
    ) -> MonthlyCost:
        def cost(amount: float, price: float | None) -> float | None:
            return None if price is None and amount else amount * (price or 0)

        dram = cost(dram_bytes / GB, self.dram_price)
        flash = cost(flash_bytes / GB, self.flash_price)
        saved = cost(engines_freed * MONTH / HOUR, self.engine_price)
        net = None if dram is None or flash is None or saved is None else saved - dram - flash
        return MonthlyCost(dram, flash, saved, net)


def describe_net(cost: MonthlyCost | None) -> str:
    """Returns a clause to end a conclusion with, or nothing if the net saving is not known."""
    if cost is None or (net := cost.net_saving) is None:
        return ""
    return f", a net {'saving' if net >= 0 else 'loss'} of {abs(net):,.0f} a month"


def cost_table(cost: MonthlyCost, prices: Prices, engines_freed: float) -> Table:
    amounts = {
        "DRAM": cost.dram,
        "Flash": cost.flash,
        "Prefill saved": cost.prefill_saved,
        "Net saving": cost.net_saving,
    }
    rows = [[name, "no price" if x is None else f"{x:,.2f}"] for name, x in amounts.items()]
    note = (
        f"The hits free the time of {number(engines_freed)} engines that each prefill "
        f"{number(prices.prefill_tokens_per_s)} tokens/s"
    )
    note += f", out of the {prices.engines:,} simulated." if prices.engines else "."
    note += " Servers, links and power are not priced."
    return Table(["A month, at your prices", "Amount"], rows, note)
