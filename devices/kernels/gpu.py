"""The GPU's kernel set: the shared kernels, with guards where CuPy would silently differ from NumPy.

A guard that must look at data waits for the GPU, so only the ops that need one have one.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from eagre.devices.kernels.elementwise import ufunc_result
from eagre.devices.kernels.indexing import OPERAND
from eagre.devices.kernels.registry import KERNELS, Array, Kernel, Module
from eagre.devices.protocol import dtypes

DTYPES = dtypes.NUMBER - {"bfloat16"}
# These never look at an item, so they also take strings, which stay in host memory, and variants.
MOVERS = frozenset({"assign", "constant", "identity", "receive", "shape", "size", "update"})

Run = Callable[..., Any]


def _is_array(operand: Any) -> bool:
    return hasattr(operand, "dtype")


def _check_bounds(index: Any, size: int, axis: int) -> None:
    """CuPy wraps an array index around."""
    if _is_array(index) and index.dtype.kind in "iu" and index.size:
        for extreme in (int(index.min()), int(index.max())):
            if not -size <= extreme < size:
                raise IndexError(f"index {extreme} is out of bounds for axis {axis} with size {size}")


def checked_indices(x: Array, pattern: tuple[Any, ...], operands: tuple[Any, ...]) -> list[Any]:
    """The operands of an index, in bounds, and with tensors in slices read as integers."""
    supply, checked = iter(operands), []
    widths: list[tuple[Any, int | None]] = []  # each item's index, and the axes that it takes
    for item in pattern:
        if isinstance(item, tuple):
            checked += [_slice_bound(next(supply)) for part in item if part == OPERAND]
            widths.append((None, 1))
        elif item == OPERAND:
            checked.append(index := next(supply))
            widths.append((index, index.ndim if _is_array(index) and index.dtype.kind == "b" else 1))
        elif item is ...:
            widths.append((None, None))
    axis, spare = 0, x.ndim - sum(width or 0 for _, width in widths)
    for index, width in widths:
        if axis < x.ndim:
            _check_bounds(index, x.shape[axis], axis)
        axis += spare if width is None else width
    return checked


def _slice_bound(bound: Any) -> int:
    if _is_array(bound) and (bound.ndim or bound.dtype.kind not in "iu"):
        raise TypeError("a slice's bound must be an integer scalar")
    return int(bound)


def _getitem(run: Run, xp: Module, x: Array, *operands: Any, pattern: tuple[Any, ...]) -> Array:
    return run(xp, x, *checked_indices(x, pattern, operands), pattern=pattern)


def _setitem(run: Run, xp: Module, x: Array, value: Any, *operands: Any, **attrs: Any) -> Array:
    return run(xp, x, value, *checked_indices(x, attrs["pattern"], operands), **attrs)


def _take(run: Run, xp: Module, x: Array, indices: Array, *, axis: int | None) -> Array:
    _check_bounds(indices, x.size if axis is None else x.shape[axis], axis or 0)
    return run(xp, x, indices, axis=axis)


def _pow(run: Run, xp: Module, x1: Any, x2: Any, **attrs: Any) -> Array:
    """CuPy gives 0 for an integer to a negative power."""
    integral = _result_kind("pow", x1, x2, attrs["precision"]) in "iu"
    if integral and (bool((x2 < 0).any()) if _is_array(x2) else x2 < 0):
        raise ValueError("Integers to negative integer powers are not allowed.")
    return run(xp, x1, x2, **attrs)


def _result_kind(name: str, x1: Any, x2: Any, precision: int) -> str:
    return ufunc_result(name, (dtypes.type_of(x1), dtypes.type_of(x2)), precision)[0].kind


def _floor_divide(run: Run, xp: Module, x1: Any, x2: Any, *, precision: int, out: Array = None) -> Array:
    """CuPy floors the rounded quotient, which can be one too many. NumPy works from the exact remainder."""
    dtype, _ = ufunc_result("floor_divide", (dtypes.type_of(x1), dtypes.type_of(x2)), precision)
    if dtype.kind != "f":
        return run(xp, x1, x2, precision=precision, out=out)
    a, b = (xp.asarray(x, dtype=dtype).astype(dtypes.promote((dtype, dtypes.float32))) for x in (x1, x2))
    rest = xp.fmod(a, b)
    quotient = xp.rint((a - rest) / b) - ((rest != 0) & ((rest < 0) != (b < 0)))
    return xp.where(b == 0, a / b, xp.where(quotient == 0, xp.copysign(quotient, a / b), quotient)).astype(dtype)


def _remainder(run: Run, xp: Module, x1: Any, x2: Any, *, precision: int, out: Array = None) -> Array:
    """CuPy derives it from that same quotient."""
    dtype, _ = ufunc_result("remainder", (dtypes.type_of(x1), dtypes.type_of(x2)), precision)
    if dtype.kind != "f":
        return run(xp, x1, x2, precision=precision, out=out)
    a, b = (xp.asarray(x, dtype=dtype) for x in (x1, x2))
    rest = xp.fmod(a, b)
    return xp.where(rest == 0, xp.copysign(rest, b), xp.where((rest < 0) != (b < 0), rest + b, rest))


def _repeat(run: Run, xp: Module, x: Array, repeats: Array, *, axis: int | None, times: Any) -> Array:
    """CuPy takes the counts as a list. The result's size depends on them, so the wait is unavoidable."""
    return run(xp, x, repeats, axis=axis, times=repeats.tolist() if times is None else times)


_GUARDS: dict[str, Run] = {
    "floor_divide": _floor_divide,
    "getitem": _getitem,
    "pow": _pow,
    "remainder": _remainder,
    "repeat": _repeat,
    "setitem": _setitem,
    "take": _take,
    "take_along_axis": _take,
}


def kernels() -> dict[str, Kernel]:
    table = {name: k if name in MOVERS else replace(k, dtypes=k.dtypes & DTYPES) for name, k in KERNELS.items()}
    for name, guard in _GUARDS.items():
        table[name] = replace(table[name], run=partial(guard, table[name].run), bind=None)
    for name in ("floor_divide", "remainder"):
        table[name] = replace(table[name], writes_out=False)
    return table
