"""A real GPU, through CuPy. Only its own device actor imports this."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import cupy
import cupyx
import numpy as np

from eagre.devices.backends.compiler.cuda_source import OPTIONS, cuda_source, has_cupys_bits
from eagre.devices.backends.compiler.elements import Element
from eagre.devices.backends.compiler.gpu import FusedKernel, GpuKernel
from eagre.devices.backends.compiler.loops import Loop, Structure
from eagre.devices.backends.cuda_graphs import CudaGraph, is_capturable
from eagre.devices.backends.hardware import Hardware
from eagre.devices.backends.interface import Backend
from eagre.devices.kernels import KernelSet, gpu
from eagre.devices.memory.allocator import Memory
from eagre.devices.protocol.programs import Program
from eagre.devices.protocol.specs import Spec

PINNED_BYTES = 256 << 20


@lru_cache(maxsize=512)
def _compiled(source: str) -> Any:
    kernel = cupy.RawKernel(source, "loop", options=OPTIONS)
    kernel.compile()
    return kernel


def _fill(array: Any, value: Any) -> None:
    """Replaces CuPy's `fill`, which turns -0.0 into 0.0, and by which it also assigns and uploads every scalar."""
    if array.dtype.kind not in "fc" or np.ndim(value):
        _cupys_fill(array, value)
    elif isinstance(value, cupy.ndarray):
        cupy.positive(value.astype(array.dtype, copy=False), out=array)
    else:
        cupy.positive(np.asarray(value, array.dtype)[()], out=array)


_cupys_fill, cupy.ndarray.fill = cupy.ndarray.fill, _fill


class PinnedMemory:
    """The host memory in which CuPy stages copies. Its pool never shrinks, so this one stops growing at a limit."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._pool = cupy.cuda.PinnedMemoryPool(self._pin)

    def _pin(self, size: int) -> Any:
        if self.nbytes + size > PINNED_BYTES:
            raise MemoryError
        self.nbytes += size
        return cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size), 0)

    def allocate(self, size: int) -> Any:
        """Given `None`, CuPy copies through ordinary memory."""
        try:
            return self._pool.malloc(size)
        except (MemoryError, cupy.cuda.runtime.CUDARuntimeError):
            return None


class CudaMemory(Memory):
    """CuPy's pool reuses the buffers. It has no peak, so every allocation, a kernel's own too, passes here."""

    def __init__(self, limit: int | None) -> None:
        super().__init__(limit or cupy.cuda.runtime.memGetInfo()[1])
        self._cupy_pool = cupy.get_default_memory_pool()
        self._cupy_pool.set_limit(size=self.limit)
        cupy.cuda.set_allocator(self._malloc)
        self._pinned = PinnedMemory()
        cupy.cuda.set_pinned_memory_allocator(self._pinned.allocate)

    def _malloc(self, size: int) -> Any:
        pointer = self._cupy_pool.malloc(size)
        self.peak = max(self.peak, self._cupy_pool.used_bytes())
        return pointer

    def allocate(self, spec: Spec) -> Any:
        return cupy.empty(spec.shape, spec.dtype)

    def recycle(self, root: Any) -> None:
        """Dropping an array returns its buffer to CuPy's pool."""

    def stats(self) -> dict[str, int]:
        return super().stats() | {"cached": self._cupy_pool.free_bytes(), "pinned": self._pinned.nbytes}


class CudaGpu(Hardware):
    has_own_memory = True

    def __init__(self, memory_limit: int | None, *options: Any) -> None:
        super().__init__(memory_limit, *options)
        self.kernels = KernelSet(cupy, gpu.kernels())
        self.memory = CudaMemory(memory_limit)

    def prepare_thread(self) -> None:
        cupyx.seterr(linalg="raise")  # or a singular matrix gives NaN in silence; only linear algebra waits for it

    def capture(self, program: Program, calls: Sequence[Callable[..., Any]]) -> Backend | None:
        return CudaGraph(cupy, program, calls, self.compile) if is_capturable(program) else None

    def compile(self, body: Program) -> Backend:
        loop = Loop.of(body)
        return FusedKernel(cupy, body, loop, _compiled(cuda_source(loop.structure, loop.reduction)))

    def takes(self, element: Element) -> bool:
        return has_cupys_bits(element)

    def kernel(self, loop: Loop, function: Any) -> Backend:
        return GpuKernel(cupy, loop, function)

    def series(self, backends: Sequence[Any]) -> None:
        return None

    def blocks(self, loop: Loop) -> None:
        return None

    def _load_compiler(self, cache_folder: str | None) -> Callable[[Structure], Any]:
        """CuPy has a disk cache of its own."""
        return lambda structure: _compiled(cuda_source(structure))

    def to_device(self, array: Any) -> Any:
        return cupy.asarray(array)  # if there is pinned memory for it, CuPy does not wait for the copy

    def to_host(self, array: Any) -> Any:
        if not isinstance(array, cupy.ndarray):  # a variant may keep some of its arrays on the host
            return np.asarray(array)
        if array.size == 0:
            return np.empty(array.shape, array.dtype)
        return array.get(out=cupyx.empty_pinned(array.shape, array.dtype))

    def synchronize(self) -> None:
        try:
            cupy.cuda.runtime.deviceSynchronize()
        except cupy.cuda.runtime.CUDARuntimeError as error:  # it is sticky: only a new process can go on
            print(f"eagre: this GPU device ends after a CUDA error: {error}", file=sys.stderr, flush=True)
            os._exit(1)
