"""Launches a loop that CuPy has compiled."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import contains
from typing import Any

import numpy as np

from eagre.devices.backends.compiler.cuda_source import THREADS, block_count, tile_count, total_dtype
from eagre.devices.backends.compiler.loops import ARRAY, Constant, Loop
from eagre.devices.backends.interface import Unsupported
from eagre.devices.protocol.programs import Program

_METHODS = {
    "add": "sum",
    "multiply": "prod",
    "maximum": "max",
    "minimum": "min",
    "logical_and": "all",
    "logical_or": "any",
}


class GpuKernel:
    name = "compiled"

    def __init__(self, cupy: Any, loop: Loop, function: Callable[..., None]) -> None:
        self._cupy, self._loop = cupy, loop
        self._launch = partial(function, (block_count(loop),), (THREADS,))
        strides = [each for slot, each in zip(loop.structure.slots, loop.strides, strict=True) if slot.kind == ARRAY]
        self._table = tuple(np.int64(number) for numbers in (loop.sizes, *strides) for number in numbers)

    def bind(self, arrays: Sequence[Any], offsets: Sequence[int], numbers: Sequence[Any]) -> Callable[[], None]:
        arguments = (*arrays, *map(np.int64, offsets), *self._loop.scalars(numbers), *self._table)
        return (
            partial(self._reduce, arguments, arrays[-1]) if self._loop.reduction else partial(self._launch, arguments)
        )

    def _reduce(self, arguments: tuple[Any, ...], out: Any) -> None:
        reduction = self._loop.reduction
        assert reduction is not None
        partials = self._cupy.empty(tile_count(self._loop), total_dtype(reduction))
        self._launch((*arguments, partials, np.uint64(reduction.extent)))
        totals = getattr(partials.reshape(out.size, -1), _METHODS[reduction.ufunc])(axis=1)
        out[...] = (
            (totals if reduction.divisor is None else totals / reduction.divisor).reshape(out.shape).astype(out.dtype)
        )


class FusedKernel(GpuKernel):
    """For a fused instruction, whose body has its numbers and fixes its inputs' layouts."""

    def __init__(self, cupy: Any, body: Program, loop: Loop, function: Callable[..., None]) -> None:
        super().__init__(cupy, loop, function)
        self._specs = body.inputs
        self._offsets, self._numbers = (
            [x.value if type(x) is Constant else x for x in each] for each in (loop.offsets, loop.numbers)
        )

    def bind(self, arrays: Sequence[Any], offsets: Sequence[int], numbers: Sequence[Any]) -> Callable[[], None]:
        loop, count = self._loop, len(self._specs)
        if any((x.dtype, x.shape) != spec for x, spec in zip(arrays, self._specs, strict=False)):
            raise Unsupported("an input is not what the kernel was compiled for")
        if not all(map(contains, loop.bounds, self._offsets)):
            raise Unsupported("a view reaches outside its array")
        inputs = [x if x.flags.c_contiguous else x.copy(order="C") for x in arrays[:count]]
        return super().bind([*inputs, *arrays[count:]], self._offsets, self._numbers)
