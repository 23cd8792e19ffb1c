"""Where images, sound and video enter a prompt. Their tokens are alike, but their KV is not."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable

import numpy as np

from ctxmem.workload.capture.requests import Request, Tokens, canonical

MAX_REMEMBERED = 100_000

_TEXT_PARTS = ("text", "input_text", "output_text", "thinking", "refusal", "tool_reference")


class Media:
    def __init__(self) -> None:
        self._starts: OrderedDict[bytes, int] = OrderedDict()

    def find(
        self, request: Request, tokens: Tokens, tokenize: Callable[[Request], Tokens]
    ) -> list[tuple[int, bytes]]:
        """Returns, for each message with media, its first token's position and a digest of them.

        That takes one more call of `tokenize` for each such message that is new.
        """
        messages, found = request.messages or [], []
        settings = request.model_dump(include={"mm_processor_kwargs", "media_io_kwargs"})
        so_far = hashlib.sha256(canonical([request.model, request.tools]))
        for number, message in enumerate(messages):
            content = message.get("content")
            parts = content if isinstance(content, list) else []
            media = [p for p in parts if isinstance(p, dict) and p.get("type") not in _TEXT_PARTS]
            if media:
                if (name := so_far.digest()) not in self._starts:
                    before = {"messages": messages[:number], "add_generation_prompt": False}
                    head = tokenize(request.model_copy(update=before)) if number else tokens[:0]
                    self._starts[name] = _shared_length(head, tokens)
                digest = hashlib.sha256(canonical([media, settings])).digest()
                found.append((self._starts[name], digest))
            so_far.update(canonical(message))
        while len(self._starts) > MAX_REMEMBERED:
            self._starts.popitem(last=False)
        return found


def _shared_length(ours: Tokens, theirs: Tokens) -> int:
    length = min(len(ours), len(theirs))
    return int(np.append(ours[:length] != theirs[:length], True).argmax())
