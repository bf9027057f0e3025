"""Ops whose output sizes depend on the data."""

from typing import NamedTuple

from eagre.devices.dtypes import int64
from eagre.devices.specs import Spec
from eagre.engine.dispatch import apply
from eagre.engine.op import Op
from eagre.engine.ops import arguments
from eagre.engine.ops.arguments import Axis
from eagre.engine.tensor import Tensor, TensorLike


class ListDiff(NamedTuple):
    out: Tensor
    idx: Tensor


LISTDIFF = Op("listdiff", lambda x, y: [Spec(x.dtype, (None,)), Spec(int64, (None,))], count=lambda attrs: 2)


def listdiff(x: TensorLike, y: TensorLike, /) -> ListDiff:
    """The items of the vector `x` that are not in `y`, in order, and their indices in `x`."""
    return ListDiff(*apply(LISTDIFF, x, y))


class SparseSplit(NamedTuple):
    output_indices: list[Tensor]
    output_values: list[Tensor]
    output_shape: list[Tensor]


def _sparse_split(indices: Spec, values: Spec, shape: Spec, *, axis: int, parts: int) -> list[Spec]:
    part = Spec(int64, (None, *shape.shape)), Spec(values.dtype, (None,)), Spec(int64, shape.shape)
    return [spec for spec in part for _ in range(parts)]


SPARSE_SPLIT = Op("sparse_split", _sparse_split, count=lambda attrs: 3 * attrs["parts"])


def sparse_split(axis: Axis, indices: TensorLike, values: TensorLike, shape: TensorLike, num_split: int) -> SparseSplit:
    """Cuts a sparse tensor in coordinate form into `num_split` parts; the first ones take the remainder."""
    parts = arguments.integer(num_split, "num_split")
    if parts < 1:
        raise ValueError(f"num_split must be at least 1, not {parts}")
    outputs = apply(SPARSE_SPLIT, indices, values, shape, axis=arguments.axis(axis), parts=parts)
    return SparseSplit(outputs[:parts], outputs[parts : 2 * parts], outputs[2 * parts :])
