"""Rules of ops that reduce, scan and sort."""

import math
from typing import Any

from eagre.engine.base.rules import axes_in
from eagre.engine.core.tensor import Tensor
from eagre.engine.ops import reductions as ops
from eagre.engine.ops.elementwise import isfinite, isnan
from eagre.engine.ops.indexing import take_along_axis
from eagre.engine.ops.manipulation import broadcast_to, flip, moveaxis, reshape
from eagre.engine.ops.numerics import where
from eagre.engine.transforms.gradients.registry import Masked, constant, define, in_float32
from eagre.engine.transforms.gradients.shapes import along, conj, length, padded, shape_of, unreduced

constant(ops.ALL, ops.ANY, ops.ARGMAX, ops.ARGMIN, ops.ARGSORT, ops.COUNT_NONZERO)


def _terms(x: Tensor, axis: Any) -> Any:
    """How many elements go into each result."""
    return math.prod(length(x, at) for at in axes_in(axis, x.ndim))


def _reciprocal(number: Any) -> Any:
    """NaN for a count that is not positive, as the op's result is."""
    return 1 / number if isinstance(number, Tensor) or number > 0 else math.nan


def _sum(g: Tensor, y: Tensor, x: Tensor, *, axis: Any, keepdims: bool, **attrs: Any) -> Tensor:
    return broadcast_to(unreduced(g, axis, keepdims), shape_of(x))


def _mean(g: Tensor, y: Tensor, x: Tensor, *, axis: Any, keepdims: bool) -> Tensor:
    return _sum(g * _reciprocal(_terms(x, axis)), y, x, axis=axis, keepdims=keepdims)


def _var(g: Tensor, y: Tensor, x: Tensor, *, axis: Any, keepdims: bool, correction: float) -> Tensor:
    scale = unreduced(g, axis, keepdims) * (2 * _reciprocal(_terms(x, axis) - correction))
    return scale * conj(x - ops.mean(x, axis=axis, keepdims=True))


def _std(g: Tensor, y: Tensor, x: Tensor, *, axis: Any, keepdims: bool, correction: float) -> Tensor:
    """For constant data it is 0, the usual subgradient."""
    # The mean of equal items may be rounded, and then `y` is tiny rather than 0.
    flat = (y == 0) | ops.all(x == _first(x, axis), axis=axis, keepdims=keepdims)
    scale = where(flat, 0, g / (2 * where(flat, 1, y)))
    return _var(scale, y, x, axis=axis, keepdims=keepdims, correction=correction)


def _first(x: Tensor, axis: Any) -> Tensor:
    axes = axes_in(axis, x.ndim)
    return x[tuple(slice(1 if at in axes else None) for at in range(x.ndim))]


def extremum(g: Tensor, y: Tensor, x: Tensor, *, axis: Any, keepdims: bool) -> Masked:
    """Ties share the cotangent equally."""
    y = unreduced(y, axis, keepdims)
    chosen = x == y
    share = unreduced(g, axis, keepdims) / ops.sum(chosen, axis=axis, dtype=g.dtype, keepdims=True)
    used = chosen | isnan(y)  # then none is chosen, and all get NaN
    return Masked(where(used, share * chosen, 0), lambda: used)


def _products_before(x: Tensor) -> Tensor:
    return ops.cumulative_prod(x, axis=-1, include_initial=True)[..., :-1]


def _prod(g: Tensor, y: Tensor, x: Tensor, *, axis: Any, keepdims: bool, **attrs: Any) -> Tensor:
    """The product of the other elements is taken from both sides, since dividing `y` would fail at a zero."""
    axes = axes_in(axis, x.ndim)
    last = tuple(range(-len(axes), 0))
    moved = moveaxis(x, axes, last)
    rows = reshape(moved, [*(length(moved, at) for at in range(x.ndim - len(axes))), _terms(x, axis)])
    others = _products_before(rows) * _products_before(rows[..., ::-1])[..., ::-1]
    others = moveaxis(reshape(others, shape_of(moved)), last, axes)
    zero_times_overflow = isnan(others) & isfinite(unreduced(y, axis, keepdims))
    return unreduced(g, axis, keepdims) * where(zero_times_overflow, 0, others)


def _cumulative_sum(g: Tensor, y: Tensor, x: Tensor, *, axis: Any, include_initial: bool, **attrs: Any) -> Tensor:
    axis = axis or 0
    backwards = along(g, axis, slice(None, 0 if include_initial else None, -1))
    return flip(ops.cumulative_sum(backwards, axis=axis), axis=axis)


def _cumulative_prod(g: Tensor, y: Tensor, x: Tensor, *, axis: Any, include_initial: bool, **attrs: Any) -> Tensor:
    """Solves `total[i] = g[i] + x[i + 1] * total[i + 1]` by doubling, which divides by nothing."""
    axis = axis or 0
    rows = moveaxis(x if x.ndim else x[None], axis, -1)
    total = moveaxis(g, axis, -1)[..., int(include_initial) :]

    def ahead(items: Tensor, distance: int) -> Tensor:
        return padded(items, -1, 0, distance)[..., distance:]

    factors, reach = ahead(rows, 1), 1
    while reach < rows._length(-1):
        total, factors, reach = total + factors * ahead(total, reach), factors * ahead(factors, reach), 2 * reach
    before = _products_before(rows)
    return moveaxis(before * where((before != 0) | isfinite(total), total, 0), -1, axis)  # a zero beats an overflow


def _sort(g: Tensor, y: Tensor, x: Tensor, *, axis: int, **order: bool) -> Tensor:
    return take_along_axis(g, ops.argsort(ops.argsort(x, axis=axis, **order), axis=axis), axis=axis)


in_float32(ops.VAR, ops.STD, ops.PROD, ops.CUMULATIVE_PROD)
define(ops.SUM, _sum)
define(ops.MEAN, _mean)
define(ops.VAR, _var)
define(ops.STD, _std)
define(ops.MAX, extremum)
define(ops.MIN, extremum)
define(ops.PROD, _prod)
define(ops.CUMULATIVE_SUM, _cumulative_sum)
define(ops.CUMULATIVE_PROD, _cumulative_prod)
define(ops.SORT, _sort)
