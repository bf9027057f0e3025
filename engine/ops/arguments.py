"""Brings arguments to one hashable form, so that equal calls share a plan and wrong types raise at once."""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from eagre.devices.protocol.dtypes import DType, as_dtype
from eagre.devices.protocol.specs import Spec
from eagre.engine.core.tensor import Tensor
from eagre.engine.runtime.context import DeviceRecord, context
from eagre.engine.runtime.scope import current_scope

Device: TypeAlias = str | DeviceRecord | None
ShapeLike: TypeAlias = int | Sequence[int | Tensor] | Tensor
Axis: TypeAlias = int | Tensor


def integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


def axis(value: Any) -> Any:
    """An int, `None`, or a tensor that the device will read."""
    return value if value is None or type(value) is int or isinstance(value, Tensor) else integer(value, "an axis")


def axes(value: Any) -> Any:
    """Like `axis`, or a tuple of ints."""
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return tuple(integer(item, "an axis") for item in value)
    return axis(value)


def shape(value: Any) -> Any:
    """A tuple of ints, or a tensor that the device will read."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, list | tuple) and any(isinstance(size, Tensor) for size in value):
        return Tensor(value)
    return static_shape(value)


def static_shape(value: Any) -> tuple[int, ...]:
    sizes = value if isinstance(value, list | tuple | range) or np.ndim(value) else (value,)
    return tuple(integer(size, "a size") for size in sizes)


def precision(*beside: Any) -> int:
    """The scope's precision, else the default of the first tensor's context, else that of the current one."""
    if (forced := current_scope.get().precision) is not None:
        return forced
    owner = next((x._value.context for x in beside if isinstance(x, Tensor)), None) or context()
    return owner._options.default_precision


def optional_dtype(dtype: Any, *beside: Any) -> DType | None:
    return None if dtype is None else as_dtype(dtype, precision(*beside))


def declared_spec(shape: Any, dtype: Any, precision: int) -> Spec:
    """What a user declares of a tensor, in which `None` stands for a size, shape or dtype that is not known."""
    sizes = None if shape is None else tuple(None if size is None else integer(size, "a size") for size in shape)
    return Spec(None if dtype is None else as_dtype(dtype, precision), sizes)


def sequence(tensors: Any, op: str) -> Sequence[Any]:
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"{op} takes a list or tuple of tensors, not a {type(tensors).__name__}")
    if not tensors:
        raise ValueError(f"{op} needs at least one tensor")
    return tensors
