import contextlib

import pytest
import torch

import ctxmem
from ctxmem.client.gpu import arenas
from tests.support import POISON, WAIT_SECONDS, eventually


class RealGpu:
    """The last GPU, so that a thread that strays to the first one shows where there are several."""

    real = True

    def __init__(self):
        torch.cuda.set_device(torch.cuda.device_count() - 1)

    def tensor(self, on_host):
        return on_host.cuda()

    def poisoned(self, *shape):
        return torch.full(shape, POISON, dtype=torch.uint8, device="cuda")

    def read(self, tensor):
        return tensor.cpu().numpy()

    def later(self, tensor, values):
        source = torch.from_numpy(values).cuda()
        torch.cuda._sleep(4_000_000_000)  # cycles: about two seconds
        tensor.copy_(source)
        return torch.cuda.synchronize


@pytest.fixture
def stand_in(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("it needs the stand-in, and Triton's interpreter is off beside a GPU")
    from tests.gpu.stand_in import StandIn

    monkeypatch.setattr(arenas, "PIECE_BYTES", 16 << 20)
    with StandIn(monkeypatch) as gpu:
        yield gpu


@pytest.fixture
def gpu(request):
    return RealGpu() if torch.cuda.is_available() else request.getfixturevalue("stand_in")


@pytest.fixture
def connect(gpu, transport):
    """Clients that are closed before the stand-in checks what they have left."""
    with contextlib.ExitStack() as clients:
        yield lambda node, timeout=WAIT_SECONDS, **options: clients.enter_context(
            ctxmem.connect(node.address, transport, timeout=timeout, **options)
        )


@pytest.fixture
def client(gpu, connect, shared_node):
    """Over shared memory, all of the node's arena is pinned."""
    client = connect(shared_node)
    client.register(gpu.poisoned(8))
    if client.transport == "shm":
        eventually(lambda: is_pinned(client))
    return client


def is_pinned(client):
    mapped = client._connection.native.mapped_arenas()
    return mapped and all(arena.pinned_bytes == arena.size for arena in mapped)
