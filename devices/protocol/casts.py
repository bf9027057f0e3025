"""The check on casts that a program did not ask for, as when it assigns into a tensor of another dtype."""

import math
from functools import cache
from typing import Any

import numpy as np

from eagre.devices.protocol.dtypes import WEAK_TYPES, DType, dtype_name


def check_fits(value: Any, dtype: DType) -> None:
    """Raises if casting an array or a Python number would wrap it around, or drop an imaginary part.

    Floats may be rounded, and lose their fractions in an integer dtype, as in NumPy.
    """
    if type(value) in WEAK_TYPES:
        if dtype.kind in "iu" and type(value) is not complex:  # NumPy refuses that itself
            _check_range(value, value, dtype)
    elif hasattr(value, "dtype") and may_not_fit(value.dtype, dtype) and value.size:
        if value.dtype.kind == "c" and value.imag.any():
            raise TypeError(f"{dtype_name(dtype)} cannot hold an imaginary part; to drop it, use eg.real")
        if dtype.kind in "iu":
            value = value.astype("float32") if value.dtype.kind == "V" else value.real
            _check_range(value.min().item(), value.max().item(), dtype)


@cache
def may_not_fit(source: DType, target: DType) -> bool:
    """Whether `check_fits` refuses some value of one dtype for the other."""
    if target.kind in "iu":
        return source.kind in "iufVc" and not np.can_cast(source, target)
    return source.kind == "c" and target.kind in "fV"


def _check_range(least: float, greatest: float, dtype: DType) -> None:
    low, high = _limits(dtype)
    if low - 1 < least and greatest < high + 1:
        return
    if isinstance(least, float) and math.isnan(least):
        raise ValueError(f"{dtype} cannot hold NaN; use a floating dtype")
    raise OverflowError(
        f"{greatest if low - 1 < least else least} is out of bounds for {dtype}, which holds {low} to {high}. "
        "Use a wider dtype or, if wrapping around is meant, cast with eg.astype"
    )


@cache
def _limits(dtype: DType) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max
