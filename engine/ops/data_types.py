"""Questions about dtypes. A tensor stands for its dtype, and nothing runs on a device."""

from typing import Any, NamedTuple

import numpy as np

from eagre.devices.protocol import dtypes
from eagre.devices.protocol.dtypes import WEAK_TYPES, DType, as_dtype, dtype_name
from eagre.engine.core.tensor import Tensor
from eagre.engine.core.tensor_base import DeviceArray
from eagre.engine.ops import arguments

_KINDS = {
    "bool": dtypes.BOOL,
    "signed integer": dtypes.SIGNED,
    "unsigned integer": dtypes.UNSIGNED,
    "integral": dtypes.INTEGER,
    "real floating": dtypes.FLOAT,
    "complex floating": dtypes.COMPLEX,
    "numeric": dtypes.INTEGER | dtypes.INEXACT,
}


class FloatInfo(NamedTuple):
    """The limits are Python floats, so that they widen no tensor."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(x: Any) -> DType:
    if isinstance(x, DeviceArray):
        return x._spec.dtype
    return as_dtype(x.dtype if isinstance(x, Tensor | np.ndarray | np.generic) else x, arguments.precision())


def can_cast(from_: DType | Tensor, to: DType, /) -> bool:
    """Whether promotion may turn the one dtype into the other."""
    return np.can_cast(_dtype_of(from_), _dtype_of(to))


def finfo(type: DType | Tensor, /) -> FloatInfo:
    """The limits of a floating dtype; for a complex one, those of each component."""
    dtype = _dtype_of(type)
    if dtype_name(dtype) not in dtypes.INEXACT:
        raise ValueError(f"finfo describes floating dtypes, not {dtype_name(dtype)}")
    if dtype_name(dtype) == "bfloat16":
        import ml_dtypes

        info: Any = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    else:
        info = np.finfo(dtype)
    eps, most, least, normal = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return FloatInfo(info.bits, eps, most, least, normal, info.dtype)


def iinfo(type: DType | Tensor, /) -> IntegerInfo:
    """The limits of an integer dtype."""
    dtype = _dtype_of(type)
    if dtype_name(dtype) not in dtypes.INTEGER:
        raise ValueError(f"iinfo describes integer dtypes, not {dtype_name(dtype)}")
    info = np.iinfo(dtype)
    return IntegerInfo(info.bits, info.max, info.min, dtype)


def isdtype(dtype: DType, kind: DType | str | tuple[DType | str, ...]) -> bool:
    """Whether a dtype is another, is of a kind such as `"real floating"`, or matches any in a tuple of those."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if not isinstance(kind, str):
        return _dtype_of(dtype) == _dtype_of(kind)
    if kind not in _KINDS:
        raise ValueError(f"a kind is one of {', '.join(map(repr, _KINDS))}, not {kind!r}")
    return dtype_name(np.dtype(dtype)) in _KINDS[kind]


def result_type(*arrays_and_dtypes: Tensor | DType | complex) -> DType:
    """The dtype to which these tensors, dtypes and Python scalars promote."""
    if not arrays_and_dtypes:
        raise ValueError("result_type needs at least one tensor or dtype")
    types: Any = tuple(type(x) if type(x) in WEAK_TYPES else _dtype_of(x) for x in arrays_and_dtypes)
    return dtypes.promote(types, arguments.precision(*arrays_and_dtypes))
