"""The back end that calls NumPy's ufuncs on one cache-sized block at a time, on all of a device's threads.

Which ops share a group depends on where a batch ends, and so on timing. The bits must therefore be those of the ops
run one by one.
"""

import itertools
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from eagre.devices.backends.interface import Unsupported
from eagre.devices.backends.workers import Workers
from eagre.devices.protocol.dtypes import DType
from eagre.devices.protocol.instructions import Role
from eagre.devices.protocol.programs import Program

_MAX_BYTES = 1 << 20  # of a block. Each call must take the GIL, so the last level of cache is the one to fit
_VECTOR = 64  # blocks end at multiples of this, so a vectorised loop has its scalar tail where it would have unfused
_LONG_ROW = 256  # items
_PAGE = 4096

# NumPy picks a loop by its operands' strides. For these ops all loops agree, since each rounds exactly.
EXACT = frozenset(
    """abs add bitwise_and bitwise_or bitwise_xor divide equal greater greater_equal less less_equal logical_and
    logical_not logical_or multiply negative not_equal sqrt square subtract""".split()  # noqa: SIM905
)


class _Scratch(threading.local):
    """Each thread keeps its blocks, because fresh pages cost more than an op on them."""

    def __init__(self) -> None:
        self._buffers: list[Any] = []

    def array(self, number: int, shape: tuple[int, ...], dtype: DType) -> Any:
        while len(self._buffers) <= number:
            raw = np.empty(_MAX_BYTES + _PAGE, np.uint8)
            # Large arrays begin early in a page, and a load stalls behind a store to nearly the same offset.
            self._buffers.append(raw[(_PAGE // 2 - raw.ctypes.data) % _PAGE :])
        return np.ndarray(shape, dtype, self._buffers[number])


_SCRATCH = _Scratch()


class Blocks:
    """Each op reads and writes numbered slots: the inputs, the outputs, the immediates, then scratch blocks."""

    def __init__(
        self, body: Program, calls: Sequence[Callable[..., Any]], holders: dict[int, int], workers: Workers
    ) -> None:
        """Results that are not outputs share a scratch block if they have one buffer in `holders`."""
        self._body, self._workers = body, workers
        self._shape = body.instructions[0].step.outputs[0].shape
        self._is_exact = all(step.op in EXACT for step, _, _ in body.instructions)
        slots = {id: slot for slot, id in enumerate((*range(len(body.inputs)), *body.outputs))}
        immediates = itertools.count(len(slots))
        self._scratch: dict[int, DType] = {}  # by slot, counted from the end
        self._calls = []  # each with the slots of its operands and of its result
        for call, (step, id, operands) in zip(calls, body.instructions, strict=True):
            if id not in slots:
                slots[id] = len(body.inputs) - holders[id] - 1
                self._scratch[slots[id]] = step.outputs[0].dtype
            pairs = zip(step.roles, operands, strict=True)
            self._calls.append(
                (call, [slots[x] if role is Role.VALUE else next(immediates) for role, x in pairs], slots[id])
            )
        self._items = _MAX_BYTES // max(step.outputs[0].dtype.itemsize for step, _, _ in body.instructions)
        self._tried: Sequence[Any] | None = None  # the last immediates that fitted their dtypes

    def bind(self, inputs: Sequence[Any], outputs: Sequence[Any], immediates: Sequence[Any]) -> Callable[[], None]:
        strided = {id for id, x in enumerate(inputs) if not _is_flat(x, self._shape)}
        shape = self._shape if strided else (math.prod(self._shape),)
        row = math.prod(shape[1:])
        multiple = 1 if self._is_exact else _VECTOR // math.gcd(_VECTOR, row)
        rows = self._items // row // multiple * multiple
        if strided and not (rows and self._is_exact):
            self._check_strided(strided, rows)
        threads = self._workers.count
        count = math.ceil(shape[0] / rows / threads) * threads  # as few blocks as give each thread the same share
        rows = math.ceil(shape[0] / count / multiple) * multiple
        slots = [*inputs, *outputs, *immediates, *[None] * -min(self._scratch, default=0)]
        arrays = {}  # those that are cut into blocks; the others are broadcast
        for slot, array in enumerate((*inputs, *outputs)):
            slots[slot] = array = array if strided or not array.ndim else array.reshape(-1)
            if array.ndim == len(shape) and len(array) == shape[0]:
                arrays[slot] = array
        work = partial(self._work, slots, arrays, shape, rows)
        if immediates != self._tried:
            work([shape[0]])  # on no items, it raises what the real run would: no op here fails because of an item
            self._tried = immediates
        if strided and self._is_exact and shape[-1] >= _LONG_ROW:
            work = partial(_unbuffered, work)
        return partial(self._workers.share, work, range(0, shape[0], rows))

    def _check_strided(self, strided: set[int], rows: int) -> None:
        members = [
            position
            for position, member in enumerate(self._body.instructions)
            if not (strided.isdisjoint(member.input_ids) or (rows and member.step.op in EXACT))
        ]
        if members:
            why = "its bits could depend on strides" if rows else "its rows are longer than a block"
            raise Unsupported(f"an operand is not contiguous, and {why}", members)

    def _work(
        self, slots: list[Any], arrays: dict[int, Any], shape: tuple[int, ...], rows: int, starts: Iterable[int]
    ) -> None:
        slots, length = list(slots), None
        for start in starts:
            stop = min(start + rows, shape[0])
            if length != stop - start:
                length = stop - start
                for number, (slot, dtype) in enumerate(self._scratch.items()):
                    slots[slot] = _SCRATCH.array(number, (length, *shape[1:]), dtype)
            for slot, array in arrays.items():
                slots[slot] = array[start:stop]
            for call, operands, output in self._calls:
                call(*[slots[slot] for slot in operands], out=slots[output])


def _is_flat(array: Any, shape: tuple[int, ...]) -> bool:
    return array.size == 1 or (array.shape == shape and array.flags.c_contiguous)


def _unbuffered(work: Callable[[Iterable[int]], None], starts: Iterable[int]) -> None:
    np.setbufsize(_LONG_ROW)  # or NumPy would first copy a slice's rows together. It holds for this work alone
    work(starts)
