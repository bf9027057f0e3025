"""Kernels of matrix products."""

from eagre.devices.dtypes import NUMBER
from eagre.devices.kernels.registry import Array, Module, kernel


@kernel(NUMBER, writes_out=True)
def matmul(xp: Module, a: Array, b: Array, *, transpose_a: bool, transpose_b: bool, out: Array = None) -> Array:
    return xp.matmul(a.swapaxes(-1, -2) if transpose_a else a, b.swapaxes(-1, -2) if transpose_b else b, out=out)
