"""Tensors that are made on the device from a few numbers."""

import math
from typing import Any

from eagre.devices.protocol import host_data
from eagre.devices.protocol.dtypes import WEAK_TYPES, DType, as_dtype
from eagre.devices.protocol.specs import Shape, Spec
from eagre.engine.base.op import Op
from eagre.engine.base.rules import check_broadcasts_to, check_sizes, require_rank
from eagre.engine.core.dispatch import apply
from eagre.engine.core.planning import as_builtin
from eagre.engine.core.tensor import Tensor, TensorLike
from eagre.engine.ops import arguments, creation, manipulation
from eagre.engine.ops.arguments import Device, ShapeLike


def _full(value: Spec, *, shape: Shape, dtype: DType | None) -> Spec:
    check_broadcasts_to(value.shape, check_sizes(shape))
    return Spec(value.dtype if dtype is None else dtype, shape)


FULL = Op("full", _full, scalars="immediate")


def full(shape: ShapeLike, fill_value: TensorLike, *, dtype: Any = None, device: Device = None) -> Tensor:
    """A tensor with one value everywhere. Shape and value may be tensors."""
    precision, dtype = (arguments.precision(shape, fill_value), arguments.optional_dtype(dtype, shape, fill_value))
    if dtype is None and type(fill_value) in WEAK_TYPES:
        dtype = host_data.as_host_array(fill_value, None, precision).dtype
    return apply(FULL, fill_value, shape=arguments.shape(shape), dtype=dtype, device=device)


def fill(shape: ShapeLike, value: TensorLike) -> Tensor:
    """`full`, under the name that eager runtimes give it."""
    return full(shape, value)


def _zero(dtype: DType | None) -> int | str:
    return "" if dtype is not None and dtype.kind == "T" else 0


def zeros(shape: ShapeLike, *, dtype: Any = None, device: Device = None) -> Tensor:
    """A tensor of zeros, or of empty strings."""
    dtype = as_dtype(float if dtype is None else dtype, arguments.precision(shape))
    return full(shape, _zero(dtype), dtype=dtype, device=device)


def ones(shape: ShapeLike, *, dtype: Any = None, device: Device = None) -> Tensor:
    """A tensor of ones."""
    return full(shape, 1, dtype=float if dtype is None else dtype, device=device)


def empty(shape: ShapeLike, *, dtype: Any = None, device: Device = None) -> Tensor:
    """A tensor to be assigned into. It holds zeros, so that every run gives the same bits."""
    return zeros(shape, dtype=dtype, device=device)


def _full_like(like: Spec, value: Spec, *, dtype: DType | None) -> Spec:
    return _full(value, shape=like.shape, dtype=like.dtype if dtype is None else dtype)


FULL_LIKE = Op("full_like", _full_like, scalars="weak", data=1)


def full_like(x: TensorLike, /, fill_value: TensorLike, *, dtype: Any = None, device: Device = None) -> Tensor:
    """A tensor with one value everywhere, and with the shape and by default the dtype of `x`."""
    x, dtype = creation.asarray(x), arguments.optional_dtype(dtype, x)
    if dtype is None and type(fill_value) not in WEAK_TYPES:
        with x._value.context.as_default():
            fill_value = creation.assignable(fill_value, x._spec.dtype)
    if device is not None and x._spec.complete:  # nothing of `x` need travel
        with x._value.context.as_default():
            if dtype is None and isinstance(fill_value, Tensor):
                fill_value = creation.fitted(fill_value, x.dtype)
            return full(x.shape, fill_value, dtype=x.dtype if dtype is None else dtype, device=device)
    return apply(FULL_LIKE, x, fill_value, dtype=dtype, device=device)


def zeros_like(x: TensorLike, /, *, dtype: Any = None, device: Device = None) -> Tensor:
    """Zeros, or empty strings, with the shape and by default the dtype of `x`."""
    x, dtype = creation.asarray(x), arguments.optional_dtype(dtype, x)
    return full_like(x, _zero(x._spec.dtype if dtype is None else dtype), dtype=dtype, device=device)


def ones_like(x: TensorLike, /, *, dtype: Any = None, device: Device = None) -> Tensor:
    """Ones with the shape and by default the dtype of `x`."""
    return full_like(x, 1, dtype=dtype, device=device)


def empty_like(x: TensorLike, /, *, dtype: Any = None, device: Device = None) -> Tensor:
    """`empty` with the shape and by default the dtype of `x`."""
    return zeros_like(x, dtype=dtype, device=device)


def _python_number(number: Any) -> Any:
    number = number.item() if hasattr(number, "item") else as_builtin(number)
    if type(number) not in WEAK_TYPES:
        raise TypeError(f"a range is made of numbers, not of {number!r}")
    return number


ARANGE = Op("arange", lambda start, step, *, count, dtype: Spec(dtype, (count,)), scalars="immediate")


def arange(
    start: float, /, stop: float | None = None, step: float = 1, *, dtype: Any = None, device: Device = None
) -> Tensor:
    """Numbers from `start` up to but not including `stop`, `step` apart."""
    start, stop, step = map(_python_number, (0, start, step) if stop is None else (start, stop, step))
    if step == 0:
        raise ValueError("arange: step must not be zero")
    exact = isinstance(start + stop + step, int)
    count = max(0, -((start - stop) // step) if exact else math.ceil((stop - start) / step))
    ends = [start, start + step * max(0, count - 1)] if exact else [float(start)]
    # Converting the ends chooses the dtype, or finds that they do not fit the one given.
    dtype = host_data.as_host_array(
        ends[:count] or [0 * ends[0]], arguments.optional_dtype(dtype), arguments.precision()
    ).dtype
    return apply(ARANGE, start, step, count=count, dtype=dtype, device=device)


def _linspace(start: Spec, stop: Spec, *, num: int, endpoint: bool, dtype: DType) -> Spec:
    return Spec(dtype, check_sizes((num,)))


LINSPACE = Op("linspace", _linspace, scalars="immediate")


def linspace(
    start: complex, stop: complex, /, num: int, *, dtype: Any = None, device: Device = None, endpoint: bool = True
) -> Tensor:
    """`num` evenly spaced numbers from `start` to `stop`."""
    start, stop = _python_number(start), _python_number(stop)
    precision = arguments.precision()
    dtype = as_dtype(type(start + stop + 0.0) if dtype is None else dtype, precision)
    num = arguments.integer(num, "num")
    return apply(LINSPACE, start * 1.0, stop * 1.0, num=num, endpoint=bool(endpoint), dtype=dtype, device=device)


EYE = Op("eye", lambda *, shape, k, dtype: Spec(dtype, check_sizes(shape)))


def eye(n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: Any = None, device: Device = None) -> Tensor:
    """A matrix with ones on diagonal `k`, and zeros elsewhere."""
    shape = arguments.static_shape((n_rows, n_rows if n_cols is None else n_cols))
    dtype = as_dtype(float if dtype is None else dtype, arguments.precision())
    return apply(EYE, shape=shape, k=arguments.integer(k, "k"), dtype=dtype, device=device)


def _triangle(x: Spec, *, k: int) -> Spec:
    require_rank(x, 2)
    return x


TRIL = Op("tril", _triangle)
TRIU = Op("triu", _triangle)


def tril(x: TensorLike, /, *, k: int = 0) -> Tensor:
    """Each matrix with zeros above diagonal `k`."""
    return apply(TRIL, x, k=arguments.integer(k, "k"))


def triu(x: TensorLike, /, *, k: int = 0) -> Tensor:
    """Each matrix with zeros below diagonal `k`."""
    return apply(TRIU, x, k=arguments.integer(k, "k"))


def meshgrid(*arrays: TensorLike, indexing: str = "xy") -> tuple[Tensor, ...]:
    """For vectors of coordinates, one tensor each with its coordinate at every point of the grid."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing must be 'xy' or 'ij', not {indexing!r}")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    lines = [
        manipulation.reshape(array, [-1 if other == axis else 1 for other in range(len(arrays))])
        for array, axis in zip(arrays, axes, strict=True)
    ]
    return manipulation.broadcast_arrays(*lines)
