"""The CUDA graph back end, over a stand-in for CuPy that computes with NumPy."""

import contextlib
import functools
from types import SimpleNamespace

import numpy as np
import pytest
from device_programs import Device, trace

from eagre.devices.backends.cuda_graphs import CudaGraph
from eagre.devices.backends.hardware import SimulatedGpu

FIRST_CALL = "CUDA graph", "capturing pays only from the second call on"


class Array(np.ndarray):
    def get(self):
        return self


class Stream(contextlib.nullcontext):
    def __init__(self, launch):
        super().__init__()
        self.begin_capture, self.end_capture = lambda: None, lambda: SimpleNamespace(launch=launch)


class Capturing(SimulatedGpu):
    """A launch runs the kernels again into the captured outputs, and adds `error` to them."""

    error = 0

    def capture(self, program, calls):
        def launch():
            for output, result in zip(graph._outputs, graph._launch_each(), strict=True):
                output[...] = result + self.error

        cuda = SimpleNamespace(
            MemoryPool=lambda: SimpleNamespace(malloc=None),
            Stream=lambda non_blocking: Stream(launch),
            runtime=SimpleNamespace(deviceSynchronize=lambda: None),
            using_allocator=contextlib.nullcontext,
        )
        graph = CudaGraph(SimpleNamespace(cuda=cuda, copyto=np.copyto), program, calls, self.compile)
        return graph


@pytest.mark.parametrize("error", [0, 1])
def test_a_graph_runs_from_the_second_call_on_unless_it_gives_other_results(error):
    device = Device(hardware=Capturing)
    device.executor.hardware.error, fallbacks = error, device.fallbacks()
    program = trace(lambda xp, x: [y := functools.reduce(lambda x, _: x + 1.0, range(20), x), x, y], np.ones(4))
    code = device.function(program)
    for start in range(4):
        device.store.put(start, Array(4))
        device.store.values[start][...] = start
        device.run([(0, code, 100 + 3 * start, start), start])
    results = [device.store.values[id][0] for id in range(100, 112)]
    assert results == [value for start in range(4) for value in (start + 20, start, start + 20)]
    wrong = {("CUDA graph", repr(RuntimeError("the graph does not give the program's results"))): 3}
    assert fallbacks() == {FIRST_CALL: 1} | (wrong if error else {})
