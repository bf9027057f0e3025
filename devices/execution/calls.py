"""The state of an op that runs programs: the values that pass between them, and the ways in which it ends early."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from eagre.devices.memory.store import Store
from eagre.devices.protocol.control_flow import truth
from eagre.devices.protocol.errors import CancelledError, cancelled
from eagre.devices.protocol.failures import Failure
from eagre.devices.protocol.programs import Program


class FailedInside(Exception):
    """Carries the failure of an op out of the program that it ended."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class CallStopped(FailedInside):
    """Ends a joint call with the failure that another component had in it."""


class JointCalls:
    """A call on a parallel device is joint: all its programs carry one number, under which it can be stopped."""

    _CAPACITY = 4096

    def __init__(self) -> None:
        self._causes: dict[int | None, Failure] = {}  # by call
        self.stopped: dict[int, Failure] = {}  # by op. Which ops a cause ends depends on timing, so a replay is told
        self.listening = True  # false while a batch runs again that had finished
        self.alert: Callable[[], None] = lambda: None  # reports this device's failures at once

    def stop_call(self, cause: Failure) -> None:
        """From another thread."""
        self._causes.setdefault(cause.call, cause)
        if len(self._causes) > self._CAPACITY:
            del self._causes[next(iter(self._causes))]

    def cause(self, call: int | None) -> Failure | None:
        """The failure for which a call was stopped, if it was."""
        return self._causes.get(call) if self.listening else None

    def ending(self, call: int, failure: Failure) -> FailedInside:
        """How a joint call ends whose program has stopped with this failure."""
        if failure.error_type is not CancelledError:
            return FailedInside(replace(failure, call=call))
        return CallStopped(cause) if (cause := self.cause(call)) else FailedInside(failure)

    def note_stop(self, device: str, op: int, cause: Failure) -> Failure:
        """Returns the report for the scheduler."""
        self.stopped[op] = replace(cause, stopped=(device, op))
        if len(self.stopped) > self._CAPACITY:
            del self.stopped[next(iter(self.stopped))]
        return self.stopped[op]


class Held(int):
    """The id of an array in a call's store. Any other operand is a Python number, such as a random draw's counter."""

    __slots__ = ()


class Call:
    """The device's `Runner`. Buffers pass between stores with their owner counts, so a dying one can be overwritten."""

    def __init__(self, frame: Store, execute: Callable[[Program], None], is_cancelled: Callable[[], bool]) -> None:
        """`execute` runs a program whose inputs are in `frame`, and leaves its outputs there."""
        self._frame, self._execute, self._is_cancelled = frame, execute, is_cancelled
        self.store = Store(frame.memory)
        self.ids = map(Held, itertools.count())

    def run(self, program: Program, inputs: Sequence[Any], donated: int) -> list[Held]:
        frame, store = self._frame, self.store
        try:
            for id, operand in enumerate(inputs):
                if type(operand) is not Held:
                    frame.borrow(id, operand)
                elif id < donated:
                    frame.take(id, store, operand)
                else:
                    frame.link(id, store, operand)
            self._execute(program)
            keep = store.take if len(set(program.outputs)) == len(program.outputs) else store.link
            outputs = list(itertools.islice(self.ids, len(program.outputs)))
            for held, id in zip(outputs, program.outputs, strict=True):
                keep(held, frame, id)
            return outputs
        finally:
            if frame.values:
                frame.clear()

    def holds(self, predicate: Held) -> bool:
        if self._is_cancelled():
            raise cancelled()
        holds = truth(self.store.values[predicate])
        self.store.free(predicate)
        return holds
