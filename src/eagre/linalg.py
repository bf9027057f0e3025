"""Linear algebra: the Array API's extension, with `lstsq` and `solve_triangular`."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from eagre.engine.frontend.suggestions import missing as _missing
from eagre.engine.ops.einsum import outer
from eagre.engine.ops.linear_algebra import (
    cross,
    diagonal,
    matmul,
    matrix_transpose,
    tensordot,
    trace,
    vecdot,
    vector_norm,
)
from eagre.engine.ops.solvers import (
    cholesky,
    det,
    eig,
    eigh,
    eigvals,
    eigvalsh,
    inv,
    lstsq,
    matrix_norm,
    matrix_power,
    matrix_rank,
    pinv,
    qr,
    slogdet,
    solve,
    solve_triangular,
    svd,
    svdvals,
)

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise _missing(__name__, name)
