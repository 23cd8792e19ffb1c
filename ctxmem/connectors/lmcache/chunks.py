"""LMCache's memory objects as blocks.

LMCache asks for a chunk without saying how large it is. So a chunk takes two blocks: a small one
with its `Form`, and one with its bytes, which then move straight to or from the memory object.
"""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, PositiveInt

import ctxmem
from ctxmem.types.arguments import KEY_BYTES, Keys
from ctxmem.types.keys import split_keys

_FORM_BYTES = 2048


class Form(BaseModel):
    """The metadata needed to allocate a memory object like the one that was stored."""

    shapes: list[list[int]]
    dtypes: list[str]
    format: str
    size: PositiveInt

    @classmethod
    def of(cls, chunk: Any) -> "Form":
        meta = chunk.metadata
        return cls(
            shapes=[list(shape) for shape in meta.shapes or [meta.shape]],
            dtypes=[str(dtype).removeprefix("torch.") for dtype in meta.dtypes or [meta.dtype]],
            format=meta.fmt.name,
            size=chunk.get_size(),
        )


class Name(NamedTuple):
    text: str  # the whole of LMCache's key
    salt: str = ""  # labels the blocks for a purge


class Chunks:
    """The chunks of one model. Thread-safe; every call waits for the node."""

    def __init__(self, client: ctxmem.Client, model: str, layout: str, ttl: float | None) -> None:
        self._client, self._model, self._layout, self._ttl = client, model, layout, ttl
        self._forms = client.namespace(
            model, "", 1, _FORM_BYTES, layout, group="forms", packed=False
        )

    def put(self, names: Sequence[Name], chunks: Sequence[Any], *, chain: bool) -> list[bool]:
        """Stores the chunks. Set `chain` if each is useless without the one before it."""
        parents: list[Keys | None] = [None, None]
        calls = []
        try:
            for name, chunk in zip(names, chunks, strict=True):
                form = Form.of(chunk)
                blocks = [
                    (self._data(form), _data_key(name, form), chunk.byte_array),
                    (self._forms, _keys([name.text]), form.model_dump_json().encode()),
                ]
                for index, (namespace, key, data) in enumerate(blocks):
                    calls.append(
                        namespace.submit_put(
                            key,
                            data,
                            sizes=[memoryview(data).nbytes],
                            parent=parents[index],
                            salt=name.salt,
                            ttl=self._ttl,
                        )
                    )
                    parents[index] = key if chain else None
        finally:
            stored = _finish(calls)
        return [data and form for data, form in zip(stored[::2], stored[1::2], strict=True)]

    def forms(self, names: Sequence[Name]) -> list[Form | None]:
        rows = np.empty((len(names), _FORM_BYTES), np.uint8)
        sizes = self._forms.get(_keys([name.text for name in names]), rows).sizes
        return [
            Form.model_validate_json(row[:size].tobytes()) if size else None
            for row, size in zip(rows, sizes, strict=True)
        ]

    def exist(self, names: Sequence[Name]) -> list[bool]:
        """Checks for both blocks of each chunk, since its form can outlive its data."""
        by_class: dict[tuple[str, int], dict[int, Keys]] = {}
        for index, form in enumerate(self.forms(names)):
            if form:
                by_class.setdefault(self._class_of(form), {})[index] = _data_key(names[index], form)
        found = np.zeros(len(names), np.bool_)
        for (dtype, size), keys in by_class.items():
            data = self._namespace(dtype, size)
            found[list(keys)] = data.exists(np.concatenate(list(keys.values())))
        return [bool(one) for one in found]

    def get(
        self, names: Sequence[Name], forms: Sequence[Form | None], chunks: Sequence[Any]
    ) -> list[bool]:
        """Fills each chunk that is not None, and has a form."""
        calls = {}
        try:
            for index, (name, form, chunk) in enumerate(zip(names, forms, chunks, strict=True)):
                if form and chunk is not None:
                    calls[index] = self._data(form).submit_get(
                        _data_key(name, form), chunk.byte_array, span=(0, form.size)
                    )
        finally:
            loaded = dict(zip(calls, _finish(list(calls.values())), strict=True))
        return [loaded.get(index, False) for index in range(len(names))]

    def _data(self, form: Form) -> ctxmem.Namespace:
        return self._namespace(*self._class_of(form))

    def _class_of(self, form: Form) -> tuple[str, int]:
        """The dtype chooses the codec. Unpacked chunks have always been stored without one."""
        return form.dtypes[0] if self._client._packed else "", _size_class(form)

    def _namespace(self, dtype: str, size: int) -> ctxmem.Namespace:
        return self._client.namespace(self._model, dtype, 1, size, self._layout, group="data")


def _size_class(form: Form) -> int:
    """Rounds the size up to a power of two, to keep the namespaces few.

    That wastes nothing, since the node stores only a block's actual bytes.
    """
    return 1 << (form.size - 1).bit_length()


def _data_key(name: Name, form: Form) -> Keys:
    """The key covers the form, so one writer's form is never paired with another's bytes."""
    return _keys([form.model_dump_json() + name.text])


def _keys(texts: Sequence[str]) -> Keys:
    digests = (sha256(text.encode(errors="surrogatepass")).digest()[:KEY_BYTES] for text in texts)
    return split_keys(b"".join(digests))


def _finish(calls: Sequence[ctxmem.Pending[ctxmem.Result]]) -> list[bool]:
    """Waits for all of the calls even if one raises: LMCache reuses their memory next."""
    stored, failure = [], None
    for call in calls:
        try:
            stored.append(bool(call.result().ok[0]))
        except ctxmem.Error as error:
            failure = error
    if failure:
        raise failure
    return stored
