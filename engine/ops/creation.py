"""Tensors from the caller's data, and from object references."""

from collections.abc import Sequence
from typing import Any

from eagre.devices.protocol import host_data, variants
from eagre.devices.protocol.casts import check_fits
from eagre.devices.protocol.dtypes import WEAK_TYPES, DType, as_dtype, dtype_name, promote
from eagre.devices.protocol.instructions import INLINE_BYTES, RECEIVE
from eagre.devices.protocol.specs import Spec
from eagre.engine.base.op import Op
from eagre.engine.core.dispatch import apply
from eagre.engine.core.eager import Stored
from eagre.engine.core.tensor import Tensor, TensorLike
from eagre.engine.ops import arguments, joining, numerics
from eagre.engine.ops.arguments import Device
from eagre.engine.runtime.context import context

# How many of WEAK_TYPES each kind of dtype holds; "V" is bfloat16.
_WEAK_TYPES_BY_KIND = {"b": 1, "i": 2, "u": 2, "f": 3, "V": 3, "c": 4}


def _declared(data: Spec, *, dtype: DType | None, shape: Any, **attrs: Any) -> Spec:
    return Spec(dtype, shape)


CONSTANT = Op("constant", _declared, any_rank=True, host_data=True)
STORED = Op(RECEIVE, _declared, any_rank=True, host_data=True)


def asarray(obj: TensorLike, /, *, dtype: Any = None, device: Device = None, copy: bool | None = None) -> Tensor:
    """A tensor with this data, which is copied now: changing it later changes nothing.

    Python floats become `float32` and ints `int32` (`int64` if they must); NumPy data keeps its dtype.
    """
    dtype = arguments.optional_dtype(dtype, obj)
    if isinstance(obj, Tensor):
        return _converted(obj, dtype, device, copy)
    if dtype is not None and dtype.kind == "O":
        return _upload(variants.as_variant_array(obj), device)
    if copy is False:
        raise ValueError("copy=False is impossible: host data must be copied to reach a device")
    if isinstance(obj, list | tuple) and any(issubclass(found, Tensor) for found in host_data.leaf_types(obj)):
        first = _first_tensor(obj)
        with first._value.context.as_default():
            return _converted(_stacked(obj, dtype, first._spec.dtype), None, device, None)
    return _upload(host_data.as_host_array(obj, dtype, arguments.precision()), device)


def constant(value: TensorLike, dtype: Any = None) -> Tensor:
    """`asarray`, under the name that eager runtimes give it."""
    return asarray(value, dtype=dtype)


def from_dlpack(x: Any, /, *, device: Device = None, copy: bool | None = None) -> Tensor:
    """A tensor with the data of another library's array, which is copied now."""
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"a {type(x).__name__} has no __dlpack__ method; use eg.asarray")
    return asarray(x, device=device, copy=copy)


def _stacked(item: Any, dtype: DType | None, beside: DType | None) -> Tensor:
    """Nested lists with tensors among their items. Python numbers follow the dtype that they stand `beside`."""
    if isinstance(item, list | tuple) and _first_tensor(item) is not None:
        return joining.stack([_stacked(part, dtype, beside) for part in item])
    return _following(item, beside) if dtype is None else asarray(item, dtype=dtype)


def _first_tensor(items: Sequence[Any]) -> Any:
    found = (_first_tensor(item) if isinstance(item, list | tuple) else item for item in items)
    return next((item for item in found if isinstance(item, Tensor)), None)


def _converted(x: Tensor, dtype: DType | None, device: Device, copy: bool | None) -> Tensor:
    value = x._used_value()  # first, as it makes an updated view a plain tensor again
    result = x if type(x) is Tensor and not copy else Tensor._around(value)
    if dtype is not None:
        result = numerics.astype(result, dtype, copy=False)
    if device is not None and not (device == result.device and result._value.kind.user_placed):
        result = result.to_device(device)
    if copy is False and (result.device != x.device or result.dtype != x.dtype):
        raise ValueError("copy=False is impossible: the dtype or the device must change")
    return x if copy is False else result


def _upload(array: Any, device: Device) -> Tensor:
    spec = {"dtype": array.dtype, "shape": array.shape, "device": device}
    if array.nbytes <= INLINE_BYTES and not array.dtype.hasobject:
        return apply(CONSTANT, array.tobytes(), **spec)
    runtime, data = context()._runtime, variants.to_wire(array)
    ref = runtime.sender.run(lambda: runtime.cluster.put(data))  # the snapshot, and the only copy made
    return apply(STORED, Stored(ref, array.nbytes), origin="constant", **spec)


def from_object_ref(ref: Any, shape: Sequence[int | None] | None = None, dtype: Any = None) -> Tensor:
    """A tensor of the NumPy array behind a `ray.ObjectRef`, without waiting. The scope says where it lands.

    A shape and dtype that are given can be used at once, and are checked when the array arrives.
    """
    from eagre.actors.cluster import is_object_ref  # whoever has a reference has imported Ray

    if not is_object_ref(ref):
        raise TypeError(f"from_object_ref takes a ray.ObjectRef, not a {type(ref).__name__}")
    spec = arguments.declared_spec(shape, dtype, arguments.precision())
    return apply(STORED, Stored(ref, 0), origin="from_object_ref", dtype=spec.dtype, shape=spec.shape)


def assignable(value: TensorLike, dtype: DType | None) -> Tensor:
    """A value to assign into a tensor of this dtype. Host data that does not fit it is refused now."""
    if isinstance(value, Tensor):
        return value
    leaves = host_data.leaf_types(value)
    if dtype is None or _suits(leaves, dtype) or any(issubclass(found, Tensor) for found in leaves):
        return _following(value, dtype)
    array = host_data.as_host_array(value, None, 64)  # floats on their way into integers keep their digits
    check_fits(array, dtype)
    return _upload(array, None)


def _following(value: TensorLike, dtype: DType | None) -> Tensor:
    """Python numbers that suit the dtype take it, and so lose no digits."""
    if isinstance(value, Tensor):
        return value
    return asarray(value, dtype=dtype if dtype is not None and _suits(host_data.leaf_types(value), dtype) else None)


def _suits(leaves: set[type], dtype: DType) -> bool:
    return leaves <= set(WEAK_TYPES[: _WEAK_TYPES_BY_KIND.get(dtype.kind, 0)])


def fitted(value: TensorLike, dtype: DType) -> Tensor:
    """`asarray` in a dtype that the caller did not ask for, so that the values must fit."""
    if dtype.kind not in "iufV":
        return asarray(value, dtype=dtype)
    if isinstance(value, list | tuple) and _first_tensor(value) is not None:
        return joining.stack([fitted(part, dtype) for part in value])
    if isinstance(value, Tensor):
        return numerics.checked_cast(value, dtype)
    return _upload(host_data.as_fitting_array(value, dtype), None)


def convert_to_matching(
    values: Sequence[TensorLike], allowed_dtypes: Sequence[Any], default: Any
) -> tuple[DType, list[Tensor]]:
    """The values as tensors of one dtype: their natural one if it is allowed, else `default`."""
    precision = arguments.precision(*values)
    natural = tuple(value.dtype for value in values if isinstance(value, Tensor)) or tuple(
        host_data.as_host_array(value, None, precision).dtype for value in values
    )
    allowed = {dtype_name(as_dtype(dtype, precision)) for dtype in allowed_dtypes}
    dtype = promote(natural) if natural else None
    if dtype is None or (allowed and dtype_name(dtype) not in allowed):
        dtype = as_dtype(default, precision)
    return dtype, [fitted(value, dtype) for value in values]
