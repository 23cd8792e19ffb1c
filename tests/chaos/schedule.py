"""Which faults strike what in each round."""

import itertools

from tests.chaos.faults import FAULTS

FAULTS_A_ROUND = 5
(CHANGE,) = (fault for fault in FAULTS if fault.strikes == "changing")
# A released node switches the directory off. So one node runs the release for two rounds, is
# upgraded in the third, and goes back in the first round of the next cycle.
CYCLE, UPGRADE = 6, 2


def rounds(rng, cluster, crowds):
    """Each is a list of (fault, target). The faults come from a shuffled deck, so all are frequent.

    The first node and the first crowd never end, so that a leak in them can show.
    """
    deck, dealt = [], [fault for fault in FAULTS if fault is not CHANGE]
    for number in itertools.count():
        if len(deck) < FAULTS_A_ROUND:
            deck += [fault for fault in rng.sample(dealt, len(dealt)) if fault not in deck]
        changes = number > 0 and number % CYCLE in (0, UPGRADE)
        chosen = [(CHANGE, cluster.changing)] if changes else []
        targets = _targets(cluster, crowds, mixed=number % CYCLE < UPGRADE)
        for fault in deck.copy():
            taken = [target for _, target in chosen]
            free = [t for t in targets[fault.strikes][fault.ends_process :] if t not in taken]
            if free and len(chosen) < FAULTS_A_ROUND:
                chosen.append((fault, rng.choice(free)))
                deck.remove(fault)
        yield chosen


def _targets(cluster, crowds, mixed):
    return {
        "node": cluster.nodes,
        "current node": [node for node in cluster.nodes if not node.released],
        "store": cluster.stores,
        "dram file": [node for node in cluster.nodes if node.dram_file],
        "crowd": crowds,
        "bucket": [cluster.bucket],
        "etcd": [cluster.etcd],
        "etcd of current nodes": [] if mixed else [cluster.etcd],
    }
