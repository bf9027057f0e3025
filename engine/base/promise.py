"""Waiting, in ways that Ctrl-C can interrupt and that leave nothing locked."""

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from eagre.devices.protocol.errors import CancelledError, DeadlineExceededError

if TYPE_CHECKING:
    from eagre.actors.cluster import Reply


class Promise:
    """Built on a bare lock, because Ctrl-C can leave the lock of a `Condition` or `Future` held."""

    __slots__ = ("_error", "_pending", "_value")

    def __init__(self) -> None:
        self._pending = threading.Lock()
        self._pending.acquire()
        self._error: BaseException | None = None

    def keep(self, value: Any) -> None:
        self._value = value
        self._pending.release()

    def fail(self, error: BaseException) -> None:
        self._error = error.with_traceback(None)
        self._pending.release()

    def wait(self, seconds: float) -> bool:
        """For one waiter, who calls `result` once this is true."""
        return self._pending.acquire(timeout=seconds)

    def result(self) -> Any:
        try:
            if self._error is not None:
                raise self._error
        finally:
            self._error = None  # or the traceback, through this frame, would hold itself
        return self._value


class Deadline:
    def __init__(self, timeout: float | None = None) -> None:
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be a number of seconds or None, not {timeout!r}")
        self._timeout = timeout
        self._end = float("inf") if timeout is None else time.monotonic() + timeout

    def remaining(self) -> float:
        return max(0.0, self._end - time.monotonic())

    def check(self, waiting_for: str) -> None:
        if self.remaining() == 0:
            raise DeadlineExceededError(f"{waiting_for} did not finish within {self._timeout} s; the work goes on")


FOREVER = Deadline()


def wait_for(
    reply: "Reply", deadline: Deadline = FOREVER, what: str = "a call", *, while_: Callable[[], bool] = lambda: True
) -> Any:
    while while_():
        try:
            return reply.get(deadline.remaining())
        except TimeoutError:
            pass
        deadline.check(what)
    raise CancelledError(f"nobody needs {what} any more")
