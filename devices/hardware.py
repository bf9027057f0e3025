"""What differs between a CPU, a GPU and a simulated GPU, apart from their kernels."""

import os
from typing import Any

import numpy as np

from eagre.devices.kernels import KernelSet, gpu, numpy_kernels
from eagre.devices.memory import Memory


class Hardware:
    """A CPU."""

    has_own_memory = False

    def __init__(self, memory_limit: int | None) -> None:
        self.kernels = self.host_kernels = numpy_kernels()
        self.memory = Memory(memory_limit or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))

    def to_device(self, array: Any) -> Any:
        return array

    def to_host(self, array: Any) -> Any:
        return array

    def synchronize(self) -> None:
        """Waits for the kernels launched so far, and ends the process if one has left the hardware unusable."""


class SimulatedGpu(Hardware):
    """Has a GPU's kernel list, transfers and restrictions, but computes with NumPy."""

    has_own_memory = True

    def __init__(self, memory_limit: int | None) -> None:
        super().__init__(memory_limit)
        self.kernels = KernelSet(np, gpu.kernels())

    def to_device(self, array: Any) -> Any:
        return np.array(array)

    def to_host(self, array: Any) -> Any:
        return np.array(array)
