"""Runs programs, and the conditions and loops inside them, on an executor of their own."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from eagre.devices.backends.transfers import HOST_TO_DEVICE
from eagre.devices.kernels.registry import Array, Kernel
from eagre.devices.protocol.errors import CancelledError, cancelled
from eagre.devices.protocol.failures import Failure
from eagre.devices.protocol.instructions import Entry, Step
from eagre.devices.protocol.programs import COND, WHILE, Program

if TYPE_CHECKING:
    from eagre.devices.execution.executor import Executor
    from eagre.devices.execution.schedule import Schedule


class FailedInside(Exception):
    """Carries the failure of an op out of the program that it ended."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class CalledOff(Exception):
    """Ends a joint call with the failure that another component had in it."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class JointCalls:
    """A call on a parallel device is joint: all its programs carry one number, under which it can be called off."""

    _CAPACITY = 4096

    def __init__(self) -> None:
        self.causes: dict[int | None, Failure] = {}  # by call
        self.stopped: dict[int, Failure] = {}  # by op. Which ops a cause ends depends on timing, so a replay is told
        self.listening = True  # false while a batch runs again that had finished
        self.alert: Callable[[], None] = lambda: None  # reports this device's failures at once

    def call_off(self, cause: Failure) -> None:
        """From another thread."""
        self.causes.setdefault(cause.call, cause)
        if len(self.causes) > self._CAPACITY:
            del self.causes[next(iter(self.causes))]

    def note_stop(self, device: str, op: int, cause: Failure) -> Failure:
        """Returns the report for the scheduler."""
        self.stopped[op] = replace(cause, stopped=(device, op))
        if len(self.stopped) > self._CAPACITY:
            del self.stopped[next(iter(self.stopped))]
        return self.stopped[op]


class Loaded:
    """A program as a batch, with a free after each value's last use."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.dying = program.last_uses()
        self.runs = 0
        self.schedule: Schedule | None = None
        self.shortcut: Callable[[Sequence[Any]], list[Array]] | None = None
        self.has_custom_ops = any(runs_custom_ops(instruction.step) for instruction in program.instructions)
        self.entries: list[Entry] = []
        steps = {id(step): step for step, _, _ in program.instructions}  # the rounds of a traced loop share theirs
        codes = {key: step.encode() for key, step in steps.items()}
        for step, output, operands in program.instructions:
            self.entries += [(0, codes[id(step)], output, *operands), *self.dying.get(output, ())]

    def __reduce__(self) -> tuple[Any, ...]:
        return Loaded, (self.program,)


def runs_custom_ops(step: Step) -> bool:
    return bool(step.custom) or any(isinstance(value, Loaded) and value.has_custom_ops for value in step.attrs.values())


class Runner:
    """What the kernels of calls, conditions and loops take in place of the array module."""

    def __init__(self, executor: "Executor", is_cancelled: Callable[[], bool], joint_calls: JointCalls) -> None:
        self._executor = executor  # an empty one, which stops at its first failure
        self.is_cancelled = is_cancelled
        self._causes = joint_calls.causes if joint_calls.listening else {}

    def jointly(self, call: int, loaded: Loaded, inputs: Sequence[Any]) -> list[Array]:
        """Runs a program of a joint call, and stops between two ops if that is called off."""
        causes, by_user = self._causes, self.is_cancelled
        self.is_cancelled = lambda: call in causes or by_user()
        if (cause := causes.get(call)) is None:
            try:
                return self(loaded, inputs)
            except FailedInside as inside:
                if inside.failure.error_type is not CancelledError:
                    raise FailedInside(replace(inside.failure, call=call)) from None
                if (cause := causes.get(call)) is None:
                    raise
        raise CalledOff(cause)

    def __call__(self, loaded: Loaded, inputs: Sequence[Any]) -> list[Array]:
        if self._executor.recorder is not None:  # a shortcut would hide the ops from it
            return self._run(loaded, inputs)
        loaded.runs += 1
        if loaded.runs == 1:
            loaded.schedule = self._executor.schedule(loaded)
        if loaded.schedule and (outputs := loaded.schedule.run(inputs, lambda _: not self.is_cancelled())) is not None:
            return outputs
        if loaded.runs == 2:  # preparing one pays only for a program that runs again
            loaded.shortcut = self._executor.hardware.shortcut(loaded.program, partial(self._run, loaded), inputs)
        return loaded.shortcut(inputs) if loaded.shortcut else self._run(loaded, inputs)

    def _run(self, loaded: Loaded, inputs: Sequence[Any]) -> list[Array]:
        executor, store = self._executor, self._executor.store
        for id, value in enumerate(inputs):
            store.borrow(id, value)
        try:
            executor.run_program(loaded.entries, loaded.dying, self.is_cancelled)
            if executor.failures:
                raise FailedInside(executor.failures[0])
            return [self._output(id) for id in loaded.program.outputs]
        finally:
            executor.failures.clear()
            store.clear()

    def _output(self, id: int) -> Array:
        executor = self._executor
        executor.store.expose(id)  # the caller takes the buffer over, so it must not go to the pool
        value = executor.value(id)
        return executor.transfers.inward(value, HOST_TO_DEVICE) if executor.store.is_on_host(id) else value


def call(run: Runner, *inputs: Any, loaded: Loaded, joint: bool = False) -> list[Array]:
    """The last input of a `joint` call is its number."""
    return run.jointly(inputs[-1], loaded, inputs[:-1]) if joint else run(loaded, inputs)


def truth(predicate: Array) -> bool:
    if predicate.size != 1:
        raise ValueError(f"a predicate must be a single value, not of shape {predicate.shape}")
    return bool(predicate.item())


def _cond(run: Runner, predicate: Array, *inputs: Any, if_true: Loaded, if_false: Loaded) -> list[Array]:
    return run(if_true if truth(predicate) else if_false, inputs)


def next_counter(counter: int) -> int:
    """A loop's draws differ in each round, and from those of any other counter that is likely to be used."""
    return (counter * 6364136223846793005 + 1442695040888963407) % 2**64


def entering_loop(inputs: Sequence[Any], counters: tuple[int, ...]) -> list[Any]:
    """Moves the counters to another sequence, or a loop within a loop would repeat the outer one's next rounds."""
    return [value ^ 0x9E3779B97F4A7C15 if position in counters else value for position, value in enumerate(inputs)]


def _while(run: Runner, *inputs: Any, test: Loaded, body: Loaded, count: int, counters: tuple[int, ...]) -> list[Array]:
    """The first `count` inputs are the state. `counters` are the positions of random draws' counters."""
    values = entering_loop(inputs, counters)
    while truth(run(test, values)[0]):
        if run.is_cancelled():
            raise cancelled()
        values[:count] = run(body, values)
        for position in counters:
            values[position] = next_counter(values[position])
    return values[:count]


CONTROL_FLOW = {
    COND: Kernel(_cond, may_view=True, runs_programs=True),
    WHILE: Kernel(_while, may_view=True, runs_programs=True),
}
