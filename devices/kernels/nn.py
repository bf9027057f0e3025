"""Kernels of activations. Half precision is computed in single precision, and rounded once."""

from typing import Any

from eagre.devices.kernels.floats import inexact_dtype, working
from eagre.devices.kernels.registry import Array, Module, kernel, scipy_module
from eagre.devices.kernels.summation import total
from eagre.devices.protocol.dtypes import INTEGER, REAL, DType


def _rounded(result: Array, x: Array) -> Array:
    return result.astype(inexact_dtype(x.dtype), copy=False)


@kernel(REAL)
def erf(xp: Module, x: Array) -> Array:
    return _rounded(scipy_module(xp, "special").erf(working(x)), x)


@kernel(REAL)
def sigmoid(xp: Module, x: Array) -> Array:
    return _rounded(xp.reciprocal(1 + xp.exp(-working(x))), x)  # an overflow to infinity gives the limit, 0


@kernel(REAL)
def gelu(xp: Module, x: Array) -> Array:
    z = xp.maximum(working(x), -40)  # the result is already 0 there, and -inf would make it NaN
    return _rounded(z * scipy_module(xp, "special").ndtr(z), x)  # 1 + erf would cancel in the left tail


def _peak(xp: Module, x: Array, axis: Any) -> Array:
    """What to subtract from `x` so that no exponential overflows: the maximum, where that is finite."""
    if not x.size:
        return x.sum(axis=axis, keepdims=True)
    peak = x.max(axis=axis, keepdims=True)
    return xp.where(xp.isfinite(peak), peak, peak.dtype.type(0))


@kernel(REAL)
def softmax(xp: Module, x: Array, *, axis: Any) -> Array:
    z = working(x)
    weights = xp.exp(z - _peak(xp, z, axis))
    weights /= total(xp, weights, axis, keepdims=True)
    return _rounded(weights, x)


@kernel(REAL)
def log_softmax(xp: Module, x: Array, *, axis: Any) -> Array:
    z = working(x)
    shifted = z - _peak(xp, z, axis)
    shifted -= xp.log(total(xp, xp.exp(shifted), axis, keepdims=True))
    return _rounded(shifted, x)


@kernel(REAL)
def logsumexp(xp: Module, x: Array, *, axis: Any, keepdims: bool) -> Array:
    z = working(x)
    peak = _peak(xp, z, axis)
    sums = total(xp, xp.exp(z - peak), axis, keepdims)
    return _rounded(xp.log(sums) + peak.reshape(sums.shape), x)


@kernel(INTEGER)
def one_hot(xp: Module, indices: Array, *, depth: int, dtype: DType) -> Array:
    if not indices.size:
        return xp.empty((*indices.shape, depth), dtype)
    return (indices[..., None] == xp.arange(depth)).astype(dtype)
