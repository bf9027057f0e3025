"""What differs between a CPU, a GPU and a simulated GPU, apart from their kernels."""

import importlib
import logging
import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from eagre.devices.backends.interface import Backend, Unsupported
from eagre.devices.backends.workers import Workers
from eagre.devices.kernels import KernelSet, gpu, numpy_kernels
from eagre.devices.memory.allocator import Memory, keep_freed_pages
from eagre.devices.protocol.programs import Program


@cache
def _has_numba() -> bool:
    try:
        importlib.import_module("numba")
    except ImportError as error:  # also if it is installed, but for another NumPy
        logging.getLogger("eagre").info("eagre: nothing is compiled: %s", error)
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

    def capture(self, program: Program, calls: Sequence[Callable[..., Any]]) -> Backend | None:
        """A back end for a whole program, given each op's bound kernel, if the hardware has one that suits it."""
        return None

    def compile(self, body: Program) -> Backend:
        """The body of a fused instruction as one compiled loop."""
        if not _has_numba():
            raise Unsupported("Numba cannot be imported")
        from eagre.devices.backends.compiler.cpu import CpuKernel

        return CpuKernel(body, self.workers)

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
