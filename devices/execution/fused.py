"""The kernel of a fused instruction: its body compiled, or else run as the program that it is."""

from collections.abc import Callable
from functools import partial
from typing import Any

from eagre.devices.backends.hardware import Hardware
from eagre.devices.execution.calls import Loaded, Runner
from eagre.devices.kernels.registry import Array, Kernel, Module
from eagre.devices.protocol.dtypes import DTypeOrWeak
from eagre.devices.protocol.programs import Program


def fused_kernel(body: Program, hardware: Hardware) -> Kernel:
    if not hardware.can_compile():
        return Kernel(partial(_interpret, Loaded(body)), runs_programs=True)
    compiled = _Compiled(body, hardware)
    return Kernel(compiled.run, bind=compiled.bind if len(body.outputs) == 1 else None)


def _interpret(loaded: Loaded, run: Runner, *inputs: Array, body: Program) -> list[Array]:
    return run(loaded, inputs)


class _Compiled:
    """Compiles at the first run, where an error of the compiler fails the op and not the batch."""

    def __init__(self, body: Program, hardware: Hardware) -> None:
        self._body, self._hardware = body, hardware
        self._function: Callable[..., list[Array]] | None = None

    def run(self, xp: Module, *inputs: Array, body: Program | None = None) -> list[Array]:
        for value, spec in zip(inputs, self._body.inputs, strict=True):
            if value.shape != spec.shape or value.dtype != spec.dtype:  # compiled code checks no bounds
                raise ValueError(f"the kernel was compiled for an input of {spec}")
        if self._function is None:
            self._function = self._hardware.compile(self._body)
        return self._function(*inputs)

    def bind(self, xp: Module, types: tuple[DTypeOrWeak, ...], *, body: Program) -> Callable[..., Any]:
        return lambda *inputs: self.run(xp, *inputs)[0]
