"""Rules for functions that only copy. The threads write straight into the result."""

from collections.abc import Sequence
from itertools import accumulate, product
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from eagre.devices.backends.splitting.pieces import Split, part_of
from eagre.devices.kernels.registry import Array

_MAX_ARRAYS = 16  # for each `least` bytes; Python's cost for more would outweigh the gain


def _copy(split: Split, pairs: Sequence[tuple[Array, Array]]) -> None:
    """Copies each pair's second array into its first, cut along the axis that is outermost in memory."""
    pieces = []
    for target, source in pairs:
        axis = max(range(target.ndim), key=lambda at: (target.shape[at] > 1, target.strides[at]))
        parts = split.cut(target.shape[axis], target.nbytes) if 2 * target.nbytes >= split.least else [slice(None)]
        pieces += [(part_of(target, axis, part), part_of(source, axis, part)) for part in parts]
    split.map(lambda piece: np.copyto(*piece), pieces)


def _are_few(split: Split, arrays: Any) -> bool:
    return type(arrays) in (list, tuple) and len(arrays) * split.least <= _MAX_ARRAYS * sum(x.nbytes for x in arrays)


def concatenate(split: Split, arrays: Sequence[Array], axis: Any = 0, out: Array = None) -> Array:
    if axis is None or not _are_few(split, arrays):
        return None
    axis = normalize_axis_index(axis, arrays[0].ndim)
    ends = [0, *accumulate(x.shape[axis] for x in arrays)]
    shape = (*arrays[0].shape[:axis], ends[-1], *arrays[0].shape[axis + 1 :])
    if out is None:  # the arrays' corners are enough for NumPy to choose the dtype and the memory order
        out = np.empty_like(np.concatenate([x[(slice(2),) * x.ndim] for x in arrays], axis), shape=shape)
    pairs = [(part_of(out, axis, slice(a, b)), x) for x, a, b in zip(arrays, ends, ends[1:], strict=False)]
    if any(target.shape != x.shape for target, x in pairs):
        return None
    _copy(split, pairs)
    return out


def stack(split: Split, arrays: Sequence[Array], axis: int = 0) -> Array:
    return concatenate(split, [np.expand_dims(x, axis) for x in arrays], axis) if _are_few(split, arrays) else None


def roll(split: Split, x: Array, shift: Any, axis: Any = None) -> Array:
    if axis is None:
        return roll(split, x.ravel(), shift, 0).reshape(x.shape)
    shifts = [0] * x.ndim
    for amount, at in np.broadcast(shift, normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)):
        shifts[at] += int(amount)
    halves = []  # for each axis, where its two parts go and where they come from
    for amount, length in zip(shifts, x.shape, strict=True):
        n = amount % length
        halves.append([(slice(n, None), slice(length - n))] + [(slice(n), slice(-n, None))] * (n > 0))
    out, keys = np.empty_like(x), [tuple(zip(*corner, strict=True)) for corner in product(*halves)]
    _copy(split, [(out[target], x[source]) for target, source in keys])
    return out
