"""Replays a program of small ops as one CUDA graph, since launching them one by one costs more than they do."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from eagre.devices.backends.interface import Backend, Unsupported
from eagre.devices.kernels import gpu
from eagre.devices.kernels.lost_digits import may_lose_digits
from eagre.devices.protocol.instructions import Role
from eagre.devices.protocol.programs import FUSED, Program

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
        and not any(step.custom or step.on_host or step.refusal or may_lose_digits(step) for step in steps)
        and all(step.op == FUSED or (step.op in kernels and kernels[step.op].bind) for step in steps)
        and all(spec.complete and not spec.dtype.hasobject for spec in specs)
        and sum(spec.nbytes for spec in specs) <= _MAX_BYTES
    )


class CudaGraph:
    """The graph fixes every address, so it has inputs, outputs and a memory pool of its own."""

    name = "CUDA graph"

    def __init__(
        self, cupy: Any, program: Program, calls: Sequence[Callable[..., Any]], compile: Callable[[Program], Backend]
    ) -> None:
        self._cupy, self._program, self._calls, self._compile = cupy, program, calls, compile
        self._graph: Any = None
        self._obstacle = ""  # why it will never be captured
        self._has_run = False

    def bind(self, arrays: Sequence[Any], offsets: Sequence[int], numbers: Sequence[Any]) -> Callable[[], None]:
        inputs, outputs = arrays[: len(self._program.inputs)], arrays[len(self._program.inputs) :]
        if not self._has_run:
            self._has_run = True
            raise Unsupported("capturing pays only from the second call on")
        if self._graph is None and not self._obstacle:
            try:
                self._capture(inputs)
            except Exception as error:
                self._obstacle = repr(error)[:200]
        if self._obstacle:
            raise Unsupported(self._obstacle)
        return partial(self._replay, inputs, outputs)

    def _capture(self, inputs: Sequence[Any]) -> None:
        cuda = self._cupy.cuda
        self._pool, self._stream = cuda.MemoryPool(), cuda.Stream(non_blocking=True)
        self._inputs = [array.copy() for array in inputs]
        cuda.runtime.deviceSynchronize()
        with cuda.using_allocator(self._pool.malloc), self._stream:
            # A first run compiles the kernels and fills the pool, which a capture must not do.
            wanted = [array.get().tobytes() for array in self._launch_each()]
            self._stream.begin_capture()
            try:
                self._outputs = self._launch_each()
            finally:
                self._graph = self._stream.end_capture()
        self._graph.launch()
        if [array.get().tobytes() for array in self._outputs] != wanted:
            raise RuntimeError("the graph does not give the program's results")

    def _launch_each(self) -> list[Any]:
        values = dict(enumerate(self._inputs))
        for call, (step, output, given) in zip(self._calls, self._program.instructions, strict=True):
            operands = [values[x] if role is Role.VALUE else x for role, x in zip(step.roles, given, strict=True)]
            if step.op == FUSED:
                results = [self._cupy.empty(spec.shape, spec.dtype) for spec in step.outputs]
                self._compile(step.attrs["body"]).bind([*operands, *results], (), ())()
            else:
                results = [call(*operands)]
            values.update(enumerate(results, output))
        return [values[id] for id in self._program.outputs]

    def _replay(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        for own, given in zip(self._inputs, inputs, strict=True):
            self._cupy.copyto(own, given)
        self._graph.launch()  # on the current stream, in order with all other work
        for given, own in zip(outputs, self._outputs, strict=True):
            self._cupy.copyto(given, own)
