"""Ops that search, count and select items. Most outputs' sizes depend on the data."""

from typing import Literal, NamedTuple

from eagre.devices.kernels.floats import inexact_dtype
from eagre.devices.protocol.dtypes import bool_, int64
from eagre.devices.protocol.specs import Spec
from eagre.engine.base.op import Op
from eagre.engine.base.rules import check_sizes, one_of, require_integers
from eagre.engine.core.dispatch import apply
from eagre.engine.core.tensor import Tensor, TensorLike
from eagre.engine.ops import arguments, indexing
from eagre.engine.ops.arguments import Axis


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


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def _unique(x: Spec, *, extras: tuple[str, ...]) -> list[Spec]:
    return [Spec(x.dtype, (None,)), *(Spec(int64, x.shape if extra == "inverse" else (None,)) for extra in extras)]


UNIQUE = Op("unique", _unique, count=lambda attrs: 1 + len(attrs["extras"]))


def unique_values(x: TensorLike, /) -> Tensor:
    """The distinct elements, sorted. Every NaN is distinct."""
    return apply(UNIQUE, x, extras=())[0]


def unique_counts(x: TensorLike, /) -> UniqueCounts:
    """The sorted distinct elements, and how often each occurs."""
    return UniqueCounts(*apply(UNIQUE, x, extras=("counts",)))


def unique_inverse(x: TensorLike, /) -> UniqueInverse:
    """The sorted distinct elements, and the indices into them that give `x` back."""
    return UniqueInverse(*apply(UNIQUE, x, extras=("inverse",)))


def unique_all(x: TensorLike, /) -> UniqueAll:
    """The sorted distinct elements, where each first occurs, the indices that give `x` back, and the counts."""
    return UniqueAll(*apply(UNIQUE, x, extras=("index", "inverse", "counts")))


ISIN = Op("isin", lambda x, members, *, invert: Spec(bool_, x.shape), scalars="weak")


def isin(x1: TensorLike, x2: TensorLike, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` occurs in `x2`; with `invert`, whether it does not."""
    return apply(ISIN, x1, x2, invert=bool(invert))


def _searchsorted(ordered: Spec, values: Spec, *, side: str) -> Spec:
    if ordered.ndim != 1:
        raise ValueError(f"only a vector can be searched, not {ordered}")
    return Spec(int64, values.shape)


SEARCHSORTED = Op("searchsorted", _searchsorted, scalars="weak")


def searchsorted(
    x1: TensorLike, x2: TensorLike, /, *, side: Literal["left", "right"] = "left", sorter: TensorLike = None
) -> Tensor:
    """Where each element of `x2` would go in the vector `x1`, which is sorted, or is sorted by the indices `sorter`."""
    ordered = x1 if sorter is None else indexing.take(x1, sorter, axis=0)
    return apply(SEARCHSORTED, ordered, x2, side=one_of(side, "side", "left", "right"))


def _bincount(x: Spec, *weights: Spec, minlength: int) -> Spec:
    if x.dtype != bool_:
        require_integers(x, "the items to count")
    if x.ndim != 1 or not all(Spec(None, x.shape).admits(w) for w in weights):
        raise ValueError(f"it takes a vector, and weights of its length, not {' and '.join(map(str, (x, *weights)))}")
    check_sizes((minlength,))
    return Spec(inexact_dtype(weights[0].dtype) if weights else int64, (None,))


BINCOUNT = Op("bincount", _bincount)


def bincount(x: TensorLike, /, weights: TensorLike = None, minlength: int = 0) -> Tensor:
    """How often each of 0, 1, 2... occurs in a vector, or the sum of the `weights` at its places."""
    optional = () if weights is None else (weights,)
    return apply(BINCOUNT, x, *optional, minlength=arguments.integer(minlength, "minlength"))
