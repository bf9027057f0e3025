"""Predicts what a NumPy function returns, by calling it on small made-up arguments: *probes*.

Large sizes are replaced by small ones in the same order. Almost every result's size is then a sum of multiples of
those, which one probe for each finds, and one more checks. The device checks the prediction again, so a wrong one is an
error, and never a wrong number.
"""

import logging
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from eagre.devices.kernels.arrays import generator
from eagre.devices.protocol import numpy_calls
from eagre.devices.protocol.numpy_calls import Node, Result, Template, leaves
from eagre.engine.frontend.arrays.catalog import Function

SMALL = 32  # sizes up to this are kept
_MAX_ITEMS = 1 << 21  # of a probe's argument
_MAX_FORMULAS = 4096
_logger = logging.getLogger("eagre")


class _Formula(NamedTuple):
    result: Result  # for the small sizes
    slopes: list[list[int]]  # for each of those, how much each of the result's sizes grows with it


_formulas: dict[Any, _Formula | None] = {}


def predict(function: Function, template: Template, numbers: Sequence[Any]) -> Result | None:
    """`None` if only the real call can tell. A size of `None` is unknown, in the arguments and in the result."""
    try:
        return _predict(function, template, numbers)
    except Exception:  # the made-up data or sizes may be the cause
        _logger.debug("eagre: a probe of %s failed, so the call will wait for the device", function.name, exc_info=True)
        return None


def _predict(function: Function, template: Template, numbers: Sequence[Any]) -> Result | None:
    if function.name == "arange":
        return _arange(template)
    sizes = {size for node in leaves(template.nodes) for size in _sizes_in(node)}
    large = sorted((size for size in sizes if size is None or size > SMALL), key=lambda size: size or math.inf)
    first = max([4, *(size for size in sizes if size is not None and size <= SMALL)]) + 2
    small = range(first, first + 2 * len(large), 2)
    key = function, _resized(template, dict(zip(large, small, strict=True))), small
    if key not in _formulas:
        if len(_formulas) >= _MAX_FORMULAS:
            _formulas.clear()
        _formulas[key] = _fitted(*key, numbers)
    if (formula := _formulas[key]) is None:
        return None
    return _evaluated(formula, [None if real is None else real - size for real, size in zip(large, small, strict=True)])


def _fitted(function: Function, template: Template, small: Sequence[int], numbers: Sequence[Any]) -> _Formula | None:
    def probed(growth: Sequence[int]) -> Result:
        grown = _resized(template, {size: size + more for size, more in zip(small, growth, strict=True)})
        return probe(function, grown, numbers, _MAX_ITEMS)

    formula = _Formula(probed([0] * len(small)), [])
    for size in small:
        grown = _dimensions(probed([int(other == size) for other in small]))
        formula.slopes.append(
            [after - before for after, before in zip(grown, _dimensions(formula.result), strict=True)]
        )
    far = range(9, 9 + 3 * len(small), 3)  # far enough to show a division by eight, or a product of two sizes
    holds = not small or _evaluated(formula, far)[:2] == probed(far)[:2]
    has_view = any(node[0] == "view" for node in leaves([formula.result.tree]))  # its strides are the probe's
    return formula if holds and not has_view else None


def _dimensions(result: Result) -> list[Any]:
    return [size for output in result.outputs for size in output.shape]


def _evaluated(formula: _Formula, growth: Sequence[int | None]) -> Result:
    sizes = _dimensions(formula.result)
    for slopes, more in zip(formula.slopes, growth, strict=True):
        for at, slope in enumerate(slopes):
            if slope:
                sizes[at] = None if more is None or sizes[at] is None else sizes[at] + slope * more
    supply = iter(sizes)
    outputs = [output._replace(shape=tuple(next(supply) for _ in output.shape)) for output in formula.result.outputs]
    return formula.result._replace(outputs=tuple(outputs))


def _sizes_in(node: Node) -> Sequence[int | None]:
    return node[2] if node[0] == "array" else [abs(node[1])] if node[0] == "size" else ()


def _resized(template: Template, sizes: dict[int | None, int]) -> Template:
    def resized(node: Node) -> Node:
        match node:
            case ("sequence", kind, items):
                return "sequence", kind, tuple(map(resized, items))
            case ("size", size):
                return "size", sizes.get(abs(size), abs(size)) * (-1 if size < 0 else 1)
            case ("array", dtype, shape, strides, slot):
                new = tuple(sizes.get(size, size) for size in shape)
                return "array", dtype, new, strides and _strides_like(new, shape, strides, dtype.itemsize), slot
        return node

    return template._replace(nodes=tuple(map(resized, template.nodes)))


def _strides_like(
    new: tuple[int, ...], shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int
) -> tuple[int, ...]:
    """Strides for a new shape with the same order, zeros and gaps, which decide a result's order and what is copied."""
    result, old_span, new_span = [0] * len(shape), itemsize, itemsize
    for axis in sorted(range(len(shape)), key=lambda axis: (abs(strides[axis]), -axis)):
        if shape[axis] == 1:
            result[axis] = new_span
        elif strides[axis]:
            result[axis] = new_span * (1 if strides[axis] == old_span else 2)
            old_span, new_span = abs(strides[axis]) * shape[axis], result[axis] * max(new[axis], 1)
    return tuple(result)


def probe(function: Function, template: Template, numbers: Sequence[Any], max_items: float = math.inf) -> Result:
    supply, arrays = iter(numbers), []

    def argument(node: Node) -> Any:
        match node:
            case ("array", dtype, shape, strides, slot):
                if math.prod(shape) > max_items:
                    raise MemoryError("the probe would be too large")
                arrays.append(_made_up(dtype, shape, strides and _strides_like(shape, shape, strides, dtype.itemsize)))
                arrays[-1].setflags(write=slot is not None)  # so that a write which the catalog misses is an error
                return arrays[-1]
            case ("scalar", dtype):
                return _made_up(dtype, (), None)[()]
            case ("number", kind):
                return kind(next(supply))
        return generator(*node[1:])

    args, kwargs = template.filled(argument)
    with warnings.catch_warnings(record=True, action="always") as caught, np.errstate(all="ignore"):
        result = numpy_calls.described(function.real(*args, **kwargs), arrays)
    # A plain RuntimeWarning is about the data, which is made up.
    return result._replace(warnings=tuple(w.message for w in caught if w.category is not RuntimeWarning))  # type: ignore[misc]


def _made_up(dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...] | None) -> Any:
    """Items that most functions accept: identity matrices, integers that are valid indices, and otherwise ones."""
    nbytes = max(map(math.prod, zip(shape, strides, strict=True))) + dtype.itemsize if strides else 0
    array = np.ndarray(shape, dtype, bytearray(nbytes), 0, strides) if strides else np.empty(shape, dtype)
    is_square = len(shape) > 1 and shape[-1] == shape[-2] > 1
    array[...] = np.eye(shape[-1]) if is_square else dtype.kind not in "iu"
    return array


def _arange(template: Template) -> Result | None:
    """Its size is a quotient. It is computed as NumPy computes it."""
    if any(node[0] not in ("fixed", "size") for node in template.nodes):
        return None
    args, kwargs = template.filled(lambda node: None)
    start, stop, step = (0, args[0], 1) if len(args) == 1 else (*args, 1)[:3]
    if kwargs.keys() - {"dtype"} or not all(type(x) in (int, float) and abs(x) < 2**53 for x in (start, stop, step)):
        return None
    dtype = np.arange(start * 0, stop * 0, step, *args[3:], **kwargs).dtype
    count = max(math.ceil((stop - start) / step), 0)
    return Result(("new", 0), (numpy_calls.Output(dtype, (count,), None, False),)) if dtype.kind in "if" else None
