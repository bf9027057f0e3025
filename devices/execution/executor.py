"""Runs one client's batches on a device, in order. A failed op's outputs hold the failure."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from operator import length_hint
from typing import Any

import numpy as np

from eagre.devices.backends.hardware import Hardware
from eagre.devices.backends.transfers import DEVICE_TO_HOST, HOST_TO_DEVICE, Transfers
from eagre.devices.execution.calls import CalledOff, FailedInside, JointCalls, Loaded, Runner
from eagre.devices.execution.fusion import Run
from eagre.devices.execution.liveness import last_uses
from eagre.devices.execution.prepared import Prepared, PreparedSteps
from eagre.devices.execution.progress import Progress
from eagre.devices.execution.recording import Recorder
from eagre.devices.execution.rounds import Round, Rounds
from eagre.devices.execution.schedule import Schedule
from eagre.devices.kernels import collectives
from eagre.devices.memory.allocator import LARGE
from eagre.devices.memory.store import Store
from eagre.devices.memory.usage import LargestValues
from eagre.devices.protocol import errors, variants
from eagre.devices.protocol.answers import unpack_export
from eagre.devices.protocol.failures import Diagnosis, Failure, diagnose
from eagre.devices.protocol.instructions import OPERANDS, OUTPUT, RECEIVE, STEP, Entry, Record, Step
from eagre.devices.protocol.specs import Spec, spec_of

# Waits for the value of a `receive` op, by output id, for as long as the callback returns false.
# The last argument names where it comes from.
Receive = Callable[[int, Callable[[], bool], str], Any]


class Executor:
    def __init__(self, client: str, hardware: Hardware, loss: Failure | None = None) -> None:
        """`loss` stands for every value that died with an earlier epoch of this device."""
        self.client = client
        self.store = Store(hardware.memory)
        self.hardware = hardware
        self.transfers = Transfers(hardware)
        self.cancel_below = 0  # ops with lower ids are cancelled; another thread sets it
        self.failures: list[Failure] = []  # root causes that the scheduler has not acknowledged
        self.progress = Progress.blank()
        self.recorder: Recorder | None = None  # while a profile is open
        self._largest_values = LargestValues(self.store)
        self.joint_calls = JointCalls()
        self._prepared = PreparedSteps(hardware)
        self._loss = loss or Failure(client, -1, errors.UnavailableError, "the value is not on its device")
        self._rounds = Rounds(self.store, hardware)
        self._next_round = 0  # the position in the batch before which none begins
        self._entries: Sequence[Entry] = ()
        self._dying: dict[int, list[int]] | None = None
        self._inner: Executor | None = None  # runs the programs that this one's ops call
        self._call_is_cancelled: Callable[[], bool] | None = None  # set if this is such an inner one

    def define(self, definitions: dict[str, bytes]) -> None:
        for key, definition in definitions.items():
            if key.startswith("variant"):
                variants.define(definition)
            else:
                self._prepared.custom.define(key, definition)

    def forget(self, key: str) -> None:
        self._prepared.forget(key)

    def value(self, id: int) -> Any:
        return self.store.values.get(id, self._loss)

    def outgoing(self, id: int, direction: str) -> Any:
        """A value in the form in which it travels, or a failure."""
        value = self.value(id)
        if type(value) is Failure:
            return value
        try:
            return self.transfers.outward(value, direction, on_host=self.store.is_on_host(id))
        except Exception as error:
            self.hardware.synchronize()  # the error may mean that the device is lost
            error_type, message, cause_type, stack = diagnose(error, with_stack=True)
            self.failures.append(Failure(self.client, id, error_type, message, "copy", None, None, cause_type, stack))
            return self.failures[-1]

    @np.errstate(all="ignore")
    def run(self, entries: Sequence[Entry], receive: Receive) -> None:
        self.hardware.prepare_thread()
        self._dying = None
        self._run_entries(entries, receive)

    def run_program(
        self, entries: Sequence[Entry], dying: dict[int, list[int]], is_cancelled: Callable[[], bool]
    ) -> None:
        """Runs up to the first failure. A program's last uses are known beforehand, and it receives nothing."""
        self._dying, self._call_is_cancelled = dying, is_cancelled
        self._run_entries(entries, _receive_nothing)

    def schedule(self, loaded: Loaded) -> Schedule | None:
        ops = [self._prepared[entry[STEP]] for entry in loaded.entries if not isinstance(entry, int)]
        return Schedule.of(loaded.program, ops, self.hardware)

    def _run_entries(self, entries: Sequence[Entry], receive: Receive) -> None:
        self._entries, self._next_round = entries, 0
        memory, values, buffers = self.store.memory, self.store.values, self.store.buffers
        steps, running = self._prepared, self.progress.running
        entry: Any
        remaining = iter(entries)
        for entry in remaining if self.recorder is None else self.recorder.timed(entries, remaining):
            if type(entry) is int:
                if entry in buffers or entry not in values:
                    self.store.free(entry)
                else:
                    memory.current -= values.pop(entry).nbytes
                continue
            prepared = steps[entry[STEP]]
            running[0] = id = entry[OUTPUT]
            quick = prepared.quick
            current = memory.current + prepared.nbytes
            # A new peak takes the careful path, which also checks the limit.
            if quick is not None and current <= memory.peak and id >= self.cancel_below:
                try:
                    values[id] = quick(values, entry)
                    memory.current = current
                    continue
                except Exception:  # the careful path finds out why
                    pass
            if prepared.is_ordinary and self._run_ordinary(prepared, entry):
                continue
            position = len(entries) - length_hint(remaining) - 1
            if (prepared.suits_a_round and (done := self._run_round(position))) or (
                prepared.on_block and (done := self._run_in_blocks(position))
            ):
                list(islice(remaining, done - 1))
            else:
                self._run_carefully(prepared, entry, receive)
            if self._call_is_cancelled is not None and self.failures:
                break
        self._entries, self._dying = (), None

    def _run_ordinary(self, prepared: Prepared, record: Record) -> bool:
        """Runs an op to which nothing unusual happens. Otherwise it changes nothing, and returns false."""
        values, operands, sources = self.store.values, list(record[OPERANDS:]), []
        for position in prepared.positions:
            sources.append(source := record[position])
            value = operands[position - OPERANDS] = values.get(source)
            if type(value) is not np.ndarray:
                return False
        if self._is_cancelled(record[OUTPUT]):
            return False
        try:
            result = prepared.call(*operands)
            if type(result) is list:
                return False
            result = np.asarray(result)
            if (result.dtype, result.shape) != prepared.step.outputs[0]:
                return False
            self.store.put(record[OUTPUT], result, sources)
        except Exception:
            return False
        return True

    def _run_round(self, start: int) -> int:
        """Runs a round of a loop by its schedule, if it has one. Returns how many entries it has done."""
        if start < self._next_round or self.recorder is not None:  # a schedule would hide the ops from a profile
            return 0
        round = Round(self._entries, start, self._prepared, self._last_uses())
        self._next_round = round.end
        return round.end - start if self._rounds.run(round, self._may_start) else 0

    def _may_start(self, id: int) -> bool:
        self.progress.running[0] = id
        return not self._is_cancelled(id)

    def _run_in_blocks(self, start: int) -> int:
        """Fuses the elementwise ops from this position on, if that pays. Returns how many entries it has done."""
        run = Run.at(self._entries, start, self._prepared, self.store, self._is_cancelled)
        dying, workers = self._last_uses(), self.hardware.workers
        blocks = run.plan((source for id in run.ops for source in dying.get(id, ())), workers)
        if blocks is None:
            return 0
        try:
            run.compute(blocks, workers)
        except Exception as error:  # the host is out of memory. Inputs may be overwritten, so there is no second try
            first = next(iter(run.ops))
            failure = self._fail(run.ops[first][0].step, first, [], diagnose(error))
            for id in run.outputs:
                self.store.free(id)
                self.store.put(id, failure)
        run.free_the_dead()
        return run.length

    def _run_carefully(self, prepared: Prepared, record: Record, receive: Receive) -> None:
        step, first = prepared.step, record[OUTPUT]
        sources = prepared.input_ids(record)
        dying = self._last_uses().get(first, ()) if prepared.nbytes >= LARGE else ()
        operands = list(record[OPERANDS:])
        for position in prepared.positions:
            operands[position - OPERANDS] = self.store.values.get(record[position], self._loss)
        ids = range(first, first + len(step.outputs))
        separate = self.hardware.has_own_memory
        try:
            if prepared.exposes_inputs:
                for source in sources:
                    self.store.expose(source)
            if separate:
                self._bring_together(prepared, record, operands)
            results = self._compute(prepared, first, operands, dying, receive)
            for id, result in zip(ids, results, strict=True):
                self.store.put(id, result, sources, on_host=separate and (step.on_host or _is_text(result)))
                sources.append(id)
            if step.is_upload:
                self.store.note_upload(first)
        except Exception as error:
            self.hardware.synchronize()  # the error may mean that the device is lost
            if isinstance(error, CalledOff):
                failure, here = error.failure, self._prepared.custom.components[step.device].device
                self.failures.append(self.joint_calls.note_stop(here, first, failure))
            elif isinstance(error, FailedInside):
                failure = self._note(error.failure.called_from(step.site, first))
            else:
                users = bool(step.custom) and not prepared.kernel.runs_programs
                failure = self._fail(step, first, operands, diagnose(error, with_stack=users))
            # Peers should not wait for the end of this batch, and no replay could find these failures again.
            if failure.call is not None or step.impure:
                self.joint_calls.alert()
            for id in ids:
                self.store.free(id)
                self.store.put(id, failure)
        for id in dying:
            self.store.free(id)

    def _bring_together(self, prepared: Prepared, record: Record, operands: list[Any]) -> None:
        """On a GPU, copies operands to the side, host or card, on which the op runs."""
        step = prepared.step
        if step.op in ("shape", "size"):  # they read no item
            return
        for position in prepared.positions[: len(prepared.positions) - len(step.late)]:
            value, on_host = operands[position - OPERANDS], self.store.is_on_host(record[position])
            if on_host != step.on_host and type(value) is not Failure and not _is_text(value):
                move = self.transfers.inward if on_host else self.transfers.outward
                operands[position - OPERANDS] = move(value, HOST_TO_DEVICE if on_host else DEVICE_TO_HOST)

    def _compute(
        self, prepared: Prepared, id: int, operands: list[Any], dying: Sequence[int], receive: Receive
    ) -> Sequence[Any]:
        step, kernel = prepared.step, prepared.kernel
        if kernel.handles_failures:
            return kernel.run(prepared.xp, *operands, **step.attrs)
        if (failure := self._obstacle(prepared, id, operands)) is not None:
            return [failure] * len(step.outputs)
        if step.op == RECEIVE:
            is_upload = step.is_upload  # cancelling work must not lose data
            data = receive(id, lambda: id < self.cancel_below and not is_upload, step.attrs.get("source", "its source"))
            if type(data) is Failure:
                return [data]
            if "source" in step.attrs:  # from another device; a user's bytes are never unpickled
                data = unpack_export(data)
            results = self.transfers.inward(data, step.attrs.get("direction", HOST_TO_DEVICE), on_host=step.on_host)
        elif kernel.runs_programs:
            results = kernel.run(self._runner(id), *operands, **step.attrs)
        else:
            results = self._call(prepared, operands, dying)
            if step.op == "constant":
                self.transfers.count(HOST_TO_DEVICE, prepared.nbytes)
        if not isinstance(results, (list, tuple)):
            (spec,) = step.outputs
            return [_checked(prepared.xp, results, spec)]
        return [_checked(prepared.xp, result, spec) for result, spec in zip(results, step.outputs, strict=True)]

    def _obstacle(self, prepared: Prepared, id: int, operands: list[Any]) -> Failure | None:
        """The failure that keeps an op from running: an input's, a cancellation, or its own refusal."""
        step = prepared.step
        if Failure in map(type, operands):
            return min((x for x in operands if type(x) is Failure), key=lambda failure: failure.precedence)
        if id in self.joint_calls.stopped:
            return self.joint_calls.stopped[id]
        if step.refusal is not None:
            return self._fail(step, id, [], step.refusal)
        if prepared.kernel.cancellable and self._is_cancelled(id):
            return self._fail(step, id, [], diagnose(errors.cancelled()))
        return None

    def _is_cancelled(self, id: int) -> bool:
        return id < self.cancel_below or (self._call_is_cancelled is not None and self._call_is_cancelled())

    def _runner(self, id: int) -> Runner:
        if self._inner is None:
            self._inner = Executor(self.client, self.hardware)
            self._inner._prepared, self._inner.transfers = self._prepared, self.transfers
        self._inner.recorder = self.recorder
        return Runner(self._inner, lambda: self._is_cancelled(id), self.joint_calls)

    def _call(self, prepared: Prepared, operands: list[Any], dying: Sequence[int]) -> Any:
        step, attrs = prepared.step, {}
        if step.late:
            operands, late = operands[: -len(step.late)], operands[-len(step.late) :]
            attrs = {name: _as_attribute(v) for name, v in zip(step.late, late, strict=True)}
        if prepared.takes_buffer:
            attrs["out"] = self._output_buffer(prepared, operands, dying)
        elif not (step.on_host or prepared.kernel.may_view):  # those may take none of the device's memory
            self.store.memory.require(prepared.nbytes)
        return prepared.call(*operands, **attrs)

    def _output_buffer(self, prepared: Prepared, operands: list[Any], dying: Sequence[int]) -> Any:
        """A dying input that the kernel may overwrite, else a buffer from the pool."""
        spec = prepared.step.outputs[0]
        for id in dying:
            if self.store.can_overwrite(id, spec):
                value = self.store.values[id]
                if any(value is operand for operand in operands[: prepared.kernel.overwrites]):
                    return value
        self.store.memory.require(prepared.nbytes)
        return self.store.memory.allocate(spec)

    def _last_uses(self) -> dict[int, list[int]]:
        if self._dying is None:  # only batches with a large op pay for the scan
            self._dying = last_uses(self._entries, self._prepared)
        return self._dying

    def _fail(self, step: Step, id: int, operands: list[Any], diagnosis: Diagnosis) -> Failure:
        error_type, message, cause_type, stack = diagnosis
        failure = Failure(self.client, id, error_type, message, step.op, step.device, step.site, cause_type, stack)
        if (component := self._prepared.custom.components.get(step.device)) is not None:
            failure = replace(failure, device=component.device, component=str(component))
        if step.op == collectives.AGREE:  # its own name and operands would tell a user nothing
            failure = replace(failure, op=step.attrs["collective"])
        elif inputs := [str(spec_of(operand)) for operand in operands if hasattr(operand, "dtype")]:
            failure = replace(failure, message=f"{message}; inputs: {', '.join(inputs)}")
        return self._note(failure)

    def _note(self, failure: Failure) -> Failure:
        if failure.error_type is errors.ResourceExhaustedError and self._call_is_cancelled is None:
            failure = replace(failure, usage=self._largest_values())
        # The user asked for a cancellation, so it needs no report; but it does end a program.
        if failure.error_type is not errors.CancelledError or self._call_is_cancelled is not None:
            self.failures.append(failure)
        else:
            self.progress.note_cancelled(failure.id)
        return failure


def _receive_nothing(id: int, is_cancelled: Callable[[], bool], source: str) -> Any:
    raise errors.UnavailableError(f"a program cannot receive a value from {source}")


def _as_attribute(value: Any) -> Any:
    if value.dtype.kind not in "iu" or value.ndim > 1:
        raise ValueError(f"a shape or axis must be an integer scalar or vector, not {spec_of(value)}")
    return tuple(value.tolist()) if value.ndim else int(value)


def _is_text(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind == "T"


def _checked(xp: Any, result: Any, predicted: Spec) -> Any:
    if not (type(result) is np.ndarray and result.dtype.hasobject):  # strings and variants are NumPy's everywhere
        result = xp.asarray(result, dtype=predicted.dtype if type(result) is str else None)
    if (result.dtype, result.shape) != predicted and not predicted.admits(spec_of(result)):
        raise ValueError(f"the result is {spec_of(result)}, but {predicted} was declared")
    return result
