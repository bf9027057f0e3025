"""Matrix products."""

from eagre.devices.dtypes import dtype_name, promote
from eagre.devices.specs import Shape, Spec
from eagre.engine.dispatch import apply
from eagre.engine.op import Op
from eagre.engine.ops import manipulation
from eagre.engine.ops.rules import agree, broadcast, require_rank
from eagre.engine.tensor import Tensor, TensorLike


def _as_multiplied(x: Spec, transposed: bool) -> Shape:
    require_rank(x, 2 if transposed else 1)
    return (*x.shape[:-2], x.shape[-1], x.shape[-2]) if transposed else x.shape


def _matmul(a: Spec, b: Spec, *, transpose_a: bool, transpose_b: bool) -> Spec:
    left, right = _as_multiplied(a, transpose_a), _as_multiplied(b, transpose_b)
    if not agree(left[-1], right[-2:][0]):
        names = dtype_name(a.dtype), dtype_name(b.dtype)
        dtypes = f"both {names[0]}" if names[0] == names[1] else " and ".join(names)
        raise ValueError(f"the inner sizes differ: {left} @ {right}, {dtypes}")
    columns = right[-1:] if len(right) > 1 else ()
    return Spec(promote((a.dtype, b.dtype)), broadcast(left[:-2], right[:-2]) + left[-2:-1] + columns)


MATMUL = Op("matmul", _matmul)


def matmul(a: TensorLike, b: TensorLike, /, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """`a @ b`, after swapping the last two axes of either if asked."""
    return apply(MATMUL, a, b, transpose_a=bool(transpose_a), transpose_b=bool(transpose_b))


def matrix_transpose(x: TensorLike, /) -> Tensor:
    """`x` with its last two axes swapped."""
    return manipulation.moveaxis(x, -1, -2)
