"""Brings arrays into and out of a device's memory, and counts what moves."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from eagre.devices.memory.allocator import map_pages
from eagre.devices.protocol import variants
from eagre.devices.protocol.names import parse_name

if TYPE_CHECKING:  # a client imports this module too, and must start quickly
    from eagre.devices.backends.hardware import Hardware

HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE = DIRECTIONS = ("host_to_device", "device_to_host", "device_to_device")


def direction_between(source: str, target: str) -> str:
    source_is_gpu, target_is_gpu = (parse_name(name).type == "GPU" for name in (source, target))
    if source_is_gpu == target_is_gpu:
        return DEVICE_TO_DEVICE
    return HOST_TO_DEVICE if target_is_gpu else DEVICE_TO_HOST


class Transfers:
    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self.totals = {direction: {"count": 0, "bytes": 0} for direction in DIRECTIONS}
        self.listener: Callable[[str, int], None] | None = None

    def uncounted(self) -> Transfers:
        """For copies that the program did not ask for."""
        return Transfers(self._hardware)

    def count(self, direction: str, nbytes: int) -> None:
        total = self.totals[direction]
        total["count"] += 1
        total["bytes"] += nbytes
        if self.listener is not None:
            self.listener(direction, nbytes)

    def inward(self, data: Any, direction: str, *, on_host: bool = False) -> Any:
        """A value from the form in which it travelled, or from whatever a user's task returned."""
        if isinstance(data, variants.Encoded):
            array = variants.from_wire(data)
        else:
            array = data = variants.as_array(data)
        if self._hardware.has_own_memory and not on_host and array.dtype.kind != "T":
            if array.dtype.kind == "O":
                array = variants.copied(array, direction, self._variant_part_to_device)
            else:
                self._hardware.memory.require(array.nbytes)
                array = self._hardware.to_device(array)
        else:
            map_pages(array)
        self.count(direction, data.nbytes)
        return array

    def outward(self, array: Any, direction: str, *, on_host: bool = False) -> Any:
        """A value in the form in which it travels."""
        to_host = self._hardware.to_host
        if on_host or not self._hardware.has_own_memory:
            data = variants.to_wire(array)
        elif array.dtype.kind != "O":
            data = variants.to_wire(to_host(array))
        elif direction == DEVICE_TO_HOST:
            data = variants.to_wire(variants.copied(array, direction, to_host))
        else:  # the GPU that takes it calls the type's copy function
            data = variants.to_wire(array, to_host)
        self.count(direction, data.nbytes)
        return data

    def _variant_part_to_device(self, array: Any) -> Any:
        if array.dtype.kind in "TUSO":
            raise ValueError(
                "During Variant Host->Device Copy: non-DMA-copy attempted of tensor type: string. "
                "A GPU copy from non-DMA string tensor is impossible, so keep this variant on a CPU"
            )
        return self._hardware.to_device(array)
