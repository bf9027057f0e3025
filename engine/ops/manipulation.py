"""Ops that copy or rearrange one tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from eagre.devices.protocol.dtypes import WEAK_TYPES, DType, int64
from eagre.devices.protocol.specs import Shape, Spec
from eagre.engine.base import rules
from eagre.engine.base.op import Op
from eagre.engine.base.rules import axes_in, product
from eagre.engine.core.dispatch import apply
from eagre.engine.core.tensor import Axes, Tensor, TensorLike
from eagre.engine.ops import arguments, creation
from eagre.engine.ops.arguments import Axis, Device, ShapeLike

IDENTITY = Op("identity", rules.same, any_rank=True, copies=True)


def identity(x: TensorLike, /) -> Tensor:
    """A copy of `x` on the device where this op is placed, whatever the copy policy."""
    return apply(IDENTITY, x)


def copy_to(x: Tensor, device: Device) -> Tensor:
    return apply(IDENTITY, x, device=device)


STOP_GRADIENT = Op("stop_gradient", rules.same, any_rank=True)


def stop_gradient(x: TensorLike, /) -> Tensor:
    """`x`, as a constant for differentiation."""
    return apply(STOP_GRADIENT, x)


def no_op() -> None:
    """Does nothing."""


def _shape(x: Spec, *, dtype: DType) -> Spec:
    return Spec(dtype, (None if x.shape is None else x.ndim,))


SHAPE = Op("shape", _shape, any_rank=True, host_result=True)
SIZE = Op("size", lambda x, *, dtype: Spec(dtype, ()), any_rank=True, host_result=True)


def shape(x: TensorLike, /) -> Tensor:
    """The sizes of `x` as an `int64` tensor. Unlike `x.shape`, it never waits."""
    return apply(SHAPE, x, dtype=int64)


def size(x: TensorLike, /) -> Tensor:
    """The number of elements of `x` as an `int64` tensor. Unlike `x.size`, it never waits."""
    return apply(SIZE, x, dtype=int64)


def _reshape(x: Spec, *, shape: Shape) -> Spec:
    total, rest = product(x.shape), product(rules.check_sizes(tuple(size for size in shape if size != -1)))
    if shape.count(-1) > 1:
        raise ValueError(f"only one size can be -1, in {shape}")
    if total is None or rest is None:
        return Spec(x.dtype, tuple(None if size == -1 else size for size in shape))
    if (rest == 0 or total % rest) if -1 in shape else total != rest:
        raise ValueError(f"{x} has {total} elements, which do not make the shape {shape}")
    return Spec(x.dtype, tuple(total // rest if size == -1 else size for size in shape))


RESHAPE = Op("reshape", _reshape)


def reshape(x: TensorLike, /, shape: ShapeLike, *, copy: bool | None = None) -> Tensor:
    """The same elements in another shape, in which one size may be -1. Results never alias, whatever `copy`."""
    return apply(RESHAPE, x, shape=arguments.shape(shape))._as_view()


def _flatten(x: Spec) -> Spec:
    rules.require_rank(x, 1)
    return Spec(x.dtype, (x.shape[0], product(x.shape[1:])))


FLATTEN = Op("flatten", _flatten)


def flatten(x: TensorLike, /) -> Tensor:
    """A matrix that keeps the first axis of `x` and joins all the others."""
    return apply(FLATTEN, x)


def _permute_dims(x: Spec, *, axes: tuple[int, ...] | None) -> Spec:
    if axes is not None and len(axes) != x.ndim:
        raise ValueError(f"the axes {axes} are not a permutation of the {x.ndim} of {x}")
    return Spec(x.dtype, x.shape[::-1] if axes is None else tuple(x.shape[axis] for axis in axes_in(axes, x.ndim)))


PERMUTE_DIMS = Op("permute_dims", _permute_dims)


def permute_dims(x: TensorLike, /, axes: Sequence[int]) -> Tensor:
    """`x` with its axes in this order."""
    return apply(PERMUTE_DIMS, x, axes=arguments.static_shape(axes))._as_view()


def _moveaxis(x: Spec, *, source: Any, destination: Any) -> Spec:
    sources, destinations = axes_in(source, x.ndim), axes_in(destination, x.ndim)
    if len(sources) != len(destinations):
        raise ValueError(f"there are {len(sources)} source axes but {len(destinations)} destinations")
    moved = dict(zip(destinations, sources, strict=True))
    others = (axis for axis in range(x.ndim) if axis not in sources)
    return Spec(x.dtype, tuple(x.shape[moved[axis] if axis in moved else next(others)] for axis in range(x.ndim)))


MOVEAXIS = Op("moveaxis", _moveaxis)


def moveaxis(x: TensorLike, source: Axes, destination: Axes, /) -> Tensor:
    """`x` with some axes moved, and the others in their old order."""
    return apply(MOVEAXIS, x, source=arguments.axes(source), destination=arguments.axes(destination))._as_view()


def _expand_dims(x: Spec, *, axis: Any) -> Spec:
    rank = x.ndim + (len(axis) if isinstance(axis, tuple) else 1)
    new, sizes = axes_in(axis, rank), iter(x.shape)
    return Spec(x.dtype, tuple(1 if position in new else next(sizes) for position in range(rank)))


EXPAND_DIMS = Op("expand_dims", _expand_dims)


def expand_dims(x: TensorLike, /, axis: Axes = 0) -> Tensor:
    """`x` with new axes of size one at these positions."""
    return apply(EXPAND_DIMS, x, axis=arguments.axes(axis))


def _squeeze(x: Spec, *, axis: Any) -> Spec:
    if axis is None:
        return Spec(x.dtype, None if None in x.shape else tuple(size for size in x.shape if size != 1))
    dropped = axes_in(axis, x.ndim)
    if not all(rules.agree(x.shape[position], 1) for position in dropped):
        raise ValueError(f"only an axis of size 1 can be dropped, not axis {axis} of {x.shape}")
    return Spec(x.dtype, tuple(size for position, size in enumerate(x.shape) if position not in dropped))


SQUEEZE = Op("squeeze", _squeeze)


def squeeze(x: TensorLike, /, axis: Axes | None = None) -> Tensor:
    """`x` without these axes, which have size one; by default, without all such."""
    return apply(SQUEEZE, x, axis=arguments.axes(axis))


def _broadcast_to(x: Spec, *, shape: Shape) -> Spec:
    rules.check_broadcasts_to(x.shape, rules.check_sizes(shape))
    return Spec(x.dtype, shape)


BROADCAST_TO = Op("broadcast_to", _broadcast_to)


def broadcast_to(x: TensorLike, /, shape: ShapeLike) -> Tensor:
    """`x` repeated to fill a shape, without using more memory."""
    return apply(BROADCAST_TO, x, shape=arguments.shape(shape))


def broadcast_shapes(*shapes: Sequence[int | None]) -> Shape:
    """The shape to which tensors of these shapes broadcast."""
    return rules.broadcast(*map(tuple, shapes))


def _broadcast_arrays(*inputs: Spec, count: int) -> list[Spec]:
    common = rules.broadcast(*(x.shape for x in inputs))
    return [Spec(x.dtype, common) for x in inputs]


BROADCAST_ARRAYS = Op("broadcast_arrays", _broadcast_arrays, count=lambda attrs: attrs["count"])


def broadcast_arrays(*arrays: TensorLike) -> tuple[Tensor, ...]:
    """The tensors, each broadcast to their common shape."""
    return tuple(apply(BROADCAST_ARRAYS, *arrays, count=len(arrays))) if arrays else ()


def _along_axes(x: Spec, *, axis: Any, **attrs: Any) -> Spec:
    for one in axis if isinstance(axis, tuple) else (axis,):
        axes_in(one, x.ndim)
    return x


FLIP = Op("flip", _along_axes)
ROLL = Op("roll", _along_axes)


def flip(x: TensorLike, /, *, axis: Axes | None = None) -> Tensor:
    """`x` reversed along these axes; by default, along all."""
    return apply(FLIP, x, axis=arguments.axes(axis))


def roll(x: TensorLike, /, shift: Axes, *, axis: Axes | None = None) -> Tensor:
    """`x` shifted along these axes, or as if flattened, with what falls off one end entering at the other."""
    return apply(ROLL, x, shift=arguments.axes(shift), axis=arguments.axes(axis))


def _tile(x: Spec, *, repetitions: tuple[int, ...]) -> Spec:
    rank = max(x.ndim, len(rules.check_sizes(repetitions)))
    padded = ((1,) * (rank - len(sizes)) + sizes for sizes in (x.shape, repetitions))
    return Spec(x.dtype, tuple(map(product, zip(*padded, strict=True))))


TILE = Op("tile", _tile)


def tile(x: TensorLike, repetitions: Sequence[int], /) -> Tensor:
    """The whole of `x`, repeated this often along each axis."""
    return apply(TILE, x, repetitions=arguments.static_shape(repetitions))


def _repeat(x: Spec, repeats: Spec, *, axis: int | None, times: int | None) -> Spec:
    rules.require_integers(repeats, "repeats")
    shape = (product(x.shape),) if axis is None else x.shape
    length = shape[rules.axis_in(axis or 0, len(shape))]
    return Spec(x.dtype, rules.resized(shape, axis or 0, product((length, *rules.check_sizes((times,))))))


REPEAT = Op("repeat", _repeat, scalars="weak", data=1)


def repeat(x: TensorLike, repeats: int | TensorLike, /, *, axis: Axis | None = None) -> Tensor:
    """Each element along an axis, or of the flattened tensor, repeated once for all or by its own count."""
    return apply(REPEAT, x, repeats, axis=arguments.axis(axis), times=repeats if type(repeats) is int else None)


def _pad(x: Spec, values: Spec, *, widths: tuple[tuple[int, int], ...], mode: str) -> Spec:
    if len(widths) not in (1, x.ndim):
        raise ValueError(f"there are widths for {len(widths)} axes, but the tensor is {x}")
    if any(min(pair) < 0 for pair in widths):
        raise ValueError(f"a width is negative in {widths}")
    added = map(sum, widths * x.ndim if len(widths) == 1 else widths)
    return Spec(x.dtype, tuple(None if n is None else n + more for n, more in zip(x.shape, added, strict=True)))


PAD = Op("pad", _pad, scalars="weak", data=1)


def pad(x: TensorLike, pad_width: Any, mode: str = "constant", *, constant_values: TensorLike = 0) -> Tensor:
    """`x` with a border. `pad_width` is one width, a pair (before, after), or a pair for each axis.

    `mode` is "constant", "edge", "reflect", "symmetric" or "wrap", as in NumPy.
    """
    rules.one_of(mode, "mode", "constant", "edge", "reflect", "symmetric", "wrap")
    given = np.atleast_2d(pad_width)
    if given.ndim > 2 or given.shape[1] not in (1, 2):
        raise ValueError(f"pad_width is one width, a pair, or a pair for each axis, not {pad_width!r}")
    widths = tuple(arguments.static_shape([pair[0], pair[-1]]) for pair in given)
    x = creation.asarray(x)
    if type(constant_values) not in WEAK_TYPES:
        with x._value.context.as_default():
            constant_values = creation.assignable(constant_values, x._spec.dtype)
    return apply(PAD, x, constant_values, widths=widths, mode=mode)
