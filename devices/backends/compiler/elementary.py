"""`exp`, `log` and their relatives without branches or calls, since a loop that calls libm is not vectorised.

Each reduces its argument by powers of two to a range in which a short Taylor series is exact to the last bit.
"""

import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numba
import numpy as np

from eagre.devices.backends.compiler.primitives import copysign, fabs, floor, fma, select


def _inlined(function: Callable[..., Any]) -> Any:
    return numba.njit(function, forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


def elementary_functions(real: Any) -> dict[str, Any]:
    """The functions for `np.float32` or `np.float64`. Constants are cast, or Numba would widen the arithmetic."""
    info = np.finfo(real)
    single = real is np.float32
    integer: Any = np.int32 if single else np.int64
    digits = int(info.nmant)
    zero, half, one, two, inf, nan = map(real, (0, 0.5, 1, 2, math.inf, math.nan))

    ln2 = Decimal(2).ln()
    ln2_high = real(round(ln2 * 2 ** (digits - 11)) / 2 ** (digits - 11))  # short, so that its multiples are exact
    ln2_low = real(ln2 - Decimal(float(ln2_high)))
    log2_e = real(1 / ln2)
    rounder = real(1.5 * 2**digits)  # adding it leaves the nearest integer in the last bits
    biased_rounder = real(rounder + (info.maxexp - 1))
    overflow = real(math.ceil(info.maxexp * ln2))
    underflow = real(math.floor((info.minexp - digits - 1) * ln2))
    saturation = real(40)  # exp(-40) is lost beside 1
    smallest_normal, subnormal_scale, subnormal_shift = info.smallest_normal, real(2**digits), real(digits)
    root_half_bits = real(math.sqrt(0.5)).view(integer)
    exp_series = tuple(real(1 / math.factorial(n)) for n in range(7 if single else 13, 1, -1))
    atanh_series = tuple(real(2 / n) for n in range(9 if single else 21, 1, -2))

    @_inlined
    def horner(series: Any, x: Any) -> Any:
        total = series[0]
        for coefficient in series[1:]:
            total = fma(total, x, coefficient)
        return total

    @_inlined
    def clamp(x: Any, low: Any, high: Any) -> Any:
        x = select(x < low, low, x)  # a NaN stays
        return select(x > high, high, x)

    @_inlined
    def power_of_two(k: Any) -> Any:
        return integer(real(k + biased_rounder).view(integer) << digits).view(real)

    @_inlined
    def split_exp(x: Any) -> Any:
        """`k` and `q` with exp(x) = 2**k * (1 + q), for an integer `k`."""
        k = fma(x, log2_e, rounder) - rounder
        r = fma(k, -ln2_low, fma(k, -ln2_high, x))
        return k, fma(r * r, horner(exp_series, r), r)

    @_inlined
    def exp(x: Any) -> Any:
        k, q = split_exp(clamp(x, underflow, overflow))
        part = floor(k * half)  # 2**k itself may be out of range
        return (one + q) * power_of_two(part) * power_of_two(k - part)

    @_inlined
    def expm1(x: Any) -> Any:
        k, q = split_exp(clamp(x, -saturation, overflow))
        scale = power_of_two(k - one)
        return copysign(select(k == zero, q, two * fma(scale, q, scale - half)), x)

    @_inlined
    def tanh(x: Any) -> Any:
        doubled = two * fabs(x)
        k, q = split_exp(select(doubled > saturation, saturation, doubled))
        scale = power_of_two(k)
        grown = fma(scale, q, scale - one)
        return copysign(grown / (grown + two), x)

    @_inlined
    def log(x: Any) -> Any:
        is_subnormal = x < smallest_normal
        bits = real(select(is_subnormal, x * subnormal_scale, x)).view(integer)
        exponent = integer(bits - root_half_bits) >> digits
        f = integer(bits - (exponent << digits)).view(real) - one  # x = 2**exponent * (1 + f)
        s = f / (two + f)  # log(1 + f) = 2 * atanh(s), and 2 * s = f - s * f
        near_one = fma(s, fma(s * s, horner(atanh_series, s * s), -f), f)
        k = real(np.int32(exponent)) - select(is_subnormal, subnormal_shift, zero)
        result = fma(k, ln2_high, fma(k, ln2_low, near_one))
        return select(x > zero, select(x < inf, result, x), select(x == zero, -inf, nan))

    @_inlined
    def log1p(x: Any) -> Any:
        rounded = one + x
        correction = select((rounded > zero) & (rounded < inf), (x - (rounded - one)) / rounded, zero)
        return select(rounded == one, x, log(rounded) + correction)

    return {"exp": exp, "expm1": expm1, "log": log, "log1p": log1p, "tanh": tanh}
