"""Finds runs of large elementwise ops in a batch, and gives their values places so that they can run in blocks.

Where a batch ends depends on timing, so a run must give the bits that its ops give one by one. It calls
the same NumPy loops, and leaves anything unusual to the executor: failed inputs, errors, too little memory.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from eagre.devices.backends.blocks import EXACT, Blocks, is_flat, rows_per_block
from eagre.devices.backends.workers import Workers
from eagre.devices.execution.prepared import Prepared, PreparedSteps
from eagre.devices.memory.store import Store
from eagre.devices.protocol.instructions import OPERANDS, OUTPUT, STEP, Entry, Record, Role

MAX_OPS = 32  # a cancellation is noticed only between runs
MIN_BYTES = 8 << 20  # of all results; less stays in the cache, and is done before another thread is of use
_VIEWS = frozenset({"expand_dims", "getitem", "permute_dims"})  # with one input they cost next to nothing


class Run:
    """Consecutive ops of one shape, with the frees among and after them, and views of values from outside."""

    def __init__(self, store: Store, shape: tuple[int, ...]) -> None:
        self._store, self._shape = store, shape
        self.length = 0  # in entries
        self.ops: dict[int, tuple[Prepared, Record]] = {}  # by output id
        self._views: dict[int, tuple[Any, int]] = {}  # by output id, each with the id of what it views
        self._last_readers: dict[int, int] = {}
        self._dead: set[int] = set()  # once the run is over
        self._flat = True
        self.outputs: dict[int, Any] = {}
        self._donors: dict[int, int] = {}  # the input whose buffer an output takes

    @classmethod
    def at(
        cls,
        entries: Sequence[Entry],
        start: int,
        steps: PreparedSteps,
        store: Store,
        is_cancelled: Callable[[int], bool],
    ) -> "Run":
        """The longest run that begins with this record."""
        first: Any = entries[start]
        run = cls(store, steps[first[STEP]].step.outputs[0].shape)
        for position in range(start, len(entries)):
            entry = entries[position]
            if isinstance(entry, int):
                run._dead.add(entry)
            elif is_cancelled(entry[OUTPUT]) or not run._extend(steps[entry[STEP]], entry):
                break
            run.length += 1
        return run

    def _extend(self, prepared: Prepared, record: Record) -> bool:
        step = prepared.step
        if step.op in _VIEWS:
            return self._take_view(prepared, record)
        if prepared.on_block is None or step.outputs[0].shape != self._shape or len(self.ops) == MAX_OPS:
            return False
        sources, flat = prepared.input_ids(record), True
        for id in sources:
            if id not in self.ops:
                value = self._views[id][0] if id in self._views else self._store.values.get(id)
                if type(value) is not np.ndarray or self._store.is_on_host(id):
                    return False
                flat &= is_flat(value, self._shape)
        if not (flat or (step.op in EXACT and rows_per_block(self._shape))):
            return False
        self._flat &= flat
        self.ops[record[OUTPUT]] = prepared, record
        for id in (*sources, record[OUTPUT]):
            self._last_readers[id] = record[OUTPUT]
        return True

    def _take_view(self, prepared: Prepared, record: Record) -> bool:
        """A stencil slices its operands between its ops, and that must not end the run."""
        base = self._store.values.get(record[OPERANDS])
        if not prepared.is_plain or prepared.positions != [OPERANDS] or type(base) is not np.ndarray:
            return False
        try:
            self._views[record[OUTPUT]] = prepared.call(base, *record[OPERANDS + 1 :]), record[OPERANDS]
        except Exception:
            return False
        return True

    def plan(self, dying: Iterable[int], workers: Workers) -> Blocks | None:
        """The run in blocks, which can no longer fail; or nothing, if its ops should run one by one."""
        if sum(prepared.nbytes for prepared, _ in self.ops.values()) < MIN_BYTES or len(self.ops) == workers.count == 1:
            return None
        self._dead.update(dying)
        for id in self._dead - self._last_readers.keys() - {base for _, base in self._views.values()}:
            self._store.free(id)
        try:
            for id, (view, base) in self._views.items():
                self._store.put(id, view, [base])
            self._place_outputs()
            blocks = self._blocks()
            blocks.rehearse()
        except Exception:  # one by one, the right op gets the blame, or there turns out to be room
            for id in self._views:
                self._store.free(id)
            return None
        return blocks

    def compute(self, blocks: Blocks, workers: Workers) -> None:
        workers.share(blocks.work, blocks.starts)
        for id, output in self.outputs.items():
            self._store.put(id, output, [self._donors[id]] if id in self._donors else ())

    def free_the_dead(self) -> None:
        for id in self._dead:
            self._store.free(id)

    def _place_outputs(self) -> None:
        """A value that outlives the run goes over an input that has been read for the last time, or to a new buffer."""
        store, spent, fresh = self._store, [], {}
        for id, (prepared, record) in self.ops.items():
            spent += [source for source in self._dying_at(prepared, record) if source not in self.ops]
            if id not in self._dead:
                spec = prepared.step.outputs[0]
                if (donor := next((x for x in spent if store.can_overwrite(x, spec)), None)) is None:
                    fresh[id] = spec
                else:
                    spent.remove(donor)
                    self._donors[id], self.outputs[id] = donor, store.values[donor]
        store.memory.require(sum(spec.nbytes for spec in fresh.values()))
        self.outputs.update({id: store.memory.allocate(spec) for id, spec in fresh.items()})

    def _blocks(self) -> Blocks:
        itemsize = max(prepared.step.outputs[0].dtype.itemsize for prepared, _ in self.ops.values())
        blocks = Blocks(self._shape, itemsize, flat=self._flat)
        slots = {id: blocks.hold(self._store.values[id]) for id in self._last_readers if id not in self.ops}
        idle: dict[Any, list[int]] = {}  # scratch slots by dtype, of which the last is the warmest

        def release(id: int) -> None:
            idle.setdefault(self.ops[id][0].step.outputs[0].dtype, []).append(slots[id])

        for id, (prepared, record) in self.ops.items():
            pairs = zip(prepared.step.roles, record[OPERANDS:], strict=True)
            operands = [slots[operand] if role is Role.VALUE else blocks.hold(operand) for role, operand in pairs]
            for source in self._dying_at(prepared, record) & self.ops.keys():
                release(source)
            dtype = prepared.step.outputs[0].dtype
            if id in self.outputs:
                slots[id] = blocks.hold(self.outputs[id])
            else:
                slots[id] = idle[dtype].pop() if idle.get(dtype) else blocks.scratch(dtype)
                if self._last_readers[id] == id:
                    release(id)
            assert prepared.on_block
            blocks.calls.append((prepared.on_block, operands, slots[id]))
        return blocks

    def _dying_at(self, prepared: Prepared, record: Record) -> set[int]:
        return {
            id for id in prepared.input_ids(record) if id in self._dead and self._last_readers[id] == record[OUTPUT]
        }
