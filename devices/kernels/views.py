"""The kernels that see a value through a view, or write into one.

A view is a layout, which is part of the step, and an offset, which is an operand. Both count the bytes of the value in
C order.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from eagre.devices.kernels import gpu
from eagre.devices.kernels.indexing import key_of
from eagre.devices.kernels.registry import Array, Kernel, Module
from eagre.devices.protocol.dtypes import DTypeOrWeak, type_of
from eagre.devices.protocol.numpy_calls import Layout


def seen(xp: Module, x: Array, layout: Layout, offset: int) -> Array:
    dtype, shape, strides = layout
    if 0 in shape:
        return xp.empty(shape, dtype)
    x = xp.asarray(x, order="C")
    return (
        xp.ndarray(shape, dtype, x, offset, strides) if xp is np else xp.ndarray(shape, dtype, x.data + offset, strides)
    )


def view(xp: Module, x: Array, offset: int, *, layout: Layout) -> Array:
    items = seen(xp, x, layout, offset)
    return items if xp is np else items.copy()  # CuPy's has no `base`, by which the store knows what shares memory


def copy_view(xp: Module, x: Array, offset: int, *, layout: Layout, out: Array = None) -> Array:
    return writable(xp, seen(xp, x, layout, offset), out)


def writable(xp: Module, x: Array, out: Array) -> Array:
    if out is None:
        return x.copy()
    if out is not x:
        xp.copyto(out, x)
    return out


def write(
    xp: Module,
    x: Array,
    value: Any,
    offset: int,
    value_offset: int,
    *indices: Any,
    layout: Layout,
    value_layout: Layout | None,
    pattern: tuple[Any, ...],
    out: Array = None,
) -> Array:
    out = writable(xp, x, out)
    if value_layout is not None:
        value = seen(xp, value, value_layout, value_offset)
    if type(value) is xp.ndarray:
        if xp.may_share_memory(value, out):  # or the result would depend on whether `x` was donated
            value = value.copy()
        if value.dtype.kind == "c" and layout[0].kind in "iuf":  # the caller has been warned
            value = value.real
        if xp is np and not value.ndim:  # as a scalar it is refused if it does not fit
            value = value[()]
    target = seen(xp, out, layout, offset)
    target[checked_key(target, pattern, [index.copy() if index is out else index for index in indices])] = value
    return out


def checked_key(x: Array, pattern: tuple[Any, ...], indices: Any) -> tuple[Any, ...]:
    return key_of(pattern, indices if type(x) is np.ndarray else gpu.checked_indices(x, pattern, indices))


@cache
def on_views(kernel: Kernel) -> Kernel:
    """A ufunc's kernel, for an op with the attribute `layouts`, which has a layout or `None` for each operand.

    As many offsets follow the operands.
    """

    def bind(xp: Module, types: tuple[DTypeOrWeak, ...], *, layouts: Any, **attrs: Any) -> Callable[..., Any]:
        assert kernel.bind is not None
        own = tuple(layout[0] if layout else dtype for layout, dtype in zip(layouts, types, strict=False))
        call = kernel.bind(xp, own, **attrs)
        return partial(_on_views, xp, partial(call, order="C") if xp is np else call, layouts)

    def run(xp: Module, *operands: Any, out: Array = None, **attrs: Any) -> Array:
        return bind(xp, tuple(map(type_of, operands)), **attrs)(*operands, out=out)

    return Kernel(run, kernel.dtypes, writes_out=True, bind=bind)


def _on_views(xp: Module, call: Callable[..., Any], layouts: Any, *operands: Any, out: Array = None) -> Array:
    views = zip(operands, layouts, operands[len(layouts) :], strict=False)
    return call(*[seen(xp, x, layout, offset) if layout else x for x, layout, offset in views], out=out)


KERNELS = {
    "view": Kernel(view, may_view=True, never_copies=True),
    "copy_view": Kernel(copy_view, writes_out=True),
    "write": Kernel(write, writes_out=True, overwrites=1),
}
