"""What rules need of shapes and dtypes. A size that is not known yet stays on the device, as a tensor."""

import math
from typing import Any

from eagre.devices.protocol.dtypes import int64
from eagre.engine.core.tensor import Tensor
from eagre.engine.ops import elementwise, manipulation, reductions
from eagre.engine.ops.filling import arange, ones, zeros_like
from eagre.engine.ops.numerics import where


def is_complex(x: Any) -> bool:
    return x.dtype.kind == "c" if isinstance(x, Tensor) else isinstance(x, complex)


def conj(x: Tensor) -> Tensor:
    """The conjugate, which for a real tensor takes no op."""
    return elementwise.conj(x) if is_complex(x) else x


def known_shape(x: Tensor) -> tuple[int | None, ...]:
    """The sizes as far as they are known. Like `x.ndim`, it waits only if even the rank is not."""
    return x.shape if x._spec.shape is None else x._spec.shape


def shape_of(x: Tensor) -> Any:
    """The shape in a form that ops take: a tuple if it is known, else a tensor."""
    shape = known_shape(x)
    return manipulation.shape(x) if None in shape else shape


def length(x: Tensor, axis: int) -> Any:
    size = known_shape(x)[axis]
    return manipulation.shape(x)[axis] if size is None else size


def count(x: Tensor) -> Any:
    shape: Any = known_shape(x)
    return manipulation.size(x) if None in shape else math.prod(shape)


def along(x: Tensor, axis: int, index: Any) -> Tensor:
    """`x` indexed along one axis."""
    return x[(*(slice(None),) * (axis % x.ndim), index)]


def padded(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    """`x` with zeros at the ends of one axis."""
    return manipulation.pad(x, [(before, after) if at == axis % x.ndim else (0, 0) for at in range(x.ndim)])


def indices_below(stop: Any) -> Tensor:
    """`arange`, for a size that may be a tensor."""
    if isinstance(stop, Tensor):
        return reductions.cumulative_sum(ones((stop,), dtype=int64)) - 1
    return arange(stop, dtype=int64)


def or_zeros(g: Tensor | None, output: Tensor) -> Tensor:
    return zeros_like(output) if g is None else g


def unreduced(g: Tensor, axis: Any, keepdims: bool) -> Tensor:
    """A reduction's result, or its cotangent, in a shape that broadcasts against the input."""
    return g if keepdims or axis is None else manipulation.expand_dims(g, axis)


def summed_to(g: Tensor, x: Tensor, unknown_sizes_stretch: bool = True) -> Tensor:
    """`g` summed over the axes along which `x` was broadcast to its shape."""
    target = known_shape(x)
    if (extra := g.ndim - len(target)) > 0:
        g = reductions.sum(g, axis=tuple(range(extra)))
    sizes = list(enumerate(zip(known_shape(g), target, strict=True)))
    if stretched := tuple(axis for axis, (size, wanted) in sizes if wanted == 1 and size != 1):
        g = reductions.sum(g, axis=stretched, keepdims=True)
    for axis, (size, wanted) in sizes:
        if wanted is None and size != 1 and unknown_sizes_stretch:  # only the device can tell whether it is 1
            actual = length(x, axis)
            g = along(where(actual == 1, reductions.sum(g, axis=axis, keepdims=True), g), axis, slice(actual))
    return g
