"""Helpers for ops' rules. A size of `None` is unknown, and passes every check."""

import math
from collections.abc import Iterable
from typing import Any

from eagre.devices.protocol.specs import Shape, Spec


def same(x: Spec, *others: Spec, **attrs: Any) -> Spec:
    return x


def product(sizes: Iterable[int | None]) -> int | None:
    known = list(sizes)
    return None if None in known else math.prod(size for size in known if size is not None)


def agree(a: int | None, b: int | None) -> bool:
    return a is None or b is None or a == b


def broadcast(*shapes: Shape) -> Shape:
    if len(distinct := {*shapes} - {()}) == 1:
        return distinct.pop()
    rank = max(map(len, shapes), default=0)
    result: list[int | None] = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        stretched = set(sizes) - {1, None}
        if len(stretched) > 1:
            raise ValueError(f"the shapes cannot be broadcast together: {' and '.join(map(str, shapes))}")
        result.append(stretched.pop() if stretched else None if None in sizes else 1)
    return tuple(result)


def check_broadcasts_to(shape: Shape, target: Shape) -> None:
    fits = all(size == 1 or agree(size, wanted) for size, wanted in zip(shape[::-1], target[::-1], strict=False))
    if len(shape) > len(target) or not fits:
        raise ValueError(f"the shape {shape} cannot be broadcast to {target}")


def check_sizes(shape: Shape) -> Shape:
    if any(size is not None and size < 0 for size in shape):
        raise ValueError(f"the shape {shape} has a negative size")
    return shape


def axis_in(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    if not -rank <= axis < rank:
        raise IndexError(f"axis {axis} is out of range for {rank} dimensions")
    return axis % rank


def axes_in(axes: int | tuple[int, ...] | None, rank: int) -> tuple[int, ...]:
    """Distinct axes counted from the front; `None` means all."""
    if axes is None:
        return tuple(range(rank))
    found = tuple(axis_in(axis, rank) for axis in ((axes,) if isinstance(axes, int) else axes))
    if len(set(found)) != len(found):
        raise ValueError(f"an axis is repeated in {axes}")
    return found


def resized(shape: Shape, axis: int, size: int | None) -> Shape:
    axis = axis_in(axis, len(shape))
    return (*shape[:axis], size, *shape[axis + 1 :])


def reduced(shape: Shape, axis: Any, keepdims: bool) -> Shape:
    axes = axes_in(axis, len(shape))
    return tuple(1 if at in axes else size for at, size in enumerate(shape) if keepdims or at not in axes)


def one_of(value: Any, name: str, *choices: Any) -> Any:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def require_rank(x: Spec, least: int) -> None:
    if x.ndim < least:
        raise ValueError(f"the input needs at least {least} dimensions, but is {x}")


def require_integers(x: Spec, role: str) -> None:
    if x.dtype is not int and (isinstance(x.dtype, type) or x.dtype.kind not in "iu"):
        raise TypeError(f"{role} must be integers, not {x}")
