"""A step, decoded and bound to its kernel once, so that running it again costs little."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from eagre.devices.backends.blocks import BLOCK
from eagre.devices.backends.hardware import Hardware
from eagre.devices.execution.calls import CONTROL_FLOW
from eagre.devices.execution.custom import CustomKernels
from eagre.devices.execution.fused import fused_kernel
from eagre.devices.kernels import collectives
from eagre.devices.kernels.elementwise import UFUNCS
from eagre.devices.memory.allocator import CACHED, LARGE
from eagre.devices.protocol.instructions import OPERANDS, RECEIVE, Record, Role, Step
from eagre.devices.protocol.programs import FUSED

Quick = Callable[[dict[int, Any], Record], Any]

_MIN_BLOCKS = 4  # a smaller array stays in the cache anyway


class Prepared:
    def __init__(self, step: Step, hardware: Hardware, custom: CustomKernels) -> None:
        kernels = hardware.host_kernels if step.on_host else hardware.kernels
        self.step = step
        self.xp = kernels.xp
        if step.custom:
            self.kernel = custom.find(step)
        elif step.op == FUSED:
            self.kernel = fused_kernel(step.attrs["body"], hardware)
        else:
            self.kernel = CONTROL_FLOW.get(step.op) or collectives.KERNELS.get(step.op) or kernels.kernels[step.op]
        if self.kernel.per_component:
            self.kernel = replace(
                self.kernel, run=partial(self.kernel.run, component=custom.components.get(step.device))
            )
        self.exposes_inputs = custom.exposes_inputs(step)
        self.nbytes = sum(spec.nbytes for spec in step.outputs)
        self.positions = [OPERANDS + i for i, role in enumerate(step.roles) if role is Role.VALUE]
        self.call = self._bind()
        self.takes_buffer = (
            self.kernel.writes_out and self.nbytes >= LARGE and not (step.on_host or step.outputs[0].dtype.hasobject)
        )
        self.quick = self._bind_quick()
        self.is_plain = not hardware.has_own_memory and self._is_plain()
        self.is_ordinary = self.is_plain and self.nbytes < LARGE
        self.on_block = self._bind_on_block()

    def input_ids(self, record: Record) -> list[int]:
        return [record[position] for position in self.positions]

    def _bind(self) -> Callable[..., Any]:
        """The kernel as a function of its operands."""
        step = self.step
        if self.kernel.bind is None or step.refusal or not all(spec.ranked for spec in step.inputs):
            return partial(self.kernel.run, self.xp, **step.attrs)
        return self.kernel.bind(self.xp, tuple(spec.dtype for spec in step.inputs), **step.attrs)

    def _is_plain(self) -> bool:
        """Whether it computes one array of numbers from its operands alone, so that it may be tried twice."""
        step, kernel = self.step, self.kernel
        return (
            len(step.outputs) == 1
            and step.outputs[0].complete
            and not step.outputs[0].dtype.hasobject
            and not (step.refusal or step.late or step.custom or kernel.handles_failures or kernel.runs_programs)
            and step.op not in (RECEIVE, "constant")
        )

    @cached_property
    def suits_a_round(self) -> bool:
        """Whether it is plain and its arrays stay in the cache. Only the executor can spare `setitem` its copy."""
        specs = (*(self.step.inputs[position - OPERANDS] for position in self.positions), *self.step.outputs)
        in_place = self.takes_buffer and self.step.op == "setitem"
        return self.is_plain and not in_place and all(spec.complete and spec.nbytes <= CACHED for spec in specs)

    def _bind_quick(self) -> Quick | None:
        """A small ufunc of known spec needs no more than a call: its result is fresh and its size known."""
        step, call = self.step, self.call
        if self.kernel.bind is None or step.refusal or step.on_host or self.nbytes >= LARGE:
            return None
        if not all(spec.complete for spec in step.inputs + step.outputs):
            return None
        if step.outputs[0].shape == ():
            call = partial(_as_array, self.xp.asarray, call)
        match step.roles:
            case (Role.VALUE,):
                return lambda values, record: call(values[record[3]])
            case (Role.VALUE, Role.VALUE):
                return lambda values, record: call(values[record[3]], values[record[4]])
            case (Role.VALUE, Role.IMMEDIATE):
                return lambda values, record: call(values[record[3]], record[4])
            case (Role.IMMEDIATE, Role.VALUE):
                return lambda values, record: call(record[3], values[record[4]])
            case _ if step.op == FUSED:
                return lambda values, record: call(*[values[id] for id in record[3:]])
        return None

    def _bind_on_block(self) -> Callable[..., Any] | None:
        """For a large elementwise op that no item can make fail, its call on a block, with `out=`."""
        step = self.step
        if self.nbytes < _MIN_BLOCKS * BLOCK or self.xp is not np:
            return None
        if step.custom or step.refusal or step.on_host or not (step.op in UFUNCS or step.op in ("astype", "where")):
            return None
        (result,), arrays = step.outputs, [step.inputs[position - OPERANDS] for position in self.positions]
        if not all(spec.complete and spec.dtype.kind in "biuf" for spec in (result, *arrays)):
            return None
        if math.prod(result.shape) < _MIN_BLOCKS * BLOCK or (step.op == "pow" and result.dtype.kind != "f"):
            return None
        return self.call if self.kernel.writes_out else partial(_copying_out, self.call)


def _copying_out(call: Callable[..., Any], *operands: Any, out: Any) -> None:
    out[...] = call(*operands)


def _as_array(asarray: Callable[[Any], Any], call: Callable[..., Any], *operands: Any) -> Any:
    return asarray(call(*operands))  # for rank 0, a ufunc returns a scalar


class PreparedSteps(dict[bytes, Prepared]):
    """Prepared steps by their code, in bounded memory."""

    _CAPACITY = 8192

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self.custom = CustomKernels()

    def forget(self, key: str) -> None:
        self.custom.forget(key)
        for code in [code for code, prepared in self.items() if prepared.step.custom == key]:
            del self[code]

    def __missing__(self, code: bytes) -> Prepared:
        if len(self) >= self._CAPACITY:
            self.clear()
        step = Step.decode(code)
        prepared = self[code] = Prepared(step, self._hardware, self.custom)
        return prepared
