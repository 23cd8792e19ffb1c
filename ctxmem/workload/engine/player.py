"""A closed-loop load: each lane waits for a response and the trace's pause, then sends again."""

import asyncio
import contextlib
import os
import signal
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import aiohttp
from aiohttp.http_exceptions import HttpProcessingError

from ctxmem.errors import ConnectError, UsageError
from ctxmem.workload.engine.prompts import Prompts
from ctxmem.workload.engine.runs import Answer, Outcome
from ctxmem.workload.replay.outcome import Advance
from ctxmem.workload.replay.summary import RESUMED_AFTER_SECONDS
from ctxmem.workload.replies import Reply, error_message_in
from ctxmem.workload.traces.trace import Hint

MODEL_LIST_SECONDS = 10
GIVE_UP_AFTER = 10  # requests in a row that have not reached the engine

_VERSION_PATHS = ("/version", "/server_info")  # vLLM's and SGLang's
_NO_VERSION = (aiohttp.ClientError, asyncio.TimeoutError, ValueError, KeyError, TypeError)


@dataclass(frozen=True)
class Target:
    url: str  # without /v1
    model: str | None
    timeout: float
    time_scale: float
    hints: bool


class _NoAnswerError(Exception):
    def __init__(self, outcome: Outcome, cause: str) -> None:
        self.outcome, self.cause = outcome, cause


class Player:
    """Plays a trace. SIGINT or SIGTERM ends `run` early, and the answers so far are kept."""

    def __init__(self, prompts: Prompts, target: Target, advance: Advance) -> None:
        self._prompts, self._trace = prompts, prompts.trace
        self._target, self._advance = target, advance
        self._unreached = 0
        self.answers: list[Answer] = []
        self.model, self.wall_seconds, self.interrupted = "", 0.0, False
        self.engine = ""  # its name and version, as far as it tells them

    async def run(self) -> None:
        key = os.environ.get("OPENAI_API_KEY")
        async with aiohttp.ClientSession(
            # Use a new connection for each request, since an engine may close an idle one just as
            # it is reused.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=self._target.timeout),
            headers={"Authorization": f"Bearer {key}"} if key else {},
        ) as self._http:
            self.model, self.engine = await self._choose_model()
            self.engine += f" {await self._version()}"
            lanes = defaultdict(list)
            for request, lane in enumerate(self._trace.lane.tolist()):
                lanes[lane].append(request)
            self._began = time.perf_counter()
            self._playing = asyncio.gather(*map(self._play, lanes.values()))
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, self._interrupt)
            with contextlib.suppress(asyncio.CancelledError):
                await self._playing
            self.wall_seconds = time.perf_counter() - self._began

    def _interrupt(self) -> None:
        self.interrupted = True
        self._playing.cancel()

    async def _version(self) -> str:
        for path in _VERSION_PATHS:
            url, wait = self._target.url + path, aiohttp.ClientTimeout(MODEL_LIST_SECONDS)
            with contextlib.suppress(*_NO_VERSION):
                async with self._http.get(url, timeout=wait, raise_for_status=True) as page:
                    return str((await page.json())["version"])[:40]
        return "of unknown version"

    async def _choose_model(self) -> tuple[str, str]:
        """Returns the names of the model to request and of its engine. The prompts must fit it."""
        url, wanted = f"{self._target.url}/v1/models", self._target.model
        try:
            async with self._http.get(
                url, timeout=aiohttp.ClientTimeout(MODEL_LIST_SECONDS)
            ) as page:
                if page.status != 200:
                    raise ConnectError(
                        f"{url} answers {page.status}: {error_message_in(await page.read())}"
                    )
                models = {str(one["id"]): one for one in (await page.json())["data"]}
            name = wanted or next(iter(models))
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            raise ConnectError(
                f"no engine answers at {url}: {str(error) or 'timed out'}"
            ) from error
        except (ValueError, KeyError, TypeError, StopIteration) as error:
            raise ConnectError(f"{url} lists no models") from error
        if name not in models:
            raise UsageError(f"the engine has no model {name!r}, only {', '.join(models)}")
        longest = int((self._prompts.lengths + self._prompts.output_lengths).max())
        if isinstance(limit := models[name].get("max_model_len"), int) and longest > limit:
            fitting = 0.99 * self._prompts.length_scale * limit / longest
            raise UsageError(
                f"the longest request has {longest:,} tokens and the engine takes {limit:,}; "
                f"give --length-scale {fitting:.3g} or less"
            )
        return name, str(models[name].get("owned_by") or "an engine")[:40]

    async def _play(self, requests: list[int]) -> None:
        trace, free_ms = self._trace, 0
        for request in requests:
            pause_ms = max(0, int(trace.time_ms[request]) - free_ms)
            await asyncio.sleep(pause_ms / 1000 / self._target.time_scale)
            free_ms = int(trace.time_ms[request] + trace.response_ms[request])
            answer = await self._answer(request)
            self.answers.append(answer)
            self._advance(1)
            self._unreached = self._unreached + 1 if answer.outcome == "unreachable" else 0
            if self._unreached == GIVE_UP_AFTER:
                self._playing.cancel()

    async def _answer(self, request: int) -> Answer:
        trace = self._trace
        answer = Answer(
            session=trace.session_names[trace.session[request]].encode(errors="replace").decode(),
            started_seconds=time.perf_counter() - self._began,
            resumed=bool(trace.pause_ms[request] >= 1000 * RESUMED_AFTER_SECONDS),
            prompt_tokens=int(self._prompts.lengths[request]),
            reusable_tokens=int(self._prompts.reusable[request]),
        )
        try:
            await self._ask(self._body(request, answer.session), answer)
        except _NoAnswerError as error:
            answer.outcome, answer.cause = error.outcome, error.cause
        except asyncio.TimeoutError:
            answer.outcome, answer.cause = "timed out", f"not done in {self._target.timeout:g} s"
        except aiohttp.ClientConnectorError as error:
            answer.outcome, answer.cause = "unreachable", str(error)
        except (aiohttp.ClientError, HttpProcessingError, ValueError) as error:
            answer.outcome, answer.cause = "failed", f"its answer broke off: {error}"[:300]
        return answer

    def _body(self, request: int, session: str) -> dict[str, Any]:
        told = {"ctxmem_session": session} if self._trace.named_sessions else {}
        if self._target.hints and (hint := Hint(self._trace.hint[request])):
            told["ctxmem_hint"] = hint.name.lower()
        return {
            "model": self.model,
            "prompt": self._prompts.tokens(request),
            "max_tokens": int(self._prompts.output_lengths[request]),
            "ignore_eos": True,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            "kv_transfer_params": told or None,
        }

    async def _ask(self, body: dict[str, Any], answer: Answer) -> None:
        reply, sent, first = Reply(), time.perf_counter(), None
        async with self._http.post(f"{self._target.url}/v1/completions", json=body) as response:
            if response.status != 200:
                cause = f"{response.status}: {error_message_in(await response.read())}"
                raise _NoAnswerError("rejected" if response.status < 500 else "failed", cause)
            async for line in response.content:
                reply.take_line(line)
                if reply.begun and first is None:
                    first = time.perf_counter()
        if reply.error or first is None or reply.finish_reason not in ("length", "stop"):
            cause = reply.error or f"its answer ended with the reason {reply.finish_reason}"
            raise _NoAnswerError("failed", cause)
        answer.ttft_seconds, answer.cached_tokens = first - sent, reply.cached_tokens
        answer.output_tokens = reply.output_tokens or body["max_tokens"]
