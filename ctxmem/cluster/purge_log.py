"""Purges that have missed a node, kept in etcd until it returns.

Two files in the state directory belong to stored format 1:

- `purges` has the ids of the last 20,000 purges that the node has applied, one on each line. If the
  file is missing, the node applies the purges in etcd again. A node with a DRAM file and no cold
  tier names the file `purges-` followed by a hash of the DRAM file's path.
- `purge-outbox` has the purges that the node may have to publish, each as a PurgeRequest in hex on
  one line. A purge leaves the outbox after ten minutes in etcd, once no node is absent.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from google.protobuf.message import DecodeError

from ctxmem.cluster.etcd import Entry, Etcd
from ctxmem.errors import Error
from ctxmem.tiers.disk import Disk, make_directory, replace_file
from ctxmem.v1 import control_pb2 as pb

KEPT = 10_000
# After this long, every member has read a published purge, so it can leave the outbox.
SPREAD_SECONDS = 600

log = logging.getLogger(__name__)


class PurgeLog:
    """Thread-safe. The calls that reach etcd raise EtcdError, and are for one thread at a time.

    A purge applied twice would take the blocks that were put in between, so a node remembers the
    ids of those it has applied. It also keeps the purges that it has to publish, for as long as a
    node may need them: etcd may be away now, and may later be restored to a time before them.
    """

    def __init__(
        self,
        etcd: Etcd,
        prefix: str,
        state: Path,
        applied_file: Path | None,
        apply: Callable[[pb.PurgeRequest | None], bool],
        is_empty: Callable[[], bool],
    ) -> None:
        """`apply` says whether the purge is durable. Given None, it purges everything.

        `applied_file` is None for a node whose blocks all end with the process.
        """
        self._etcd, self._folder = etcd, f"{prefix}purges/"
        self._apply, self._is_empty = apply, is_empty
        self._applied_file = applied_file
        self._outbox_file = state / "purge-outbox"
        self._lock = threading.Lock()
        self._applied = dict.fromkeys(_read_lines(self._applied_file))  # oldest first
        self._outbox = {one.id: one for one in _requests_in(self._outbox_file)}
        self._published_at: dict[str, float] = {}  # of those in the outbox that etcd has
        self._summary: object = None
        self.behind = False  # a purge has yet to be made durable here

    def note_applied(self, *ids: str) -> None:
        with self._lock:
            for one in ids:
                self._applied.pop(one, None)
                self._applied[one] = None
            for oldest in list(self._applied)[: -2 * KEPT]:
                del self._applied[oldest]
            _write_lines(self._applied_file, self._applied, "a restart may purge again")

    def add(self, request: pb.PurgeRequest) -> None:
        """Saves the purge in the outbox, until a `publish` puts it in etcd."""
        with self._lock:
            self._outbox[request.id] = request
            self._remove(list(self._outbox)[:-KEPT])

    def publish(self) -> None:
        with self._lock:
            due = [one for id, one in self._outbox.items() if id not in self._published_at]
        for request in due:
            self._etcd.put(self._folder + request.id, request.SerializeToString())
            self._published_at[request.id] = time.monotonic()
        for entry in self._etcd.list(self._folder)[:-KEPT] if due else ():
            self._etcd.delete(self._folder + entry.name)

    def catch_up(self, all_present: bool) -> None:
        """Applies unseen purges. It compares ids, since a restored etcd reuses revisions."""
        summary = self._etcd.summary(self._folder)
        if summary != self._summary or self.behind:
            entries = self._etcd.list(self._folder)
            self.behind = not self._apply_new(entries)
            self._note_listed({entry.name for entry in entries})
            self._summary = summary
        long_ago = time.monotonic() - SPREAD_SECONDS
        with self._lock:
            if all_present and (
                spread := [i for i, at in self._published_at.items() if at < long_ago]
            ):
                self._remove(spread)

    def _apply_new(self, entries: list[Entry]) -> bool:
        """Returns False if a purge is not durable yet. The next call applies that one again."""
        new = [entry for entry in entries if entry.name not in self._applied]
        if len(new) >= max(len(entries), KEPT) and not self._is_empty():
            log.warning("this node has missed more purges than etcd keeps; purging everything")
            failed = set() if self._apply(None) else {entry.name for entry in new}
        else:
            failed = {e.name for e in new if not (self._is_empty() or self._apply_entry(e))}
        if len(failed) < len(new):
            self.note_applied(*(entry.name for entry in entries if entry.name not in failed))
        return not failed

    def _apply_entry(self, entry: Entry) -> bool:
        try:
            durable = self._apply(pb.PurgeRequest.FromString(entry.value))
        except (DecodeError, Error) as error:
            log.warning("cannot apply %r in etcd: %s", self._folder + entry.name, error)
            return True
        if durable:
            log.info("applied a purge that this node had missed")
        else:
            log.warning("cannot record a purge that this node had missed; retrying")
        return durable

    def _note_listed(self, listed: set[str]) -> None:
        """Has purges that etcd has lost published again, unless newer ones displaced them."""
        with self._lock:
            for one in self._outbox.keys() & listed:
                self._published_at.setdefault(one, time.monotonic())
            lost = self._published_at.keys() - listed
            if lost and len(listed) >= KEPT:
                self._remove(lost)
            for one in lost:
                self._published_at.pop(one, None)

    def _remove(self, ids: Iterable[str]) -> None:
        """Takes the purges out of the outbox, and saves it. The caller holds the lock."""
        for one in ids:
            self._outbox.pop(one, None)
            self._published_at.pop(one, None)
        lines = (request.SerializeToString().hex() for request in self._outbox.values())
        _write_lines(self._outbox_file, lines, "a restart may lose a purge that etcd lacks")


def _requests_in(file: Path) -> list[pb.PurgeRequest]:
    try:
        return [pb.PurgeRequest.FromString(bytes.fromhex(line)) for line in _read_lines(file)]
    except (DecodeError, ValueError):
        raise Error(
            f"{file} is damaged; delete it, and repeat any purge that missed a node"
        ) from None


def _read_lines(file: Path | None) -> list[str]:
    try:
        return file.read_text(errors="replace").split() if file else []
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise Error(f"cannot read {file}: {error.strerror}") from error


def _write_lines(file: Path | None, lines: Iterable[str], otherwise: str) -> None:
    if file is None:
        return
    try:
        make_directory(Disk(), file.parent)
        replace_file(Disk(), file, ["\n".join(lines).encode()])
    except OSError as error:
        log.warning("cannot write %s, so %s: %s", file, otherwise, error.strerror)
