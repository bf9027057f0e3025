"""Prepares host data that stands beside tensors as an op's operand."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from eagre.devices.kernels.elementwise import UFUNCS
from eagre.devices.protocol.dtypes import WEAK_TYPES, DType
from eagre.devices.protocol.host_data import leaf_types

_DOUBLES = frozenset({"float64", "complex128"})
_LIKE_DOUBLES = _DOUBLES | {"int32", "uint32", "int64", "uint64"}  # with `float32`, these promote to `float64` too
_PROMOTING = frozenset(
    {*UFUNCS, "add_n", "approximate_equal", "clip", "concat", "diff", "isin", "listdiff", "matmul", "searchsorted"}
    | {"stack", "where"}
)


def keeping_digits(op: str, operand: Any, beside: Sequence[DType | None]) -> Any:
    """If an op computes in double precision, a list of Python floats must not be rounded to the default float first."""
    if not isinstance(operand, list | tuple):
        return operand
    names = [None if dtype is None else dtype.name for dtype in beside]
    promoted = names[1:] if op == "where" else names if op in _PROMOTING else []  # a condition takes no part
    if _DOUBLES.isdisjoint(names) and _LIKE_DOUBLES.isdisjoint(promoted):
        return operand
    leaves = leaf_types(operand)
    return np.asarray(operand) if leaves & {float, complex} and leaves <= {*WEAK_TYPES} else operand
