"""Einstein summation."""

import re
from collections import Counter

from eagre.devices.protocol.dtypes import promote
from eagre.devices.protocol.specs import Shape, Spec
from eagre.engine.base.op import Op
from eagre.engine.base.rules import broadcast
from eagre.engine.core.dispatch import apply
from eagre.engine.core.tensor import Tensor, TensorLike

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def _parts(term: str) -> tuple[str, bool, str]:
    """The letters before an ellipsis, whether there is one, and the letters after it."""
    if (match := _TERM.fullmatch(term)) is None:
        raise ValueError(f"{term!r} is not letters with at most one '...'")
    return match[1], bool(match[2]), match[3]


def _labelled(term: str, shape: Shape) -> tuple[list[tuple[str, int | None]], Shape]:
    """The size that each letter names, and the sizes that the ellipsis covers."""
    before, has_ellipsis, after = _parts(term)
    start, stop = len(before), len(shape) - len(after)
    if stop < start or (stop > start and not has_ellipsis):
        raise ValueError(f"the subscripts {term!r} do not fit the shape {shape}")
    return list(zip(before + after, shape[:start] + shape[stop:], strict=True)), shape[start:stop]


def _einsum(*operands: Spec, subscripts: str) -> Spec:
    inputs, arrow, output = subscripts.partition("->")
    terms = inputs.split(",")
    if len(terms) != len(operands):
        raise ValueError(f"{subscripts!r} names {len(terms)} operands, but there are {len(operands)}")
    labelled = [_labelled(term, x.shape) for term, x in zip(terms, operands, strict=True)]
    batch = broadcast(*(covered for _, covered in labelled))
    sizes: dict[str, int | None] = {}
    for letter, size in (pair for pairs, _ in labelled for pair in pairs):
        try:
            (sizes[letter],) = broadcast((sizes.get(letter, 1),), (size,))
        except ValueError:
            raise ValueError(f"{letter!r} in {subscripts!r} has the sizes {sizes[letter]} and {size}") from None
    if not arrow:
        output = "..." + "".join(sorted(letter for letter, n in Counter(inputs).items() if n == 1 and letter in sizes))
    before, has_ellipsis, after = _parts(output)
    if len(set(before + after) & sizes.keys()) < len(before + after) or (batch and not has_ellipsis):
        raise ValueError(f"the output of {subscripts!r} must name distinct letters of the inputs, and keep their '...'")
    shape = (*map(sizes.get, before), *batch, *map(sizes.get, after))
    return Spec(promote(tuple(x.dtype for x in operands)), shape)


EINSUM = Op("einsum", _einsum)


def einsum(subscripts: str, /, *operands: TensorLike) -> Tensor:
    """Sums of products written as in NumPy, such as `"ij,jk->ik"`. The device chooses the order of contraction."""
    if not isinstance(subscripts, str):
        raise TypeError(f"einsum takes its subscripts first, as a string, not a {type(subscripts).__name__}")
    return apply(EINSUM, *operands, subscripts=subscripts.replace(" ", ""))


def outer(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The matrix of all products of an item of the vector `x1` and an item of the vector `x2`."""
    return einsum("i,j->ij", x1, x2)
