"""Kernels of products, diagonals and norms."""

import math
from typing import Any

from eagre.devices.dtypes import NUMBER, promote, real_dtype
from eagre.devices.kernels.floats import inexact_dtype, working
from eagre.devices.kernels.registry import Array, Module, kernel

_WORTH_PLANNING = 4096  # elements, below which choosing an order of contraction costs more than it saves


def _promoted(*arrays: Array) -> list[Array]:
    dtype = promote(tuple(x.dtype for x in arrays))
    return [x.astype(dtype, copy=False) for x in arrays]


@kernel(NUMBER, writes_out=True)
def matmul(xp: Module, a: Array, b: Array, *, transpose_a: bool, transpose_b: bool, out: Array = None) -> Array:
    return xp.matmul(a.swapaxes(-1, -2) if transpose_a else a, b.swapaxes(-1, -2) if transpose_b else b, out=out)


@kernel(NUMBER)
def tensordot(xp: Module, a: Array, b: Array, *, axes: tuple[tuple[int, ...], tuple[int, ...]]) -> Array:
    a, b = _promoted(a, b)
    return xp.tensordot(a, b, axes).astype(a.dtype, copy=False)


@kernel(NUMBER)
def vecdot(xp: Module, a: Array, b: Array, *, axis: int) -> Array:
    a, b = (xp.moveaxis(x, axis, -1) for x in _promoted(a, b))
    rows = a.conj() if a.dtype.kind == "c" else a
    return xp.matmul(rows[..., None, :], b[..., None])[..., 0, 0].astype(a.dtype, copy=False)


@kernel(NUMBER, may_view=True)
def einsum(xp: Module, *operands: Array, subscripts: str) -> Array:
    arrays = _promoted(*operands)
    optimize = len(arrays) > 2 or sum(x.size for x in arrays) > _WORTH_PLANNING
    return xp.einsum(subscripts, *arrays, optimize=optimize).astype(arrays[0].dtype, copy=False)


@kernel(NUMBER - {"bool"})
def cross(xp: Module, a: Array, b: Array, *, axis: int) -> Array:
    return xp.linalg.cross(*_promoted(a, b), axis=axis)


@kernel()
def diagonal(xp: Module, x: Array, *, offset: int) -> Array:
    return x.diagonal(offset, -2, -1).copy()


@kernel(NUMBER)
def vector_norm(xp: Module, x: Array, *, ord: float, **along: Any) -> Array:
    sizes = xp.abs(working(x))
    if ord == 0:
        norm = (sizes != 0).sum(**along)
    elif ord == 1 or (ord == math.inf and not x.size):  # the greatest of no sizes is 0, as their sum is
        norm = sizes.sum(**along)
    elif math.isinf(ord):
        norm = sizes.max(**along) if ord > 0 else sizes.min(**along)
    else:
        norm = (sizes**ord).sum(**along) ** (1 / ord)
    return norm.astype(real_dtype(inexact_dtype(x.dtype)), copy=False)
