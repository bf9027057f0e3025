"""What differs between a CPU, a GPU and a simulated GPU, apart from their kernels."""

import importlib
import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from eagre.devices.backends.workers import Workers
from eagre.devices.kernels import KernelSet, gpu, numpy_kernels
from eagre.devices.memory.allocator import Memory, keep_freed_pages
from eagre.devices.protocol.programs import Program


@cache
def _has_numba() -> bool:
    try:
        importlib.import_module("numba")
    except ImportError:  # also if it is installed, but for another NumPy
        return False
    return True


class Hardware:
    """A CPU."""

    has_own_memory = False

    def __init__(self, memory_limit: int | None) -> None:
        self.kernels = self.host_kernels = numpy_kernels()
        self.memory = Memory(memory_limit or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
        self.workers = Workers()
        keep_freed_pages()

    def prepare_thread(self) -> None:
        """Makes the settings that each thread has for itself. No batch runs on the thread that made this object."""

    def shortcut(self, program: Program, run: Callable[..., list[Any]], inputs: Sequence[Any]) -> Any:
        """A quicker function that does what `run` does with a program's inputs, if the hardware has one."""
        return None

    def can_compile(self) -> bool:
        return _has_numba()

    def compile(self, body: Program) -> Callable[..., list[Any]]:
        """The body of a fused instruction as a function from its inputs to its outputs."""
        from eagre.devices.backends.compiler.cpu import CpuKernel

        return CpuKernel(body, self.memory, self.workers)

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
