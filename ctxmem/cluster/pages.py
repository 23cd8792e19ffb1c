"""Where a listing of groups goes on. A cluster's groups are ordered by size, node and id."""

import re
from typing import NamedTuple

from ctxmem.errors import UsageError

_LARGEST_SIZE, _LARGEST_ID = 2**64 - 1, 2**32 - 1


class PageToken(NamedTuple):
    """The last group of the page before."""

    size: int = _LARGEST_SIZE
    node: str = ""
    id: int = 0

    def __str__(self) -> str:
        return f"{self.size}/{self.id}/{self.node}"

    @classmethod
    def parse(cls, text: str) -> "PageToken":
        """An empty text stands before the first group."""
        if not text:
            return cls()
        match = re.fullmatch(r"(\d{1,19})/(\d{1,9})/(.*)", text, re.ASCII)
        if not match:
            raise UsageError("page_token must be that of a listed group")
        return cls(int(match[1]), match[3], int(match[2]))

    def position_on(self, node: str) -> tuple[int, int]:
        """Returns the size and the id behind which that node's own list goes on."""
        if node == self.node:
            return self.size, self.id
        return self.size, _LARGEST_ID if node < self.node else 0
