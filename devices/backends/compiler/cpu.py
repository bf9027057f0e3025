"""Compiles a loop with Numba, and runs it over a device's threads."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numba
import numpy as np
from llvmlite import binding as llvm

from eagre.devices.backends.compiler.cpu_source import cpu_source, tile_count
from eagre.devices.backends.compiler.elementary import elementary_functions
from eagre.devices.backends.compiler.formulas import DTYPES, type_name
from eagre.devices.backends.compiler.loops import Loop
from eagre.devices.backends.compiler.primitives import PRIMITIVES
from eagre.devices.backends.workers import Workers
from eagre.devices.protocol.programs import Program

_SHARE_ITEMS = 1 << 18  # fewer are done sooner than another thread wakes

_NAMES = {
    **PRIMITIVES,
    **{type_name(dtype): numba.from_dtype(dtype) for dtype in DTYPES},
    **{
        f"{name}_{real.__name__}": function
        for real in (np.float32, np.float64)
        for name, function in elementary_functions(real).items()
    },
    "INF": math.inf,
    "reads": lambda item: numba.types.Array(item, 1, "C", readonly=True),
    "writes": lambda item: numba.types.Array(item, 1, "C"),
}


@lru_cache(maxsize=512)
def compile_source(source: str) -> Any:
    names: dict[str, Any] = {"__name__": __name__, **_NAMES}
    exec(source, names)
    signature = numba.void(*names["fused"].__annotations__.values())
    # LLVM would give a long body one vector at a time, and the processor would wait on each link of the chain.
    llvm.set_option("eagre", "-force-vector-interleave=4")
    try:
        return numba.njit(signature, nogil=True, error_model="numpy", no_cfunc_wrapper=True)(names["fused"])
    finally:
        llvm.set_option("eagre", "-force-vector-interleave=0")


class CpuKernel:
    def __init__(self, body: Program, workers: Workers) -> None:
        self._loop = loop = Loop(body)
        self._workers = workers
        self._function = compile_source(cpu_source(loop))
        self._constants = (*map(np.uint64, loop.sizes), *loop.scalars)
        self._tiles = tile_count(loop)
        self._shares = min(self._tiles, loop.size // _SHARE_ITEMS)

    def bind(self, inputs: Sequence[Any], outputs: Sequence[Any], immediates: Sequence[Any]) -> Callable[[], None]:
        """No output may be an input's buffer: the vectorised loop runs only on arrays that do not overlap."""
        return partial(self._run, inputs, outputs)

    def _run(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        loop, tiles, shares = self._loop, self._tiles, self._shares
        loop.check(inputs)
        arrays = [x.ravel() for x in (*inputs, *outputs[: len(loop.stored)])]  # copies an input that is not in C order
        if loop.fold:
            arrays.append(np.empty(tiles, loop.fold.dtype))
        arguments = (*arrays, *self._constants)

        def work(claimed: Any) -> None:
            for share in claimed:
                self._function(*arguments, tiles * share // shares, tiles * (share + 1) // shares)

        if shares > 1:
            self._workers.share(work, range(shares))
        else:
            self._function(*arguments, 0, tiles)
        if loop.fold:
            outputs[-1][...] = loop.finish(arrays[-1])
