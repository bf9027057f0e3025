"""Replays a program of small ops as one CUDA graph, since launching them one by one costs more than they do."""

from collections.abc import Callable, Sequence
from typing import Any

from eagre.devices.kernels import gpu
from eagre.devices.protocol.programs import FUSED, Program

Run = Callable[[Sequence[Any]], list[Any]]

_NO_LAUNCH = ("identity", "stop_gradient")  # gradients and assignments leave them behind
_MIN_LAUNCHES = 8  # a replay also copies each input and output
_MAX_BYTES = 4 << 20  # of all its values, which stay allocated for as long as the graph lives


def is_capturable(program: Program) -> bool:
    """Whether it only launches kernels of fixed sizes: nothing in it waits, branches or touches the host."""
    steps = [step for step, _, _ in program.instructions if step.op not in _NO_LAUNCH or step.on_host or step.refusal]
    kernels = gpu.kernels()
    specs = [*program.inputs, *(spec for step in steps for spec in step.outputs)]
    return (
        len(steps) >= _MIN_LAUNCHES + len(program.inputs) + len(program.outputs)
        and not any(step.custom or step.on_host or step.refusal for step in steps)
        and all(step.op == FUSED or (step.op in kernels and kernels[step.op].bind) for step in steps)
        and all(spec.complete and not spec.dtype.hasobject for spec in specs)
        and sum(spec.nbytes for spec in specs) <= _MAX_BYTES
    )


class Replay:
    """A captured program. The graph fixes every address, so it has its own inputs, outputs and memory pool."""

    def __init__(self, cupy: Any, run: Run, inputs: Sequence[Any]) -> None:
        self._cupy = cupy
        self._pool, self._stream = cupy.cuda.MemoryPool(), cupy.cuda.Stream(non_blocking=True)
        self._inputs = [array.copy() for array in inputs]
        cupy.cuda.runtime.deviceSynchronize()
        with cupy.cuda.using_allocator(self._pool.malloc), self._stream:
            # A first run compiles the kernels and fills the pool, which a capture must not do.
            wanted = [array.get().tobytes() for array in run(self._inputs)]
            self._stream.begin_capture()
            try:
                self._outputs = run(self._inputs)
            finally:
                self._graph = self._stream.end_capture()
        if [array.get().tobytes() for array in self(inputs)] != wanted:
            raise RuntimeError("the graph does not give the program's results")

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        for own, given in zip(self._inputs, inputs, strict=True):
            self._cupy.copyto(own, given)
        self._graph.launch()  # on the current stream, in order with all other work
        return [array.copy() for array in self._outputs]
