"""Runs a loop's closing reduction on one cache-sized block of items at a time, on all of a device's threads.

A long sum is cut where NumPy's pairwise summation would halve it, so it has NumPy's bits at any number of threads.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from eagre.devices.backends.compiler.loops import Loop
from eagre.devices.backends.workers import Workers
from eagre.devices.protocol.dtypes import DType

BLOCK_BYTES = 1 << 20  # each call on a block must take the GIL, so the last level of cache is the one to fit
REDUCED_BYTES = BLOCK_BYTES  # at least 128 items, below which NumPy does not halve a sum
_PAGE = 4096


class _Scratch(threading.local):
    """Each thread keeps its blocks, because fresh pages cost more than an op on them."""

    def __init__(self) -> None:
        self._buffers: list[Any] = []

    def array(self, number: int, shape: tuple[int, ...], dtype: DType) -> Any:
        while len(self._buffers) <= number:
            raw = np.empty(BLOCK_BYTES + _PAGE, np.uint8)
            # Large arrays begin early in a page, and a load stalls behind a store to nearly the same offset.
            self._buffers.append(raw[(_PAGE // 2 - raw.ctypes.data) % _PAGE :])
        return np.ndarray(shape, dtype, self._buffers[number])


SCRATCH = _Scratch()


def reduce_blocks(loop: Loop, items: Callable[[int, int], Any], out: Any, workers: Workers) -> None:
    """`items` gives those of the loop from one position in C order up to another."""
    assert loop.reduction is not None and loop.structure.reduced is not None
    name, extent, (dtype, _), divisor = loop.reduction
    ufunc, totals = getattr(np, name), out.reshape(-1)
    most = REDUCED_BYTES // loop.structure.slots[loop.structure.reduced].dtype.itemsize
    parts, rows = list(_parts(0, extent, most)), max(most // extent, 1)
    partials = totals[None] if len(parts) == 1 else np.empty((len(parts), len(totals)), dtype)

    def work(pieces: Iterable[int]) -> None:
        for piece in pieces:
            row, part = piece // len(parts) * rows, piece % len(parts)
            (start, stop), count = parts[part], min(rows, len(totals) - row)
            block = items(row * extent + start, (row + count - 1) * extent + stop).reshape(count, -1)
            ufunc.reduce(block, 1, dtype, partials[part, row : row + count])

    workers.share(work, range(-(-len(totals) // rows) * len(parts)))
    if len(parts) > 1:
        totals[:] = _combined(ufunc, iter(partials), extent, most)
    if divisor is not None:
        np.divide(totals, divisor, out=totals, casting="unsafe")


def _half(count: int) -> int:
    return count // 16 * 8


def _parts(start: int, count: int, most: int) -> Iterator[tuple[int, int]]:
    if count <= most:
        yield start, start + count
    else:
        yield from _parts(start, _half(count), most)
        yield from _parts(start + _half(count), count - _half(count), most)


def _combined(ufunc: np.ufunc, partials: Iterator[Any], count: int, most: int) -> Any:
    if count <= most:
        return next(partials)
    return ufunc(_combined(ufunc, partials, _half(count), most), _combined(ufunc, partials, count - _half(count), most))
