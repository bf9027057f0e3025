"""Kernels that make arrays."""

from typing import Any

import numpy as np

from eagre.devices.kernels.registry import Array, Module, kernel
from eagre.devices.protocol.casts import check_fits
from eagre.devices.protocol.dtypes import NUMBER, WITH_VARIANTS, DType


@kernel(WITH_VARIANTS, cancellable=False)  # cancelling work must not lose data
def constant(xp: Module, data: bytes, *, dtype: DType, shape: tuple[int, ...]) -> Array:
    return xp.array(np.frombuffer(data, dtype).reshape(shape))


@kernel(WITH_VARIANTS, cancellable=False)  # it may carry a constant; a wait for it is cancelled instead
def receive(xp: Module) -> Array:
    raise NotImplementedError("the executor waits for the value; this entry lists the op and its dtypes")


@kernel(writes_out=True)
def full(xp: Module, value: Any, *, shape: tuple[int, ...], dtype: DType | None, out: Array = None) -> Array:
    value = xp.asarray(value, dtype=dtype)
    if out is None:
        out = xp.empty(shape, value.dtype)
    out[...] = value
    return out


@kernel()
def full_like(xp: Module, like: Array, value: Any, *, dtype: DType | None) -> Array:
    if dtype is None:
        check_fits(value, like.dtype)
    return full(xp, value, shape=like.shape, dtype=like.dtype if dtype is None else dtype)


@kernel(NUMBER)
def arange(xp: Module, start: float, step: float, *, count: int, dtype: DType) -> Array:
    if dtype.kind in "iu" and isinstance(start + step, int):
        # Unsigned arithmetic wraps, which is exact for every integer dtype.
        steps = xp.arange(count, dtype="uint64") * (int(step) % 2**64)
        return (steps + int(start) % 2**64).astype(dtype, copy=False)
    return (start + step * xp.arange(count, dtype="float64")).astype(dtype, copy=False)


@kernel(NUMBER)
def linspace(xp: Module, start: complex, stop: complex, *, num: int, endpoint: bool, dtype: DType) -> Array:
    return xp.linspace(start, stop, num, endpoint=endpoint, dtype=dtype)


@kernel(NUMBER)
def eye(xp: Module, *, shape: tuple[int, int], k: int, dtype: DType) -> Array:
    return xp.eye(*shape, k=k, dtype=dtype)


@kernel(NUMBER)
def tril(xp: Module, x: Array, *, k: int) -> Array:
    return xp.tril(x, k)


@kernel(NUMBER)
def triu(xp: Module, x: Array, *, k: int) -> Array:
    return xp.triu(x, k)
