"""What the readers of all trace formats share."""

import abc
from collections.abc import Iterator
from typing import Annotated

from pydantic import Field, GetPydanticSchema
from pydantic_core import core_schema

from ctxmem.workload.records import Batch
from ctxmem.workload.traces.forest import Forest
from ctxmem.workload.traces.trace import Recording

# `quote_id_lists` has made text of each list that may hold only numbers.
_QUOTED_LIST = core_schema.custom_error_schema(
    core_schema.str_schema(strict=True),
    "ids",
    custom_error_message="Input should be a list of whole numbers",
)
Ids = Annotated[str, GetPydanticSchema(lambda _type, _handler: _QUOTED_LIST)]
Time = Annotated[float, Field(ge=0, le=10**13)]  # NaN fails both bounds
Tokens = Annotated[int, Field(ge=0, le=2**32)]


class Reader(abc.ABC):
    """Takes the records of one format, a file at a time."""

    format: str
    usual_block_tokens: int

    def __init__(self, block_tokens: int | None) -> None:
        self._given_block_tokens = block_tokens
        self._forest = Forest()
        self._recording = Recording(
            self.format, block_tokens or self.usual_block_tokens, self._forest
        )

    @abc.abstractmethod
    def read_file(self, name: str, batches: Iterator[Batch]) -> None:
        """Reads one file of objects. `name` has neither the folder nor a compression suffix."""

    def finish(self) -> Recording:
        return self._recording
