"""Random calls and restarts, against a dictionary. The tiers have room for everything."""

import random
import shutil

import numpy as np
import pytest

from tests.support import contents, new_keys
from tests.tiers.disks import WatchedDisk
from tests.tiers.support import namespace

SPACES = {"a@1": ("uint8", 32768), "b@1": ("bfloat16", 100_000), "c@1": ("fp8", 300)}
SESSIONS = [f"session {number}" for number in range(12)]


class Model:
    def __init__(self, rig, seed):
        self.rig, self.rng, self.disk = rig, random.Random(seed), WatchedDisk()
        self.numbers = np.random.default_rng(seed)
        # The models share keys, and a key that is put again after a purge has other bytes.
        self.chains = [new_keys(self.rng.randint(1, 40), self.numbers) for _ in range(40)]
        self.stored = {}  # by model and chain: the session, the sizes, the seeds of the bytes
        self.most_handed_down = 0

    def pick(self):
        return self.rng.choice(list(SPACES)), self.rng.randrange(len(self.chains))

    def cache(self, model):
        dtype, size = SPACES[model]
        return namespace(self.rig.client, size, dtype, model)

    def blocks(self, model, seeds):
        blocks = contents(seeds, SPACES[model][1])
        blocks[::2, 1::2] = 0x3F  # every other block compresses
        return blocks

    def put(self):
        model, chain = self.pick()
        keys, size = self.chains[chain], SPACES[model][1]
        sizes = self.numbers.choice([size, size, size, size // 3], len(keys))
        new = self.rng.choice(SESSIONS), sizes, new_keys(len(keys), self.numbers)
        session, _, _ = self.stored.setdefault((model, chain), new)  # the first put wins
        data = self.blocks(model, new[2]).ravel()
        assert self.cache(model).put(keys, data, sizes=sizes, session=session).ok.all()

    def get(self, which=None):
        model, chain = which or self.pick()
        keys, cache = self.chains[chain], self.cache(model)
        known = self.stored.get((model, chain))
        assert cache.lookup(keys) == (len(keys) if known else 0)
        back = np.empty((len(keys), cache.block_bytes), np.uint8)
        result = cache.get(keys, back.ravel())
        assert result.sizes.tolist() == (known[1].tolist() if known else [0] * len(keys))
        if known:
            for got, wanted, size in zip(back, self.blocks(model, known[2]), known[1], strict=True):
                assert np.array_equal(got[:size], wanted[:size])

    def flush(self):
        assert self.rig.client.flush()

    def purge(self):
        session = self.rng.choice(SESSIONS)
        gone = [which for which, known in self.stored.items() if known[0] == session]
        reply = self.rig.purge(session=session)
        assert not reply.failures
        assert reply.blocks == sum(len(self.stored.pop(which)[1]) for which in gone)

    def restart(self):
        self.most_handed_down = max(self.most_handed_down, self.rig["object_blocks"])
        self.rig.stop()
        if self.rng.random() < 0.5:
            shutil.rmtree(self.rig.state / "index")
        self.rig.start(self.disk, compression=self.rng.choice(["auto", "none", "lz4", "zstd"]))


@pytest.mark.parametrize("seed", range(2))
def test_the_tiers_hold_what_a_dictionary_would(rig, seed):
    model = Model(rig, seed)
    rig.start(model.disk, **rig.with_object)
    steps = {model.put: 45, model.get: 40, model.flush: 8, model.purge: 4, model.restart: 3}
    for step in model.rng.choices(list(steps), list(steps.values()), k=300):
        step()
    model.restart()
    for name in SPACES:
        for chain in range(len(model.chains)):
            model.get((name, chain))
    counters = rig.at_rest()
    assert model.most_handed_down
    assert counters["flash_blocks"] + counters["object_blocks"] == sum(
        len(sizes) for _, sizes, _ in model.stored.values()
    )
    assert counters["damaged_blocks_total"] == counters["flash_errors_total"] == 0
