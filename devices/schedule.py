"""Runs a program on the CPU as a straight line of bound kernels, in the buffers that were assigned to its values.

A schedule keeps no books while it runs, and explains nothing. Its ops are pure and write to no input, so
whenever something unforeseen happens, the executor can run the program again from the start.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from eagre.devices.buffers import Assignment, assign_buffers
from eagre.devices.instructions import Role
from eagre.devices.memory import LARGE, Memory, root_of
from eagre.devices.prepared import Prepared
from eagre.devices.programs import FUSED, Program
from eagre.devices.specs import Spec

_MAX_BYTES = 64 << 20  # a call holds all its buffers throughout; with more, the executor's own cost does not show


class _Unforeseen(Exception):
    """A result is not what the assignment expects, such as a `reshape` that had to copy."""


class _Line(NamedTuple):
    call: Callable[..., Any]
    operands: Callable[[list[Any]], Sequence[Any]]  # picks them from the slots
    output: int
    dead: Sequence[int]  # the slots to empty afterwards
    may_be_slow: bool


class Schedule:
    """Slots hold the program's values, by id, then its immediates and its buffers."""

    def __init__(self, program: Program, ops: Sequence[Prepared], memory: Memory) -> None:
        self._program, self._memory = program, memory
        assignment, last_uses = assign_buffers(program), program.last_uses()
        self._slots: list[Any] = [None] * (max(assignment.holders, default=-1) + 1)
        self._buffers: dict[int, dict[Spec, int]] = {}  # for each allocation, the slot of each spec that it takes
        self._lines = []
        self._is_apt = True
        for (step, id, operands), op in zip(program.instructions, ops, strict=True):
            slots = [x if role is Role.VALUE else self._hold(x) for role, x in zip(step.roles, operands, strict=True)]
            (spec,) = step.outputs
            call: Callable[..., Any]
            if op.takes_buffer:
                guises = self._buffers.setdefault(assignment.holders[id], {})
                if spec not in guises:
                    guises[spec] = self._hold(None)
                call, slots = partial(_into, op.call), [guises[spec], *slots]
            elif op.quick:
                call = op.call if spec.shape else partial(_scalar, op.call)
            else:
                call = partial(_as_assigned, op.call, spec, id in assignment.views)
            self._lines.append(_Line(call, _picker(slots), id, last_uses.get(id, ()), not op.quick))
        self._returned = {assignment.holders[id] for id in program.outputs}
        self.nbytes = self._peak(assignment, last_uses)

    @classmethod
    def of(cls, program: Program, ops: Sequence[Prepared], memory: Memory) -> "Schedule | None":
        """Nothing if an op needs the executor: it is not plain, or is large enough to be worked through in blocks."""
        if all(op.is_plain and not op.on_block and (op.step.op != FUSED or op.nbytes < LARGE) for op in ops):
            schedule = cls(program, ops, memory)
            return schedule if schedule.nbytes <= _MAX_BYTES else None
        return None

    def run(self, inputs: Sequence[Any], is_cancelled: Callable[[], bool]) -> list[Any] | None:
        """The program's outputs, or nothing if the executor must run it: to say why it stopped, or how it failed."""
        try:
            return self._run(inputs, is_cancelled) if self._is_apt else None
        except _Unforeseen:
            self._is_apt = False
        except Exception:
            pass
        return None

    def _run(self, inputs: Sequence[Any], is_cancelled: Callable[[], bool]) -> list[Any] | None:
        memory, slots, taken = self._memory, self._slots.copy(), []
        slots[: len(inputs)] = inputs
        memory.charge(self.nbytes)
        try:
            for allocation, guises in self._buffers.items():
                root = None
                for spec, slot in guises.items():
                    slots[slot] = memory.allocate(spec) if root is None else np.ndarray(spec.shape, spec.dtype, root)
                    root = root_of(slots[slot])
                if allocation not in self._returned:
                    taken.append(root)
            for call, operands, output, dead, may_be_slow in self._lines:
                if may_be_slow and is_cancelled():
                    return None
                slots[output] = call(*operands(slots))
                for slot in dead:
                    slots[slot] = None
            return [slots[id] for id in self._program.outputs]
        finally:
            memory.current -= self.nbytes
            for root in taken:
                memory.recycle(root)

    def _hold(self, operand: Any) -> int:
        self._slots.append(operand)
        return len(self._slots) - 1

    def _peak(self, assignment: Assignment, last_uses: dict[int, list[int]]) -> int:
        """The most bytes that a call holds: its buffers, and what the other kernels allocate while that is needed."""
        sizes, holders, _ = assignment
        permanent = {*range(len(self._program.inputs)), *self._buffers}
        owners = [int(allocation in permanent) for allocation in range(len(sizes))]
        peak = current = sum(sizes[allocation] for allocation in self._buffers)
        for _, id, _ in self._program.instructions:
            current += 0 if owners[holders[id]] else sizes[holders[id]]
            owners[holders[id]] += 1
            peak = max(peak, current)
            for dead in last_uses.get(id, ()):
                owners[holders[dead]] -= 1
                current -= 0 if owners[holders[dead]] else sizes[holders[dead]]
        return peak


def _picker(slots: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(slots) > 1:
        return itemgetter(*slots)
    return itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def _into(call: Callable[..., Any], out: Any, *operands: Any) -> Any:
    call(*operands, out=out)
    return out


def _scalar(call: Callable[..., Any], *operands: Any) -> Any:
    return np.asarray(call(*operands))


def _as_assigned(call: Callable[..., Any], spec: Spec, is_view: bool, *operands: Any) -> Any:
    """The result as the store would keep it, since its layout decides the bits of later sums."""
    result = np.asarray(call(*operands))
    root = result if result.base is None else root_of(result)
    if 2 * result.nbytes < root.nbytes:
        result = root = result.copy()
    if is_view:
        fits = root is root_of(operands[0])
    else:
        fits = not [x for x in operands if type(x) is np.ndarray and (x is root or root_of(x) is root)]
    if not fits or (result.dtype, result.shape) != spec:
        raise _Unforeseen
    return result
