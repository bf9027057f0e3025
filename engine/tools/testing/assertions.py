"""Assertions that say how two values differ, and where the tensors among them came from."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from eagre.devices.protocol.dtypes import dtype_name
from eagre.engine.core.tensor import Tensor
from eagre.engine.core.tensor_base import DeviceArray

_Array = np.ndarray[Any, Any]
_Match = Callable[[_Array, _Array], tuple[_Array, str]]  # which items agree, and what the others are said to do

_ARRAYS: Any = Tensor, DeviceArray, np.ndarray
_SHOWN_ITEMS = 5
_SHOWN_OPS = 8
_TOLERANCES = {  # relative and absolute
    "bfloat16": (2e-2, 1e-2),
    "float16": (2e-3, 1e-3),
    "float32": (1e-5, 1e-6),
    "complex64": (1e-5, 1e-6),
}
_DOUBLE_TOLERANCE = (1e-9, 1e-12)


def assert_equal(actual: Any, expected: Any, *, check_dtype: bool = False) -> None:
    """Raises `AssertionError` unless the two have the same shape and items. NaN equals NaN.

    Each is a tensor, anything that NumPy takes, or nested lists, tuples and dicts of those. A Python number
    that is expected stands for every item, and Python floats are rounded to the dtype they are compared with.
    """
    __tracebackhide__ = True
    if report := _report(actual, expected, _equal, check_dtype):
        raise AssertionError(report)


def assert_close(
    actual: Any, expected: Any, *, rtol: float | None = None, atol: float | None = None, check_dtype: bool = False
) -> None:
    """Like `assert_equal`, but each item may be off by `atol + rtol * abs(expected)`.

    The default tolerances suit the coarser of the two dtypes: `rtol=1e-5` and `atol=1e-6` for `float32`.
    """
    __tracebackhide__ = True
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if tolerance is not None and not tolerance >= 0:
            raise ValueError(f"{name} must be a number that is not negative, not {tolerance!r}")

    def close(ours: _Array, theirs: _Array) -> tuple[_Array, str]:
        exact = {ours.dtype.kind, theirs.dtype.kind} <= set("biu") and rtol is None and atol is None
        if exact or not (_is_number(ours) and _is_number(theirs)):
            return _equal(ours, theirs)
        usual = max(_TOLERANCES.get(array.dtype.name, _DOUBLE_TOLERANCE) for array in (ours, theirs))
        relative, absolute = usual[0] if rtol is None else rtol, usual[1] if atol is None else atol
        agree = np.isclose(_widened(ours), _widened(theirs), relative, absolute, equal_nan=True)
        return agree, f"differ by more than rtol={relative:g}, atol={absolute:g}"

    if report := _report(actual, expected, close, check_dtype):
        raise AssertionError(report)


def _equal(ours: _Array, theirs: _Array) -> tuple[_Array, str]:
    return (ours == theirs) | ((ours != ours) & (theirs != theirs)), "differ"


def _is_number(array: _Array) -> bool:
    return array.dtype.kind in "biufc" or array.dtype.name == "bfloat16"


def _widened(array: _Array) -> _Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _report(actual: Any, expected: Any, match: _Match, check_dtype: bool) -> str:
    """An account of the first pair that differs, or nothing."""
    for path, ours, theirs in _pairs(actual, expected, ""):
        if _is_nest(ours) or _is_nest(theirs):
            difference = f"the structures differ: {_outline(ours)}, but expected {_outline(theirs)}"
        else:
            difference = _difference(ours, theirs, match, check_dtype)
        if difference:
            sides = {"actual": ours, "expected": theirs}
            origins = [_origin(side, value) for side, value in sides.items() if isinstance(value, Tensor | DeviceArray)]
            return "\n\n".join([f"at {path}, {difference}" if path else difference, *origins])
    return ""


def _is_nest(value: Any) -> bool:
    """A list of plain numbers is one array."""
    if isinstance(value, list | tuple):
        return any(isinstance(item, _ARRAYS) or _is_nest(item) for item in value)
    return isinstance(value, Mapping)


def _pairs(ours: Any, theirs: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    """Walks down for as long as the two structures agree."""
    keys: Any = None
    if isinstance(ours, Mapping) and isinstance(theirs, Mapping) and ours.keys() == theirs.keys():
        keys = ours.keys()
    elif (_is_nest(ours) or _is_nest(theirs)) and _length(ours) == _length(theirs) is not None:
        keys = range(len(ours))
    if keys is None:
        yield path, ours, theirs
    for key in keys or ():
        yield from _pairs(ours[key], theirs[key], f"{path}[{key!r}]")


def _length(value: Any) -> int | None:
    sized = isinstance(value, list | tuple) or (isinstance(value, _ARRAYS) and value.ndim > 0)
    return len(value) if sized else None


def _outline(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)}"
    return f"{type(value).__name__}{'' if _length(value) is None else f' of length {len(value)}'}"


def _difference(actual: Any, expected: Any, match: _Match, check_dtype: bool) -> str:
    ours, theirs = np.asarray(actual), np.asarray(expected)
    if not hasattr(expected, "dtype"):
        theirs = _as_literal(theirs, ours)
        theirs = np.broadcast_to(theirs, ours.shape) if theirs.ndim == 0 else theirs
    elif not hasattr(actual, "dtype"):
        ours = _as_literal(ours, theirs)
    elif check_dtype and ours.dtype != theirs.dtype:
        return f"the dtypes differ: {dtype_name(ours.dtype)}, but expected {dtype_name(theirs.dtype)}"
    if ours.shape != theirs.shape:
        return f"the shapes differ: {ours.shape}, but expected {theirs.shape}"
    with np.errstate(all="ignore"):
        agree, phrase = match(ours, theirs)
        wrong = np.argwhere(~np.asarray(agree))
        if not len(wrong):
            return ""
        lines = [f"{len(wrong):,} of {ours.size:,} items {phrase}"]
        lines += [_item(ours, theirs, tuple(index)) for index in wrong[:_SHOWN_ITEMS].tolist()]
        if len(wrong) > _SHOWN_ITEMS and _is_number(ours) and _is_number(theirs):
            gaps = np.where(agree, 0, abs(_widened(ours) - _widened(theirs)))
            worst = tuple(map(int, np.unravel_index(np.argmax(gaps), gaps.shape)))
            lines += ["the largest difference is", _item(ours, theirs, worst)]
    return "\n".join(lines)


def _as_literal(written: _Array, other: _Array) -> _Array:
    """Python's floats have no precision of their own: 0.1 means the nearest number of the other side's dtype."""
    if other.dtype.name in _TOLERANCES and written.dtype.kind in ("fc" if other.dtype.kind == "c" else "f"):
        with np.errstate(over="ignore"):
            rounded = written.astype(other.dtype)
        overflowed = np.isinf(rounded) & np.isfinite(written)  # it must not match an overflow on the other side
        return np.where(overflowed, written, rounded.astype(written.dtype)) if overflowed.any() else rounded
    return written


def _item(ours: _Array, theirs: _Array, index: tuple[int, ...]) -> str:
    shown = [str(array[index]) if _is_number(array) else repr(array.item(index)) for array in (ours, theirs)]
    return f"  {f'{list(index)}: ' if index else ''}{shown[0]}, but expected {shown[1]}"


def _origin(side: str, tensor: Any) -> str:
    return f"{side} is {tensor.explain(max_rows=_SHOWN_OPS)}"
