"""Works through a run of elementwise ops one cache-sized block at a time."""

import math
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from eagre.devices.protocol.dtypes import DType

BLOCK = 1 << 16  # items, at least
_MAX_BYTES = 1 << 20  # of a block. Each call costs a turn at the GIL, so the last level of cache is the one to fit
_WANTED_BLOCKS = 16  # for threads to share evenly
_LANES = 64  # blocks end at multiples of this, so a vectorised loop has its scalar tail where it would have unfused
_PAGE = 4096

# NumPy picks a loop by its operands' strides. For these ops all loops agree, since each rounds exactly.
EXACT = frozenset(
    """abs add bitwise_and bitwise_or bitwise_xor divide equal greater greater_equal less less_equal logical_and
    logical_not logical_or multiply negative not_equal sqrt square subtract""".split()  # noqa: SIM905
)


def is_flat(operand: Any, shape: tuple[int, ...]) -> bool:
    """Whether it is a single item, or has this shape and C order."""
    return operand.size == 1 or (operand.shape == shape and operand.flags.c_contiguous)


def row_multiple(shape: tuple[int, ...]) -> int:
    """A cut along the first axis must come after a multiple of this many rows."""
    return _LANES // math.gcd(_LANES, math.prod(shape[1:]))


def rows_per_block(shape: tuple[int, ...], items: int = BLOCK) -> int:
    """For cutting along the first axis; 0 if the rows are too long for that."""
    multiple = row_multiple(shape)
    return items // math.prod(shape[1:]) // multiple * multiple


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
    """Calls on numbered slots. A slot holds a block of an array, scratch space, or an operand that is not cut."""

    def __init__(self, shape: tuple[int, ...], itemsize: int, *, flat: bool) -> None:
        """With `flat`, every operand `is_flat`. `itemsize` is the greatest."""
        self._flat = flat
        self._shape = (math.prod(shape),) if flat else shape
        items = max(BLOCK, min(math.prod(shape) // _WANTED_BLOCKS, _MAX_BYTES // itemsize))
        self.starts = range(0, self._shape[0], rows_per_block(self._shape, items))
        self.calls: list[tuple[Callable[..., Any], list[int], int]] = []  # each with its operands and its output
        self._slots: list[Any] = []
        self._cut: dict[int, Any] = {}
        self._scratch: dict[int, DType] = {}

    def hold(self, operand: Any) -> int:
        slot = len(self._slots)
        if type(operand) is np.ndarray and operand.ndim:
            operand = operand.reshape(-1) if self._flat else operand
            if operand.ndim == len(self._shape) and len(operand) > 1:
                self._cut[slot] = operand
        self._slots.append(operand)
        return slot

    def scratch(self, dtype: DType) -> int:
        slot = self.hold(None)
        self._scratch[slot] = dtype
        return slot

    def rehearse(self) -> None:
        """Runs on no items, which raises what the real run would: no op here fails because of an item."""
        self.work([self._shape[0]])

    def work(self, starts: Iterable[int]) -> None:
        slots, shape = list(self._slots), None
        for start in starts:
            stop = min(start + self.starts.step, self._shape[0])
            if shape is None or shape[0] != stop - start:
                shape = (stop - start, *self._shape[1:])
                for number, (slot, dtype) in enumerate(self._scratch.items()):
                    slots[slot] = _SCRATCH.array(number, shape, dtype)
            for slot, array in self._cut.items():
                slots[slot] = array[start:stop]
            for call, operands, output in self.calls:
                call(*[slots[slot] for slot in operands], out=slots[output])
