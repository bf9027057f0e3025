"""Elementwise functions that are more than one ufunc: selecting, casting, rounding and checking."""

from collections.abc import Sequence
from typing import Any

from eagre.devices.kernels.elementwise import sum_dtype
from eagre.devices.protocol.casts import may_not_fit
from eagre.devices.protocol.dtypes import DType, as_dtype, bool_, promote, real_dtype
from eagre.devices.protocol.specs import Spec
from eagre.engine.base.op import Op
from eagre.engine.base.rules import broadcast, same
from eagre.engine.core.dispatch import apply
from eagre.engine.core.tensor import Tensor, TensorLike
from eagre.engine.ops import arguments, elementwise
from eagre.engine.ops.arguments import Device


def _where(condition: Spec, x1: Spec, x2: Spec, *, precision: int) -> Spec:
    return Spec(promote((x1.dtype, x2.dtype), precision), broadcast(condition.shape, x1.shape, x2.shape))


WHERE = Op("where", _where, scalars="weak", needs_precision=True)


def where(condition: TensorLike, x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1` where the condition is true, else `x2`."""
    return apply(WHERE, condition, x1, x2)


def _astype(x: Spec, *, dtype: DType) -> Spec:
    return Spec(dtype, x.shape)


ASTYPE = Op("astype", _astype, any_rank=True)


def astype(x: TensorLike, dtype: Any, /, *, copy: bool = True, device: Device = None) -> Tensor:
    """`x` cast to a dtype. With `copy=False`, `x` itself if there is nothing to change."""
    dtype = as_dtype(dtype, arguments.precision(x))
    known = x._spec.dtype if isinstance(x, Tensor) else None
    if device is None and type(x) is Tensor and known is not None and known == dtype:
        return x.__copy__() if copy else x
    if device is not None and isinstance(x, Tensor):
        x = x.to_device(device)
    return apply(ASTYPE, x, dtype=dtype, device=device)


CHECKED_CAST = Op("checked_cast", _astype, any_rank=True)


def checked_cast(x: Tensor, dtype: DType) -> Tensor:
    """For a cast that the caller did not ask for: it fails unless the values fit."""
    known = x._spec.dtype
    if dtype.kind in "iufV" if known is None else may_not_fit(known, dtype):
        return apply(CHECKED_CAST, x, dtype=dtype)
    return astype(x, dtype, copy=False)


def _clip(x: Spec, *bounds: Spec, sides: tuple[str, ...]) -> Spec:
    if isinstance(x.dtype, type):
        raise TypeError("the input must be a tensor; only the bounds may be Python scalars")
    return Spec(x.dtype, broadcast(x.shape, *(bound.shape for bound in bounds)))


CLIP = Op("clip", _clip, scalars="weak")


def clip(x: TensorLike, /, min: TensorLike = None, max: TensorLike = None) -> Tensor:
    """`x` limited to the range from `min` to `max`, in its own dtype."""
    bounds = {side: bound for side, bound in (("min", min), ("max", max)) if bound is not None}
    return apply(CLIP, x, *bounds.values(), sides=tuple(bounds))


ROUND = Op("round", same)


def round(x: TensorLike, /, decimals: int = 0) -> Tensor:
    """Each element rounded, with halves going to the even neighbour."""
    return apply(ROUND, x, decimals=arguments.integer(decimals, "decimals"))


def _component(x: Spec) -> Spec:
    return Spec(real_dtype(x.dtype), x.shape)


REAL = Op("real", _component)
IMAG = Op("imag", _component)


def real(x: TensorLike, /) -> Tensor:
    """The real part of each element."""
    return apply(REAL, x)


def imag(x: TensorLike, /) -> Tensor:
    """The imaginary part of each element."""
    return apply(IMAG, x)


def _add_n(*terms: Spec, precision: int) -> Spec:
    return Spec(sum_dtype([x.dtype for x in terms], precision), broadcast(*dict.fromkeys(x.shape for x in terms)))


ADD_N = Op("add_n", _add_n, scalars="weak", needs_precision=True)


def add_n(inputs: Sequence[TensorLike], /) -> Tensor:
    """The elementwise sum of a list of tensors. Half precision is rounded once, at the end."""
    first, *rest = arguments.sequence(inputs, "add_n")
    if len(rest) > 1:
        return apply(ADD_N, first, *rest)
    return elementwise.add(first, *rest) if rest else Tensor(first)


def _approximate_equal(a: Spec, b: Spec, *, tolerance: float) -> Spec:
    return Spec(bool_, broadcast(a.shape, b.shape))


APPROXIMATE_EQUAL = Op("approximate_equal", _approximate_equal, scalars="weak")


def approximate_equal(a: TensorLike, b: TensorLike, /, tolerance: float = 1e-5) -> Tensor:
    """Whether each pair of elements differs by less than `tolerance`."""
    return apply(APPROXIMATE_EQUAL, a, b, tolerance=float(tolerance))


CHECK_NUMERICS = Op("check_numerics", same, effect=True)


def check_numerics(x: TensorLike, /, message: str = "") -> Tensor:
    """`x`, or a failure with this message if it holds a NaN or an infinity."""
    return apply(CHECK_NUMERICS, x, message=str(message))


ASSERT = Op("assert", lambda *inputs, texts: Spec(bool_, ()), scalars="weak", data=1, any_rank=True, effect=True)


def assert_(condition: TensorLike, /, *data: TensorLike) -> Tensor:
    """Fails unless every element of the condition is true, and then shows `data`: strings, numbers and tensors.

    It does not wait. The failure is raised by reading the result, a true scalar, or else by `eg.async_wait()`.
    """
    texts = tuple(item if isinstance(item, str) else None for item in data)
    return apply(ASSERT, condition, *(item for item in data if not isinstance(item, str)), texts=texts)
