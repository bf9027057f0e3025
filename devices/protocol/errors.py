"""The exceptions that a failed op raises. Each is also the builtin that a NumPy user would catch."""

from typing import Any


class OpError(Exception):
    """An op failed. `message` says why, `op` names it, and `device` is where it was placed."""

    __module__ = "eagre.errors"

    def __init__(self, message: str, op: str | None = None, device: str | None = None) -> None:
        Exception.__init__(self, message)  # not super(): a kernel's own class may be mixed in
        self.message = message
        self.op = op
        self.device = device
        self._origin = ""
        self._failure: Any = None  # the record that this was raised from, if any

    def __str__(self) -> str:
        return f"{self.op}: {self.message}{self._origin}" if self.op else self.message

    def __reduce__(self) -> tuple[Any, ...]:
        if self._failure is not None:  # arriving through `ray.get` counts as a read
            return self._failure.surface, ()
        return type(self), (self.message, self.op, self.device)


class InvalidArgumentError(OpError, ValueError):
    """An input's shape or value does not suit the op, or the op cannot be placed."""

    __module__ = "eagre.errors"


class OutOfRangeError(InvalidArgumentError, IndexError):
    """An index or axis lies outside the tensor."""

    __module__ = "eagre.errors"


class NotFoundError(OpError, LookupError):
    """Something asked for by name does not exist."""

    __module__ = "eagre.errors"


class FailedPreconditionError(OpError, RuntimeError):
    """The state does not allow the op: an uninitialized variable, a closed context."""

    __module__ = "eagre.errors"


class ResourceExhaustedError(OpError, MemoryError):
    """The device has no room for the result."""

    __module__ = "eagre.errors"


class DeadlineExceededError(OpError, TimeoutError):
    """A wait reached its timeout. The work goes on."""

    __module__ = "eagre.errors"


class CancelledError(OpError):
    """The op was cancelled before it ran."""

    __module__ = "eagre.errors"


class UnavailableError(OpError):
    """A device, or the data that it held, is gone."""

    __module__ = "eagre.errors"


def cancelled() -> CancelledError:
    return CancelledError("cancelled by eg.cancel() before it ran")
