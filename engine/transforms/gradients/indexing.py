"""Rules of ops that pick elements, or write them."""

from collections.abc import Sequence
from typing import Any

from eagre.devices.kernels.indexing import OPERAND
from eagre.devices.protocol.dtypes import bool_, int64
from eagre.engine.base.op import Op
from eagre.engine.core.dispatch import apply
from eagre.engine.core.tensor import Tensor
from eagre.engine.ops import indexing, linear_algebra, manipulation, random, sets
from eagre.engine.ops.filling import zeros, zeros_like
from eagre.engine.ops.indexing import GETITEM, SETITEM
from eagre.engine.ops.numerics import astype, where
from eagre.engine.transforms.gradients.registry import (
    Cotangents,
    Masked,
    OpCall,
    Partial,
    constant,
    define,
    rule,
    unsupported,
)
from eagre.engine.transforms.gradients.shapes import count, indices_below, shape_of

constant(indexing.NONZERO, sets.ISIN, sets.SEARCHSORTED)
unsupported(sets.SPARSE_SPLIT, "Select the values with a mask instead")


def positions(x: Tensor) -> Tensor:
    """Where each element is in the flattened tensor."""
    return manipulation.reshape(indices_below(count(x)), shape_of(x))


def returned(g: Tensor, origins: Tensor, x: Tensor) -> Tensor:
    """For each element of `x`, the sum of `g` wherever `origins` holds its position."""
    return manipulation.reshape(indexing.scatter_add(zeros((count(x),), dtype=g.dtype), origins, g), shape_of(x))


def picking(op: Op) -> Partial:
    """The rule of any op that only copies elements of its first input: run on their positions, it says which."""
    return lambda g, y, x, *others, **attrs: returned(g, apply(op, positions(x), *others, **attrs), x)


for _op in (indexing.TAKE_ALONG_AXIS, manipulation.REPEAT, linear_algebra.DIAGONAL, random.PERMUTATION):
    define(_op, picking(_op))


def _may_repeat(index: Sequence[Any]) -> bool:
    return any(isinstance(item, Tensor) and item.dtype.kind != "b" and item.ndim for item in index)


def _getitem(g: Tensor, y: Tensor, x: Tensor, *index: Any, pattern: tuple[Any, ...]) -> Tensor | Masked:
    if not _may_repeat(index):
        total = apply(SETITEM, zeros_like(x, dtype=g.dtype), g, *index, pattern=pattern)
    elif pattern == (OPERAND,):
        total = indexing.scatter_add(zeros_like(x, dtype=g.dtype), index[0], g)
    else:
        total = returned(g, apply(GETITEM, positions(x), *index, pattern=pattern), x)
    if not any(isinstance(item, Tensor) and item.ndim for item in index):  # a mask would slow every stencil
        return total
    return Masked(total, lambda: apply(SETITEM, zeros_like(x, dtype=bool_), True, *index, pattern=pattern))


def _assigned(g: Tensor, y: Tensor, x: Tensor, value: Tensor, *index: Any, pattern: tuple[Any, ...]) -> Tensor:
    written = apply(GETITEM, g, *index, pattern=pattern)
    if _may_repeat(index):  # of several writes to one place, only one remains
        writes = positions(written)
        remaining = apply(SETITEM, zeros_like(g, dtype=int64), writes, *index, pattern=pattern)
        written = where(apply(GETITEM, remaining, *index, pattern=pattern) == writes, written, 0)
    return written[(None,) * (value.ndim - written.ndim)] if value.ndim > written.ndim else written


def _take(g: Tensor, y: Tensor, x: Tensor, indices: Tensor, *, axis: int | None) -> Tensor:
    if axis is None:
        return returned(g, indices, x)
    axis %= x.ndim
    empty = zeros_like(manipulation.moveaxis(x, axis, 0) if axis else x, dtype=g.dtype)
    if axis == 0:
        return indexing.scatter_add(empty, indices, g)
    rows = manipulation.moveaxis(g, tuple(range(axis, axis + indices.ndim)), tuple(range(indices.ndim)))
    return manipulation.moveaxis(indexing.scatter_add(empty, indices, rows), 0, axis)


define(GETITEM, _getitem)
define(SETITEM, lambda g, y, x, value, *index, pattern: apply(SETITEM, g, 0, *index, pattern=pattern), _assigned)
define(indexing.TAKE, _take)
define(indexing.SCATTER_ADD, lambda g, y, *inputs: g, None, lambda g, y, x, indices, updates: g[indices])
define(sets.BINCOUNT, None, lambda g, y, x, weights, minlength: g[astype(x, int64)])


@rule(sets.LISTDIFF)
def _listdiff(call: OpCall, cotangents: list[Tensor]) -> Cotangents:
    return [returned(cotangents[0], call.outputs[1], call.inputs[0]), None]


@rule(sets.UNIQUE)
def _unique(call: OpCall, cotangents: list[Tensor]) -> Cotangents:
    """Equal elements share the cotangent equally."""
    found = sets.unique_all(call.inputs[0])
    return [(cotangents[0] / found.counts)[found.inverse_indices]]
