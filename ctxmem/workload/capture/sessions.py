"""Assigns requests to sessions, and writes each session's file."""

import json
import os
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

MAX_REMEMBERED = 100_000

_END = b"\n]}\n"


@dataclass
class SessionFile:
    """One session in the weka format.

    The file is valid JSON after each append, even a failed one.
    """

    path: Path
    block_tokens: int
    started_at: float
    size: int = 0

    def append(self, at: float, fields: Mapping[str, object]) -> None:
        # Requests are recorded as they finish, so this one may have begun before the session's
        # first.
        request = {"t": round(max(0.0, at - self.started_at), 3), **fields}
        line = json.dumps(request, separators=(",", ":")).encode()
        offset = self.size and self.size - len(_END)
        data = (b",\n" if self.size else self._opening()) + line + _END
        fd = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o644)
        try:
            written = 0
            while written < len(data):
                written += os.pwrite(fd, data[written:], offset + written)
            self.size = offset + written
        except OSError:
            if self.size:
                os.ftruncate(fd, self.size)
                os.pwrite(fd, _END, offset)
            else:
                self.path.unlink()
            raise
        finally:
            os.close(fd)

    def _opening(self) -> bytes:
        head = {
            "id": self.path.stem,
            "started_at": round(self.started_at, 3),
            "block_size": self.block_tokens,
            "hash_id_scope": "global",
        }
        return json.dumps(head).encode()[:-1] + b', "requests": [\n'


class Sessions:
    def __init__(self, folder: Path, block_tokens: int) -> None:
        self._folder, self._block_tokens = folder, block_tokens
        self._by_mark: OrderedDict[int, SessionFile] = OrderedDict()
        self.count = 0

    def find(self, earlier: Sequence[int], own: int, at: float) -> SessionFile:
        """Returns the session of the last known mark in `earlier`, or a new session.

        A mark is a hash that identifies a session. `own` becomes a mark of the returned one.
        """
        known = self._by_mark
        session = next((known[mark] for mark in reversed(earlier) if mark in known), None)
        if session is None:
            self.count += 1
            path = self._folder / f"session_{self.count:06}.json"
            session = SessionFile(path, self._block_tokens, at)
        known[own] = session
        known.move_to_end(own)
        if len(known) > MAX_REMEMBERED:
            known.popitem(last=False)
        return session
