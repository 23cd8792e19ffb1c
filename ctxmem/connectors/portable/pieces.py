"""One rank's pages as blocks: whole, or in a portable piece for each group of layers and heads."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike

import ctxmem
from ctxmem.connectors.portable.converted import ConvertedPages
from ctxmem.connectors.portable.model import Model
from ctxmem.types.arguments import Keys


class Layer(NamedTuple):
    number: int  # in the whole model
    # The keys and the values, or MLA's one latent. Each is a view of (page, head, token, element).
    tensors: tuple[torch.Tensor, ...]
    scales: object = None  # of a quantized cache


class Transfer(Protocol):
    """What a connector needs of a `ctxmem.Pending`."""

    def done(self) -> bool: ...
    def cancel(self) -> None: ...
    def result(self) -> ctxmem.Result: ...


class WholePages:
    """Keeps each page as one block. `Pieces` has the same calls, for portable blocks."""

    def __init__(self, cache: ctxmem.Namespace, pages: ctxmem.Pages) -> None:
        self.namespaces, self._cache, self._pages = [cache], cache, pages
        self.lookup, self.exists = cache.lookup, cache.exists

    def submit_get(self, keys: Keys, pages: ArrayLike) -> Transfer:
        return self._cache.submit_get(keys, self._pages.select(pages))

    def submit_put(self, keys: Keys, pages: ArrayLike, **options: Any) -> Transfer:
        return self._cache.submit_put(keys, self._pages.select(pages), **options)


class Pieces:
    """A page counts as moved only if all of its pieces are. Thread-safe."""

    def __init__(
        self, client: ctxmem.Client, model: Model, layers: Sequence[Layer], first_head: int = 0
    ) -> None:
        _, heads, tokens, _ = layers[0].tensors[0].shape
        if len({layer.number for layer in layers}) < len(layers) or any(
            tensor.shape[1:3] != (heads, tokens) for layer in layers for tensor in layer.tensors
        ):
            raise ctxmem.UsageError("ctxmem's portable setting needs one like cache in each layer")
        self.namespaces: list[ctxmem.Namespace] = []
        self._pieces: list[WholePages] = []
        ordered = sorted(layers, key=lambda layer: layer.number)
        layer_groups = itertools.groupby(ordered, lambda layer: model.layer_group(layer.number))
        head_groups = itertools.groupby(range(first_head, first_head + heads), model.head_group)
        for some_layers, some_heads in itertools.product(
            [list(group) for _, group in layer_groups], [list(group) for _, group in head_groups]
        ):
            rows = [
                [tensor[:, head - first_head] for tensor in layer.tensors]
                for layer in some_layers
                for head in some_heads
            ]
            identity = model.identity(
                [layer.number for layer in some_layers],
                some_heads,
                tokens,
                sum(tensor[0].nbytes for row in rows for tensor in row),
                [layer.scales for layer in some_layers],
            )
            self.namespaces.append(client.namespace(**vars(identity)))
            self._pieces.append(
                WholePages(self.namespaces[-1], _in_place(rows) or ConvertedPages(rows))
            )

    def lookup(self, keys: Keys) -> int:
        calls = [namespace.submit_lookup(keys) for namespace in self.namespaces]
        return min(call.result() for call in calls)

    def exists(self, keys: Keys, *, peek: bool = False) -> Any:
        calls = [namespace.submit_exists(keys, peek=peek) for namespace in self.namespaces]
        return np.logical_and.reduce([call.result() for call in calls])

    def submit_get(self, keys: Keys, pages: ArrayLike) -> Transfer:
        return _All([piece.submit_get(keys, pages) for piece in self._pieces])

    def submit_put(self, keys: Keys, pages: ArrayLike, **options: Any) -> Transfer:
        return _All([piece.submit_put(keys, pages, **options) for piece in self._pieces])


def _in_place(rows: list[list[torch.Tensor]]) -> ctxmem.Pages | None:
    """Returns the pages themselves if each head lies in them just as it does in a block."""
    parts = []
    for row in rows:
        first, width = row[0], sum(tensor.shape[2] for tensor in row)
        starts = itertools.accumulate((tensor[0, 0].nbytes for tensor in row), initial=0)
        for tensor, start in zip(row, starts, strict=False):
            strides = first.stride(0), width, 1
            if tensor.stride() != strides or tensor.data_ptr() != first.data_ptr() + start:
                return None
        parts.append(first.as_strided((len(first), first.shape[1] * width), (first.stride(0), 1)))
    return ctxmem.Pages(parts)


class _All:
    def __init__(self, transfers: list[Transfer]) -> None:
        self._transfers = transfers

    def done(self) -> bool:
        return all(transfer.done() for transfer in self._transfers)

    def cancel(self) -> None:
        for transfer in self._transfers:
            transfer.cancel()

    def result(self) -> ctxmem.Result:
        """Waits for all, even if one raises, since they use the caller's pages until they end."""
        results, error = [], None
        for transfer in self._transfers:
            try:
                results.append(transfer.result())
            except ctxmem.Error as raised:
                error = raised
        if error:
            raise error
        status = np.maximum.reduce([result.status for result in results])
        sizes = np.add.reduce([result.sizes for result in results], dtype=np.uint32)
        return ctxmem.Result(status, sizes * (status == ctxmem.Status.OK))
