"""Check that the ctxmem installed beside this Python serves a put and a get."""

import subprocess
import sys
from pathlib import Path

import numpy as np

import ctxmem

READY = "ctxmem ready on "


def round_trip(address: str, transport: str) -> None:
    with ctxmem.connect(address, transport=transport) as client:
        cache = client.namespace(model=transport, dtype="uint8", block_tokens=4, block_bytes=4096)
        keys = cache.keys(list(range(16)))
        sent = np.random.default_rng(0).integers(256, size=4 * 4096, dtype=np.uint8)
        received = np.zeros_like(sent)
        assert cache.put(keys, sent).ok.all()
        assert cache.get(keys, received).ok.all()
        assert np.array_equal(sent, received)


def main() -> None:
    assert Path(ctxmem.__file__).is_relative_to(sys.prefix), ctxmem.__file__
    command = [f"{sys.prefix}/bin/ctxmem", "serve", "--listen", "127.0.0.1:0", "--dram", "64MiB"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as node:
        try:
            ready = next((line for line in node.stdout or () if line.startswith(READY)), None)
            assert ready, "the node did not start"
            for transport in ("shm", "tcp"):
                round_trip(ready.removeprefix(READY).strip(), transport)
        finally:
            node.terminate()
    print("  served a put and a get over shm and tcp")


if __name__ == "__main__":
    main()
