"""Large new arrays. Each device makes or draws its own piece."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from eagre.devices.protocol.shardings import Sharding, pieces
from eagre.devices.protocol.specs import Spec
from eagre.engine.frontend.arrays import calls, handles
from eagre.engine.frontend.arrays.calls import GeneratorState
from eagre.engine.frontend.sharding import cutting
from eagre.engine.frontend.sharding.cutting import Array, extent_of, is_array, is_spread, xp
from eagre.engine.frontend.sharding.operations import Operation, is_large, rule
from eagre.engine.ops import filling, manipulation
from eagre.engine.runtime import scope

# Drawing some numbers and then some more gives what one draw of them all does.
_STREAMED = """beta binomial chisquare exponential f gamma geometric gumbel hypergeometric integers laplace logistic
    lognormal logseries negative_binomial noncentral_chisquare noncentral_f normal pareto poisson power rand randint
    randn random random_sample rayleigh standard_cauchy standard_exponential standard_gamma standard_normal standard_t
    triangular uniform vonmises wald weibull zipf"""


def _filled(operation: Operation, value: Any) -> Any:
    (output,) = operation.outputs
    is_number = type(value) in (bool, int, float) and value in (0, 1) and math.copysign(1, value) > 0
    cell = cutting.full(output.spec, cutting.chosen(output.spec), int(value) if is_number else 0)
    result = handles.array_of(cell._whole(), output.order)
    del cell  # so that a write need not copy it
    if not is_number:
        result[...] = value if is_array(value) else np.full(np.shape(value), value, output.dtype)
    return result


@rule(numpy="zeros ones zeros_like ones_like")
def _constant(operation: Operation, /, *args: Any, **kwargs: Any) -> Any:
    is_wanted = operation.outputs and is_large(operation.spec)
    return _filled(operation, int("ones" in operation.name)) if is_wanted else NotImplemented


@rule(numpy="full full_like")
def _full(operation: Operation, like: Any, /, fill_value: Any, *args: Any, **kwargs: Any) -> Any:
    return _filled(operation, fill_value) if operation.outputs and is_large(operation.spec) else NotImplemented


@rule("full")
def _full_tensor(operation: Operation, value: Any, **attrs: Any) -> Any:
    """The tensors' `full` and `arange` are made in pieces only where a gradient asks for that."""
    if operation.wanted is None or is_array(value):
        return NotImplemented
    return cutting.full(operation.spec, operation.wanted, value)


@rule("arange")
def _arange_tensor(operation: Operation, start: Any, step: Any, *, count: int, dtype: Any) -> Any:
    if operation.wanted is None or (start, step) != (0, 1):
        return NotImplemented
    return _counted(count, dtype, operation.wanted)


def _counted(size: int, dtype: Any = np.intp, sharding: Sharding | None = None) -> Array:
    """`arange(size)`."""
    parts, dtype = [], np.dtype(dtype)
    for device, (low, high) in pieces(sharding or cutting.chosen(Spec(dtype, (size,)))).items():
        parts.append(handles.array_of(filling.arange(low, high, dtype=np.int64, device=device).astype(dtype)))
    return cutting.joined(parts, 0)


@rule(numpy="arange")
def _arange(operation: Operation, /, *args: Any, dtype: Any = None) -> Any:
    """As in NumPy, the step is the difference of the first two items."""
    start, _, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    if not operation.outputs:
        return NotImplemented
    spec = operation.spec
    if spec.dtype.itemsize < 4 or spec.shape[0] < 2:
        return NotImplemented
    first, second = np.array([start, start + step]).astype(spec.dtype)
    result = _counted(spec.shape[0], spec.dtype)
    if (first, second) != (0, 1):
        result = first + result * (second - first)
        result[:2] = np.array([first, second])
    return result


@rule(numpy="linspace")
def _linspace(
    operation: Operation, start: Any, stop: Any, num: int = 50, endpoint: bool = True, *, dtype: Any = None
) -> Any:
    if not {type(start), type(stop)} <= {int, float, np.float64} or num < 2 or not operation.outputs:
        return NotImplemented
    if not (step := (float(stop) - float(start)) / (num - endpoint)):
        return NotImplemented
    result = _counted(num, float) * step + float(start)
    if endpoint:
        result[-1] = stop
    return xp.floor(result) if operation.spec.dtype.kind in "iu" else result


def _diagonals(spec: Spec, like: Any = None) -> tuple[Array, Array]:
    """The numbers of a matrix's rows and of its columns, to be broadcast against each other."""
    rows, columns = xp.arange(spec.shape[-2]), xp.arange(spec.shape[-1])
    extent = extent_of(like) if is_spread(like) else cutting.chosen(spec)
    if (axis := extent.axis - spec.ndim) >= -2:
        sharding = replace(extent, axis=0)
        rows, columns = (
            (cutting.copied(rows, sharding), columns) if axis == -2 else (rows, cutting.copied(columns, sharding))
        )
    return rows[:, None], columns


@rule(numpy="eye identity tri")
def _eye(operation: Operation, N: int, /, M: Any = None, k: int = 0, *args: Any, **kwargs: Any) -> Any:
    if not operation.outputs:
        return NotImplemented
    rows, columns = _diagonals(operation.spec)
    return rows >= columns - k if operation.name == "tri" else rows == columns - k


@rule("tril triu", numpy="tril triu")
def _triangle(operation: Operation, m: Any, k: int = 0) -> Any:
    if not is_spread(m) or m.ndim < 2 or m.dtype.kind == "V":
        return NotImplemented
    rows, columns = _diagonals(m._spec, m)
    k = max(-m.shape[-2], min(k, m.shape[-1]))
    return xp.where(rows >= columns - k if operation.name == "tril" else rows <= columns - k, m, m.dtype.type(0))


@rule(numpy="diag")
def _diagonal_matrix(operation: Operation, v: Any, k: int = 0) -> Any:
    if not is_array(v) or v.ndim != 1 or not operation.outputs:
        return NotImplemented
    result = cutting.full(operation.spec, operation.sharding_for(operation.spec))
    xp.fill_diagonal(result[max(-k, 0) :, max(k, 0) :], v)
    return result


@rule(numpy="meshgrid")
def _meshgrid(operation: Operation, *xi: Any, indexing: str = "xy") -> Any:
    if not operation.outputs or not all(is_array(x) and x.ndim == 1 for x in xi):
        return NotImplemented
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    lines = [
        x[(None,) * axis + (slice(None),) + (None,) * (len(xi) - 1 - axis)] for x, axis in zip(xi, axes, strict=True)
    ]
    sharding = operation.sharding_for(operation.spec)
    return [cutting.copied(xp.broadcast_to(x, operation.spec.shape), sharding) for x in lines]


@rule(numpy="indices")
def _indices(operation: Operation, dimensions: Any, dtype: Any = int) -> Any:
    if not operation.outputs:
        return NotImplemented
    grid = cutting.chosen(Spec(operation.spec.dtype, tuple(dimensions)))
    result = cutting.full(operation.spec, replace(grid, axis=grid.axis + 1))
    for axis, size in enumerate(dimensions):
        result[axis] = xp.arange(size, dtype=dtype)[(..., *[None] * (len(dimensions) - 1 - axis))]
    return result


@rule(numpy="mgrid.__getitem__")
def _grid(operation: Operation, key: Any, /) -> Any:
    if type(key) is not tuple or not operation.outputs or operation.arrays:
        return NotImplemented
    result = xp.indices(operation.spec.shape[1:], operation.spec.dtype)
    for axis, part in enumerate(key):
        start, step = part.start or 0, 1 if part.step is None else part.step
        if isinstance(step, complex):  # the number of points, with both ends
            step = (part.stop - start) / float(max(int(abs(step)) - 1, 1))
        if (start, step) != (0, 1):
            result[axis] = result[axis] * step + start
    return result


@rule(numpy=" ".join(f"random.{kind}.{name}" for kind in ("Generator", "RandomState") for name in _STREAMED.split()))
def _drawn(operation: Operation, state: GeneratorState, /, *args: Any, **kwargs: Any) -> Any:
    """The generator's state passes from piece to piece, so the numbers are NumPy's."""
    if not operation.outputs or operation.arrays or operation.attrs["call"].written > 1:
        return NotImplemented
    function = calls.function_of(operation.attrs["call"])
    named = {} if "args" in function.parameters else dict(zip(function.parameters[1:], args, strict=False)) | kwargs
    named.pop("size", None)
    spec = operation.spec
    # Narrow integers share words of the stream, and a list of parameters belongs to certain items.
    if spec.dtype.itemsize < 4 or {list, tuple} & {*map(type, named.values())}:
        return NotImplemented
    sharding, parts = cutting.chosen(spec), []
    others = math.prod(spec.shape) // spec.shape[sharding.axis]
    for device, (low, high) in pieces(sharding).items():
        shape = ((high - low) * others,) if sharding.axis else (high - low, *spec.shape[1:])
        state._value = manipulation.copy_to(handles.current(state), device)._value
        with scope.device(device):
            given = (shape, {}) if "args" in function.parameters else ((), named | {"size": shape})
            parts.append(calls.on_device(function, (state, *given[0]), given[1], []))
    return cutting.cut_as(cutting.joined(parts, 0).reshape(spec.shape), sharding)
