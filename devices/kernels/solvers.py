"""Kernels that factor matrices and solve with them. Each takes a stack of matrices, except `lstsq`."""

from typing import Any

import numpy as np

from eagre.devices.kernels.floats import complex_dtype, wide, working
from eagre.devices.kernels.registry import Array, Module, kernel, scipy_module
from eagre.devices.protocol.dtypes import NUMBER, real_dtype


def _adjoint(x: Array) -> Array:
    return x.conj().swapaxes(-1, -2)


def _finite(xp: Module, x: Array) -> Array:
    """Given an infinity, LAPACK's search for singular vectors never returns, and nothing could cancel it."""
    if not xp.isfinite(x).all():
        raise np.linalg.LinAlgError("the input holds a NaN or an infinity")
    return x


@kernel(NUMBER)
def cholesky(xp: Module, x: Array, *, upper: bool) -> Array:
    return _adjoint(xp.linalg.cholesky(_adjoint(working(x)))) if upper else xp.linalg.cholesky(working(x))


@kernel(NUMBER)
def det(xp: Module, x: Array) -> Array:
    return xp.linalg.det(working(x))


@kernel(NUMBER)
def slogdet(xp: Module, x: Array) -> list[Array]:
    return list(xp.linalg.slogdet(working(x)))


@kernel(NUMBER)
def eig(xp: Module, x: Array) -> list[Array]:
    return [part.astype(complex_dtype(x.dtype), copy=False) for part in xp.linalg.eig(working(x))]


@kernel(NUMBER)
def eigvals(xp: Module, x: Array) -> Array:
    return xp.linalg.eigvals(working(x)).astype(complex_dtype(x.dtype), copy=False)


@kernel(NUMBER)
def eigh(xp: Module, x: Array) -> list[Array]:
    return list(xp.linalg.eigh(working(x)))


@kernel(NUMBER)
def eigvalsh(xp: Module, x: Array) -> Array:
    return xp.linalg.eigvalsh(working(x))


@kernel(NUMBER)
def inv(xp: Module, x: Array) -> Array:
    return xp.linalg.inv(working(x))


@kernel(NUMBER, may_view=True)
def matrix_power(xp: Module, x: Array, *, n: int) -> Array:
    if n < 0:
        return xp.linalg.matrix_power(inv(xp, x), -n)
    return xp.linalg.matrix_power(wide(x), n).astype(x.dtype, copy=False)


@kernel(NUMBER)
def qr(xp: Module, x: Array, *, mode: str) -> list[Array]:
    return list(xp.linalg.qr(working(x), mode))


@kernel(NUMBER)
def svd(xp: Module, x: Array, *, full_matrices: bool) -> list[Array]:
    return list(xp.linalg.svd(_finite(xp, working(x)), full_matrices=full_matrices))


@kernel(NUMBER)
def svdvals(xp: Module, x: Array) -> Array:
    return xp.linalg.svd(working(x), compute_uv=False)


def _significant(xp: Module, x: Array, singular_values: Array, rtol: Any = None) -> Array:
    """Which singular values of `x` exceed `rtol` times the greatest, which comes first."""
    if rtol is None:
        rtol = max(x.shape[-2:]) * np.finfo(singular_values.dtype).eps
    return singular_values > singular_values[..., :1] * xp.asarray(rtol, dtype=singular_values.dtype)[..., None]


@kernel(NUMBER)
def matrix_rank(xp: Module, x: Array, *rtol: Any) -> Array:
    return _significant(xp, x, svdvals(xp, x), *rtol).sum(axis=-1, dtype="int64")


@kernel(NUMBER)
def pinv(xp: Module, x: Array, *rtol: Any) -> Array:
    u, s, vh = svd(xp, x, full_matrices=False)
    reciprocals = xp.where(_significant(xp, x, s, *rtol), xp.reciprocal(s), xp.zeros_like(s))
    return _adjoint(vh) @ (reciprocals[..., None] * _adjoint(u))


def _system(xp: Module, a: Array, b: Array) -> tuple[Array, Array]:
    """Both sides as stacks of matrices with one dtype and one batch shape, which CuPy does not arrange."""
    a, b = working(a, b), working(b[:, None] if b.ndim == 1 else b, a)
    if not a.shape[-2] == a.shape[-1] == b.shape[-2]:
        raise ValueError("the matrix must be square, with as many rows as the right-hand side")
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return xp.broadcast_to(a, batch + a.shape[-2:]), xp.broadcast_to(b, batch + b.shape[-2:])


@kernel(NUMBER)
def solve(xp: Module, a: Array, b: Array) -> Array:
    solution = xp.linalg.solve(*_system(xp, a, b))
    return solution[..., 0] if b.ndim == 1 else solution


@kernel(NUMBER)
def solve_triangular(xp: Module, a: Array, b: Array, *, unit_diagonal: bool, **form: Any) -> Array:
    matrices, sides = _system(xp, a, b)
    if not unit_diagonal and not a.diagonal(0, -2, -1).all():  # CuPy would divide by the zero
        raise np.linalg.LinAlgError("Singular matrix")
    solver = scipy_module(xp, "linalg").solve_triangular
    solution = xp.empty(sides.shape, sides.dtype)
    for at in np.ndindex(sides.shape[:-2]) if solution.size else ():
        solution[at] = solver(matrices[at], sides[at], unit_diagonal=unit_diagonal, check_finite=False, **form)
    return solution[..., 0] if b.ndim == 1 else solution


@kernel(NUMBER)
def lstsq(xp: Module, a: Array, b: Array, *, rcond: float | None) -> list[Array]:
    a, b = _finite(xp, working(a, b)), _finite(xp, working(b, a))
    solution, residuals, rank, singular_values = xp.linalg.lstsq(a, b, rcond=rcond)
    return [solution, residuals.astype(real_dtype(solution.dtype)), xp.asarray(rank, dtype="int64"), singular_values]
