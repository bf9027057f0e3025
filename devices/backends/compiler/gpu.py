"""Compiles a loop with CuPy, and launches it."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import cupy
import numpy as np

from eagre.devices.backends.compiler.cuda_source import OPTIONS, THREADS, block_count, cuda_source, tile_count
from eagre.devices.backends.compiler.loops import Loop
from eagre.devices.protocol.programs import Program


@lru_cache(maxsize=512)
def compile_source(source: str) -> Any:
    kernel = cupy.RawKernel(source, "fused", options=OPTIONS)
    kernel.compile()
    return kernel


class GpuKernel:
    def __init__(self, body: Program) -> None:
        self._loop = loop = Loop(body)
        self._function = compile_source(cuda_source(loop))
        self._constants = (*map(np.uint64, [loop.extent, *loop.sizes] if loop.fold else loop.sizes), *loop.scalars)
        self._grid = (block_count(loop),)

    def bind(self, inputs: Sequence[Any], outputs: Sequence[Any], immediates: Sequence[Any]) -> Callable[[], None]:
        return partial(self._run, inputs, outputs)

    def _run(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        loop = self._loop
        loop.check(inputs)
        arrays = [x if x.flags.c_contiguous else x.copy(order="C") for x in (*inputs, *outputs[: len(loop.stored)])]
        if loop.fold:
            arrays.append(cupy.empty(tile_count(loop), loop.fold.dtype))
        self._function(self._grid, (THREADS,), (*arrays, *self._constants))
        if loop.fold:
            outputs[-1][...] = loop.finish(arrays[-1])
