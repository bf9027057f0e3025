"""The elementwise functions that are one ufunc each. Inputs broadcast, and may be Python scalars."""

from eagre.engine.base.ufuncs import OPS
from eagre.engine.core.dispatch import apply
from eagre.engine.core.tensor import Tensor, TensorLike


def abs(x: TensorLike, /) -> Tensor:
    """The absolute value of each element."""
    return apply(OPS["abs"], x)


def acos(x: TensorLike, /) -> Tensor:
    """The inverse cosine of each element."""
    return apply(OPS["acos"], x)


def acosh(x: TensorLike, /) -> Tensor:
    """The inverse hyperbolic cosine of each element."""
    return apply(OPS["acosh"], x)


def add(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 + x2`."""
    return apply(OPS["add"], x1, x2)


def asin(x: TensorLike, /) -> Tensor:
    """The inverse sine of each element."""
    return apply(OPS["asin"], x)


def asinh(x: TensorLike, /) -> Tensor:
    """The inverse hyperbolic sine of each element."""
    return apply(OPS["asinh"], x)


def atan(x: TensorLike, /) -> Tensor:
    """The inverse tangent of each element."""
    return apply(OPS["atan"], x)


def atan2(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The angle of the point (`x2`, `x1`)."""
    return apply(OPS["atan2"], x1, x2)


def atanh(x: TensorLike, /) -> Tensor:
    """The inverse hyperbolic tangent of each element."""
    return apply(OPS["atanh"], x)


def bitwise_and(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 & x2`."""
    return apply(OPS["bitwise_and"], x1, x2)


def bitwise_invert(x: TensorLike, /) -> Tensor:
    """The flipped bits of each element."""
    return apply(OPS["bitwise_invert"], x)


def bitwise_left_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 << x2`."""
    return apply(OPS["bitwise_left_shift"], x1, x2)


def bitwise_or(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 | x2`."""
    return apply(OPS["bitwise_or"], x1, x2)


def bitwise_right_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 >> x2`."""
    return apply(OPS["bitwise_right_shift"], x1, x2)


def bitwise_xor(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 ^ x2`."""
    return apply(OPS["bitwise_xor"], x1, x2)


def ceil(x: TensorLike, /) -> Tensor:
    """The least integer not below each element."""
    return apply(OPS["ceil"], x)


def conj(x: TensorLike, /) -> Tensor:
    """The complex conjugate of each element."""
    return apply(OPS["conj"], x)


def copysign(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The magnitude of `x1` with the sign of `x2`."""
    return apply(OPS["copysign"], x1, x2)


def cos(x: TensorLike, /) -> Tensor:
    """The cosine of each element."""
    return apply(OPS["cos"], x)


def cosh(x: TensorLike, /) -> Tensor:
    """The hyperbolic cosine of each element."""
    return apply(OPS["cosh"], x)


def divide(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 / x2`; integers give `float64`."""
    return apply(OPS["divide"], x1, x2)


def equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 == x2`."""
    return apply(OPS["equal"], x1, x2)


def exp(x: TensorLike, /) -> Tensor:
    """The exponential of each element."""
    return apply(OPS["exp"], x)


def expm1(x: TensorLike, /) -> Tensor:
    """`exp(x) - 1`, accurate near zero."""
    return apply(OPS["expm1"], x)


def floor(x: TensorLike, /) -> Tensor:
    """The greatest integer not above each element."""
    return apply(OPS["floor"], x)


def floor_divide(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 // x2`."""
    return apply(OPS["floor_divide"], x1, x2)


def greater(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 > x2`."""
    return apply(OPS["greater"], x1, x2)


def greater_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 >= x2`."""
    return apply(OPS["greater_equal"], x1, x2)


def hypot(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`sqrt(x1**2 + x2**2)`, without overflow on the way."""
    return apply(OPS["hypot"], x1, x2)


def isfinite(x: TensorLike, /) -> Tensor:
    """Whether each element is neither infinite nor NaN."""
    return apply(OPS["isfinite"], x)


def isinf(x: TensorLike, /) -> Tensor:
    """Whether each element is infinite."""
    return apply(OPS["isinf"], x)


def isnan(x: TensorLike, /) -> Tensor:
    """Whether each element is NaN."""
    return apply(OPS["isnan"], x)


def less(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 < x2`."""
    return apply(OPS["less"], x1, x2)


def less_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 <= x2`."""
    return apply(OPS["less_equal"], x1, x2)


def log(x: TensorLike, /) -> Tensor:
    """The natural logarithm of each element."""
    return apply(OPS["log"], x)


def log10(x: TensorLike, /) -> Tensor:
    """The base-10 logarithm of each element."""
    return apply(OPS["log10"], x)


def log1p(x: TensorLike, /) -> Tensor:
    """`log(1 + x)`, accurate near zero."""
    return apply(OPS["log1p"], x)


def log2(x: TensorLike, /) -> Tensor:
    """The base-2 logarithm of each element."""
    return apply(OPS["log2"], x)


def logaddexp(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`log(exp(x1) + exp(x2))`, without overflow on the way."""
    return apply(OPS["logaddexp"], x1, x2)


def logical_and(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Whether both elements are true."""
    return apply(OPS["logical_and"], x1, x2)


def logical_not(x: TensorLike, /) -> Tensor:
    """Whether each element is false."""
    return apply(OPS["logical_not"], x)


def logical_or(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Whether either element is true."""
    return apply(OPS["logical_or"], x1, x2)


def logical_xor(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Whether exactly one element is true."""
    return apply(OPS["logical_xor"], x1, x2)


def maximum(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The greater element; NaN if either is."""
    return apply(OPS["maximum"], x1, x2)


def minimum(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The lesser element; NaN if either is."""
    return apply(OPS["minimum"], x1, x2)


def multiply(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 * x2`."""
    return apply(OPS["multiply"], x1, x2)


def negative(x: TensorLike, /) -> Tensor:
    """`-x`."""
    return apply(OPS["negative"], x)


def nextafter(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The float next to `x1` in the direction of `x2`."""
    return apply(OPS["nextafter"], x1, x2)


def not_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 != x2`."""
    return apply(OPS["not_equal"], x1, x2)


def positive(x: TensorLike, /) -> Tensor:
    """`+x`."""
    return apply(OPS["positive"], x)


def pow(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 ** x2`."""
    return apply(OPS["pow"], x1, x2)


def reciprocal(x: TensorLike, /) -> Tensor:
    """`1 / x`, in the dtype of `x`."""
    return apply(OPS["reciprocal"], x)


def remainder(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 % x2`, with the sign of `x2`."""
    return apply(OPS["remainder"], x1, x2)


def sign(x: TensorLike, /) -> Tensor:
    """-1, 0 or 1 by each element's sign; `x / abs(x)` if it is complex."""
    return apply(OPS["sign"], x)


def signbit(x: TensorLike, /) -> Tensor:
    """Whether each element's sign bit is set."""
    return apply(OPS["signbit"], x)


def sin(x: TensorLike, /) -> Tensor:
    """The sine of each element."""
    return apply(OPS["sin"], x)


def sinh(x: TensorLike, /) -> Tensor:
    """The hyperbolic sine of each element."""
    return apply(OPS["sinh"], x)


def sqrt(x: TensorLike, /) -> Tensor:
    """The square root of each element."""
    return apply(OPS["sqrt"], x)


def square(x: TensorLike, /) -> Tensor:
    """The square of each element."""
    return apply(OPS["square"], x)


def subtract(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 - x2`."""
    return apply(OPS["subtract"], x1, x2)


def tan(x: TensorLike, /) -> Tensor:
    """The tangent of each element."""
    return apply(OPS["tan"], x)


def tanh(x: TensorLike, /) -> Tensor:
    """The hyperbolic tangent of each element."""
    return apply(OPS["tanh"], x)


def trunc(x: TensorLike, /) -> Tensor:
    """Each element rounded toward zero."""
    return apply(OPS["trunc"], x)
