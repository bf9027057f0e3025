"""Kernels of discrete Fourier transforms. A transform along one axis is the case of one item in `axes`."""

from typing import Any

from eagre.devices.kernels.floats import complex_dtype, working
from eagre.devices.kernels.registry import Array, Module, kernel
from eagre.devices.protocol.dtypes import NUMBER, REAL


def _complex(x: Array) -> Array:
    return x.astype(complex_dtype(x.dtype), copy=False)


def _layout(x: Array, s: tuple[int, ...] | None, axes: tuple[int, ...] | None, norm: str) -> dict[str, Any]:
    """The arguments with nothing left to a default or to -1, which NumPy and CuPy read differently."""
    if axes is None:
        axes = tuple(range(-(x.ndim if s is None else len(s)), 0))
    if s is not None:
        s = tuple(x.shape[axis] if size == -1 else size for size, axis in zip(s, axes, strict=True))
    return {"s": s, "axes": axes, "norm": norm}


@kernel(NUMBER, may_view=True)
def fftn(xp: Module, x: Array, **layout: Any) -> Array:
    return xp.fft.fftn(_complex(x), **_layout(x, **layout))


@kernel(NUMBER, may_view=True)
def ifftn(xp: Module, x: Array, **layout: Any) -> Array:
    return xp.fft.ifftn(_complex(x), **_layout(x, **layout))


@kernel(REAL)
def rfftn(xp: Module, x: Array, **layout: Any) -> Array:
    return xp.fft.rfftn(working(x), **_layout(x, **layout))


@kernel(NUMBER)
def irfftn(xp: Module, x: Array, **layout: Any) -> Array:
    return xp.fft.irfftn(_complex(x), **_layout(x, **layout))


@kernel(NUMBER, may_view=True)
def fftshift(xp: Module, x: Array, *, axes: Any, inverse: bool) -> Array:
    if x.ndim == 0 or axes == ():
        return x
    return xp.fft.ifftshift(x, axes) if inverse else xp.fft.fftshift(x, axes)
