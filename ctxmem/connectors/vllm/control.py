"""The engine's control calls: resets, pauses, sleep, and the naming of new weights."""

import functools
import logging
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore, EngineCoreProc
from vllm.v1.request import RequestStatus

from ctxmem.connectors.engines import log_through
from ctxmem.connectors.vllm.multi import ours_in, wrap_multi_connector
from ctxmem.connectors.vllm.updates import REVIEW_WEIGHTS
from ctxmem.connectors.vllm.wrapping import wrap

Method = Callable[..., Any]


@functools.cache
def join_engine() -> None:
    """Each connector calls this as it is made, in the scheduler and in the workers."""
    log_through(logging.getLogger("vllm"))
    wrap_multi_connector()
    wrap(Scheduler, "get_kv_connector", _recompute_after_failures)
    wrap(EngineCore, "reset_prefix_cache", _reset)
    wrap(EngineCore, "add_request", _add_request)
    wrap(EngineCore, "resume_scheduler", _resume)
    wrap(EngineCore, "set_weight_version", _set_version)


def _recompute_after_failures(method: Method, scheduler: Any) -> Any:
    """With vLLM's default policy, an evicted block fails its request with HTTP 500.

    The child of a MultiConnector cannot reach that setting. The engine calls this as it starts.
    """
    if any(connector.holds_pages for connector in ours_in(scheduler.connector)):
        scheduler.recompute_kv_load_failures = True
    return method(scheduler)


def _reset(
    method: Method, core: Any, reset_running_requests: bool = False, reset_connector: bool = False
) -> Any:
    scheduler = core.scheduler
    holders = [each for each in ours_in(scheduler.connector) if each.holds_pages]
    if holders and (reset_running_requests or not scheduler.running):
        _finish_transfers(core, holders)
    for connector in holders if reset_running_requests else ():
        for request_id in connector.take_restored_requests():
            _free_pages(scheduler, scheduler.requests[request_id])
    succeeded = method(core, reset_running_requests, reset_connector)
    if succeeded and reset_connector:
        for connector in ours_in(scheduler.connector):
            connector.epoch.pages_are_empty = True
    _review_weights(core)
    return succeeded


def _add_request(method: Method, core: Any, *args: Any, **kwargs: Any) -> Any:
    """A training loop may write the weights between a reset or a wake-up and its first request."""
    if any(connector.epoch.review_is_due for connector in ours_in(core.scheduler.connector)):
        _review_weights(core, again_before_a_request=False)
    return method(core, *args, **kwargs)


def _resume(method: Method, core: Any) -> Any:
    _review_weights(core)
    return method(core)


def _set_version(method: Method, core: Any, weight_version: str) -> Any:
    for connector in ours_in(core.scheduler.connector):
        connector.epoch.set_version(weight_version)
    _review_weights(core)
    return method(core, weight_version)


def _review_weights(core: Any, again_before_a_request: bool = True) -> None:
    """A sleeping worker's weights may not be mapped. They are reviewed when the engine resumes."""
    connectors = list(ours_in(core.scheduler.connector))
    if connectors and not core.model_executor.is_sleeping:
        ranks = core.model_executor.collective_rpc(REVIEW_WEIGHTS)
        for connector in connectors:
            connector.epoch.review(ranks)
            connector.epoch.review_is_due = again_before_a_request


def _finish_transfers(core: Any, connectors: list[Any]) -> None:
    """Runs steps that compute nothing, until the transfers and the steps under way have ended.

    A transfer ends within the client's timeout once it makes no progress.
    """
    scheduler, under_way = core.scheduler, len(core.batch_queue or ())
    state, scheduler._pause_state = scheduler.pause_state, PauseState.PAUSED_ALL
    try:
        while under_way > 0 or any(each.has_pending_push_work() for each in connectors):
            under_way -= 1
            if isinstance(core, EngineCoreProc):
                core._process_engine_step()
                continue
            if not isinstance(core.step_fn, _Stepper):
                core.step_fn = _Stepper(core.step_fn)
            core.post_step(core.step_fn.run_ahead())
            time.sleep(0.001)
    finally:
        scheduler._pause_state = state


class _Stepper:
    """Keeps the outputs of our steps for an engine in its caller's process, which has no queue."""

    def __init__(self, step: Method) -> None:
        self._step, self._outputs = step, deque[Any]()

    def __call__(self) -> Any:
        return (self._outputs.popleft(), False) if self._outputs else self._step()

    def run_ahead(self) -> Any:
        """Returns whether the model has run."""
        outputs, executed = self._step()
        if outputs:
            self._outputs.append(outputs)
        return executed


def _free_pages(scheduler: Any, request: Any) -> None:
    """Treats a request that has been loaded, but has not run yet, as if its load had failed."""
    if request.status is RequestStatus.WAITING_FOR_REMOTE_KVS:
        scheduler.failed_recving_kv_req_ids.add(request.request_id)
    request.num_computed_tokens = 0
    scheduler.kv_cache_manager.free(request)
