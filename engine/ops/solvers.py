"""Ops that factor matrices and solve with them. They take stacks of matrices, in the last two axes.

Integers are computed as `float64` and half precision as `float32`, and the results have those dtypes.
"""

import math
from typing import Any, Literal, NamedTuple

from eagre.devices.kernels.floats import complex_dtype, working_dtype
from eagre.devices.protocol.dtypes import int64, real_dtype
from eagre.devices.protocol.specs import Shape, Spec
from eagre.engine.base.op import Op
from eagre.engine.base.rules import agree, broadcast, one_of, require_rank
from eagre.engine.core.dispatch import apply
from eagre.engine.core.tensor import Tensor, TensorLike
from eagre.engine.ops import arguments, manipulation
from eagre.engine.ops.linear_algebra import vector_norm


class Eigen(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class Slogdet(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class Qr(NamedTuple):
    Q: Tensor
    R: Tensor


class Svd(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class Lstsq(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def _matrices(x: Spec) -> tuple[Shape, int | None, int | None, int | None]:
    """The batch shape, the numbers of rows and of columns, and the lesser of those."""
    require_rank(x, 2)
    rows, columns = x.shape[-2:]
    return x.shape[:-2], rows, columns, None if None in (rows, columns) else min(rows, columns)


def _square(x: Spec, **attrs: Any) -> Spec:
    _, rows, columns, _ = _matrices(x)
    if not agree(rows, columns):
        raise ValueError(f"the matrices must be square, but the input is {x}")
    return Spec(working_dtype(x.dtype), x.shape)


def _slogdet(x: Spec) -> list[Spec]:
    dtype, shape = _square(x)
    return [Spec(dtype, shape[:-2]), Spec(real_dtype(dtype), shape[:-2])]


def _eig(x: Spec) -> list[Spec]:
    dtype, shape = _square(x)
    return [Spec(complex_dtype(dtype), shape[:-1]), Spec(complex_dtype(dtype), shape)]


def _eigh(x: Spec) -> list[Spec]:
    dtype, shape = _square(x)
    return [Spec(real_dtype(dtype), shape[:-1]), Spec(dtype, shape)]


def _matrix_power(x: Spec, *, n: int) -> Spec:
    inverse = _square(x)
    return inverse if n < 0 else x


CHOLESKY = Op("cholesky", _square)
INV = Op("inv", _square)
MATRIX_POWER = Op("matrix_power", _matrix_power)
DET = Op("det", lambda x: _slogdet(x)[0])
SLOGDET = Op("slogdet", _slogdet, count=lambda attrs: 2)
EIG = Op("eig", _eig, count=lambda attrs: 2)
EIGVALS = Op("eigvals", lambda x: _eig(x)[0])
EIGH = Op("eigh", _eigh, count=lambda attrs: 2)
EIGVALSH = Op("eigvalsh", lambda x: _eigh(x)[0])


def cholesky(x: TensorLike, /, *, upper: bool = False) -> Tensor:
    """The lower, or upper, triangular factor of each positive definite matrix."""
    return apply(CHOLESKY, x, upper=bool(upper))


def inv(x: TensorLike, /) -> Tensor:
    """The inverse of each matrix. A singular one fails the op with `LinAlgError`."""
    return apply(INV, x)


def matrix_power(x: TensorLike, n: int, /) -> Tensor:
    """Each matrix to an integer power, which may be negative."""
    return apply(MATRIX_POWER, x, n=arguments.integer(n, "the power"))


def det(x: TensorLike, /) -> Tensor:
    """The determinant of each matrix."""
    return apply(DET, x)


def slogdet(x: TensorLike, /) -> Slogdet:
    """The sign of each determinant and the logarithm of its magnitude, which does not overflow."""
    return Slogdet(*apply(SLOGDET, x))


def eig(x: TensorLike, /) -> Eigen:
    """The eigenvalues of each matrix, and its eigenvectors as columns. Both are always complex."""
    return Eigen(*apply(EIG, x))


def eigvals(x: TensorLike, /) -> Tensor:
    """The eigenvalues of each matrix, always complex."""
    return apply(EIGVALS, x)


def eigh(x: TensorLike, /) -> Eigen:
    """The ascending eigenvalues of each Hermitian matrix, and its eigenvectors. It reads the lower triangle."""
    return Eigen(*apply(EIGH, x))


def eigvalsh(x: TensorLike, /) -> Tensor:
    """The ascending eigenvalues of each Hermitian matrix. It reads the lower triangle."""
    return apply(EIGVALSH, x)


def _qr(x: Spec, *, mode: str) -> list[Spec]:
    (batch, rows, columns, least), dtype = _matrices(x), working_dtype(x.dtype)
    inner = rows if mode == "complete" else least
    return [Spec(dtype, (*batch, rows, inner)), Spec(dtype, (*batch, inner, columns))]


def _svd(x: Spec, *, full_matrices: bool) -> list[Spec]:
    (batch, rows, columns, least), dtype = _matrices(x), working_dtype(x.dtype)
    return [
        Spec(dtype, (*batch, rows, rows if full_matrices else least)),
        Spec(real_dtype(dtype), (*batch, least)),
        Spec(dtype, (*batch, columns if full_matrices else least, columns)),
    ]


def _matrix_rank(x: Spec, *rtol: Spec) -> Spec:
    return Spec(int64, broadcast(_matrices(x)[0], *(tolerance.shape for tolerance in rtol)))


def _pinv(x: Spec, *rtol: Spec) -> Spec:
    return Spec(working_dtype(x.dtype), (*_matrix_rank(x, *rtol).shape, x.shape[-1], x.shape[-2]))


QR = Op("qr", _qr, count=lambda attrs: 2)
SVD = Op("svd", _svd, count=lambda attrs: 3)
SVDVALS = Op("svdvals", lambda x: _svd(x, full_matrices=False)[1])
MATRIX_RANK = Op("matrix_rank", _matrix_rank, scalars="weak", data=1)
PINV = Op("pinv", _pinv, scalars="weak", data=1)


def qr(x: TensorLike, /, *, mode: Literal["reduced", "complete"] = "reduced") -> Qr:
    """Each matrix as `Q @ R`, with orthonormal columns in `Q` and `R` upper triangular."""
    return Qr(*apply(QR, x, mode=one_of(mode, "mode", "reduced", "complete")))


def svd(x: TensorLike, /, *, full_matrices: bool = True) -> Svd:
    """The singular value decomposition of each matrix, with the values `S` descending."""
    return Svd(*apply(SVD, x, full_matrices=bool(full_matrices)))


def svdvals(x: TensorLike, /) -> Tensor:
    """The singular values of each matrix, descending."""
    return apply(SVDVALS, x)


def matrix_rank(x: TensorLike, /, *, rtol: TensorLike = None) -> Tensor:
    """How many singular values exceed `rtol` times the greatest; by default `rtol` is `max(M, N) * eps`."""
    return apply(MATRIX_RANK, x, *(() if rtol is None else (rtol,)))


def pinv(x: TensorLike, /, *, rtol: TensorLike = None) -> Tensor:
    """The pseudo-inverse of each matrix, from the singular values that `matrix_rank` counts."""
    return apply(PINV, x, *(() if rtol is None else (rtol,)))


def matrix_norm(x: TensorLike, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] = "fro") -> Tensor:
    """A norm of each matrix: "fro", "nuc", or the one that 1, 2 or `inf` induces. Their negatives take the minimum."""
    one_of(ord, "ord", "fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)
    if isinstance(ord, str):
        norm = vector_norm(x, axis=(-2, -1)) if ord == "fro" else vector_norm(svdvals(x), axis=-1, ord=1)
    else:
        candidates = svdvals(x) if abs(ord) == 2 else vector_norm(x, axis=-2 if abs(ord) == 1 else -1, ord=1)
        norm = vector_norm(candidates, axis=-1, ord=math.copysign(math.inf, ord))
    return manipulation.expand_dims(norm, (-2, -1)) if keepdims else norm


def _check_rows(a: Spec, b: Spec) -> None:
    require_rank(b, 1)
    if not agree(a.shape[-2], b.shape[-2:][0]):
        raise ValueError(f"the matrix {a.shape} and the right-hand side {b.shape} differ in their number of rows")


def _solve(a: Spec, b: Spec, **form: Any) -> Spec:
    _check_rows(_square(a), b)
    return Spec(working_dtype(a.dtype, b.dtype), broadcast(a.shape[:-2], b.shape[:-2]) + b.shape[-2:])


def _lstsq(a: Spec, b: Spec, *, rcond: float | None) -> list[Spec]:
    if a.ndim != 2 or b.ndim > 2:
        raise ValueError(f"it takes one matrix, and a vector or a matrix, not {a.shape} and {b.shape}")
    _check_rows(a, b)
    dtype, (_, _, columns, least) = working_dtype(a.dtype, b.dtype), _matrices(a)
    real = real_dtype(dtype)
    return [Spec(dtype, (columns, *b.shape[1:])), Spec(real, (None,)), Spec(int64, ()), Spec(real, (least,))]


SOLVE = Op("solve", _solve)
SOLVE_TRIANGULAR = Op("solve_triangular", _solve)
LSTSQ = Op("lstsq", _lstsq, count=lambda attrs: 4)


def solve(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The `x` for which `x1 @ x == x2`, where `x2` is one vector or a stack of matrices."""
    return apply(SOLVE, x1, x2)


def solve_triangular(
    a: TensorLike, b: TensorLike, /, trans: int | str = 0, lower: bool = False, unit_diagonal: bool = False
) -> Tensor:
    """`solve`, reading one triangle of `a`. With `trans` 1 or "T", `a` is transposed; with 2 or "C", conjugated too."""
    one_of(trans, "trans", 0, 1, 2, "N", "T", "C")
    letter = trans if isinstance(trans, str) else "NTC"[trans]
    return apply(SOLVE_TRIANGULAR, a, b, trans=letter, lower=bool(lower), unit_diagonal=bool(unit_diagonal))


def lstsq(a: TensorLike, b: TensorLike, /, rcond: float | None = None) -> Lstsq:
    """The least-squares solution of `a @ x == b`, with residuals, rank and singular values as in NumPy."""
    return Lstsq(*apply(LSTSQ, a, b, rcond=None if rcond is None else float(rcond)))
