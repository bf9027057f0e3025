"""Assignment. A write is one op from a cell's old value to a new one. It runs in place, since the old one dies."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from eagre.devices.protocol.specs import Shape, Spec
from eagre.engine.base.op import Op
from eagre.engine.core import pitfalls
from eagre.engine.core.dispatch import apply
from eagre.engine.core.tensor import Tensor
from eagre.engine.frontend.arrays import handles
from eagre.engine.frontend.arrays.handles import Handle, current, geometry
from eagre.engine.ops import indexing
from eagre.engine.runtime.scope import current_scope

_ALL = (...,)

WRITE = Op("write", lambda x, *others, **attrs: x, scalars="immediate", data=2, universal=True)


def assign(target: Handle, value: Any, pattern: tuple[Any, ...] = _ALL, indices: Sequence[Any] = ()) -> None:
    """`target[key] = value`, where the key is a pattern and its operands, and the value is an array or host data."""
    cell = handles.prepare_write(target)
    layout, offset = geometry(target)
    value_layout, value_offset = None, 0
    if not isinstance(value, Handle):
        value = _converted(value, layout[0])
    if isinstance(value, Handle) or indices:
        given = value._spec.shape if isinstance(value, Handle) else ()
        _check_shapes(layout[1], given, pattern, *[getattr(index, "_spec", Spec(int, ())) for index in indices])
    if isinstance(value, Handle):
        spec = value._spec
        if spec.dtype.kind == "c" and layout[0].kind in "iuf":
            pitfalls.warn("Casting complex values to real discards the imaginary part", np.exceptions.ComplexWarning)
        source = handles.cell_of(value)
        if not indices and spec.complete and geometry(value) == (layout, offset):
            if source is cell:  # as at the end of `a[s] += b`
                return
            if source._spec == cell._spec and _covers(target, cell):
                handles.replace(cell, current(source))
                return
        if value._cell is not None and current_scope.get().interpreter is None:  # a tensor would pin the buffer
            value_layout, value_offset = geometry(value)
        value = handles.tensor_of(value) if value_layout is None else current(source)
    with handles.writing:
        attrs = {"layout": layout, "value_layout": value_layout, "pattern": pattern}
        handles.replace(cell, apply(WRITE, current(cell), value, offset, value_offset, *indices, **attrs))


def _covers(array: Handle, cell: Any) -> bool:
    layout = array._layout
    return layout.nbytes == cell._spec.nbytes and (layout.flags.c_contiguous or layout.flags.f_contiguous)


def _converted(value: Any, dtype: Any) -> Any:
    """A Python number or an array. NumPy casts it, and so raises or warns as it would in the assignment."""
    if isinstance(value, Tensor):
        return handles.array_of(value)
    if isinstance(value, float | int | complex | np.generic):
        item = np.empty((), dtype)
        item[()] = value
        return item.item()
    data = np.asarray(value, dtype)
    return handles.uploaded(data) if data.ndim else data.item()


@lru_cache(maxsize=4096)
def _check_shapes(shape: Shape, given: Shape, pattern: tuple[Any, ...], *indices: Spec) -> None:
    wanted = indexing.indexed_shape(shape, pattern, indices)
    padded = (1,) * (len(given) - len(wanted)) + wanted
    if not all(a in (1, None) or b in (a, None) for a, b in zip(given[::-1], padded[::-1], strict=False)):
        shown = [str(each).replace(" ", "") for each in (given, wanted)]
        if indices:
            raise ValueError(
                "shape mismatch: value array of shape {} could not be broadcast to indexing result of shape {}".format(
                    *shown
                )
            )
        if not wanted:
            raise ValueError("setting an array element with a sequence.")
        raise ValueError("could not broadcast input array from shape {} into shape {}".format(*shown))
