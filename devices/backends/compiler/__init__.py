"""The compiler behind `jit_compile=True`. Importing it needs neither Numba nor CuPy."""

from eagre.devices.backends.compiler.cpu_source import cpu_source
from eagre.devices.backends.compiler.cuda_source import cuda_source
from eagre.devices.backends.compiler.grouping import fuse
from eagre.devices.backends.compiler.loops import Loop
from eagre.devices.protocol.programs import Program

__all__ = ["fuse", "kernel_source"]


def kernel_source(body: Program, gpu: bool) -> str:
    """The code that a device compiles for the body of a fused instruction."""
    return (cuda_source if gpu else cpu_source)(Loop(body))
