"""Kernels of products, diagonals and norms."""

import math
from typing import Any

import numpy as np

from eagre.devices.kernels.contraction import BLAS_BLOCK, long_einsum, product
from eagre.devices.kernels.floats import inexact_dtype, wide_dtype, working
from eagre.devices.kernels.registry import Array, Module, kernel
from eagre.devices.kernels.summation import total
from eagre.devices.protocol.dtypes import NUMBER, DType, promote, real_dtype

_WORTH_PLANNING = 4096  # elements, below which choosing an order of contraction costs more than it saves
_WORTH_SPLITTING = 1024  # elements, below which no sum is long enough to lose more than a digit or two


def _factors(*arrays: Array) -> tuple[DType, list[Array]]:
    """The dtype of the arrays' product, and the arrays in the dtype in which it is computed."""
    dtype = promote(tuple(x.dtype for x in arrays))
    return dtype, [x.astype(wide_dtype(dtype), copy=False) for x in arrays]


@kernel(NUMBER, writes_out=True)
def matmul(xp: Module, a: Array, b: Array, *, transpose_a: bool, transpose_b: bool, out: Array = None) -> Array:
    a, b = a.swapaxes(-1, -2) if transpose_a else a, b.swapaxes(-1, -2) if transpose_b else b
    if 2 not in (a.itemsize, b.itemsize) or (xp is not np and a.dtype == b.dtype == np.float16):
        return product(xp, a, b, out)
    dtype, (a, b) = _factors(a, b)  # BLAS has no half precision, and NumPy's own loop is hundreds of times slower
    if out is None:
        return product(xp, a, b).astype(dtype, copy=False)
    out[...] = product(xp, a, b)
    return out


@kernel(NUMBER)
def tensordot(xp: Module, a: Array, b: Array, *, axes: tuple[tuple[int, ...], tuple[int, ...]]) -> Array:
    dtype, (a, b) = _factors(a, b)
    if min(a.size, b.size) <= BLAS_BLOCK:
        return xp.tensordot(a, b, axes).astype(dtype, copy=False)
    count = len(axes[0])
    a, b = xp.moveaxis(a, axes[0], tuple(range(-count, 0))), xp.moveaxis(b, axes[1], tuple(range(count)))
    rows, inner, columns = a.shape[: a.ndim - count], b.shape[:count], b.shape[count:]
    if a.shape != rows + inner:
        raise ValueError(f"the sizes of the summed axes differ: {a.shape[len(rows) :]} and {inner}")
    result = product(xp, a.reshape(-1, math.prod(inner)), b.reshape(math.prod(inner), -1))
    return result.reshape(rows + columns).astype(dtype, copy=False)


@kernel(NUMBER)
def vecdot(xp: Module, a: Array, b: Array, *, axis: int) -> Array:
    dtype, (a, b) = _factors(xp.moveaxis(a, axis, -1), xp.moveaxis(b, axis, -1))
    rows = a.conj() if dtype.kind == "c" else a
    return product(xp, rows[..., None, :], b[..., None])[..., 0, 0].astype(dtype, copy=False)


@kernel(NUMBER, may_view=True)
def einsum(xp: Module, *operands: Array, subscripts: str) -> Array:
    dtype, arrays = _factors(*operands)
    size, result = sum(x.size for x in arrays), None
    if size > _WORTH_SPLITTING and xp is np and arrays[0].dtype.kind in "fc":
        result = long_einsum(subscripts, arrays)
    if result is None:
        result = xp.einsum(subscripts, *arrays, optimize=len(arrays) > 2 or size > _WORTH_PLANNING)
    return result.astype(dtype, copy=False)


@kernel(NUMBER - {"bool"})
def cross(xp: Module, a: Array, b: Array, *, axis: int) -> Array:
    dtype, (a, b) = _factors(a, b)
    return xp.linalg.cross(a, b, axis=axis).astype(dtype, copy=False)


@kernel()
def diagonal(xp: Module, x: Array, *, offset: int) -> Array:
    return x.diagonal(offset, -2, -1).copy()


@kernel(NUMBER)
def vector_norm(xp: Module, x: Array, *, ord: float, **along: Any) -> Array:
    sizes = xp.abs(working(x))
    if ord == 0:
        norm = (sizes != 0).sum(**along)
    elif ord == 1 or (ord == math.inf and not x.size):  # the greatest of no sizes is 0, as their sum is
        norm = total(xp, sizes, **along)
    elif math.isinf(ord):
        norm = sizes.max(**along) if ord > 0 else sizes.min(**along)
    else:
        norm = total(xp, sizes**ord, **along) ** (1 / ord)
    return norm.astype(real_dtype(inexact_dtype(x.dtype)), copy=False)
