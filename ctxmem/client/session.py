"""Telling the node what a conversation will do next."""

from ctxmem._native import SessionAction
from ctxmem.client.connection import Connection
from ctxmem.client.results import Result, result_of
from ctxmem.errors import UsageError
from ctxmem.types.arguments import as_deadline
from ctxmem.types.sessions import HINTS, as_pin_seconds, as_session


class Session:
    """The blocks that were first put with one `session`, in every namespace.

    Made by `Client.session`. During an outage its calls return False or 0.
    """

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection, self._name = connection, as_session(name)

    def pin(self, seconds: float, *, deadline: float | None = None) -> bool:
        """Keeps them, their ancestors and the session's later blocks for that long.

        Replaces an earlier pin. False, with nothing changed, if the node's quota does not allow it.
        """
        return bool(self._session_call(SessionAction.PIN, deadline, as_pin_seconds(seconds)).ok[0])

    def prefetch(self, *, deadline: float | None = None) -> int:
        """Starts loading them and their ancestors into DRAM. Returns how many were cold."""
        return int(self._session_call(SessionAction.PREFETCH, deadline).sizes[0])

    def demote(self, *, deadline: float | None = None) -> int:
        """Ends the pin, and makes them the first to leave DRAM. Returns how many there are."""
        return int(self._session_call(SessionAction.DEMOTE, deadline).sizes[0])

    def release(self, *, deadline: float | None = None) -> int:
        """Ends the pin, and makes them the first to leave each tier. Returns how many there are."""
        return int(self._session_call(SessionAction.RELEASE, deadline).sizes[0])

    def hint(self, why: str, *, deadline: float | None = None) -> bool:
        """Says why the turn just put has ended: for a `tool_call`, or to wait for a `person`."""
        if not isinstance(why, str) or why not in HINTS:
            raise UsageError(f"a hint is {' or '.join(HINTS)}, not {why!r}")
        return bool(self._session_call(HINTS[why], deadline).ok[0])

    def _session_call(
        self, action: SessionAction, deadline: float | None, seconds: float = 0.0
    ) -> Result:
        call = self._connection.native.session_call(
            self._name, action, seconds, as_deadline(deadline)
        )
        self._connection.relay_log()
        return result_of(call)
