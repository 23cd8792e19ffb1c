"""Where images, sound and video enter a prompt. Their tokens are alike, but their KV is not."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

from ctxmem.workload.capture.requests import Request, Tokens, canonical

MAX_REMEMBERED = 100_000

_TEXT_PARTS = ("text", "input_text", "output_text", "thinking", "refusal", "tool_reference")


class Media:
    def __init__(self) -> None:
        self._starts: OrderedDict[tuple[bytes, int], int] = OrderedDict()

    def find(
        self, request: Request, tokens: Tokens, tokenize: Callable[[Request], Tokens]
    ) -> list[tuple[int, bytes]]:
        """Returns, for each image, sound or video, its first token's position and its digest.

        That takes one more call of `tokenize` for each one in a message that is new.
        """
        messages, found = request.messages or [], []
        settings = request.model_dump(include={"mm_processor_kwargs", "media_io_kwargs"})
        # All that the chat template reads can move the positions.
        so_far = hashlib.sha256(canonical(request.for_tokenize() | {"messages": None}))
        for number, message in enumerate(messages):
            so_far.update(canonical(message))
            content = message.get("content")
            parts = content if isinstance(content, list) else []
            for index, part in enumerate(parts):
                if not isinstance(part, dict) or part.get("type") in _TEXT_PARTS:
                    continue
                if (name := (so_far.digest(), index)) not in self._starts:
                    before = messages[:number] + [message | {"content": parts[:index]}] * bool(
                        index
                    )
                    update = {"messages": before, "add_generation_prompt": False}
                    head = tokenize(request.model_copy(update=update)) if before else tokens[:0]
                    self._starts[name] = _shared_length(head, tokens)
                digest = hashlib.sha256(canonical([_identity(part), settings])).digest()
                found.append((self._starts[name], digest))
        while len(self._starts) > MAX_REMEMBERED:
            self._starts.popitem(last=False)
        return found


def _identity(part: dict[str, Any]) -> object:
    """vLLM takes a `uuid` in place of the contents, and ignores an image's `detail`."""
    if uuid := part.get("uuid"):
        return ["uuid", uuid]
    image = part.get("image_url")
    return (image.get("url") if isinstance(image, dict) else image) or part


def _shared_length(ours: Tokens, theirs: Tokens) -> int:
    length = min(len(ours), len(theirs))
    return int(np.append(ours[:length] != theirs[:length], True).argmax())
