"""Parses and tokenizes requests to /completions and /chat/completions."""

import json
import logging
import urllib.error
import urllib.request
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, field_validator, model_validator
from typing_extensions import Self

TOKENIZE_SECONDS = 60

_PREAMBLE_ROLES = ("system", "developer")
_FOR_TOKENIZE = {
    *("model", "prompt", "messages", "tools", "chat_template", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
    *("mm_processor_kwargs", "media_io_kwargs"),
}
# vLLM hands these fields of a request to the chat template, but /tokenize does not take them.
_FOR_TEMPLATE = {"documents", "reasoning_effort"}

Tokens = NDArray[np.uint32]

log = logging.getLogger(__name__)


class Request(BaseModel, extra="allow"):
    model: str = ""
    messages: list[dict[str, Any]] | None = None
    tools: Any = None
    prompt: str | list[int] | None = None  # a batch of prompts is refused
    cache_salt: str | None = None
    prompt_cache_key: str | None = None
    kv_transfer_params: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = True
    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _unwrap_a_batch_of_one(cls, prompt: object) -> object:
        is_batch = (
            isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list)
        )
        return prompt[0] if is_batch and isinstance(prompt, list) else prompt

    @model_validator(mode="after")
    def _has_a_prompt(self) -> Self:
        if (self.messages is None) == (self.prompt is None):
            raise ValueError("it needs either messages or a prompt")
        return self

    def for_tokenize(self) -> dict[str, Any]:
        body = self.model_dump(include=_FOR_TOKENIZE, exclude_unset=True)
        more = self.model_dump(include=_FOR_TEMPLATE, exclude_none=True)
        if self.messages is not None and more:
            effort = more.get("reasoning_effort")
            thinking = {} if effort is None else {"enable_thinking": effort != "none"}
            body["chat_template_kwargs"] = thinking | (self.chat_template_kwargs or {}) | more
        return body

    def kept(self, length: int, counted: int | None) -> slice:
        """What truncation leaves of the tokens. A limit of -1 is known only from the answer."""
        limit = counted if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens
        kept = min(length, limit) if limit and limit > 0 else length
        return slice(0, kept) if self.truncation_side == "right" else slice(length - kept, length)

    @property
    def namespace(self) -> list[object]:
        """What separates blocks of equal tokens, besides the model. The last two are SGLang's."""
        return [getattr(self, name, None) for name in ("cache_salt", "lora_path", "extra_key")]

    @property
    def session(self) -> object:
        return (self.kv_transfer_params or {}).get("ctxmem_session") or self.prompt_cache_key

    @property
    def preamble(self) -> bytes:
        system = [one for one in self.messages or () if one.get("role") in _PREAMBLE_ROLES]
        return canonical([system, self.tools])

    @property
    def dialogue(self) -> list[bytes]:
        return [canonical(m) for m in self.messages or () if m.get("role") not in _PREAMBLE_ROLES]


def canonical(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, sort_keys=True).encode(errors="surrogatepass")


class Tokenizer:
    """Tokenizes through the endpoint, so that the chat template and tokenizer are the engine's."""

    def __init__(self, upstream: str | None) -> None:
        """Without an upstream, every four bytes of text count as one token."""
        self._upstream = upstream
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), _NoRedirects)

    @property
    def estimates(self) -> bool:
        return self._upstream is None

    def tokens(self, request: Request, authorization: str | None) -> Tokens:
        """Returns the prompt's tokens. Raises the errors in the trace writer's `_UNTOKENIZED`."""
        if isinstance(request.prompt, list):
            return np.array(request.prompt, np.uint32)
        if self._upstream:
            try:
                return self._ask(request.for_tokenize(), authorization)
            except urllib.error.HTTPError as error:
                if error.code not in (404, 405):
                    raise
                log.warning("the endpoint has no /tokenize, so four bytes stand for a token")
                self._upstream = None
        if request.prompt is None:
            text = b"".join(map(canonical, [request.tools, *(request.messages or ())]))
        else:
            text = request.prompt.encode(errors="surrogatepass")
        return np.frombuffer(text, np.uint32, len(text) // 4)

    def _ask(self, asked: dict[str, Any], authorization: str | None) -> Tokens:
        body = json.dumps(asked).encode()
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": authorization} if authorization else {}
        question = urllib.request.Request(f"{self._upstream}/tokenize", body, headers)
        with self._opener.open(question, timeout=TOKENIZE_SECONDS) as answer:
            return np.array(json.load(answer)["tokens"], np.uint32)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Refuses redirects, since urllib would send the caller's API key to the new address."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None
