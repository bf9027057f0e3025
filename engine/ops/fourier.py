"""Discrete Fourier transforms. `n` and `s` are the signal's lengths, to which the input is cut or padded."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from eagre.devices.kernels.floats import complex_dtype
from eagre.devices.protocol.dtypes import FLOAT, as_dtype, dtype_name, real_dtype
from eagre.devices.protocol.specs import Spec
from eagre.engine.base.op import Op
from eagre.engine.base.rules import axes_in, axis_in, one_of
from eagre.engine.core.dispatch import apply
from eagre.engine.core.tensor import Axes, Tensor, TensorLike
from eagre.engine.ops import arguments, creation, elementwise
from eagre.engine.ops.arguments import Device

Norm: TypeAlias = Literal["backward", "ortho", "forward"]
Sizes: TypeAlias = Sequence[int] | None

_OPPOSITE: dict[Norm, Norm] = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def _transform(name: str) -> Op:
    def rule(x: Spec, *, s: tuple[int, ...] | None, axes: tuple[int, ...] | None, norm: str) -> Spec:
        along = axes_in(tuple(range(-len(s), 0)) if axes is None and s is not None else axes, x.ndim)
        if s is not None and len(s) != len(along):
            raise ValueError(f"there are {len(s)} lengths for {len(along)} axes")
        if name in ("rfftn", "irfftn") and not along:
            raise ValueError("a real transform needs an axis")
        shape = list(x.shape)
        if name == "irfftn" and s is None and shape[along[-1]] is not None:
            shape[along[-1]] = 2 * (shape[along[-1]] - 1)
        for axis, size in zip(along, s or (), strict=False):
            shape[axis] = shape[axis] if size == -1 else size
        if any(shape[axis] is not None and shape[axis] < 1 for axis in along):
            raise ValueError(f"a signal needs at least one point, but has {tuple(shape[axis] for axis in along)}")
        if name == "rfftn" and shape[along[-1]] is not None:
            shape[along[-1]] = shape[along[-1]] // 2 + 1
        dtype = complex_dtype(x.dtype)
        return Spec(real_dtype(dtype) if name == "irfftn" else dtype, tuple(shape))

    return Op(name, rule)


FFTN, IFFTN, RFFTN, IRFFTN = map(_transform, ("fftn", "ifftn", "rfftn", "irfftn"))


def _checked(norm: Norm | None) -> Norm:
    return "backward" if norm is None else one_of(norm, "norm", *_OPPOSITE)  # NumPy's callers pass None


def _along_axes(op: Op, x: TensorLike, s: Sizes, axes: Sizes, norm: Norm) -> Tensor:
    s, axes = (None if sizes is None else arguments.static_shape(sizes) for sizes in (s, axes))
    return apply(op, x, s=s, axes=axes, norm=_checked(norm))


def _along_axis(op: Op, x: TensorLike, n: int | None, axis: int, norm: Norm) -> Tensor:
    if n == -1:  # as one of several lengths, it would mean the input's own
        raise ValueError("n must be positive, or None for the input's length")
    return _along_axes(op, x, None if n is None else (n,), (axis,), norm)


def fft(x: TensorLike, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The discrete Fourier transform along an axis."""
    return _along_axis(FFTN, x, n, axis, norm)


def ifft(x: TensorLike, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `fft`."""
    return _along_axis(IFFTN, x, n, axis, norm)


def rfft(x: TensorLike, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The transform of a real signal, at the `n // 2 + 1` frequencies that are not negative."""
    return _along_axis(RFFTN, x, n, axis, norm)


def irfft(x: TensorLike, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `rfft`. Unless `n` is given, the signal's length is even."""
    return _along_axis(IRFFTN, x, n, axis, norm)


def hfft(x: TensorLike, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The real transform of a signal with Hermitian symmetry, given its first half."""
    return irfft(elementwise.conj(x), n=n, axis=axis, norm=_OPPOSITE[_checked(norm)])


def ihfft(x: TensorLike, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `hfft`."""
    return elementwise.conj(rfft(x, n=n, axis=axis, norm=_OPPOSITE[_checked(norm)]))


def fftn(x: TensorLike, /, *, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward") -> Tensor:
    """The discrete Fourier transform along several axes, by default all."""
    return _along_axes(FFTN, x, s, axes, norm)


def ifftn(x: TensorLike, /, *, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward") -> Tensor:
    """The inverse of `fftn`."""
    return _along_axes(IFFTN, x, s, axes, norm)


def rfftn(x: TensorLike, /, *, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward") -> Tensor:
    """`fftn` of a real signal, with the last of the axes halved as by `rfft`."""
    return _along_axes(RFFTN, x, s, axes, norm)


def irfftn(x: TensorLike, /, *, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward") -> Tensor:
    """The inverse of `rfftn`."""
    return _along_axes(IRFFTN, x, s, axes, norm)


def _frequencies(sampled: Any, n: int, d: float, dtype: Any, device: Device) -> Tensor:
    n, dtype = arguments.integer(n, "n"), as_dtype(float if dtype is None else dtype, arguments.precision())
    if dtype_name(dtype) not in FLOAT:
        raise TypeError(f"frequencies are floats, not {dtype_name(dtype)}")
    if n < 1 or d == 0:
        raise ValueError(f"frequencies need at least one sample and a spacing, not n={n} and d={d}")
    with np.errstate(over="ignore"):
        return creation.asarray(sampled(n, float(d)).astype(dtype), device=device)


def fftfreq(n: int, /, *, d: float = 1.0, dtype: Any = None, device: Device = None) -> Tensor:
    """The frequency of each item of `fft`, for `n` samples that are `d` apart."""
    return _frequencies(np.fft.fftfreq, n, d, dtype, device)


def rfftfreq(n: int, /, *, d: float = 1.0, dtype: Any = None, device: Device = None) -> Tensor:
    """The frequency of each item of `rfft`, for `n` samples that are `d` apart."""
    return _frequencies(np.fft.rfftfreq, n, d, dtype, device)


def _shift(x: Spec, *, axes: Any, inverse: bool) -> Spec:
    for axis in (axes,) if isinstance(axes, int) else axes or ():
        axis_in(axis, x.ndim)
    return x


FFTSHIFT = Op("fftshift", _shift)


def fftshift(x: TensorLike, /, *, axes: Axes | None = None) -> Tensor:
    """A spectrum with the zero frequency moved to the centre of these axes, by default all."""
    return apply(FFTSHIFT, x, axes=arguments.axes(axes), inverse=False)


def ifftshift(x: TensorLike, /, *, axes: Axes | None = None) -> Tensor:
    """The inverse of `fftshift`."""
    return apply(FFTSHIFT, x, axes=arguments.axes(axes), inverse=True)
