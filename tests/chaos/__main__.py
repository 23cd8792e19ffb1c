"""Plays rounds of faults: make test-chaos ARGS="--seed 7 --minutes 30 --faults 1000"

The seed fixes the faults, their targets and their lengths, and each client's choices. It does not
fix how the processes interleave.
"""

import argparse
import contextlib
import random
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from tests.chaos import volumes
from tests.chaos.cluster import Cluster
from tests.chaos.coverage import Coverage
from tests.chaos.crowd import Crowd
from tests.chaos.directory import Strangers
from tests.chaos.resources import Footprints, check_at_rest
from tests.chaos.schedule import CHANGE, CYCLE, rounds
from tests.chaos.witness import Witness
from tests.support import eventually

LEAST_RESTS = 3  # or there is nothing to compare for growth
SPARE_ROUNDS = 18  # for a run that is otherwise over to reach what it has not
# Seconds. Beyond a client's timeout, a lease and stall_timeout, and the object store's timeout.
LENGTHS, ODDS = (0.1, 0.8, 2.5, 6), (3, 6, 4, 1)


def play(chosen, rng, cluster, witness):
    """Returns whether a purge in the middle of the faults was answered."""
    length = rng.choices(LENGTHS, ODDS)[0]
    # A released node forgets a purge that has missed a node if it ends before it reaches etcd.
    changing = [target for fault, target in chosen if fault is CHANGE]
    purger = rng.choice([n for n in cluster.nodes if not n.released and n not in changing])
    told = (f"{fault.name} {getattr(target, 'name', '')}".strip() for fault, target in chosen)
    print(f"  {length} s: {', '.join(told)}", flush=True)

    def strike(fault, target, seed):
        own = random.Random(seed)
        time.sleep(own.uniform(0, 0.2))
        with witness.checking_dram(fault, target, own), fault.during(target, own):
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


def check_rest(rng, cluster, witness, strangers):
    strangers.check()
    witness.check_phantoms()
    witness.check_back_pressure(rng.choice(cluster.nodes))
    witness.check_rewrite(rng.choice([node for node in cluster.stores if not node.released]))
    witness.check_reclaim(rng.choice(cluster.stores))
    for node in cluster.nodes:
        witness.check_packed(node)
    for node in cluster.nodes:
        check_at_rest(cluster, node)
    for node in cluster.stores:
        volumes.check_sizes(node)


def run(options, cluster, crowds):
    rng, keys_rng = random.Random(options.seed), np.random.default_rng(options.seed)
    witness, strangers = Witness(cluster, keys_rng), Strangers(cluster, keys_rng)
    footprints, coverage = Footprints([cluster.nodes[0], crowds[0]]), Coverage(cluster)
    start, counts, faults, spare_rounds = time.monotonic(), cluster.counts, 0, SPARE_ROUNDS
    eventually(cluster.is_well)
    for number, chosen in enumerate(rounds(rng, cluster, crowds), 1):
        print(f"round {number} at {time.monotonic() - start:.0f} s,", end="")
        witness.store(f"doomed-{number}")
        if volumes.fill(cluster, keys_rng):
            counts["flushed chains found after a flood"] += witness.count_all_flushed()
        coverage.read_nodes()
        answered = play(chosen, rng, cluster, witness)
        counts.update(fault.name for fault, _ in chosen)
        faults += len(chosen)
        for crowd in crowds:
            crowd.check()
        eventually(cluster.is_well)
        witness.check(answered)
        if (CHANGE, cluster.changing) in chosen:
            found = witness.count_flushed(cluster.changing)
            counts["flushed chains found after a change of release"] += found
        if number % options.rest_every:
            continue
        for crowd in crowds:
            counts.update(crowd.rest())
        check_rest(rng, cluster, witness, strangers)
        # Their number follows the load, and each takes a third of a MiB under TLS.
        eventually(lambda: not any(c.has_spare_connections() for c in crowds if not c.released))
        footprints.measure()
        coverage.read_nodes()
        long_enough = time.monotonic() - start > 60 * options.minutes
        if long_enough and faults >= options.faults and number >= LEAST_RESTS * options.rest_every:
            if not coverage.missing() or spare_rounds <= 0:
                break
            spare_rounds -= options.rest_every
        for crowd in crowds:
            crowd.go()

    minutes = (time.monotonic() - start) / 60
    print(f"{faults:,} faults in {minutes:.1f} minutes")
    for name, count in sorted(counts.items()):
        print(f"{count:>16,} {name}")
    assert not coverage.missing(), f"the run has had none of these: {coverage.missing()}"
    footprints.check()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="an odd one turns TLS on")
    parser.add_argument("--minutes", type=float, default=0, help="run at least this long")
    parser.add_argument("--faults", type=int, default=0, help="and through this many")
    parser.add_argument("--rest-every", type=int, default=2, help="rounds between checks at rest")
    parser.add_argument("--leak", type=int, default=0, help="bytes a second, to see the run fail")
    options = parser.parse_args()
    if options.rest_every < 1 or options.rest_every % (CYCLE // 2) == 0:
        parser.error("with that --rest-every, no rest would fall beside a released node")
    directory = Path(tempfile.mkdtemp(prefix="ctxmem-chaos-"))
    print(f"Seed {options.seed}. A failure leaves the logs in {directory}", flush=True)
    with (
        Cluster(directory, options.seed % 2, options.leak) as cluster,
        contextlib.ExitStack() as stack,
    ):
        # The last crowd is of the released build. It reaches one node over shared memory, too.
        crowds, hosts = [], [*cluster.nodes[:2], cluster.pool, cluster.changing]
        for number, node in enumerate(hosts, 1):
            name, released = f"crowd{number}", number == len(hosts)
            crowds.append(Crowd(name, cluster, node.host.wrapper, options.seed, released).start())
            stack.callback(crowds[-1].kill)
        run(options, cluster, crowds)
    shutil.rmtree(directory)
    print("Every promise held.")


main()
