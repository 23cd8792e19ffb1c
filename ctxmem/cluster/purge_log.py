"""Purges that have missed a node, kept in etcd until it returns."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path

from google.protobuf.message import DecodeError

from ctxmem.cluster.etcd import Entry, Etcd
from ctxmem.errors import Error
from ctxmem.tiers.disk import Disk, replace_file
from ctxmem.v1 import control_pb2 as pb

KEPT = 10_000

log = logging.getLogger(__name__)


class PurgeLog:
    """Thread-safe. The calls that reach etcd raise EtcdError.

    A purge applied twice would take the blocks that were put in between, so a node remembers the
    ids of those it has applied: in `file`, if it has blocks that outlive it.
    """

    def __init__(
        self,
        etcd: Etcd,
        prefix: str,
        file: Path | None,
        apply: Callable[[pb.PurgeRequest | None], None],
        is_empty: Callable[[], bool],
    ) -> None:
        """`apply(None)` purges everything."""
        self._etcd, self._folder, self._file = etcd, f"{prefix}purges/", file
        self._apply, self._is_empty = apply, is_empty
        self._lock = threading.Lock()
        self._applied = dict.fromkeys(_read_ids(file))  # oldest first
        self._unpublished: deque[pb.PurgeRequest] = deque(maxlen=KEPT)
        self._revision = 0

    def note_applied(self, *ids: str) -> None:
        with self._lock:
            for one in ids:
                self._applied.pop(one, None)
                self._applied[one] = None
            for oldest in list(self._applied)[: -2 * KEPT]:
                del self._applied[oldest]
            if self._file:
                try:
                    replace_file(Disk(), self._file, ["\n".join(self._applied).encode()])
                except OSError as error:
                    log.warning(
                        "cannot write %s, so a restart may purge again: %s", self._file, error
                    )

    def add(self, request: pb.PurgeRequest) -> None:
        """It reaches etcd with the next `publish` that works."""
        self._unpublished.append(request)

    def publish(self) -> None:
        """By one thread at a time."""
        if not self._unpublished:
            return
        while self._unpublished:
            request = self._unpublished[0]
            self._etcd.put(self._folder + request.id, request.SerializeToString())
            self._unpublished.popleft()
        for entry in self._etcd.list(self._folder).entries[:-KEPT]:
            self._etcd.delete(self._folder + entry.name)

    def rewind(self) -> None:
        self._revision = 0

    def catch_up(self) -> None:
        """By one thread at a time."""
        entries, count = self._etcd.list(self._folder, self._revision)
        if not entries:
            return
        new = [entry for entry in entries if entry.name not in self._applied]
        if len(new) >= max(count, KEPT) and not self._is_empty():
            log.warning("this node has missed more purges than etcd keeps; purging everything")
            self._apply(None)
        for entry in new:
            if not self._is_empty():
                self._apply_entry(entry)
        self.note_applied(*(entry.name for entry in entries))
        self._revision = entries[-1].revision

    def _apply_entry(self, entry: Entry) -> None:
        try:
            self._apply(pb.PurgeRequest.FromString(entry.value))
        except (DecodeError, Error) as error:
            log.warning("cannot apply %r in etcd: %s", self._folder + entry.name, error)
        else:
            log.info("applied a purge that this node had missed")


def _read_ids(file: Path | None) -> list[str]:
    try:
        return file.read_text(errors="replace").split() if file else []
    except FileNotFoundError:
        return []
    except OSError as error:
        raise Error(f"cannot read {file}: {error.strerror}") from error
