"""Kernels that read and write parts of an array.

An index travels as a pattern and operands. A pattern holds `None`, `...`, `OPERAND`, and slices as
triples whose parts may be `OPERAND` too; each `OPERAND` stands for the next operand.
"""

from collections.abc import Sequence
from typing import Any

from eagre.devices.dtypes import WITH_VARIANTS
from eagre.devices.kernels.registry import Array, Module, kernel

OPERAND = "operand"


def _key(pattern: tuple[Any, ...], operands: Sequence[Any]) -> tuple[Any, ...]:
    supply = iter(operands)
    return tuple(
        slice(*(next(supply).__index__() if part == OPERAND else part for part in item))
        if isinstance(item, tuple)
        else next(supply)
        if item == OPERAND
        else item
        for item in pattern
    )


@kernel(WITH_VARIANTS, may_view=True)
def getitem(xp: Module, x: Array, *operands: Any, pattern: tuple[Any, ...]) -> Array:
    key = _key(pattern, operands)
    return x[key if ... in pattern else (*key, ...)]  # with an ellipsis, even one item comes as an array


@kernel(writes_out=True, overwrites=1)
def setitem(xp: Module, x: Array, value: Any, *operands: Any, pattern: tuple[Any, ...], out: Array = None) -> Array:
    if out is None:
        out = x.copy()
    elif out is not x:
        xp.copyto(out, x)
    out[_key(pattern, [index.copy() if index is out else index for index in operands])] = value
    return out


@kernel()
def take(xp: Module, x: Array, indices: Array, *, axis: int | None) -> Array:
    return xp.asarray(xp.take(x, indices, axis=axis), dtype=x.dtype)


@kernel()
def take_along_axis(xp: Module, x: Array, indices: Array, *, axis: int) -> Array:
    return xp.take_along_axis(x, indices, axis=axis)


@kernel()
def nonzero(xp: Module, x: Array, *, count: int) -> list[Array]:
    return [indices.astype("int64") for indices in xp.nonzero(x)]
