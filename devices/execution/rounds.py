"""Recognises the rounds of an eager loop in a batch, so that they run by a schedule, as if they had been traced.

An op on a megabyte or so pushes the interpreter out of the cache, and the executor's accounts for the next op then take
about as long as its kernel. A schedule has done them beforehand.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from eagre.devices.backends.hardware import Hardware
from eagre.devices.execution.prepared import Prepared, PreparedSteps
from eagre.devices.execution.schedule import Schedule
from eagre.devices.memory.allocator import LARGE
from eagre.devices.memory.store import Store
from eagre.devices.protocol.errors import ResourceExhaustedError
from eagre.devices.protocol.instructions import OPERANDS, OUTPUT, STEP, Entry, Role
from eagre.devices.protocol.programs import Instruction, Program
from eagre.devices.protocol.specs import spec_of

_MIN_LARGE_OPS = 4  # of a round; with fewer, finding it costs what it saves
_MAX_OPS = 128
_CAPACITY = 256


class Round:
    """The ops from a position in a batch until the first comes again, or one needs the executor."""

    def __init__(
        self, entries: Sequence[Entry], start: int, steps: PreparedSteps, dying: Mapping[int, Sequence[int]]
    ) -> None:
        self.ops: list[Prepared] = []
        self.ids: list[int] = []  # of their outputs
        self.wiring: list[int] = []  # for each operand that is a value: an earlier op's number, or ~ an input's
        self.immediates: list[Any] = []
        self.inputs: list[int] = []
        self.dead: set[int] = set()  # once it is over
        self.large_ops = 0
        ops, wiring, dead = self.ops, self.wiring, self.dead
        numbers: dict[int, int] = {}  # by id
        self.end = len(entries)
        entry: Any
        for position in range(start, len(entries)):
            if type(entry := entries[position]) is int:
                dead.add(entry)
                continue
            op = steps[entry[STEP]]
            if not op.suits_a_round or len(ops) == _MAX_OPS or (self.large_ops >= _MIN_LARGE_OPS and op is ops[0]):
                self.end = position
                break
            for role, operand in zip(op.step.roles, entry[OPERANDS:], strict=True):
                if role is not Role.VALUE:
                    self.immediates.append(operand)
                    continue
                if operand not in numbers:
                    numbers[operand] = ~len(self.inputs)
                    self.inputs.append(operand)
                wiring.append(numbers[operand])
            numbers[entry[OUTPUT]] = len(ops)
            ops.append(op)
            self.ids.append(entry[OUTPUT])
            dead.update(dying.get(entry[OUTPUT], ()))
            self.large_ops += op.nbytes >= LARGE
        self.outputs = {id: number for id, number in numbers.items() if number >= 0 and id not in dead}

    def program(self, inputs: Sequence[Any]) -> Program:
        wiring, immediates, first = iter(self.wiring), iter(self.immediates), len(inputs)

        def operand(role: Role) -> Any:
            if role is not Role.VALUE:
                return next(immediates)
            number = next(wiring)
            return ~number if number < 0 else first + number

        steps = enumerate((op.step for op in self.ops), first)
        instructions = tuple(Instruction(step, id, tuple(map(operand, step.roles))) for id, step in steps)
        outputs = tuple(first + number for number in self.outputs.values())
        return Program("a round", tuple(map(spec_of, inputs)), instructions, outputs)


class _Shape(NamedTuple):
    """What rounds with one schedule have in common."""

    ops: tuple[Prepared, ...]
    wiring: tuple[int, ...]
    outputs: tuple[int, ...]


class Rounds:
    def __init__(self, store: Store, hardware: Hardware) -> None:
        self._store, self._hardware = store, hardware
        self._seen: set[_Shape] = set()
        self._schedules: dict[_Shape, Schedule | None] = {}

    def run(self, round: Round, may_start: Callable[[int], bool]) -> bool:
        """Runs a round that it has seen before, if nothing unusual happens. Otherwise it leaves its ops to be run."""
        store = self._store
        inputs = [store.values.get(id) for id in round.inputs]
        if round.large_ops < _MIN_LARGE_OPS or any(type(value) is not np.ndarray for value in inputs):
            return False
        for id in round.dead.difference(round.inputs):
            store.free(id)
        schedule, ids = self._schedule(round, inputs), [*round.inputs, *round.ids]  # by the program's own
        results = schedule.run(inputs, lambda id: may_start(ids[id]), round.immediates) if schedule else None
        if results is None or not self._keep(round, results):
            return False
        for id in round.dead.intersection(round.inputs):
            store.free(id)
        return True

    def _keep(self, round: Round, results: Sequence[Any]) -> bool:
        sources = list(round.inputs)
        try:
            for id, result in zip(round.outputs, results, strict=True):
                self._store.put(id, result, sources)
                sources.append(id)
        except ResourceExhaustedError:  # a kernel returned part of a larger buffer
            for id in round.outputs:
                self._store.free(id)
            return False
        return True

    def _schedule(self, round: Round, inputs: Sequence[Any]) -> Schedule | None:
        shape = _Shape(tuple(round.ops), tuple(round.wiring), tuple(round.outputs.values()))
        if shape in self._schedules:
            return self._schedules[shape]
        if len(self._seen) >= _CAPACITY:
            self._seen.clear()
            self._schedules.clear()
        if shape in self._seen:
            self._schedules[shape] = Schedule.of(round.program(inputs), round.ops, self._hardware)
        self._seen.add(shape)
        return self._schedules.get(shape)
