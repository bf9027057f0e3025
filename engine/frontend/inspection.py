"""The Array API's inspection namespace, which describes the current context."""

from typing import Any

from eagre.devices.protocol.dtypes import HALF, NUMBER, DType, as_dtype, int64
from eagre.devices.protocol.specs import MAX_RANK
from eagre.engine.ops import arguments, data_types, filling
from eagre.engine.ops.arguments import Device
from eagre.engine.runtime.context import context


class Info:
    """What eagre supports. Every device has the same dtypes."""

    def capabilities(self) -> dict[str, Any]:
        """The optional parts of the standard."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> str:
        """The device on which a new tensor would be placed here, given the scope."""
        return filling.zeros(0).device

    def default_dtypes(self, *, device: Device = None) -> dict[str, DType]:
        """The dtypes of Python's numbers, which follow `default_precision`, and of indices."""
        classes = {"real floating": float, "complex floating": complex, "integral": int}
        return {kind: as_dtype(weak, arguments.precision()) for kind, weak in classes.items()} | {"indexing": int64}

    def devices(self) -> tuple[str, ...]:
        """The full names of the devices."""
        return tuple(record.name for record in context().list_logical_devices())

    def dtypes(self, *, device: Device = None, kind: str | tuple[str, ...] | None = None) -> dict[str, DType]:
        """The standard's dtypes by name: all, or those of a kind as in `isdtype`."""
        standard = {name: as_dtype(name) for name in sorted(NUMBER - HALF)}
        return {name: dtype for name, dtype in standard.items() if kind is None or data_types.isdtype(dtype, kind)}


def __array_namespace_info__() -> Info:
    """The Array API's inspection namespace."""
    return Info()
