"""Waiting for, forgetting and cancelling the current context's work."""

from eagre.actors import scheduler_state as events
from eagre.devices.protocol.instructions import Request
from eagre.engine.base.deadlines import Deadline
from eagre.engine.base.waits import waits
from eagre.engine.client.queues import Cancellation
from eagre.engine.client.sender import Sender
from eagre.engine.runtime.context import context
from eagre.engine.runtime.requests import wait_for_pending


@waits("async_wait")
def async_wait(timeout: float | None = None) -> None:
    """Waits for all pending ops, and raises the earliest failure that nobody has read."""
    deadline, runtime = Deadline(timeout), context()._started
    if runtime is None:
        return
    failure, count = wait_for_pending(runtime, deadline)
    if failure is not None:
        raise _with_count(failure.surface(), count - 1)  # in no local, which would tie it to its traceback


def _with_count(error: Exception, others: int) -> Exception:
    if others:
        error.add_note(f"{others} later failures are also unread; eg.async_clear_error() forgets them")
    return error


def async_clear_error() -> None:
    """Forgets the failures of all ops so far, and gives variables back their last good values."""
    current = context()
    if (runtime := current._started) is not None:
        runtime.invalidate_copies()
        runtime.ask(events.FailuresCleared(runtime.client, next(runtime.sender.ids)))
        for reference in current._variables.valuerefs():
            if (variable := reference()) is not None:
                variable._restore()


def cancel() -> None:
    """Cancels the ops that have not started. Reading their results raises `CancelledError`."""
    if (runtime := context()._started) is not None:
        below = next(runtime.sender.ids)
        runtime.invalidate_copies()
        runtime.sender.run(lambda: _note_cancellation(runtime.sender, below))
        runtime.ask(events.CancelAsked(runtime.client, below))


def _note_cancellation(sender: Sender, below: int) -> None:
    sender.flush()  # so that the scheduler knows every device with work
    for queue in sender.queues:
        if unfinished := queue.in_flight.unfinished():
            call = sender.send(queue, Request("cancelled"))
            queue.cancellations.append(Cancellation(unfinished[0].number, below, call))
