"""Asking devices for something, and waiting for the answer in a way that cannot hang."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from eagre.actors import scheduler_state as events
from eagre.devices.errors import UnavailableError
from eagre.devices.failures import Failure
from eagre.devices.instructions import Request
from eagre.engine.flight import Call
from eagre.engine.lane import Lane
from eagre.engine.promise import FOREVER, Deadline, wait_for
from eagre.engine.runtime import Runtime

_READS = ("fetch", "describe")
_CONTROL_SECONDS = 0.05
_PROMPT_SECONDS = 0.003
_ATTEMPTS = 20  # in case it is the request itself that kills the device

# A notebook puts here what shows a long wait's progress: an object to `update()` and `close()`, or `None`.
watch_wait: Callable[[Runtime, Lane], Any] = lambda runtime, lane: None  # noqa: E731


def request_all(runtime: Runtime, requests: Sequence[tuple[Lane, Request]], deadline: Deadline = FOREVER) -> list[Any]:
    """Each device's answer, after its pending ops; from one that is lost, a `Failure` instead."""
    sender = runtime.sender
    calls = sender.run(lambda: [sender.send(lane, request) for lane, request in requests])
    return [_answer(runtime, call, request, deadline) for call, (_, request) in zip(calls, requests, strict=True)]


def request_one(runtime: Runtime, lane: Lane, request: Request, deadline: Deadline = FOREVER) -> Any:
    """One device's answer, as quickly as can be."""
    sender = runtime.sender
    call = sender.send_now(lane, request) or sender.run(lambda: sender.send(lane, request))
    answer = runtime.cluster.guarded(call.reply.get_small, min(_PROMPT_SECONDS, deadline.remaining()))
    if answer is not None:
        call.note_answer()
    return raise_failure(answer if answer is not None else _answer(runtime, call, request, deadline))


def raise_failure(answer: Any) -> Any:
    if type(answer) is Failure:
        raise answer.surface()
    return answer


def control(runtime: Runtime, lane: Lane, method: str, *args: Any) -> Call:
    """Calls a method that the device answers even while a kernel runs."""

    def call() -> Call:
        if lane.entries or not lane.started:
            runtime.sender.send(lane)
        return Call(lane, lane.flight, 0, runtime.cluster.call(lane.device, method, *args))

    return runtime.sender.run(call)


def _answer(runtime: Runtime, call: Call, request: Request, deadline: Deadline) -> Any:
    """Asks again whenever the device is rebuilt."""
    lane, sender = call.lane, runtime.sender
    for _ in range(_ATTEMPTS):
        try:
            return _wait(runtime, call, request, deadline)
        except UnavailableError as error:
            cause = error.message
        if (loss := runtime.mourn(call, cause)) is not None:
            return loss
        call = sender.run(lambda: sender.send(lane, request))
    raise UnavailableError(f"{lane.device} died {_ATTEMPTS} times before it could answer ({cause})")


def _wait(runtime: Runtime, call: Call, request: Request, deadline: Deadline) -> Any:
    lane, overtaking, progress = call.lane, None, None
    try:
        while not call.is_stale:  # of an object on a lost node, Ray gives up only after half a minute
            with suppress(TimeoutError):
                answer = call.reply.get(deadline.remaining())
                call.note_answer()
                return answer if answer is not None or overtaking is None else wait_for(overtaking.reply)
            # The values may exist already, with only later, slower ops between them and this read.
            if request.method in _READS:
                overtaking = overtaking or control(runtime, lane, "overtake", runtime.client, call.number, request)
                if overtaking.reply.done(_CONTROL_SECONDS) and not call.is_stale:
                    if (answer := wait_for(overtaking.reply)) is not None:
                        return answer
                    overtaking = None
            deadline.check(f"the work on {lane.device}")
            if progress := progress or watch_wait(runtime, lane):
                progress.update()
    finally:
        if progress:
            progress.close()
    raise UnavailableError("its process has been replaced")


def is_ready(runtime: Runtime, lane: Lane, id: int) -> bool:
    """Whether a read would not have to wait. A device that is still starting has nothing ready."""
    if lane.loss_of(id):
        return True
    call = control(runtime, lane, "holds", runtime.client, id)
    try:
        return call.reply.get()
    except TimeoutError:
        return False
    except UnavailableError as error:
        return runtime.mourn(call, error.message) is not None


def settle(runtime: Runtime, deadline: Deadline = FOREVER) -> tuple[Failure | None, int]:
    """Waits for all pending ops. Returns the earliest unread failure, and how many there are."""
    lanes = runtime.sender.run(lambda: [lane for lane in runtime.sender.lanes if lane.active])
    for unreported in request_all(runtime, [(lane, Request("settle")) for lane in lanes], deadline):
        if type(unreported) is list and unreported:
            runtime.ask(events.OpsFailed(tuple(unreported)))
    return unread(runtime)


def unread(runtime: Runtime) -> tuple[Failure | None, int]:
    return runtime.ask(events.UnreadAsked(runtime.client))
