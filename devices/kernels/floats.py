"""The float dtypes in which ops compute, shared by their kernels and their rules."""

from functools import cache

from eagre.devices.kernels.registry import Array
from eagre.devices.protocol.dtypes import DType, complex64, complex128, float32, float64, promote


def inexact_dtype(dtype: DType) -> DType:
    """The dtype of a result that has fractions: `float64` for integers and booleans, as in NumPy."""
    return float64 if dtype.kind in "biu" else dtype


def wide_dtype(dtype: DType) -> DType:
    """The dtype in which to add up: `float32` for half precision, whose own sums stall after a few hundred items."""
    return float32 if dtype.itemsize == 2 and dtype.kind not in "iu" else dtype


def double_dtype(dtype: DType) -> DType:
    return complex128 if dtype.kind == "c" else float64


def wide(x: Array) -> Array:
    return x.astype(wide_dtype(x.dtype), copy=False)


@cache
def working_dtype(*dtypes: DType) -> DType:
    """The common inexact dtype, in at least single precision: LAPACK and the FFTs have no less."""
    return promote(tuple(wide_dtype(inexact_dtype(dtype)) for dtype in dtypes))


def complex_dtype(dtype: DType) -> DType:
    return promote((working_dtype(dtype), complex64))


def working(x: Array, *others: Array) -> Array:
    """`x` in the working dtype of all these arrays."""
    return x.astype(working_dtype(x.dtype, *[other.dtype for other in others]), copy=False)
