"""Plays rounds of faults: make test-chaos ARGS="--seed 7 --minutes 30 --faults 1000"

The seed fixes the faults, their targets and their lengths, and each client's choices. It does not
fix how the processes interleave.
"""

import argparse
import collections
import contextlib
import itertools
import random
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from tests.chaos.cluster import Cluster
from tests.chaos.crowd import Crowd
from tests.chaos.faults import FAULTS
from tests.chaos.resources import Footprints, check_at_rest
from tests.chaos.witness import Witness
from tests.support import eventually

FAULTS_A_ROUND, ROUNDS_A_REST = 5, 2
LEAST_RESTS = 3  # or there is nothing to compare for growth
# Seconds. Beyond a client's timeout, a lease and stall_timeout, and the object store's timeout.
LENGTHS, ODDS = (0.1, 0.8, 2.5, 6), (3, 6, 4, 1)


def rounds(rng, targets):
    """Each is a list of (fault, target). Every fault comes once before any comes again.

    The first node and the first crowd never end, so that a leak in them can show.
    """
    deck = []
    while True:
        chosen, deck = [], deck or rng.sample(FAULTS, len(FAULTS))
        for fault in deck.copy():
            taken = [target for _, target in chosen]
            free = [t for t in targets[fault.strikes][fault.ends_process :] if t not in taken]
            if free and len(chosen) < FAULTS_A_ROUND:
                chosen.append((fault, rng.choice(free)))
                deck.remove(fault)
        yield chosen


def play(chosen, rng, cluster, witness):
    """Returns whether a purge in the middle of the faults was answered."""
    length, purger = rng.choices(LENGTHS, ODDS)[0], rng.choice(cluster.nodes)
    told = (f"{fault.name} {getattr(target, 'name', '')}".strip() for fault, target in chosen)
    print(f"  {length} s: {', '.join(told)}", flush=True)

    def strike(fault, target, seed):
        own = random.Random(seed)
        time.sleep(own.uniform(0, 0.2))
        with witness.checking_dram(fault, target), fault.during(target, own):
            time.sleep(length)

    with ThreadPoolExecutor(len(chosen)) as pool:
        strikes = [pool.submit(strike, *one, rng.random()) for one in chosen]
        time.sleep(rng.uniform(0, 0.2))
        answered = witness.purge(purger)
        for one in strikes:
            one.result()
    for fault, target in chosen:
        for node in cluster.stores:
            if fault.may_lose_blocks and target in (node, cluster.bucket):
                witness.excuse(node)
    return answered


def run(options, cluster, crowds):
    rng, counts = random.Random(options.seed), collections.Counter()
    witness = Witness(cluster, np.random.default_rng(options.seed))
    footprints = Footprints([cluster.nodes[0], crowds[0]])
    targets = {
        "node": cluster.nodes,
        "store": cluster.stores,
        "dram file": [node for node in cluster.nodes if node.dram_file],
        "crowd": crowds,
        "bucket": [cluster.bucket],
        "etcd": [cluster.etcd],
    }
    start, faults = time.monotonic(), collections.Counter()
    eventually(cluster.is_well)
    for number, chosen in zip(itertools.count(1), rounds(rng, targets)):
        print(f"round {number} at {time.monotonic() - start:.0f} s,", end="")
        witness.store(f"doomed-{number}")
        answered = play(chosen, rng, cluster, witness)
        faults.update(fault.name for fault, _ in chosen)
        for crowd in crowds:
            crowd.check()
        eventually(cluster.is_well)
        witness.check(answered)
        if number % ROUNDS_A_REST:
            continue
        for crowd in crowds:
            counts.update(crowd.rest())
        witness.check_phantoms()
        witness.check_back_pressure(rng.choice(cluster.nodes))
        for node in cluster.nodes:
            check_at_rest(cluster, node)
        footprints.measure()
        long_enough = time.monotonic() - start > 60 * options.minutes
        if (
            long_enough
            and faults.total() >= options.faults
            and number >= LEAST_RESTS * ROUNDS_A_REST
        ):
            break
        for crowd in crowds:
            crowd.go()

    minutes = (time.monotonic() - start) / 60
    print(f"{faults.total():,} faults in {minutes:.1f} minutes")
    for name, count in sorted((faults | counts | witness.counts).items()):
        print(f"{count:>16,} {name}")
    assert counts["blocks read"] and witness.counts["flushed chains found"], "nothing was checked"
    assert witness.counts["unflushed chains found in DRAM"], "no DRAM file was checked"
    footprints.check()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="an odd one turns TLS on")
    parser.add_argument("--minutes", type=float, default=0, help="run at least this long")
    parser.add_argument("--faults", type=int, default=len(FAULTS), help="and through this many")
    parser.add_argument("--leak", type=int, default=0, help="bytes a second, to see the run fail")
    options = parser.parse_args()
    directory = Path(tempfile.mkdtemp(prefix="ctxmem-chaos-"))
    print(f"Seed {options.seed}. A failure leaves the logs in {directory}", flush=True)
    with (
        Cluster(directory, options.seed % 2, options.leak) as cluster,
        contextlib.ExitStack() as stack,
    ):
        crowds = []
        for number, wrapper in enumerate(
            [*(node.host.wrapper for node in cluster.nodes[:2]), cluster.pool.host.wrapper, []], 1
        ):
            crowds.append(Crowd(f"crowd{number}", cluster, wrapper, options.seed).start())
            stack.callback(crowds[-1].kill)
        run(options, cluster, crowds)
    shutil.rmtree(directory)
    print("Every promise held.")


main()
