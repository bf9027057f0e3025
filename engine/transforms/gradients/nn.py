"""Rules of activations, and of random draws, which vary smoothly with their parameters."""

import math
from collections.abc import Sequence
from typing import Any

from eagre.engine.base.op import Op
from eagre.engine.core.dispatch import apply
from eagre.engine.core.planning import Beside
from eagre.engine.core.tensor import Tensor
from eagre.engine.ops import nn, random, reductions
from eagre.engine.ops.elementwise import exp, isinf
from eagre.engine.ops.numerics import clip, where
from eagre.engine.transforms.gradients.registry import constant, define, in_float32
from eagre.engine.transforms.gradients.shapes import unreduced

constant(nn.ONE_HOT, random.INTEGERS)


def _gelu(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    x = clip(x, -40, 40)  # the slope is already 0 or 1 there, and infinity would make it NaN
    return g * (0.5 + 0.5 * nn.erf(x * math.sqrt(0.5)) + x * exp(-0.5 * x * x) / math.sqrt(2 * math.pi))


def _logsumexp(g: Tensor, y: Tensor, x: Tensor, *, axis: Any, keepdims: bool) -> Tensor:
    """Where the result is infinite, the elements that equal it share the cotangent."""
    y = unreduced(y, axis, keepdims)
    return unreduced(g, axis, keepdims) * nn.softmax(where(isinf(y), where(x == y, 0, x - y), x), axis)


in_float32(nn.GELU, nn.ERF, nn.SIGMOID, nn.SOFTMAX, nn.LOG_SOFTMAX, nn.LOGSUMEXP)
define(nn.GELU, _gelu)
define(nn.ERF, lambda g, y, x: g * (exp(-x * x) * (2 / math.sqrt(math.pi))))
define(nn.SIGMOID, lambda g, y, x: g * (y * (1 - y)))
define(nn.SOFTMAX, lambda g, y, x, axis: y * (g - reductions.sum(g * y, axis=axis, keepdims=True)))
define(nn.LOG_SOFTMAX, lambda g, y, x, axis: g - exp(y) * reductions.sum(g, axis=axis, keepdims=True))
define(nn.LOGSUMEXP, _logsumexp)


def _standard(op: Op, y: Tensor, key: Sequence[Any], attrs: dict[str, Any]) -> Tensor:
    """The draw behind `y`, with the parameters 0 and 1. It is made again, as `y` may have rounded it away."""
    return apply(op, 0, 1, *key, **attrs, device=Beside(y._value.kind))


define(
    random.UNIFORM,
    lambda g, y, low, high, *key, **attrs: g * (1 - _standard(random.UNIFORM, y, key, attrs)),
    lambda g, y, low, high, *key, **attrs: g * _standard(random.UNIFORM, y, key, attrs),
)
define(
    random.NORMAL,
    lambda g, y, mean, stddev, *key, **attrs: g,
    lambda g, y, mean, stddev, *key, **attrs: g * _standard(random.NORMAL, y, key, attrs),
)
