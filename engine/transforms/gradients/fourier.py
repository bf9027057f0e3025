"""Rules of Fourier transforms. The matrix of a transform is symmetric, so each is its own transpose."""

from typing import Any

import numpy as np

from eagre.engine.base.rules import axes_in
from eagre.engine.core.dispatch import apply
from eagre.engine.core.tensor import Tensor
from eagre.engine.ops import fourier as ops
from eagre.engine.transforms.gradients.registry import Cotangents, OpCall, define, rule
from eagre.engine.transforms.gradients.shapes import along, padded


def _axes(x: Tensor, s: Any, axes: Any) -> tuple[int, ...]:
    return axes_in(tuple(range(-len(s), 0)) if axes is None and s is not None else axes, x.ndim)


def _resized(g: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Undoes the cutting or padding of the input."""
    for axis in axes:
        if missing := x._length(axis) - g._length(axis):
            g = padded(g, axis, 0, missing) if missing > 0 else along(g, axis, slice(missing))
    return g


@rule(ops.FFTN, ops.IFFTN)
def _complex(call: OpCall, cotangents: list[Tensor]) -> Cotangents:
    (x,), attrs = call.inputs, call.attrs
    axes = _axes(x, attrs["s"], attrs["axes"])
    return [_resized(apply(call.op, *cotangents, s=None, axes=axes, norm=attrs["norm"]), x, axes)]


def _rfftn(g: Tensor, y: Tensor, x: Tensor, *, s: Any, axes: Any, norm: ops.Norm) -> Tensor:
    axes = _axes(x, s, axes)
    lengths = [x._length(axis) if n == -1 else n for axis, n in zip(axes, s or [-1] * len(axes), strict=True)]
    return _resized(ops.fftn(g, s=lengths, axes=axes, norm=norm), x, axes)


def _irfftn(g: Tensor, y: Tensor, x: Tensor, *, s: Any, axes: Any, norm: ops.Norm) -> Tensor:
    axes = _axes(x, s, axes)
    n = y._length(axes[-1])
    uses = np.where(2 * np.arange(n // 2 + 1) % n, 2, 1).astype(g.dtype)  # most frequencies stand for their mirror too
    half = along(ops.ifftn(g, axes=axes, norm=norm), axes[-1], slice(len(uses)))
    return _resized(half * uses.reshape(-1, *[1] * (x.ndim - 1 - axes[-1])), x, axes)


define(ops.RFFTN, _rfftn)
define(ops.IRFFTN, _irfftn)
define(ops.FFTSHIFT, lambda g, y, x, axes, inverse: apply(ops.FFTSHIFT, g, axes=axes, inverse=not inverse))
