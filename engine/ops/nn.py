"""Activations, which stay accurate where their formulas would overflow or cancel."""

from typing import Any

from eagre.devices.kernels.floats import inexact_dtype
from eagre.devices.protocol.dtypes import DType, as_dtype
from eagre.devices.protocol.specs import Spec
from eagre.engine.base.op import Op
from eagre.engine.base.rules import axes_in, check_sizes, reduced, require_integers
from eagre.engine.core.dispatch import apply
from eagre.engine.core.tensor import Axes, Tensor, TensorLike
from eagre.engine.ops import arguments, elementwise


def _activation(x: Spec, *, axis: Any = None) -> Spec:
    axes_in(axis, x.ndim)
    return Spec(inexact_dtype(x.dtype), x.shape)


def _logsumexp(x: Spec, *, axis: Any, keepdims: bool) -> Spec:
    return Spec(inexact_dtype(x.dtype), reduced(x.shape, axis, keepdims))


def _one_hot(indices: Spec, *, depth: int, dtype: DType) -> Spec:
    require_integers(indices, "indices")
    return Spec(dtype, check_sizes((*indices.shape, depth)))


ERF = Op("erf", _activation)
SIGMOID = Op("sigmoid", _activation)
GELU = Op("gelu", _activation)
SOFTMAX = Op("softmax", _activation)
LOG_SOFTMAX = Op("log_softmax", _activation)
LOGSUMEXP = Op("logsumexp", _logsumexp)
ONE_HOT = Op("one_hot", _one_hot)


def erf(x: TensorLike, /) -> Tensor:
    """The error function of each element."""
    return apply(ERF, x)


def relu(x: TensorLike, /) -> Tensor:
    """Each element, or zero if that is greater."""
    return elementwise.maximum(x, 0)


def sigmoid(x: TensorLike, /) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return apply(SIGMOID, x)


def gelu(x: TensorLike, /) -> Tensor:
    """`x` times the standard normal distribution function of `x`, not its approximation by `tanh`."""
    return apply(GELU, x)


def softmax(x: TensorLike, /, axis: Axes | None = -1) -> Tensor:
    """`exp(x)`, scaled to add up to one along these axes."""
    return apply(SOFTMAX, x, axis=arguments.axes(axis))


def log_softmax(x: TensorLike, /, axis: Axes | None = -1) -> Tensor:
    """The logarithm of `softmax`, finite even where that is zero."""
    return apply(LOG_SOFTMAX, x, axis=arguments.axes(axis))


def logsumexp(x: TensorLike, /, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` along these axes, by default all."""
    return apply(LOGSUMEXP, x, axis=arguments.axes(axis), keepdims=bool(keepdims))


def one_hot(indices: TensorLike, /, depth: int, *, dtype: Any = None) -> Tensor:
    """A new last axis of size `depth`, with a one at each index. An index outside `range(depth)` gives all zeros."""
    dtype = as_dtype(float if dtype is None else dtype, arguments.precision(indices))
    return apply(ONE_HOT, indices, depth=arguments.integer(depth, "depth"), dtype=dtype)
