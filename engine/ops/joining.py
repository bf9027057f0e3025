"""Ops that join tensors, or cut one into several."""

from collections.abc import Sequence
from typing import Any

from eagre.devices.kernels.manipulation import split_sizes
from eagre.devices.protocol.dtypes import promote
from eagre.devices.protocol.specs import Shape, Spec
from eagre.engine.base.op import Op
from eagre.engine.base.rules import axis_in, product, resized
from eagre.engine.core.dispatch import apply
from eagre.engine.core.tensor import Tensor, TensorLike
from eagre.engine.ops import arguments
from eagre.engine.ops.arguments import Axis


def _common_shape(shapes: Sequence[Shape], originals: Sequence[Spec]) -> Shape:
    columns = [set(sizes) - {None} for sizes in zip(*shapes, strict=False)]
    if len(set(map(len, shapes))) > 1 or any(len(sizes) > 1 for sizes in columns):
        raise ValueError(f"the shapes do not fit together: {', '.join(str(x.shape) for x in originals[:8])}")
    return tuple(sizes.pop() if sizes else None for sizes in columns)


def _concat(*inputs: Spec, axis: int | None) -> Spec:
    shapes = [(product(x.shape),) if axis is None else x.shape for x in inputs]
    axis = axis or 0
    common = _common_shape([resized(shape, axis, None) for shape in shapes], inputs)
    lengths: list[Any] = [shape[axis] for shape in shapes]
    total = None if None in lengths else sum(lengths)
    return Spec(promote(tuple({x.dtype: None for x in inputs})), resized(common, axis, total))


CONCAT = Op("concat", _concat)


def concat(arrays: Sequence[TensorLike], /, *, axis: Axis | None = 0) -> Tensor:
    """The tensors joined along an axis that they have; with `None`, flattened first."""
    return apply(CONCAT, *arguments.sequence(arrays, "concat"), axis=arguments.axis(axis))


def _stack(*inputs: Spec, axis: int) -> Spec:
    common = _common_shape([x.shape for x in inputs], inputs)
    axis = axis_in(axis, len(common) + 1)
    return Spec(promote(tuple({x.dtype: None for x in inputs})), (*common[:axis], len(inputs), *common[axis:]))


STACK = Op("stack", _stack)


def stack(arrays: Sequence[TensorLike], /, *, axis: Axis = 0) -> Tensor:
    """Tensors of one shape, joined along a new axis."""
    return apply(STACK, *arguments.sequence(arrays, "stack"), axis=arguments.axis(axis))


def _unstack(x: Spec, *, axis: int, count: int) -> list[Spec]:
    return [Spec(x.dtype, x.shape[:axis] + x.shape[axis + 1 :])] * count


UNSTACK = Op("unstack", _unstack, count=lambda attrs: attrs["count"])


def unstack(x: TensorLike, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices of `x` along an axis. Their number is needed now, so this waits if it is unknown."""
    x = Tensor(x)
    axis = axis_in(arguments.integer(axis, "an axis"), x.ndim)
    count = x._length(axis)
    return tuple(apply(UNSTACK, x, axis=axis, count=count)) if count else ()


def _split(x: Spec, *, parts: int | tuple[int, ...], axis: int, count: int) -> list[Spec]:
    length = x.shape[axis_in(axis, x.ndim)]
    sizes = (None,) * count if length is None else split_sizes(length, parts)
    return [Spec(x.dtype, resized(x.shape, axis, size)) for size in sizes]


SPLIT = Op("split", _split, count=lambda attrs: attrs["count"])


def split(x: TensorLike, num_or_sizes: int | Sequence[int] | Tensor, axis: Axis = 0) -> list[Tensor]:
    """`x` cut into this many equal parts, or into parts of these sizes, of which one may be -1."""
    parts = arguments.axes(num_or_sizes)
    if parts is None or (isinstance(parts, Tensor) and parts.ndim == 0):
        parts = arguments.integer(parts, "the number of parts")
    count = parts if isinstance(parts, int) else len(parts)
    if count < 1:
        raise ValueError(f"split needs at least one part, not {num_or_sizes}")
    return apply(SPLIT, x, parts=parts, axis=arguments.axis(axis), count=count)


def _diff(*pieces: Spec, axis: int, n: int, precision: int) -> Spec:
    if n < 0:
        raise ValueError(f"the order must not be negative, but is {n}")
    edge = resized(max((piece.shape for piece in pieces), key=len), axis, 1)
    dtype = promote(tuple(piece.dtype for piece in pieces), precision)
    joined = _concat(*(Spec(dtype, piece.shape or edge) for piece in pieces), axis=axis).shape
    return Spec(dtype, resized(joined, axis, None if joined[axis] is None else max(0, joined[axis] - n)))


DIFF = Op("diff", _diff, scalars="weak", needs_precision=True)


def diff(
    x: TensorLike, /, *, axis: int = -1, n: int = 1, prepend: TensorLike = None, append: TensorLike = None
) -> Tensor:
    """The differences of order `n` between neighbours along an axis, after joining `prepend` and `append` to `x`."""
    pieces = [piece for piece in (prepend, Tensor(x), append) if piece is not None]
    return apply(DIFF, *pieces, axis=arguments.integer(axis, "an axis"), n=arguments.integer(n, "n"))
