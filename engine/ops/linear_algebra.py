"""Products, diagonals and norms."""

from collections.abc import Sequence
from typing import Any

from eagre.devices.kernels.floats import inexact_dtype
from eagre.devices.protocol.dtypes import dtype_name, promote, real_dtype
from eagre.devices.protocol.specs import Shape, Spec
from eagre.engine.base.op import Op
from eagre.engine.base.rules import agree, axes_in, axis_in, broadcast, reduced, require_rank
from eagre.engine.core.dispatch import apply
from eagre.engine.core.tensor import Axes, Tensor, TensorLike
from eagre.engine.ops import arguments, manipulation, reductions


def _as_multiplied(x: Spec, transposed: bool) -> Shape:
    require_rank(x, 2 if transposed else 1)
    return (*x.shape[:-2], x.shape[-1], x.shape[-2]) if transposed else x.shape


def _matmul(a: Spec, b: Spec, *, transpose_a: bool, transpose_b: bool) -> Spec:
    left, right = _as_multiplied(a, transpose_a), _as_multiplied(b, transpose_b)
    if not agree(left[-1], right[-2:][0]):
        names = dtype_name(a.dtype), dtype_name(b.dtype)
        dtypes = f"both {names[0]}" if names[0] == names[1] else " and ".join(names)
        raise ValueError(f"the inner sizes differ: {left} @ {right}, {dtypes}")
    columns = right[-1:] if len(right) > 1 else ()
    return Spec(promote((a.dtype, b.dtype)), broadcast(left[:-2], right[:-2]) + left[-2:-1] + columns)


MATMUL = Op("matmul", _matmul)


def matmul(a: TensorLike, b: TensorLike, /, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """`a @ b`, after swapping the last two axes of either if asked."""
    return apply(MATMUL, a, b, transpose_a=bool(transpose_a), transpose_b=bool(transpose_b))


def matrix_transpose(x: TensorLike, /) -> Tensor:
    """`x` with its last two axes swapped."""
    return manipulation.moveaxis(x, -1, -2)


def _tensordot(a: Spec, b: Spec, *, axes: tuple[tuple[int, ...], tuple[int, ...]]) -> Spec:
    left, right = axes_in(axes[0], a.ndim), axes_in(axes[1], b.ndim)
    if len(left) != len(right) or not all(agree(a.shape[i], b.shape[j]) for i, j in zip(left, right, strict=True)):
        raise ValueError(f"the axes {axes[0]} of {a.shape} do not match the axes {axes[1]} of {b.shape}")
    return Spec(promote((a.dtype, b.dtype)), reduced(a.shape, left, False) + reduced(b.shape, right, False))


TENSORDOT = Op("tensordot", _tensordot)


def tensordot(x1: TensorLike, x2: TensorLike, /, *, axes: int | Sequence[int | Sequence[int]] = 2) -> Tensor:
    """Sums of products over two lists of axes, or over this many last axes of `x1` and first axes of `x2`."""
    if isinstance(axes, Sequence):
        left, right = map(arguments.static_shape, axes)
    elif (count := arguments.integer(axes, "axes")) < 0:
        raise ValueError(f"tensordot cannot sum over {count} axes")
    else:
        left, right = tuple(range(-count, 0)), tuple(range(count))
    return apply(TENSORDOT, x1, x2, axes=(left, right))


def _vecdot(a: Spec, b: Spec, *, axis: int) -> Spec:
    if not agree(a.shape[axis_in(axis, a.ndim)], b.shape[axis_in(axis, b.ndim)]):
        raise ValueError(f"the vectors' lengths differ along axis {axis}: {a.shape} and {b.shape}")
    return Spec(promote((a.dtype, b.dtype)), broadcast(reduced(a.shape, axis, False), reduced(b.shape, axis, False)))


VECDOT = Op("vecdot", _vecdot)


def vecdot(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """The dot products of the vectors along an axis, with `x1` conjugated. The other axes broadcast."""
    return apply(VECDOT, x1, x2, axis=arguments.integer(axis, "an axis"))


def _cross(a: Spec, b: Spec, *, axis: int) -> Spec:
    dtype, others = _vecdot(a, b, axis=axis)
    if not (agree(a.shape[axis], 3) and agree(b.shape[axis], 3)):
        raise ValueError(f"the vectors along axis {axis} must have three components: {a.shape} and {b.shape}")
    at = axis_in(axis, len(others) + 1)
    return Spec(dtype, (*others[:at], 3, *others[at:]))


CROSS = Op("cross", _cross)


def cross(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """The cross products of the three-component vectors along an axis."""
    return apply(CROSS, x1, x2, axis=arguments.integer(axis, "an axis"))


def _diagonal(x: Spec, *, offset: int) -> Spec:
    require_rank(x, 2)
    *batch, rows, columns = x.shape
    length = None if None in (rows, columns) else max(0, min(rows + min(offset, 0), columns - max(offset, 0)))
    return Spec(x.dtype, (*batch, length))


DIAGONAL = Op("diagonal", _diagonal)


def diagonal(x: TensorLike, /, *, offset: int = 0) -> Tensor:
    """A diagonal of each matrix; a positive `offset` is above the main one."""
    return apply(DIAGONAL, x, offset=arguments.integer(offset, "offset"))


def trace(x: TensorLike, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    """The sum along a diagonal of each matrix."""
    return reductions.sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


def _vector_norm(x: Spec, *, ord: float, axis: Any, keepdims: bool) -> Spec:
    return Spec(real_dtype(inexact_dtype(x.dtype)), reduced(x.shape, axis, keepdims))


VECTOR_NORM = Op("vector_norm", _vector_norm)


def vector_norm(x: TensorLike, /, *, axis: Axes | None = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """The `ord`-norm over these axes, by default all. `ord` may be infinite; 0 counts the items that are not zero."""
    return apply(VECTOR_NORM, x, ord=float(ord), axis=arguments.axes(axis), keepdims=bool(keepdims))
