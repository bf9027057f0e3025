"""The kernels that run between a collective's exchanges. Every type of device has them.

Data is cut along its first axis into one *block* for each component. `rows` says how: a total that is split as
`np.array_split` would, or the length of each block. A component holds consecutive blocks in one or more *pieces*,
starting with its own and wrapping round.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from eagre.devices.kernels.floats import inexact_dtype, wide, wide_dtype
from eagre.devices.kernels.registry import Array, Kernel, Module
from eagre.devices.kernels.summation import pairwise
from eagre.devices.protocol.components import Component, by_component
from eagre.devices.protocol.dtypes import INEXACT, INTEGER, REAL, WITH_VARIANTS, DType, dtype_name
from eagre.devices.protocol.specs import Spec

KERNELS: dict[str, Kernel] = {}
REDUCTIONS = {"sum": "add", "mean": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
AGREE = "collective agree"
DESCRIPTION = 66  # integers: a dtype, a rank, and up to 64 sizes

_DTYPES = sorted(WITH_VARIANTS)
_ALIGNMENT = 16

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _kernel(**traits: Any) -> Callable[[_Function], _Function]:
    def register(run: _Function) -> _Function:
        KERNELS[f"collective {run.__name__}"] = Kernel(run, WITH_VARIANTS, **traits)
        return run

    return register


def check_reducible(op: str, dtype: DType) -> None:
    if dtype_name(dtype) not in (REAL if op in ("max", "min") else INTEGER | INEXACT):
        advice = "; use 'max' for any and 'min' for all, or cast it" if dtype.kind == "b" else ""
        raise TypeError(f"cannot take the {op} of {dtype_name(dtype)} components{advice}")


def _reduction(xp: Module, op: str, dtype: DType) -> Any:
    check_reducible(op, dtype)
    return getattr(xp, REDUCTIONS[op])


@_kernel(per_component=True)
def rank(xp: Module, *, specs: Sequence[Spec], component: Component) -> Array:
    return xp.asarray(component.rank, specs[0].dtype)


@_kernel(may_view=True)
def after(xp: Module, x: Array, *earlier: Array, specs: Sequence[Spec]) -> Array:
    """`x`, unless one of the others has failed."""
    return x


# Small tensors travel together, as one row of bytes from each component.


def packed_bytes(specs: Sequence[Spec]) -> int:
    return _offsets(specs)[-1]


def _offsets(specs: Sequence[Spec]) -> list[int]:
    """Each tensor starts on a boundary that suits any dtype, also in the next component's row."""
    step = _ALIGNMENT if len(specs) > 1 else 1
    return [0, *itertools.accumulate(-(-spec.nbytes // step) * step for spec in specs)]


@_kernel(may_view=True)
def pack(xp: Module, *tensors: Array, specs: Sequence[Spec]) -> Array:
    parts = [x.ravel().view(np.uint8) for x in tensors]
    if len(parts) == 1:
        return parts[0][None]
    row = xp.zeros(specs[0].shape, np.uint8)
    for part, start in zip(parts, _offsets([Spec(x.dtype, x.shape) for x in tensors]), strict=False):
        row[0, start : start + len(part)] = part
    return row


@_kernel(per_component=True, writes_out=True)
def reduce(
    xp: Module, *pieces: Array, op: str, specs: Sequence[Spec], component: Component, out: Array = None
) -> Array:
    """Combines every component's row in one order, by rank, so that all get the same bits."""
    rows = [row for piece in pieces for row in piece]
    rows = rows[-component.rank :] + rows[: -component.rank]
    results: list[Array] = []
    for spec, start in zip(specs, _offsets(specs), strict=False):
        combine = _reduction(xp, op, spec.dtype)
        result = xp.empty(spec.shape, spec.dtype) if results or out is None else out
        terms = [row[start : start + spec.nbytes].view(spec.dtype).reshape(spec.shape) for row in rows]
        dtype = wide_dtype(spec.dtype)
        total = result if dtype == spec.dtype else xp.empty(spec.shape, dtype)
        pairwise(partial(combine, dtype=dtype), terms, total)
        if op == "mean":
            total /= len(rows)
        if total is not result:
            result[...] = total
        results.append(result)
    return results if len(results) > 1 else results[0]


# Large ones travel in blocks.


@_kernel(may_view=True)
def flatten(xp: Module, *tensors: Array, specs: Sequence[Spec]) -> Array:
    return _joined(xp, [x.ravel() for x in tensors])


@_kernel(may_view=True)
def unflatten(xp: Module, flat: Array, *like: Array, specs: Sequence[Spec]) -> list[Array]:
    ends = itertools.accumulate(x.size for x in like)
    return [flat[end - x.size : end].reshape(x.shape) for x, end in zip(like, ends, strict=True)]


@_kernel(per_component=True, may_view=True)
def take(
    xp: Module,
    rows: Any,
    *pieces: Array,
    whole: bool,
    start: int,
    count: int,
    specs: Sequence[Spec],
    component: Component,
) -> Array:
    """`count` blocks, the first of them `start` after the component's own. `whole` pieces begin with block 0."""
    lengths = _lengths(rows, len(component.devices))
    before = int(lengths[: component.rank].sum()) if whole else 0
    ends = before + np.cumsum([0, *np.roll(lengths, -component.rank)])
    return _joined(xp, list(_between(pieces, int(ends[start]), int(ends[start + count]))))


@_kernel(per_component=True, writes_out=True)
def join(
    xp: Module, rows: Any, *pieces: Array, specs: Sequence[Spec], component: Component, out: Array = None
) -> Array:
    """All blocks, in the order of their ranks."""
    lengths = _lengths(rows, len(component.devices))
    first = int(lengths[component.rank :].sum())
    parts = list(_between(pieces, first, first + int(lengths.sum())))
    return _module_of(xp, parts[0]).concatenate(parts, out=out)


@_kernel(writes_out=True)
def fold(xp: Module, held: Array, received: Array, *, op: str, specs: Sequence[Spec], out: Array = None) -> Array:
    """Combines blocks that arrived with the first of those held."""
    out, count = xp.empty(held.shape, held.dtype) if out is None else out, len(received)
    _reduction(xp, op, held.dtype)(held[:count], received, out=out[:count])
    out[count:] = held[count:]
    return out


@_kernel(may_view=True)
def widen(xp: Module, x: Array, *, specs: Sequence[Spec]) -> Array:
    """Half precision as `float32`, so that `fold` does not round it in every round."""
    return wide(x)


@_kernel(per_component=True, may_view=True)
def finish(xp: Module, total: Array, like: Array, *, op: str, specs: Sequence[Spec], component: Component) -> Array:
    """The result of reducing `like`, from what `widen` and `fold` made of it."""
    if op == "mean":
        return (total / len(component.devices)).astype(inexact_dtype(like.dtype), copy=False)
    return total.astype(like.dtype, copy=False)


def _lengths(rows: Any, size: int) -> Any:
    if np.ndim(rows):
        return np.array(rows.tolist())
    each, longer = divmod(int(rows), size)
    return each + (np.arange(size) < longer)


def _between(pieces: Sequence[Array], start: int, stop: int) -> Iterator[Array]:
    """Views of these rows of the pieces laid end to end, twice over. There is always one, to give the spec."""
    pieces = [piece if piece.ndim else piece[None] for piece in pieces]
    if start == stop:
        yield pieces[0][:0]
    for piece in pieces * 2:
        if max(start, 0) < min(stop, len(piece)):
            yield piece[max(start, 0) : stop]
        start, stop = start - len(piece), stop - len(piece)


def _joined(xp: Module, parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else _module_of(xp, parts[0]).concatenate(parts)


def _module_of(xp: Module, array: Array) -> Module:
    return np if array.dtype.hasobject else xp  # strings and variants are NumPy's everywhere


# Where the client does not know that the components' specs agree, they compare them.


@_kernel()
def describe(xp: Module, *tensors: Array, specs: Sequence[Spec]) -> Array:
    table = np.zeros(specs[0].shape, np.int64)
    for row, x in zip(table[0], tensors, strict=True):
        row[: 2 + x.ndim] = _DTYPES.index(dtype_name(x.dtype)), x.ndim, *x.shape
    return xp.asarray(table)


@_kernel(per_component=True)
def agree(xp: Module, *pieces: Array, collective: str, specs: Sequence[Spec], component: Component) -> list[Array]:
    """Fails unless the described tensors suit the collective. Gives the `rows` of each."""
    table = np.roll(np.array([row for piece in pieces for row in piece.tolist()]), component.rank, axis=0)
    results = []
    for descriptions in table.swapaxes(0, 1).tolist():
        found = [(_DTYPES[row[0]], tuple(row[2 : 2 + row[1]])) for row in descriptions]
        ragged = collective == "all_gather"
        if len({(dtype, len(shape), shape[ragged:]) for dtype, shape in found}) > 1:
            listed = by_component(component.devices, [f"{shape} {dtype}" for dtype, shape in found])
            but = ", but for the first size" if ragged else ""
            raise ValueError(f"it needs the same shape and dtype on every component{but}: {listed}")
        shape = found[0][1]
        if collective == "reduce_scatter" and not shape:
            raise ValueError("it splits the first axis, and a scalar has none; use all_reduce")
        lengths = [shape[0] if shape else 1 for _, shape in found]
        rows = lengths if ragged else lengths[0] if collective == "reduce_scatter" else np.prod(shape)
        results.append(xp.asarray(rows, np.int64))
    return results
