"""Keys are part of the protocol: a change here empties every cache that is in use."""

import json

import numpy as np
import pytest

from tests.client.common import new_cache
from tests.support import run_python

TOKENS = [0, 1, 255, 256, 65536, 151643, 2**31, 2**32 - 1, 7]
GOLDEN = [
    ({}, ["1f867721952bd156a8b0fc0af90bd02a", "a790fad4b904910a335286848b75ade8"]),
    ({"salt": "sält"}, ["7e57098302a9b80b4a99a5723d016d8f", "c0c62628f7cde6caa90269f0ea9a578b"]),
    (
        {"extra": {1: "image"}},
        ["1f867721952bd156a8b0fc0af90bd02a", "831c639dda523a9db2b6dce34b118e4e"],
    ),
]

PRINT_KEYS = f"""
import json, sys, ctxmem
with ctxmem.connect(sys.argv[1], required=False) as client:
    cache = client.namespace("model", "bfloat16", 4, 64)
    chains = [cache.keys({TOKENS}, **options) for options in {[row[0] for row in GOLDEN]!a}]
print(json.dumps([[key.tobytes().hex() for key in chain] for chain in chains]))
"""


@pytest.fixture
def cache(offline):
    return new_cache(offline)


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_golden_vectors_in_a_fresh_process(dead_address, hash_seed):
    done = run_python("-c", PRINT_KEYS, dead_address, env={"PYTHONHASHSEED": hash_seed})
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [row[1] for row in GOLDEN]


@pytest.mark.parametrize("dtype", ["int64", "uint32", ">u4", "uint64"])
def test_the_type_of_the_tokens_does_not_matter(cache, dtype):
    keys = cache.keys(np.array(TOKENS, dtype))
    assert keys.dtype == np.uint8
    assert [key.tobytes().hex() for key in keys] == GOLDEN[0][1]


def test_a_parent_continues_a_chain_with_its_salt(cache):
    whole = cache.keys(range(16), salt="s", extra={3: b"image"})
    for parent in (whole[1], whole[1].tobytes()):
        rest = cache.keys(range(8, 16), parent=parent, extra={1: "image"})
        assert np.array_equal(rest, whole[2:])


def test_a_change_reaches_its_block_and_all_later_ones(cache):
    tokens = list(range(12))

    def shared(*args, **options):
        return (cache.keys(*args, **options) == cache.keys(tokens)).all(axis=1).tolist()

    assert shared([*tokens[:7], 99, *tokens[8:]]) == [True, False, False]
    assert shared(tokens, extra={1: b"image"}) == [True, False, False]
    assert shared(tokens, salt="s") == [False, False, False]
