"""Rules of ops that factor matrices and solve with them.

Formulas for factorizations are known with adjoints, so those rules conjugate their cotangents and their result.
"""

from typing import Any

from eagre.engine.core.tensor import Tensor
from eagre.engine.ops import solvers as ops
from eagre.engine.ops.filling import tril, triu
from eagre.engine.ops.linear_algebra import matmul
from eagre.engine.ops.numerics import imag, where
from eagre.engine.transforms.gradients.registry import (
    Cotangents,
    OpCall,
    constant,
    define,
    in_float32,
    rule,
    unsupported,
)
from eagre.engine.transforms.gradients.shapes import conj, indices_below, is_complex, known_shape, length, or_zeros
from eagre.engine.transforms.gradients.tape import vjp

constant(ops.MATRIX_RANK)
unsupported(ops.EIG, "For a Hermitian matrix, use eigh")
unsupported(ops.EIGVALS, "For a Hermitian matrix, use eigvalsh")
unsupported(ops.LSTSQ, "Use pinv(a) @ b")


def _adjoint(x: Tensor) -> Tensor:
    return conj(x).mT


def _on_diagonal(square: Tensor) -> Tensor:
    indices = indices_below(length(square, -1))
    return indices[:, None] == indices


def _lower_half(x: Tensor) -> Tensor:
    """The lower triangle, with half of the diagonal."""
    return 0.5 * (tril(x) + tril(x, k=-1))


def _for_lower_triangle(g: Tensor) -> Tensor:
    """From the conjugate cotangent of a Hermitian matrix, the cotangent of the triangle that stood for it."""
    return conj(_lower_half(g + _adjoint(g)))


def _over_gaps(x: Tensor, values: Tensor) -> Tensor:
    """`x[i, j] / (values[j] - values[i])`, and zero on the diagonal."""
    diagonal = _on_diagonal(x)
    return where(diagonal, 0, x / where(diagonal, 1, values[..., None, :] - values[..., None]))


@rule(ops.SOLVE, ops.SOLVE_TRIANGULAR)
def _solve(call: OpCall, cotangents: list[Tensor]) -> Cotangents:
    (g,), (y,), (a, b), form = cotangents, call.outputs, call.inputs, dict(call.attrs)
    if b.ndim == 1:
        g, y = g[..., None], y[..., None]
    trans = form.pop("trans", "N")
    if call.op is ops.SOLVE:
        for_b = ops.solve(a.mT, g)
    else:
        for_b = ops.solve_triangular(conj(a) if trans == "C" else a, g, "T" if trans == "N" else "N", **form)
    for_a = None
    if call.needed[0]:
        for_a = -matmul(for_b, y, transpose_b=True)
        for_a = for_a if trans == "N" else for_a.mT if trans == "T" else _adjoint(for_a)
        if call.op is ops.SOLVE_TRIANGULAR:
            skipped = int(form["unit_diagonal"])
            for_a = tril(for_a, k=-skipped) if form["lower"] else triu(for_a, k=skipped)
    return [for_a, for_b[..., 0] if b.ndim == 1 else for_b]


@rule(ops.SLOGDET)
def _slogdet(call: OpCall, cotangents: Cotangents) -> Cotangents:
    (of_sign, of_log), (sign, log), (x,) = cotangents, call.outputs, call.inputs
    if of_sign is not None and is_complex(x):
        of_log = or_zeros(of_log, log) + 1j * imag(of_sign * sign)
    return [None if of_log is None else of_log[..., None, None] * ops.inv(x).mT]


def _cholesky(g: Tensor, y: Tensor, x: Tensor, *, upper: bool) -> Tensor:
    if upper:
        return _cholesky(g.mT, y.mT, x, upper=False).mT
    inner = _lower_half(_adjoint(y) @ conj(g))
    left = ops.solve_triangular(y, inner, "C", lower=True)
    return _for_lower_triangle(ops.solve_triangular(y, _adjoint(left), "C", lower=True))


def _power(x: Tensor, n: int) -> Tensor:
    if n == 1:
        return x
    half = _power(x @ x, n // 2)
    return half @ x if n % 2 else half


def _matrix_power(g: Tensor, y: Tensor, x: Tensor, *, n: int) -> Tensor | None:
    if n == 0:
        return None
    _, pullback = vjp(lambda base: [_power(base if n > 0 else ops.inv(base), abs(n))], [x])
    return pullback([g])[0]


def _pinv(g: Tensor, y: Tensor, x: Tensor, *rtol: Any) -> Tensor:
    """It holds while the rank stays the same."""
    g, adjoint = g.mT, _adjoint(y)
    outside_columns, outside_rows = g - x @ (y @ g), g - (g @ y) @ x
    return conj(outside_columns @ (y @ adjoint) + (adjoint @ y) @ outside_rows) - y.mT @ g.mT @ y.mT


@rule(ops.EIGH, ops.EIGVALSH)
def _eigh(call: OpCall, cotangents: Cotangents) -> Cotangents:
    values, vectors = call.outputs if call.op is ops.EIGH else ops.eigh(call.inputs[0])
    left = vectors * or_zeros(cotangents[0], values)[..., None, :]
    if call.op is ops.EIGH and cotangents[1] is not None:
        left = left + vectors @ _over_gaps(_adjoint(vectors) @ conj(cotangents[1]), values)
    return [_for_lower_triangle(left @ _adjoint(vectors))]


def _svdvals(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    u, _, vh = ops.svd(x, full_matrices=False)
    return conj((u * where(y == 0, 0, g)[..., None, :]) @ vh)  # like `abs` at zero


@rule(ops.SVD)
def _svd(call: OpCall, cotangents: Cotangents) -> Cotangents:
    (of_u, of_s, of_vh), (u, s, vh), (x,) = cotangents, call.outputs, call.inputs
    if of_u is None and of_vh is None:
        return [_svdvals(or_zeros(of_s, s), s, x)]
    rows, columns = known_shape(x)[-2:]
    if call.attrs["full_matrices"] and (rows != columns or rows is None):
        raise NotImplementedError(
            "svd has no gradient rule for full matrices that are not square; pass full_matrices=False"
        )
    of_u, of_v, v = conj(or_zeros(of_u, u)), or_zeros(of_vh, vh).mT, _adjoint(vh)
    turn_u, turn_v, row = _adjoint(u) @ of_u, vh @ of_v, s[..., None, :]
    diagonal = or_zeros(of_s, s)[..., None, :]
    if is_complex(x):
        diagonal = diagonal + 1j * imag(turn_u) / row
    turns = (turn_u - _adjoint(turn_u)) * row + row.mT * (turn_v - _adjoint(turn_v))
    g = u @ where(_on_diagonal(turns), diagonal, _over_gaps(turns, s * s)) @ vh
    if rows != columns or rows is None:
        g = g + ((of_u - u @ turn_u) / row) @ vh + u @ _adjoint((of_v - v @ turn_v) / row)
    return [conj(g)]


@rule(ops.QR)
def _qr(call: OpCall, cotangents: Cotangents) -> Cotangents:
    q, r = call.outputs
    if len(set(known_shape(r)[-2:])) > 1:
        raise NotImplementedError(f"qr has a gradient rule only where R is square, but it is {r._spec}")
    of_q, of_r = (conj(or_zeros(g, y)) for g, y in zip(cotangents, call.outputs, strict=True))
    half = _lower_half(r @ _adjoint(of_r) - _adjoint(of_q) @ q)
    return [ops.solve_triangular(r, _adjoint(of_q + q @ (half + _adjoint(half)))).mT]


in_float32(ops.MATRIX_POWER)
define(ops.INV, lambda g, y, x: -matmul(matmul(y, g, transpose_a=True), y, transpose_b=True))
define(ops.DET, lambda g, y, x: (g * y)[..., None, None] * ops.inv(x).mT)
define(ops.CHOLESKY, _cholesky)
define(ops.MATRIX_POWER, _matrix_power)
define(ops.PINV, _pinv)
define(ops.SVDVALS, _svdvals)
