"""Rules for functions that pick items or count them."""

from itertools import accumulate
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from eagre.devices.backends.splitting.pieces import Split
from eagre.devices.kernels.indexing import OPERAND, has_short_runs
from eagre.devices.kernels.registry import Array

_HISTOGRAM_BLOCK = 65536  # NumPy makes a table for each such block, and adds the tables in order
_MAX_BINS = _HISTOGRAM_BLOCK // 16  # so that the tables stay small beside the data


def gather(split: Split, x: Array, *indices: Any, pattern: tuple[Any, ...]) -> Array:
    """Integer arrays of one shape, for the leading axes."""
    first, leading, rest = indices[0], pattern[: len(indices)], pattern[len(indices) :]
    if set(leading) != {OPERAND} or not set(rest) <= {..., (None, None, None)} or not np.ndim(first):
        return None
    if not all(np.shape(i) == first.shape and i.dtype.kind != "b" and i.flags.c_contiguous for i in indices):
        return None
    parts = split.cut(len(first), first.size * x[(0,) * len(indices)].nbytes, 2)
    return split.joined(lambda part: split.function(x, *[i[part] for i in indices], pattern=pattern), parts)


def take(split: Split, x: Array, indices: Array, axis: int | None = None) -> Array:
    if not x.flags.c_contiguous or normalize_axis_index(axis or 0, x.ndim):  # each piece would copy or pass over all
        return None
    parts = split.cut(len(indices), indices.size * (x.itemsize if axis is None else x[0].nbytes))
    return split.joined(lambda part: x.take(indices[part], axis), parts)


def _selected(split: Split, mask: Array, items: int) -> tuple[int, list[tuple[slice, slice]]]:
    """How many items a flat mask selects; and its pieces, each with the place of its own items among those."""
    parts = split.cut(len(mask), 4 * items)  # larger pieces than usual, as a sparse one is over in no time
    ends = [0, *accumulate(int(np.count_nonzero(mask[part])) for part in parts)]
    return ends[-1], [(part, slice(a, b)) for part, a, b in zip(parts, ends, ends[1:], strict=False) if a < b]


def masked(split: Split, x: Array, mask: Array, *, pattern: tuple[Any, ...]) -> Array:
    if pattern != (OPERAND,) or x.shape[: mask.ndim] != mask.shape or not x.flags.c_contiguous:
        return None
    x, mask = x.reshape(mask.size, *x.shape[mask.ndim :]), mask.ravel()
    if x.ndim == 1 and not has_short_runs(x, mask):
        return None
    count, pieces = _selected(split, mask, x.size)
    out = np.empty((count, *x.shape[1:]), x.dtype)

    def fill(part: slice, place: slice) -> None:
        x[part].take(mask[part].nonzero()[0], 0, out[place], "clip")  # "raise" would write to a copy first

    split.map(lambda piece: fill(*piece), pieces)
    return out


def truths(split: Split, mask: Array) -> Any:
    """Its sum or its mean, for which NumPy converts each item, and so takes ten times as long as for a count."""
    count = np.int64(np.count_nonzero(mask))
    return count if split.function.__name__ == "sum" else count / mask.size


def nonzero(split: Split, x: Array, *, count: int) -> list[Array] | None:
    """NumPy is quick only for a flat mask, so the indices come from flat ones by division."""
    if not x.flags.c_contiguous or (x.ndim == 1 and x.dtype == bool):
        return None
    mask = x.astype(bool, copy=False).ravel()
    total, pieces = _selected(split, mask, x.size)
    outs = [np.empty(total, np.int64) for _ in x.shape]

    def fill(part: slice, place: slice) -> None:
        rest = np.add(mask[part].nonzero()[0], part.start, out=outs[-1][place])
        for axis in range(x.ndim - 1, 0, -1):
            outer = np.floor_divide(rest, x.shape[axis], out=outs[axis - 1][place])
            rest -= outer * x.shape[axis]
            rest = outer

    split.map(lambda piece: fill(*piece), pieces)
    return outs


def histogram(
    split: Split, x: Array, bins: Any = 10, range: Any = None, density: Any = None, weights: Array = None
) -> tuple[Array, Array] | None:
    if type(bins) is not int or bins > _MAX_BINS:
        return None
    if weights is not None and (weights.shape != x.shape or weights.dtype.kind == "c"):  # NumPy adds those unrounded
        return None
    items, terms = x.ravel(), None if weights is None else weights.ravel()
    limits: Any = split.map(lambda extreme: extreme(), [items.min, items.max]) if range is None else range
    edges = np.histogram_bin_edges(items[:1], bins, limits)
    # Given edges, NumPy counts by sorting, which is quicker. The two ways agree if bins are far wider than a rounding.
    sorts = terms is None and x.dtype == np.float64 and edges[1] - edges[0] > 1024 * np.spacing(abs(edges).max())

    def table(start: int) -> Array:
        block = slice(start, start + _HISTOGRAM_BLOCK)
        own = None if terms is None else terms[block]
        return np.histogram(items[block], edges if sorts else bins, limits, weights=own)[0]

    counts, *tables = split.map(table, np.arange(0, x.size, _HISTOGRAM_BLOCK).tolist())
    for more in tables:
        counts += more
    return counts / np.diff(edges).astype(float) / counts.sum() if density else counts, edges
