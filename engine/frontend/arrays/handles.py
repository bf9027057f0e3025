"""What an array is: a *cell* that holds the current value, and a stand-in that says which of its bytes it sees.

A new array in C order is its own cell and sees all of it. It is *whole*, and its ops take the same path as a tensor's.
Any other array is a view. It holds no value, so that a write can reuse the buffer of the one that it replaces.
"""

import threading
import weakref
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from eagre.devices.protocol.numpy_calls import Layout, Order, order_of
from eagre.devices.protocol.specs import Spec
from eagre.engine.base.deadlines import FOREVER, Deadline
from eagre.engine.base.op import Op
from eagre.engine.core import pitfalls, reading
from eagre.engine.core.dispatch import apply
from eagre.engine.core.tensor import Tensor
from eagre.engine.core.tensor_base import DeviceArray
from eagre.engine.frontend.arrays import layouts
from eagre.engine.frontend.arrays.layouts import StandIn
from eagre.engine.ops import creation
from eagre.engine.runtime.value import Value

NO_VALUE: Any = SimpleNamespace(kind=None, id=None, runtime=SimpleNamespace(plans={}))  # matches no plan in dispatch
_new = object.__new__

classes = SimpleNamespace()  # `array` and `scalar`, set by the modules above that define them
writing = threading.RLock()  # from reading a cell to replacing its value, or two threads' writes could lose one


class HostOnly(Exception):
    """A call has an argument or a result that no device can hold, so NumPy must run it in the caller's process."""


def _seen(x: Spec, offset: Spec, *, layout: Layout) -> Spec:
    return Spec(*layout[:2])


VIEW = Op("view", _seen, scalars="immediate", universal=True)
COPY_VIEW = Op("copy_view", _seen, scalars="immediate", universal=True)


class Handle(DeviceArray):
    """An array or a scalar."""

    __slots__ = ("__dict__", "__weakref__", "_value")

    _value: Value  # unless it is a view
    _cell: Any = None  # of a view: a whole array or a tensor
    _base: Any = None  # of a view: what NumPy calls its base
    _stand_in: StandIn = None  # of a view, and of a whole array that is read-only
    _offset: int | None = None  # of a view, once it has been needed
    _copy_of: weakref.ref[Any] | None = None  # of a cell: the host array whose memory NumPy would have shared
    _is_scalar = False

    @property
    def _layout(self) -> StandIn:
        """It waits if the shape depends on data."""
        if self._stand_in is not None:
            return self._stand_in
        if None in (spec := self._value.kind.spec).shape:
            (spec,) = reading.resolve_specs([self._value])
        return layouts.dense(spec)

    @property
    def _spec(self) -> Spec:
        """What is known without waiting."""
        return self._value.kind.spec if self._cell is None else Spec(self._stand_in.dtype, self._stand_in.shape)

    def _tensor(self) -> Tensor:
        return tensor_of(self)


def cell_of(x: Handle) -> Any:
    return x if x._cell is None else x._cell


def current(cell: Any) -> Tensor:
    """A cell's value."""
    tensor = _new(Tensor)
    tensor._value = cell._value
    return tensor


def replace(cell: Any, new: Tensor) -> None:
    """Gives a cell its next value."""
    cell._value = new._value


def prepare_write(x: Handle, complaint: str = "assignment destination is read-only") -> Any:
    """The cell of an array that is about to be written."""
    if x._stand_in is not None and not x._stand_in.flags.writeable:
        raise ValueError(complaint)
    cell = cell_of(x)
    if (original := getattr(cell, "_copy_of", None)) is not None:
        cell._copy_of = None
        if original() is not None:
            pitfalls.warn(
                "this array is a copy, on a device, of a NumPy array that the write does not change. "
                "To say that a copy is meant, make it with np.array in place of np.asarray"
            )
    return cell


def geometry(x: Handle) -> tuple[Layout, int]:
    """Which bytes of its cell an array sees: the layout and the offset."""
    stand_in = x._layout
    if x._offset is None:
        x._offset = 0 if x._cell is None else layouts.offset_of(stand_in)
    return (stand_in.dtype, stand_in.shape, stand_in.strides), x._offset


def tensor_of(x: Handle, *, copy: bool = False) -> Tensor:
    """An array's present items. Unless it is a `copy`, in C order, the tensor keeps the cell's buffer from reuse."""
    if x._cell is None:
        return current(x)
    source, stand_in = current(x._cell), x._stand_in
    if source._value.kind.spec == (stand_in.dtype, stand_in.shape) and stand_in.flags.c_contiguous:
        return source
    layout, offset = geometry(x)
    return apply(COPY_VIEW if copy else VIEW, source, offset, layout=layout)


def array_of(tensor: Tensor, order: Order = None) -> Any:
    """A new array. With an `order`, the tensor has its axes in that order."""
    array = _new(classes.array)
    array._value = tensor._value
    if not array._value.kind.spec.ranked:
        reading.resolve_specs([array._value])
    if order is not None:
        array = view_of(array, array._layout.transpose(_inverse(order)))
        array._base = None
    return array


def scalar_of(tensor: Tensor) -> Any:
    scalar = _new(classes.scalar)
    scalar._value = tensor._value
    return scalar


def view_of(x: Handle, stand_in: StandIn) -> Any:
    """The array for a view of the stand-in of `x`."""
    view = _new(classes.array)
    view._value, view._stand_in = NO_VALUE, stand_in
    view._cell = x if x._cell is None else x._cell
    view._base = x if x._base is None else x._base
    return view


def restrided(x: Handle, layout: Layout, distance: int, *, writeable: bool = True) -> Any:
    """A view of the cell of `x`, whose first item is some bytes from that of `x`."""
    dtype, shape, strides = layout
    low, high = (geometry(x)[1] + distance + end for end in layouts.extent(shape, strides, dtype.itemsize))
    if 0 not in shape and (low < 0 or high > cell_of(x)._spec.nbytes):
        raise ValueError(f"a view of shape {shape} with strides {strides} reaches outside the memory of its array")
    return view_of(x, layouts.beside(x._layout, *layout, distance, writeable=writeable and x._layout.flags.writeable))


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def uploaded(data: Any) -> Any:
    """A new array with the items and the order of a NumPy array."""
    order = order_of(data)
    return array_of(creation.asarray(data if order is None else data.transpose(order)), order)


def read_all(arrays: Sequence[Handle], deadline: Deadline = FOREVER) -> list[Any]:
    """Their items as read-only NumPy arrays, each in its own order, in one round trip for each device."""
    orders = [None if x._cell is None else order_of(x._stand_in) for x in arrays]
    tensors = [
        tensor_of(x if order is None else view_of(x, x._stand_in.transpose(order)), copy=True)
        for x, order in zip(arrays, orders, strict=True)
    ]
    fetched = [np.asarray(data, order="C").view() for data in reading.fetch([t._value for t in tensors], deadline)]
    for data in fetched:
        data.setflags(write=False)
    return [
        data if order is None else data.transpose(_inverse(order)) for data, order in zip(fetched, orders, strict=True)
    ]


def read(x: Handle) -> Any:
    """For the conversions that do not look like reads, and so warn if they cut a gradient."""
    pitfalls.warn_if_differentiated(cell_of(x)._value)
    return read_all([x])[0]
