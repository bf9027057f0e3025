"""Consecutive elementwise ops of a schedule. Each of the device's threads takes some rows through all of them."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from eagre.devices.backends.blocks import BLOCK, EXACT, is_flat, row_multiple
from eagre.devices.backends.workers import Workers
from eagre.devices.execution.buffers import Assignment
from eagre.devices.execution.prepared import Prepared
from eagre.devices.protocol.programs import Instruction

_SHARED_BYTES = 4 << 20  # of all results; less plain arithmetic is done before another thread is of use
_LONG_ROW = 256  # items


class Sweep:
    """Each result goes to the buffer that it was assigned. Slots are the schedule's."""

    def __init__(self, shape: tuple[int, ...], assignment: Assignment, workers: Workers) -> None:
        self._shape, self._assignment, self._workers = shape, assignment, workers
        self.results: dict[int, int] = {}  # the slot of each one's buffer, by id
        self.dead: list[int] = []  # once it is over
        self._held: dict[int, bool] = {}  # the slots of its operands and buffers, and whether each is cut into rows
        self._calls: list[tuple[Callable[..., Any], list[int], int]] = []
        self._askew: set[int] = set()  # allocations of which one thread may read another's rows
        self._nbytes = 0
        self._is_exact = True

    def admits(self, instruction: Instruction) -> bool:
        shape, allocation = instruction.step.outputs[0].shape, self._assignment.holders[instruction.output]
        return shape == self._shape and allocation not in self._askew

    def add(self, instruction: Instruction, op: Prepared, operands: Sequence[int], buffer: int) -> None:
        step, holders, views = instruction.step, self._assignment.holders, self._assignment.views
        sources = [self.results.get(slot, slot) for slot in operands]
        for slot, spec in zip(sources, step.inputs, strict=True):
            self._held[slot] = spec.ndim == len(self._shape) and spec.shape[0] > 1
            if slot in holders and (slot in views or spec.shape != self._shape):
                self._askew.add(holders[slot])
        self._held[buffer] = True
        self._calls.append((op.call, sources, buffer))
        self.results[instruction.output] = buffer
        self._nbytes += op.nbytes
        self._is_exact &= step.op in EXACT

    def __call__(self, slots: list[Any]) -> Any:
        """Fills the slots of its results, and returns the first."""
        length, multiple = self._shape[0], row_multiple(self._shape)
        threads = min(self._workers.count, math.prod(self._shape) // BLOCK) if self._is_shareable(slots) else 1
        rows = math.ceil(length / threads / multiple) * multiple
        self._workers.share(partial(self._work, slots, rows), range(0, length, rows))
        for id, buffer in self.results.items():
            slots[id] = slots[buffer]
        return slots[next(iter(self.results))]

    def _is_shareable(self, slots: list[Any]) -> bool:
        if self._is_exact:
            return self._nbytes >= _SHARED_BYTES
        return all(is_flat(slots[slot], self._shape) for slot in self._held if type(slots[slot]) is np.ndarray)

    def _work(self, slots: list[Any], rows: int, starts: Iterable[int]) -> None:
        if self._is_exact and self._askew and self._shape[-1] >= _LONG_ROW:
            np.setbufsize(_LONG_ROW)  # or NumPy would first copy a slice's rows together. It holds for this work alone
        for start in starts:
            part = {slot: slots[slot][start : start + rows] if cut else slots[slot] for slot, cut in self._held.items()}
            for call, sources, buffer in self._calls:
                call(*[part[slot] for slot in sources], out=part[buffer])
