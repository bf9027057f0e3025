"""Runs a program on the CPU as a straight line of bound kernels, in the buffers that were assigned to its values.

A schedule keeps no books while it runs, and explains nothing. Its ops are pure and write to no input, so
whenever something unforeseen happens, the executor can run the program again from the start.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from eagre.devices.backends.hardware import Hardware
from eagre.devices.execution.buffers import assign_buffers
from eagre.devices.execution.prepared import Prepared
from eagre.devices.execution.sweeps import Sweep
from eagre.devices.memory.allocator import CACHED, LARGE, is_sliver, root_of
from eagre.devices.protocol.instructions import Role
from eagre.devices.protocol.programs import FUSED, Instruction, Program
from eagre.devices.protocol.specs import Spec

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

    def __init__(self, program: Program, ops: Sequence[Prepared], hardware: Hardware) -> None:
        self._program, self._memory, self._workers = program, hardware.memory, hardware.workers
        self._assignment, last_uses = assign_buffers(program), program.last_uses()
        self._slots: list[Any] = [None] * (max(self._assignment.holders, default=-1) + 1)
        self._immediates: list[int] = []  # their slots
        self._buffers: dict[int, dict[Spec, int]] = {}  # for each allocation, the slot of each spec that it takes
        self._lines: list[_Line] = []
        self._is_apt = True
        for instruction, op in zip(program.instructions, ops, strict=True):
            self._add(instruction, op, last_uses.get(instruction.output, ()))
        self._returned = {self._assignment.holders[id] for id in program.outputs}
        self.nbytes = self._peak(last_uses)

    @classmethod
    def of(cls, program: Program, ops: Sequence[Prepared], hardware: Hardware) -> "Schedule | None":
        """Nothing if an op needs the executor: it is not plain, or so large that it should write over its input."""
        if all(op.is_plain and op.nbytes <= _most_bytes(op) for op in ops):
            schedule = cls(program, ops, hardware)
            return schedule if schedule.nbytes <= _MAX_BYTES else None
        return None

    def _add(self, instruction: Instruction, op: Prepared, dead: Sequence[int]) -> None:
        (step, id, operands), lines = instruction, self._lines
        slots = [x if role is Role.VALUE else self._immediate(x) for role, x in zip(step.roles, operands, strict=True)]
        (spec,), is_view = step.outputs, id in self._assignment.views
        sweep = lines[-1].call if lines and isinstance(lines[-1].call, Sweep) else None
        if op.takes_buffer and op.on_block:
            if sweep is None or not sweep.admits(instruction):
                sweep = Sweep(spec.shape, self._assignment, self._workers)
                lines.append(_Line(sweep, lambda slots: (slots,), id, sweep.dead, True))
            sweep.add(instruction, op, slots, self._buffer(id, spec))
            sweep.dead += dead
        elif op.takes_buffer:
            lines.append(_Line(partial(_into, op.call), _picker([self._buffer(id, spec), *slots]), id, dead, True))
        else:
            if op.quick:
                call = op.call if spec.shape else partial(_scalar, op.call)
            else:
                call = partial(_as_assigned, op.call, spec, is_view)
            line = _Line(call, _picker(slots), id, dead, not op.quick)
            # A stencil slices its operands between its ops. Done ahead, that does not end the sweep.
            if sweep is not None and (is_view or op.quick) and sweep.results.keys().isdisjoint(slots):
                lines.insert(-1, line._replace(dead=()))
                sweep.dead += dead
            else:
                lines.append(line)

    def run(
        self, inputs: Sequence[Any], may_start: Callable[[int], bool], immediates: Sequence[Any] = ()
    ) -> list[Any] | None:
        """The program's outputs, or nothing if the executor must run it: to say why it stopped, or how it failed.

        `may_start` is asked before each op that may be slow, by its id. `immediates`, if given, replace the program's.
        """
        slots = self._slots.copy()
        slots[: len(inputs)] = inputs
        for slot, immediate in zip(self._immediates, immediates, strict=False):
            slots[slot] = immediate
        try:
            return self._run(slots, may_start) if self._is_apt else None
        except _Unforeseen:
            self._is_apt = False
        except Exception:
            pass
        return None

    def _run(self, slots: list[Any], may_start: Callable[[int], bool]) -> list[Any] | None:
        memory, taken = self._memory, []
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
                if may_be_slow and not may_start(output):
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

    def _immediate(self, operand: Any) -> int:
        self._immediates.append(self._hold(operand))
        return self._immediates[-1]

    def _buffer(self, id: int, spec: Spec) -> int:
        guises = self._buffers.setdefault(self._assignment.holders[id], {})
        if spec not in guises:
            guises[spec] = self._hold(None)
        return guises[spec]

    def _peak(self, last_uses: dict[int, list[int]]) -> int:
        """The most bytes that a call holds: its buffers, and what the other kernels allocate while that is needed."""
        sizes, holders, _ = self._assignment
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


def _most_bytes(op: Prepared) -> int:
    """A large compiled kernel takes its own buffers from the pool."""
    return LARGE - 1 if op.step.op == FUSED else CACHED if op.on_block else _MAX_BYTES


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
    if is_sliver(result.nbytes, root.nbytes):
        result = root = result.copy()
    if is_view:
        fits = root is root_of(operands[0])
    else:
        fits = not [x for x in operands if type(x) is np.ndarray and (x is root or root_of(x) is root)]
    if not fits or (result.dtype, result.shape) != spec:
        raise _Unforeseen
    return result
