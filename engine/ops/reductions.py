"""Ops that reduce, scan and sort along axes. An `axis` of `None` means all of them."""

import builtins
from collections.abc import Callable
from typing import Any

from eagre.devices.kernels.floats import inexact_dtype
from eagre.devices.protocol.dtypes import DType, accumulator, bool_, int64, real_dtype
from eagre.devices.protocol.specs import Spec
from eagre.engine.base.op import Op
from eagre.engine.base.rules import axes_in, axis_in, reduced, resized
from eagre.engine.core.dispatch import apply
from eagre.engine.core.tensor import Axes, Tensor, TensorLike
from eagre.engine.ops import arguments
from eagre.engine.ops.arguments import Axis


def _reduction(name: str, result: Callable[[DType], DType], *, needs_items: bool = False) -> Op:
    def rule(x: Spec, *, axis: Any, keepdims: bool, **attrs: Any) -> Spec:
        if needs_items and builtins.any(x.shape[at] == 0 for at in axes_in(axis, x.ndim)):
            raise ValueError(f"there is nothing to choose from along an empty axis of {x}")
        return Spec(result(x.dtype), reduced(x.shape, axis, keepdims))

    return Op(name, rule)


def _reduce(op: Op, x: TensorLike, axis: Axes | None, keepdims: bool, **attrs: Any) -> Tensor:
    return apply(op, x, axis=arguments.axes(axis), keepdims=bool(keepdims), **attrs)


def _total(x: Spec, *, axis: Any, keepdims: bool, dtype: DType | None, precision: int) -> Spec:
    return Spec(accumulator(x.dtype, precision) if dtype is None else dtype, reduced(x.shape, axis, keepdims))


SUM = Op("sum", _total, needs_precision=True)
PROD = Op("prod", _total, needs_precision=True)
MAX = _reduction("max", lambda dtype: dtype, needs_items=True)
MIN = _reduction("min", lambda dtype: dtype, needs_items=True)
ARGMAX = _reduction("argmax", lambda dtype: int64, needs_items=True)
ARGMIN = _reduction("argmin", lambda dtype: int64, needs_items=True)
ALL = _reduction("all", lambda dtype: bool_)
ANY = _reduction("any", lambda dtype: bool_)
COUNT_NONZERO = _reduction("count_nonzero", lambda dtype: int64)
MEAN = _reduction("mean", inexact_dtype)
VAR = _reduction("var", lambda dtype: real_dtype(inexact_dtype(dtype)))
STD = _reduction("std", lambda dtype: real_dtype(inexact_dtype(dtype)))


def sum(x: TensorLike, /, *, axis: Axes | None = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The sum. Booleans and narrow integers add up in the default integer's width, unless `dtype` is given."""
    return _reduce(SUM, x, axis, keepdims, dtype=arguments.optional_dtype(dtype, x))


def prod(x: TensorLike, /, *, axis: Axes | None = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The product, in the dtype that `sum` would have."""
    return _reduce(PROD, x, axis, keepdims, dtype=arguments.optional_dtype(dtype, x))


def max(x: TensorLike, /, *, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    """The greatest element; NaN if there is one."""
    return _reduce(MAX, x, axis, keepdims)


def min(x: TensorLike, /, *, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    """The least element; NaN if there is one."""
    return _reduce(MIN, x, axis, keepdims)


def argmax(x: TensorLike, /, *, axis: Axis | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first greatest element."""
    return _reduce(ARGMAX, x, arguments.axis(axis), keepdims)


def argmin(x: TensorLike, /, *, axis: Axis | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first least element."""
    return _reduce(ARGMIN, x, arguments.axis(axis), keepdims)


def all(x: TensorLike, /, *, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    """Whether every element is true."""
    return _reduce(ALL, x, axis, keepdims)


def any(x: TensorLike, /, *, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    """Whether some element is true."""
    return _reduce(ANY, x, axis, keepdims)


def count_nonzero(x: TensorLike, /, *, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    """The number of elements that are not zero."""
    return _reduce(COUNT_NONZERO, x, axis, keepdims)


def mean(x: TensorLike, /, *, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    """The arithmetic mean."""
    return _reduce(MEAN, x, axis, keepdims)


def var(x: TensorLike, /, *, axis: Axes | None = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """The variance, dividing by the number of elements less `correction`."""
    return _reduce(VAR, x, axis, keepdims, correction=float(correction))


def std(x: TensorLike, /, *, axis: Axes | None = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """The standard deviation: the square root of `var`."""
    return _reduce(STD, x, axis, keepdims, correction=float(correction))


def _scan(x: Spec, *, axis: int | None, dtype: DType | None, include_initial: bool, precision: int) -> Spec:
    if axis is None and x.ndim > 1:
        raise ValueError(f"an axis is required for more than one dimension, as in {x}")
    shape = x.shape or (1,)
    length = shape[axis_in(axis or 0, len(shape))]
    shape = resized(shape, axis or 0, None if length is None else length + include_initial)
    return Spec(accumulator(x.dtype, precision) if dtype is None else dtype, shape)


CUMULATIVE_SUM = Op("cumulative_sum", _scan, needs_precision=True)
CUMULATIVE_PROD = Op("cumulative_prod", _scan, needs_precision=True)


def cumulative_sum(
    x: TensorLike, /, *, axis: Axis | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """The running sums along an axis, with `include_initial` starting from 0."""
    axis, dtype = arguments.axis(axis), arguments.optional_dtype(dtype, x)
    return apply(CUMULATIVE_SUM, x, axis=axis, dtype=dtype, include_initial=bool(include_initial))


def cumulative_prod(
    x: TensorLike, /, *, axis: Axis | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """The running products along an axis, with `include_initial` starting from 1."""
    axis, dtype = arguments.axis(axis), arguments.optional_dtype(dtype, x)
    return apply(CUMULATIVE_PROD, x, axis=axis, dtype=dtype, include_initial=bool(include_initial))


def _sort(x: Spec, *, axis: int, **order: bool) -> Spec:
    axis_in(axis, x.ndim)
    return x


SORT = Op("sort", _sort)
ARGSORT = Op("argsort", lambda x, **attrs: Spec(int64, _sort(x, **attrs).shape))


def sort(x: TensorLike, /, *, axis: Axis = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """`x` sorted along an axis; NaN counts as greatest."""
    return apply(SORT, x, axis=arguments.axis(axis), descending=bool(descending), stable=bool(stable))


def argsort(x: TensorLike, /, *, axis: Axis = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """The indices that sort `x` along an axis."""
    return apply(ARGSORT, x, axis=arguments.axis(axis), descending=bool(descending), stable=bool(stable))
