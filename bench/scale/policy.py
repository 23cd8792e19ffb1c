"""The policy's gain over LRU on one made-up workload, at a small and at a large size."""

from __future__ import annotations

import numpy as np

from ctxmem import _native
from ctxmem.workload.speed import Stats

TURNS, BLOCKS_A_TURN = 6, 2
SMALL, LARGE = 5_000, 1_000_000


def gain(conversations: int) -> float:
    """In points. All are live at once, and a third return ten times as fast as the rest."""
    random = np.random.default_rng(1)
    pace = np.where(random.random(conversations) < 1 / 3, 20, 200)
    gaps = random.lognormal(0, 0.3, (conversations, TURNS)) * pace[:, None]
    seconds = (random.uniform(0, 400, conversations)[:, None] + gaps.cumsum(1)).ravel()
    order = np.argsort(seconds)
    parents = np.arange(-1, conversations * TURNS * BLOCKS_A_TURN - 1, dtype=np.int32)
    parents[:: TURNS * BLOCKS_A_TURN] = -1
    requests = np.zeros((len(order), 6), np.int64)
    requests[:, 0] = seconds[order] * 1000
    requests[:, 1] = (order + 1) * BLOCKS_A_TURN - 1
    requests[:, 2] = -1
    asked = int(((order % TURNS + 1) * BLOCKS_A_TURN).sum())

    def hit_rate(policy: str) -> float:
        simulator = _native.Simulator(parents, policy, 2 * conversations, 0)
        outcomes = np.frombuffer(simulator.run(requests), np.int64).reshape(-1, 3)
        return 100 * int(outcomes[:, 0].sum()) / asked

    return hit_rate("adaptive") - hit_rate("lru")


def measure() -> Stats:
    small, large = gain(SMALL), gain(LARGE)
    return {"gain_small": small, "gain_large": large, "gain_lost": small - large}
