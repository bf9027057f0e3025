"""Kernels that rearrange arrays."""

import math
from itertools import accumulate, zip_longest
from typing import Any

import numpy as np

from eagre.devices.kernels.floats import wide
from eagre.devices.kernels.registry import Array, Module, kernel
from eagre.devices.protocol.casts import check_fits
from eagre.devices.protocol.dtypes import NUMBER, WITH_VARIANTS, DType, promote, type_of

Axes = int | tuple[int, ...]


@kernel(WITH_VARIANTS, may_view=True, cancellable=False)  # it is free, and a new variable's value must survive a cancel
def identity(xp: Module, x: Array) -> Array:
    return x


@kernel(WITH_VARIANTS, may_view=True)
def stop_gradient(xp: Module, x: Array) -> Array:
    return x


@kernel(WITH_VARIANTS)
def shape(xp: Module, x: Array, *, dtype: DType) -> Array:
    return xp.asarray(x.shape, dtype=dtype)


@kernel(WITH_VARIANTS)
def size(xp: Module, x: Array, *, dtype: DType) -> Array:
    return xp.asarray(x.size, dtype=dtype)


@kernel(WITH_VARIANTS, may_view=True)
def reshape(xp: Module, x: Array, *, shape: Axes) -> Array:
    return x.reshape(shape)


@kernel(may_view=True)
def flatten(xp: Module, x: Array) -> Array:
    if x.ndim == 0:
        raise ValueError("a scalar has no first axis to keep")
    return x.reshape(len(x), math.prod(x.shape[1:]))


@kernel(may_view=True)
def permute_dims(xp: Module, x: Array, *, axes: tuple[int, ...] | None) -> Array:
    return x.transpose(axes)


@kernel(may_view=True)
def moveaxis(xp: Module, x: Array, *, source: Axes, destination: Axes) -> Array:
    return xp.moveaxis(x, source, destination)


@kernel(may_view=True)
def expand_dims(xp: Module, x: Array, *, axis: Axes) -> Array:
    return xp.expand_dims(x, axis)


@kernel(may_view=True)
def squeeze(xp: Module, x: Array, *, axis: Axes | None) -> Array:
    return xp.squeeze(x, axis)


@kernel(may_view=True)
def broadcast_to(xp: Module, x: Array, *, shape: Axes) -> Array:
    return xp.broadcast_to(x, shape)


@kernel(may_view=True)
def broadcast_arrays(xp: Module, *arrays: Array, count: int) -> list[Array]:
    common = np.broadcast_shapes(*(x.shape for x in arrays))
    return [xp.broadcast_to(x, common) for x in arrays]


@kernel(may_view=True)
def flip(xp: Module, x: Array, *, axis: Axes | None) -> Array:
    return xp.flip(x, axis) if x.ndim else x


@kernel()
def roll(xp: Module, x: Array, *, shift: Axes, axis: Axes | None) -> Array:
    return xp.roll(x, shift, axis)


@kernel()
def tile(xp: Module, x: Array, *, repetitions: tuple[int, ...]) -> Array:
    if 0 in repetitions and min(repetitions) == 0:  # NumPy would first make the copies along the other axes
        sizes = list(zip_longest(x.shape[::-1], repetitions[::-1], fillvalue=1))[::-1]
        return xp.empty([size * times for size, times in sizes], x.dtype)
    return xp.tile(x, repetitions)


@kernel()
def repeat(xp: Module, x: Array, repeats: Array, *, axis: int | None, times: int | None) -> Array:
    counts = repeats.astype("int64") if times is None else times
    if x.size or axis is None:
        return xp.repeat(x, counts, axis)
    # NumPy would loop over every copy of nothing. Counts of at most 1 are enough for it to check the arguments.
    shape = list(xp.repeat(x, np.minimum(counts, 1).tolist(), axis).shape)
    shape[axis] = int(np.sum(counts)) * (x.shape[axis] if np.size(counts) == 1 else 1)
    return xp.empty(shape, x.dtype)


@kernel(writes_out=True)
def concat(xp: Module, *arrays: Array, axis: int | None, out: Array = None) -> Array:
    return xp.concatenate(arrays, axis=axis, out=out)


@kernel()
def stack(xp: Module, *arrays: Array, axis: int) -> Array:
    return xp.stack(arrays, axis=axis)


@kernel(may_view=True)
def unstack(xp: Module, x: Array, *, axis: int, count: int) -> list[Array]:
    rows = xp.moveaxis(x, axis, 0)
    return [rows[position, ...] for position in range(count)]


def split_sizes(length: int, parts: Axes) -> tuple[int, ...]:
    """The sizes of `parts` equal parts, or the given sizes with their one -1 filled in."""
    if isinstance(parts, int):
        if length % parts:
            raise ValueError(f"an axis of size {length} does not divide into {parts} equal parts")
        return (length // parts,) * parts
    rest = length - sum(size for size in parts if size != -1)
    sizes = tuple(rest if size == -1 else size for size in parts)
    if parts.count(-1) > 1 or min(sizes) < 0 or sum(sizes) != length:
        raise ValueError(f"the sizes {parts} do not add up to the axis's size, {length}")
    return sizes


@kernel(may_view=True)
def split(xp: Module, x: Array, *, parts: Axes, axis: int, count: int) -> list[Array]:
    return xp.split(x, list(accumulate(split_sizes(x.shape[axis], parts)))[:-1], axis)


@kernel(NUMBER, may_view=True)
def pad(xp: Module, x: Array, values: Any, *, widths: tuple[tuple[int, int], ...], mode: str) -> Array:
    if x.ndim == 0:
        return x
    if mode == "constant":
        check_fits(values, x.dtype)
    fill = {"constant_values": xp.asarray(values).tolist()} if mode == "constant" else {}
    return xp.pad(x, widths, mode, **fill)


@kernel(NUMBER, may_view=True)
def diff(xp: Module, *pieces: Any, axis: int, n: int, precision: int) -> Array:
    """The differences along the pieces, joined. A scalar piece is one item thick."""
    dtype = promote(tuple(map(type_of, pieces)), precision)
    arrays = [xp.asarray(piece, dtype=dtype) for piece in pieces]
    x = arrays[0]
    if len(arrays) > 1:
        edge = list(max((piece.shape for piece in arrays), key=len))
        edge[axis] = 1
        x = xp.concatenate([piece if piece.ndim else xp.broadcast_to(piece, edge) for piece in arrays], axis=axis)
    if n <= 1:
        return xp.diff(x, n, axis)
    shape = list(x.shape)
    shape[axis] = max(0, shape[axis] - n)
    if 0 in shape:  # NumPy would still make all `n` passes
        return xp.empty(shape, dtype)
    return xp.diff(wide(x), n, axis).astype(dtype, copy=False)
