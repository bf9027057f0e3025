"""The elementwise functions that are one ufunc each. Inputs broadcast, and may be Python scalars."""

from collections.abc import Callable

from eagre.engine.base.ufuncs import OPS
from eagre.engine.core.dispatch import apply
from eagre.engine.core.tensor import Tensor, TensorLike


def _unary(name: str, doc: str) -> Callable[[TensorLike], Tensor]:
    def function(x: TensorLike, /) -> Tensor:
        return apply(OPS[name], x)

    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return function


def _binary(name: str, doc: str) -> Callable[[TensorLike, TensorLike], Tensor]:
    def function(x1: TensorLike, x2: TensorLike, /) -> Tensor:
        return apply(OPS[name], x1, x2)

    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return function


abs = _unary("abs", "The absolute value of each element.")
acos = _unary("acos", "The inverse cosine of each element.")
acosh = _unary("acosh", "The inverse hyperbolic cosine of each element.")
asin = _unary("asin", "The inverse sine of each element.")
asinh = _unary("asinh", "The inverse hyperbolic sine of each element.")
atan = _unary("atan", "The inverse tangent of each element.")
atanh = _unary("atanh", "The inverse hyperbolic tangent of each element.")
bitwise_invert = _unary("bitwise_invert", "The flipped bits of each element.")
ceil = _unary("ceil", "The least integer not below each element.")
conj = _unary("conj", "The complex conjugate of each element.")
cos = _unary("cos", "The cosine of each element.")
cosh = _unary("cosh", "The hyperbolic cosine of each element.")
exp = _unary("exp", "The exponential of each element.")
expm1 = _unary("expm1", "`exp(x) - 1`, accurate near zero.")
floor = _unary("floor", "The greatest integer not above each element.")
isfinite = _unary("isfinite", "Whether each element is neither infinite nor NaN.")
isinf = _unary("isinf", "Whether each element is infinite.")
isnan = _unary("isnan", "Whether each element is NaN.")
log = _unary("log", "The natural logarithm of each element.")
log10 = _unary("log10", "The base-10 logarithm of each element.")
log1p = _unary("log1p", "`log(1 + x)`, accurate near zero.")
log2 = _unary("log2", "The base-2 logarithm of each element.")
logical_not = _unary("logical_not", "Whether each element is false.")
negative = _unary("negative", "`-x`.")
positive = _unary("positive", "`+x`.")
reciprocal = _unary("reciprocal", "`1 / x`, in the dtype of `x`.")
sign = _unary("sign", "-1, 0 or 1 by each element's sign; `x / abs(x)` if it is complex.")
signbit = _unary("signbit", "Whether each element's sign bit is set.")
sin = _unary("sin", "The sine of each element.")
sinh = _unary("sinh", "The hyperbolic sine of each element.")
sqrt = _unary("sqrt", "The square root of each element.")
square = _unary("square", "The square of each element.")
tan = _unary("tan", "The tangent of each element.")
tanh = _unary("tanh", "The hyperbolic tangent of each element.")
trunc = _unary("trunc", "Each element rounded toward zero.")

add = _binary("add", "`x1 + x2`.")
atan2 = _binary("atan2", "The angle of the point (`x2`, `x1`).")
bitwise_and = _binary("bitwise_and", "`x1 & x2`.")
bitwise_left_shift = _binary("bitwise_left_shift", "`x1 << x2`.")
bitwise_or = _binary("bitwise_or", "`x1 | x2`.")
bitwise_right_shift = _binary("bitwise_right_shift", "`x1 >> x2`.")
bitwise_xor = _binary("bitwise_xor", "`x1 ^ x2`.")
copysign = _binary("copysign", "The magnitude of `x1` with the sign of `x2`.")
divide = _binary("divide", "`x1 / x2`; integers give `float64`.")
equal = _binary("equal", "`x1 == x2`.")
floor_divide = _binary("floor_divide", "`x1 // x2`.")
greater = _binary("greater", "`x1 > x2`.")
greater_equal = _binary("greater_equal", "`x1 >= x2`.")
hypot = _binary("hypot", "`sqrt(x1**2 + x2**2)`, without overflow on the way.")
less = _binary("less", "`x1 < x2`.")
less_equal = _binary("less_equal", "`x1 <= x2`.")
logaddexp = _binary("logaddexp", "`log(exp(x1) + exp(x2))`, without overflow on the way.")
logical_and = _binary("logical_and", "Whether both elements are true.")
logical_or = _binary("logical_or", "Whether either element is true.")
logical_xor = _binary("logical_xor", "Whether exactly one element is true.")
maximum = _binary("maximum", "The greater element; NaN if either is.")
minimum = _binary("minimum", "The lesser element; NaN if either is.")
multiply = _binary("multiply", "`x1 * x2`.")
nextafter = _binary("nextafter", "The float next to `x1` in the direction of `x2`.")
not_equal = _binary("not_equal", "`x1 != x2`.")
pow = _binary("pow", "`x1 ** x2`.")
remainder = _binary("remainder", "`x1 % x2`, with the sign of `x2`.")
subtract = _binary("subtract", "`x1 - x2`.")
