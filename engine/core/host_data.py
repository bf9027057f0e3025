"""Turns what users hand over into NumPy arrays of the right dtype, or says why it cannot."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from eagre.devices.protocol import dtypes
from eagre.devices.protocol.dtypes import DType
from eagre.engine.core.planning import MAX_RANK

_PYTHON_TYPES = frozenset({bool, int, float, complex, str})
_NUMBERS = (int, float, complex, np.number, np.bool_)


def as_host_array(data: Any, dtype: DType | None, precision: int) -> Any:
    """`data` as an array in native byte order. It may share memory with `data`."""
    leaves = leaf_types(data)
    if any(_is_masked(leaf) for leaf in leaves - _PYTHON_TYPES):
        raise TypeError("a masked array would lose its mask; pass data.filled(value) or data.data")
    if leaves <= _PYTHON_TYPES:
        return _from_python(data, leaves, dtype, precision)
    array = _read(data, None) if isinstance(data, list | tuple | np.ndarray) else _from_foreign(data)
    if array.dtype.kind == "O":
        raise _object_error(array, data)
    if array.dtype.kind == "U" and isinstance(data, list | tuple):
        _check_all_text(set(map(type, np.asarray(data, object).flat)))
    if hasattr(array.dtype, "na_object") and not all(isinstance(item, str) for item in array.flat):
        raise TypeError("a tensor cannot hold missing strings; replace them first")
    native = dtypes.as_dtype(array.dtype)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder())
    return array.astype(native if dtype is None else dtype, copy=False)


def keeping_digits(operand: Any, beside: Sequence[DType | None]) -> Any:
    """Beside a double-precision tensor, a list of Python floats must not be rounded to the default float first."""
    has_double = any(dtype is not None and dtype.name in ("float64", "complex128") for dtype in beside)
    leaves = leaf_types(operand) if has_double and isinstance(operand, list | tuple) else set()
    return np.asarray(operand) if leaves & {float, complex} and leaves <= {*dtypes.WEAK_TYPES} else operand


def _is_masked(found: type) -> bool:
    masking = sys.modules.get("numpy.ma")  # slow to import, and whoever has such an array has done so
    return masking is not None and issubclass(found, masking.MaskedArray)


def _from_python(data: Any, leaves: set[type], dtype: DType | None, precision: int) -> Any:
    if str in leaves:
        _check_all_text(leaves)
        return _read(data, dtypes.string if dtype is None else dtype)
    if dtype is not None:
        return _read(data, dtype)  # not by way of an array, so that an int that does not fit is an error
    widest = max(leaves, key=dtypes.WEAK_TYPES.index, default=float)
    if widest is not int:
        return _read(data, dtypes.default_dtype(widest, precision))
    for candidate in (dtypes.default_dtype(int, precision), dtypes.int64, dtypes.uint64):
        with suppress(OverflowError):
            return _read(data, candidate)
    raise OverflowError("these integers fit neither int64 nor uint64; pass a floating dtype")


def _from_foreign(data: Any) -> Any:
    """Another library's array, a buffer, or an object that is neither."""
    if hasattr(data, "__dlpack__") and not hasattr(data, "__array__"):
        return np.from_dlpack(data, device="cpu")
    try:
        array = _read(data, None)
    except TypeError as refusal:  # as arrays on a GPU do
        try:
            return np.from_dlpack(data, device="cpu")
        except (AttributeError, BufferError, RuntimeError, TypeError):
            raise refusal from None
    if array.dtype.kind != "O" or not hasattr(data, "__array__"):
        return array
    # pandas hands over text, and columns of differing dtypes, as objects.
    items = set(map(type, array.flat))
    if any(issubclass(item, str) for item in items):
        _check_all_text(items)
        return array.astype(dtypes.string)
    numeric = all(issubclass(item, _NUMBERS) for item in items)
    return np.array(array.tolist()).reshape(array.shape) if numeric else array


def _check_all_text(types: set[type]) -> None:
    if others := sorted(found.__name__ for found in types if not issubclass(found, str)):
        raise TypeError(f"this data mixes text with numbers or missing values ({', '.join(others)}); a tensor cannot")


def _read(data: Any, dtype: DType | None) -> Any:
    try:
        return np.asarray(data, dtype)
    except ValueError as error:
        if "inhomogeneous" not in str(error):
            raise
        raise ValueError(f"the nested lists are ragged, but a tensor's rows have one length: {error}") from None


def leaf_types(data: Any, depth: int = 1) -> set[type]:
    """The classes of the items in nested lists."""
    if isinstance(data, range):
        return {int}
    if not isinstance(data, list | tuple):
        return {type(data)}
    if depth > MAX_RANK:
        raise ValueError(f"a tensor has at most {MAX_RANK} dimensions, but these lists nest deeper, or hold themselves")
    types = set(map(type, data))
    if not any(issubclass(found, list | tuple | range) for found in types):
        return types
    return set().union(*(leaf_types(item, depth + 1) for item in data))


def _object_error(array: Any, data: Any) -> Exception:
    if isinstance(data, np.ndarray):
        return TypeError("a tensor cannot hold an object array; convert it first, as with data.astype(float)")
    if isinstance(data, dict):
        return TypeError("cannot make a tensor from a dict; to apply a function to each of its values, use eg.tree_map")
    if hasattr(data, "toarray"):
        return TypeError(f"tensors are dense, and a {type(data).__name__} is sparse; pass data.toarray()")
    strange = [item for item in array.flat if not isinstance(item, _NUMBERS)]
    if not strange:
        return TypeError("these numbers are held as objects, or do not fit in 64 bits; convert them to float first")
    return TypeError(f"cannot make a tensor from {type(strange[0]).__name__} objects, only from numbers or text")
