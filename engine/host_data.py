"""Turns what users hand over into NumPy arrays of the right dtype, or says why it cannot."""

from typing import Any

import numpy as np

from eagre.devices import dtypes
from eagre.devices.dtypes import DType

_PYTHON_TYPES = frozenset({bool, int, float, complex, str})
_WEAK_BY_KIND = {"i": int, "f": float, "c": complex}


def as_host_array(data: Any, dtype: DType | None, precision: int) -> Any:
    """`data` as an array in native byte order. It may share memory with `data`."""
    if isinstance(data, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask; pass data.filled(value) or data.data")
    array = _read(data, None)
    leaves = leaf_types(data)
    if array.dtype.kind == "O" and not (dtype is not None and leaves <= {int, float}):
        raise _object_error(array, data)
    if array.dtype.kind == "U" and str in leaves and len(leaves - {np.str_}) > 1:
        raise TypeError("a tensor holds text or numbers, but this list mixes them")
    if dtype is not None:
        if array.dtype.kind != "O":
            dtypes.as_dtype(array.dtype)
        # From the list itself, so that a Python int that does not fit is an error and does not wrap.
        return _read(data if leaves <= _PYTHON_TYPES else array, dtype)
    if leaves <= _PYTHON_TYPES:
        if array.dtype.kind == "f" and leaves and leaves <= {bool, int}:
            raise OverflowError("these integers fit neither int64 nor uint64; pass a floating dtype")
        return _narrowed(array, precision)
    return array.astype(dtypes.as_dtype(array.dtype), copy=False)


def _read(data: Any, dtype: DType | None) -> Any:
    try:
        return np.asarray(data, dtype)
    except ValueError as error:
        if "inhomogeneous" not in str(error):
            raise
        raise ValueError(f"the nested lists are ragged, but a tensor's rows have one length: {error}") from None


def leaf_types(data: Any) -> set[type]:
    """The classes of the items in nested lists."""
    if isinstance(data, range):
        return {int}
    if not isinstance(data, list | tuple):
        return {type(data)}
    types = set(map(type, data))
    if not any(issubclass(found, list | tuple | range) for found in types):
        return types
    return set().union(*map(leaf_types, data))


def _narrowed(array: Any, precision: int) -> Any:
    """Python numbers take the default dtypes; integers stay wide if they must."""
    if array.dtype.kind not in _WEAK_BY_KIND:
        return array.astype(dtypes.as_dtype(array.dtype), copy=False)
    dtype = dtypes.default_dtype(_WEAK_BY_KIND[array.dtype.kind], precision)
    if array.dtype.kind == "i" and array.size:
        limits = np.iinfo(dtype)
        if array.min() < limits.min or array.max() > limits.max:
            return array
    return array.astype(dtype, copy=False)


def _object_error(array: Any, data: Any) -> Exception:
    if isinstance(data, np.ndarray):
        return TypeError("a tensor cannot hold an object array; convert it first, as with data.astype(float)")
    strange = [item for item in array.flat if not isinstance(item, int | float | complex | np.number)]
    if not strange:
        return OverflowError("an integer does not fit in 64 bits; pass a floating dtype")
    return TypeError(f"cannot make a tensor from {type(strange[0]).__name__} objects, only from numbers or text")
