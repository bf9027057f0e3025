"""Rules of products and norms."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from eagre.devices.kernels.contraction import spelled_out
from eagre.devices.protocol.dtypes import float16
from eagre.engine.base.rules import axes_in
from eagre.engine.core.tensor import Tensor
from eagre.engine.ops import linear_algebra as ops
from eagre.engine.ops.einsum import EINSUM, einsum
from eagre.engine.ops.elementwise import sign
from eagre.engine.ops.filling import zeros_like
from eagre.engine.ops.manipulation import expand_dims, moveaxis
from eagre.engine.ops.numerics import astype, where
from eagre.engine.transforms.gradients.elementwise import nonzero_or_one
from eagre.engine.transforms.gradients.reductions import extremum
from eagre.engine.transforms.gradients.registry import Cotangents, OpCall, define, in_float32, rule
from eagre.engine.transforms.gradients.shapes import conj, indices_below, known_shape, length, summed_to, unreduced


@rule(ops.MATMUL)
def _matmul(call: OpCall, cotangents: list[Tensor]) -> Cotangents:
    (g,), (a, b) = cotangents, call.inputs
    flip_a, flip_b, column = call.attrs["transpose_a"], call.attrs["transpose_b"], b.ndim == 1
    if call.outputs[0]._value.kind.queue.is_gpu and a.dtype == b.dtype == float16:
        g = astype(g, float16)  # to keep the GPU's fast product, which adds up in `float32` too
    if column:
        b, g = b[:, None], g[..., None]
    if a.ndim == 1:
        a, g = a[None], g[..., None, :]
    for_a = for_b = None
    if call.needed[0]:
        for_a = ops.matmul(b, g, flip_b, True) if flip_a else ops.matmul(g, b, False, not flip_b)
    if call.needed[1]:
        if b.ndim == 2 < a.ndim and not flip_a:  # shared weights: one product, not one for each of the batch
            rows = range(a.ndim - 1)
            for_b = ops.tensordot(*((g, a) if flip_b else (a, g)), axes=(rows, rows))
        else:
            for_b = ops.matmul(g, a, True, flip_a) if flip_b else ops.matmul(a, g, not flip_a, False)
        for_b = for_b[..., 0] if column else for_b
    return [for_a, for_b]


@rule(ops.TENSORDOT)
def _tensordot(call: OpCall, cotangents: list[Tensor]) -> Cotangents:
    (g,) = cotangents
    summed = [axes_in(axes, x.ndim) for axes, x in zip(call.attrs["axes"], call.inputs, strict=True)]
    free = [[at for at in range(x.ndim) if at not in axes] for axes, x in zip(summed, call.inputs, strict=True)]
    in_output = range(len(free[0])), range(len(free[0]), g.ndim)

    def cotangent(own: int, other: int) -> Tensor:
        product = ops.tensordot(g, call.inputs[other], axes=(in_output[other], free[other]))
        partners = [axis for _, axis in sorted(zip(summed[other], summed[own], strict=True))]
        return moveaxis(product, tuple(range(product.ndim)), (*free[own], *partners))

    return [cotangent(own, 1 - own) if needed else None for own, needed in enumerate(call.needed)]


@rule(ops.VECDOT, ops.CROSS)
def _vector_product(call: OpCall, cotangents: list[Tensor]) -> Cotangents:
    """Each operand counts the axis among its own, so they broadcast only once it is last."""
    (g,), axis = cotangents, call.attrs["axis"]
    a, b = (moveaxis(x, axis, -1) for x in call.inputs)
    partials: Sequence[Callable[[], Tensor]]
    if call.op is ops.VECDOT:
        g = g[..., None]
        partials = lambda: conj(g * b), lambda: g * conj(a)
    else:
        g = moveaxis(g, axis, -1)
        partials = lambda: ops.cross(b, g), lambda: ops.cross(g, a)
    return [
        moveaxis(summed_to(partial(), x), -1, axis) if needed else None
        for partial, x, needed in zip(partials, (a, b), call.needed, strict=True)
    ]


def _coordinate(x: Tensor, axis: int) -> Tensor:
    return indices_below(length(x, axis))[(..., *(None,) * (x.ndim - 1 - axis))]


@rule(EINSUM)
def _einsum(call: OpCall, cotangents: list[Tensor]) -> Cotangents:
    terms, output = spelled_out(call.attrs["subscripts"], [x.ndim for x in call.inputs])

    def cotangent(own: int) -> Tensor:
        x, term = call.inputs[own], terms[own]
        others = ",".join([output, *terms[:own], *terms[own + 1 :]])
        kept = [axis for axis, letter in enumerate(term) if letter in others and term.index(letter) == axis]
        subscripts = f"{others}->{''.join(term[axis] for axis in kept)}"
        g = einsum(subscripts, *cotangents, *call.inputs[:own], *call.inputs[own + 1 :])
        if len(kept) < x.ndim:
            g = expand_dims(g, [axis for axis in range(x.ndim) if axis not in kept])
        for i, j in itertools.combinations(range(x.ndim), 2):
            if term[i] == term[j]:  # only a diagonal was read
                g = where(_coordinate(x, i) == _coordinate(x, j), g, 0)
        return g if known_shape(g) == known_shape(x) and x._spec.complete else g + zeros_like(x)

    return [cotangent(own) if needed else None for own, needed in enumerate(call.needed)]


def _vector_norm(g: Tensor, y: Tensor, x: Tensor, *, ord: float, axis: Any, keepdims: bool) -> Tensor | None:
    if ord == 0:
        return None
    if math.isinf(ord):
        return extremum(g, y, abs(x), axis=axis, keepdims=keepdims).cotangent * conj(sign(x))
    g = unreduced(g, axis, keepdims)
    if ord == 1:
        return g * conj(sign(x))
    y = unreduced(y, axis, keepdims)
    if ord == 2:
        return g * (conj(x) / nonzero_or_one(y))
    return g * where(y == 0, 0, conj(sign(x)) * nonzero_or_one(abs(x) / y) ** (ord - 1))


in_float32(ops.VECTOR_NORM)
define(ops.VECTOR_NORM, _vector_norm)
