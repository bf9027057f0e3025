"""Rules of elementwise ops. In each, `g` is the cotangent of the output `y`; an operand may be a Python scalar."""

import math
from typing import Any

from eagre.engine.base.ufuncs import OPS
from eagre.engine.core.tensor import Tensor
from eagre.engine.ops import elementwise, numerics
from eagre.engine.ops.creation import asarray
from eagre.engine.ops.nn import sigmoid
from eagre.engine.transforms.gradients.registry import (
    Cotangents,
    Masked,
    OpCall,
    Partial,
    Results,
    constant,
    define,
    in_float32,
    rule,
)
from eagre.engine.transforms.gradients.shapes import conj, is_complex

_STEPWISE = """bitwise_and bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor ceil equal floor
    floor_divide greater greater_equal isfinite isinf isnan less less_equal logical_and logical_not logical_or
    logical_xor not_equal signbit trunc"""
constant(*(OPS[name] for name in _STEPWISE.split()), numerics.ROUND, numerics.APPROXIMATE_EQUAL, numerics.ASSERT)
_EXACT_SLOPES = {"abs", "add", "conj", "maximum", "minimum", "multiply", "negative", "positive", "subtract"}


def _ufunc(name: str, *partials: Partial) -> None:
    def without_attributes(partial: Partial) -> Partial:
        return lambda *tensors, **attrs: partial(*tensors)

    define(OPS[name], *map(without_attributes, partials))
    if name not in _EXACT_SLOPES:
        in_float32(OPS[name])


def nonzero_or_one(x: Tensor) -> Tensor:
    """A divisor for a quotient that should be zero where it would be 0 / 0."""
    return numerics.where(x == 0, 1, x)


def _as_dtype_of(x: Any, y: Tensor) -> Tensor:
    return asarray(x, dtype=y.dtype)


def _pow_base(g: Tensor, y: Tensor, a: Tensor, b: Any) -> Tensor | None:
    if isinstance(b, Tensor):
        b = _as_dtype_of(b, y)
        b = numerics.where(elementwise.isinf(b) & (y == 0), 0, b)
        return g * b * numerics.where((a == 0) & (b == 0), 1, a) ** (b - 1)
    if b in (0, 1):
        return g if b else None
    return g * (b * (a if b == 2 else a ** (b - 1)))


def _pow_exponent(g: Tensor, y: Tensor, a: Any, b: Tensor) -> Tensor:
    a = _as_dtype_of(a, y)
    return g * y * elementwise.log(numerics.where((a == 0) | (y == 0), 1, a))


def _sign(g: Tensor, y: Tensor, x: Tensor) -> Tensor | None:
    return 1j * numerics.imag(g * y) * elementwise.conj(y) / nonzero_or_one(abs(x)) if is_complex(x) else None


def _over_squared_radius(top: Any, a: Any, b: Any) -> Tensor:
    """Zero at the origin and at infinity."""
    radius = elementwise.hypot(a, b)
    return numerics.where((radius == 0) | elementwise.isinf(radius), 0, top / radius / radius)


def _logaddexp(g: Tensor, y: Tensor, own: Any, other: Any) -> Tensor:
    """Equal infinities share the cotangent, as equal numbers do."""
    return g * sigmoid(numerics.where(elementwise.isinf(y) & (own == other), 0, own - other))


def _where_true(condition: Any, g: Tensor) -> Masked:
    return Masked(numerics.where(condition, g, 0), lambda: numerics.astype(condition, bool, copy=False))


def _where_false(condition: Any, g: Tensor) -> Masked:
    return Masked(numerics.where(condition, 0, g), lambda: elementwise.logical_not(condition))


def _maximum(g: Tensor, y: Tensor, a: Tensor, b: Any) -> Tensor | Masked:
    chosen = _where_true(a > b, g)
    return chosen.cotangent if type(b) is int and b == 0 else chosen  # a mask would slow every `relu` layer


_ufunc("positive", lambda g, y, x: g)
_ufunc("negative", lambda g, y, x: -g)
_ufunc("conj", lambda g, y, x: conj(g))
_ufunc("abs", lambda g, y, x: g * conj(elementwise.sign(x)))
_ufunc("sign", _sign)
_ufunc("square", lambda g, y, x: g * (2 * x))
_ufunc("sqrt", lambda g, y, x: g / (2 * y))
_ufunc("reciprocal", lambda g, y, x: -g * y * y)
_ufunc("exp", lambda g, y, x: g * y)
_ufunc("expm1", lambda g, y, x: g * elementwise.exp(x))
_ufunc("log", lambda g, y, x: g / x)
_ufunc("log2", lambda g, y, x: g / (x * math.log(2)))
_ufunc("log10", lambda g, y, x: g / (x * math.log(10)))
_ufunc("log1p", lambda g, y, x: g / (1 + x))
_ufunc("sin", lambda g, y, x: g * elementwise.cos(x))
_ufunc("cos", lambda g, y, x: -g * elementwise.sin(x))
_ufunc("tan", lambda g, y, x: g * (1 + y * y))
_ufunc("sinh", lambda g, y, x: g * elementwise.cosh(x))
_ufunc("cosh", lambda g, y, x: g * elementwise.sinh(x))
_ufunc("tanh", lambda g, y, x: g * (1 - y * y))
_ufunc("asin", lambda g, y, x: g / elementwise.sqrt((1 - x) * (1 + x)))
_ufunc("acos", lambda g, y, x: -g / elementwise.sqrt((1 - x) * (1 + x)))
_ufunc("atan", lambda g, y, x: g / (1 + x * x))
_ufunc("asinh", lambda g, y, x: g / elementwise.cosh(y))
_ufunc("acosh", lambda g, y, x: g / elementwise.sinh(y))
_ufunc("atanh", lambda g, y, x: g / ((1 - x) * (1 + x)))

_ufunc("add", lambda g, y, a, b: g, lambda g, y, a, b: g)
_ufunc("subtract", lambda g, y, a, b: g, lambda g, y, a, b: -g)
_ufunc("multiply", lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)
_ufunc("divide", lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b)
_ufunc("remainder", lambda g, y, a, b: g, lambda g, y, a, b: -g * (a // b))
_ufunc("pow", _pow_base, _pow_exponent)
_ufunc("hypot", lambda g, y, a, b: g * (a / nonzero_or_one(y)), lambda g, y, a, b: g * (b / nonzero_or_one(y)))
_ufunc("logaddexp", _logaddexp, lambda g, y, a, b: _logaddexp(g, y, b, a))
_ufunc("copysign", lambda g, y, a, b: g * elementwise.sign(a) * elementwise.sign(y))
_ufunc("nextafter", lambda g, y, a, b: g)
_ufunc(
    "atan2", lambda g, y, a, b: g * _over_squared_radius(b, a, b), lambda g, y, a, b: -g * _over_squared_radius(a, a, b)
)
# A tie goes to the second operand, which makes the slope of `relu` zero at zero.
_ufunc("maximum", _maximum, lambda g, y, a, b: _where_false(a > b, g))
_ufunc("minimum", lambda g, y, a, b: _where_true(a < b, g), lambda g, y, a, b: _where_false(a < b, g))

define(
    numerics.WHERE,
    None,
    lambda g, y, condition, a, b, **attrs: _where_true(condition, g),
    lambda g, y, condition, a, b, **attrs: _where_false(condition, g),
)
define(numerics.IMAG, lambda g, y, x: -1j * g if is_complex(x) else None)
for _op in (numerics.REAL, numerics.ASTYPE, numerics.CHECKED_CAST, numerics.CHECK_NUMERICS):  # the walk casts
    define(_op, lambda g, y, x, **attrs: g)


@rule(numerics.ADD_N)
def _add_n(call: OpCall, cotangents: list[Tensor]) -> Cotangents:
    return [cotangents[0] if needed else None for needed in call.needed]


@rule(numerics.CLIP)
def _clip(call: OpCall, cotangents: list[Tensor]) -> Results:
    """Each element's cotangent goes to the operand that it came from; at a bound, that is `x`."""
    (g,), (x, *bounds) = cotangents, call.inputs
    results: list[Masked | None] = []
    for side, bound, needed in reversed(list(zip(call.attrs["sides"], bounds, call.needed[1:], strict=True))):
        raised = elementwise.maximum(x, bounds[0]) if side == "max" and len(bounds) == 2 else x
        clipped = raised > bound if side == "max" else x < bound
        results.append(_where_true(clipped, g) if needed else None)
        g = numerics.where(clipped, 0, g)
    return [Masked(g, lambda: (x == call.outputs[0]) | elementwise.isnan(x)), *reversed(results)]
