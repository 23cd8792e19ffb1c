"""Tells the node why a session's turn has ended, without holding up the scheduler."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.request import RequestStatus

import ctxmem
from ctxmem.connectors.vllm.tracked import Tracked

# Further hints are dropped. Each can take a whole timeout while the node is frozen, and a late hint
# is useless.
_MAX_WAITING = 256
_TOKENS_READ = 16  # from each end of an answer
# Most chat templates close a tool call with a marker, but Mistral's and Llama's open it with one.
_OPENS_A_CALL = re.compile(r"\s*(\[TOOL_CALLS\]|<\|python_tag\|>)")
_ENDS_A_CALL = re.compile(
    r"<[^<>\s]*(tool|function).?call[^<>\s]*>|<\|(call|eom_id|observation)\|>"
)


class Hints:
    def __init__(self, client: ctxmem.Client, model_config: Any) -> None:
        self._client, self._tokenizer = client, cached_tokenizer_from_config(model_config)
        self._sender = ThreadPoolExecutor(1, "ctxmem-hints")
        self._room = threading.Semaphore(_MAX_WAITING)

    def send_if_due(self, tracked: Tracked) -> None:
        """Sends the hint once the request's last save has ended, since it acts on stored blocks."""
        if not tracked.request.is_finished() or tracked.saves_under_way or tracked.is_hinted:
            return
        if tracked.params.get("do_remote_decode"):  # the turn continues in a decode engine
            return
        tracked.is_hinted = True
        if tracked.session and self._room.acquire(blocking=False):
            sent = self._sender.submit(self._send, tracked.session, tracked.hint, tracked.request)
            sent.add_done_callback(lambda _: self._room.release())

    def close(self) -> None:
        self._sender.shutdown(wait=False, cancel_futures=True)

    def _send(self, session: str, given: str | None, request: Any) -> None:
        if hint := given or self._derive(session, request):
            self._client.session(session).hint(hint)

    def _derive(self, session: str, request: Any) -> str | None:
        """An answer that was cut short or aborted does not show what will follow."""
        if self._tokenizer is None or request.status is not RequestStatus.FINISHED_STOPPED:
            return None
        tokens = request.output_token_ids
        head, tail = (
            self._tokenizer.decode(some, skip_special_tokens=False)
            for some in (tokens[:_TOKENS_READ], tokens[-_TOKENS_READ:])
        )
        if _OPENS_A_CALL.match(head) or _ENDS_A_CALL.search(tail):
            return "tool_call"
        # A gateway that sets ctxmem_session may send hints too, and knows tool calls of any form.
        return "person" if session == request.session_id else None
