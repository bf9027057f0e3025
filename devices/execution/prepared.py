"""A step, decoded and bound to its kernel once, so that running it again costs little."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import numpy as np

from eagre.devices.backends import splitting
from eagre.devices.backends.blocks import EXACT
from eagre.devices.backends.hardware import Hardware
from eagre.devices.execution.buffers import is_view
from eagre.devices.execution.custom import CustomKernels
from eagre.devices.kernels import arrays, collectives
from eagre.devices.kernels.elementwise import UFUNCS
from eagre.devices.kernels.lost_digits import LostDigits
from eagre.devices.kernels.registry import Kernel
from eagre.devices.memory.allocator import LARGE
from eagre.devices.protocol import components
from eagre.devices.protocol.control_flow import CONTROL_FLOW
from eagre.devices.protocol.instructions import OPERANDS, RECEIVE, Record, Role, Step
from eagre.devices.protocol.programs import CALL
from eagre.devices.protocol.specs import Shape, spec_of

Inline = Callable[[dict[int, Any], Record], Any]

MIN_ITEMS = 1 << 18  # of an op that runs in blocks; a smaller array stays in the cache anyway
_COMMON_KERNELS = collectives.KERNELS | {name: Kernel(run) for name, run in CONTROL_FLOW.items()}


class Prepared:
    def __init__(self, step: Step, hardware: Hardware, custom: CustomKernels, lost_digits: LostDigits) -> None:
        kernels = hardware.host_kernels if step.on_host else hardware.kernels
        self.step, self.xp = step, kernels.xp
        self.runs_programs = step.op in CONTROL_FLOW and (step.op == CALL or not step.custom)
        common = _COMMON_KERNELS.get(step.op) or arrays.kernel_of(step.op, step.attrs)
        self.kernel = custom.find(step) or common or kernels.kernels[step.op]
        if self.kernel.per_component:
            component = custom.components.get(step.device)
            self.kernel = replace(self.kernel, run=partial(self.kernel.run, component=component))
        self.plans: dict[int, Any] = {}  # what the pipeline has made of its programs, by their `id`
        self.nbytes = sum(spec.nbytes for spec in step.outputs)
        self.is_large = self.nbytes >= LARGE
        self.positions = [OPERANDS + i for i, role in enumerate(step.roles) if role is Role.VALUE]
        self.sources = _picker(self.positions)  # from a record, the ids of its inputs
        self.call = lost_digits.watched(step, self._bind())
        if self.xp is np and not (step.custom or step.refusal):
            self.call = splitting.shared(step, self.call, hardware.workers)
        self.inline = self._bind_inline()
        self.takes_buffer = (
            self.kernel.writes_out and self.is_large and not (step.on_host or step.outputs[0].dtype.hasobject)
        )

    @cached_property
    def code(self) -> bytes:
        return self.step.encode()

    def _bind(self) -> Callable[..., Any]:
        """The kernel as a function of its operands."""
        step = self.step
        if self.kernel.bind is None or step.refusal or not all(spec.ranked for spec in step.inputs):
            call = partial(self.kernel.run, self.xp, **step.attrs)
            return partial(_with_attributes, call, step.late) if step.late else call
        return self.kernel.bind(self.xp, tuple(spec.dtype for spec in step.inputs), **step.attrs)

    def _bind_inline(self) -> Inline | None:
        """A small ufunc of known spec needs no more than a call: its result is a new array of a known size."""
        step, call = self.step, self.call
        if self.kernel.bind is None or step.refusal or step.on_host or self.is_large:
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
            case (Role.VALUE, Role.VALUE, Role.IMMEDIATE, Role.IMMEDIATE):  # two views and their offsets
                return lambda values, record: call(values[record[3]], values[record[4]], record[5], record[6])
        return None

    @cached_property
    def overtakes(self) -> bool:
        """Whether it may run before earlier ops that it does not depend on: it has no effect, and takes no time."""
        step, kernel = self.step, self.kernel
        if step.custom or step.op == RECEIVE or self.runs_programs or kernel.handles_failures:
            return False
        return is_view(step) or all(spec.complete and spec.nbytes < LARGE for spec in step.inputs + step.outputs)

    @cached_property
    def block_shape(self) -> Shape | None:
        """Its shape, if it can run block by block: it is elementwise and large, and no item can make it fail."""
        step = self.step
        if self.xp is not np or step.custom or step.refusal or step.on_host or self.nbytes < MIN_ITEMS:
            return None
        result, inputs = step.outputs[0], [step.inputs[position - OPERANDS] for position in self.positions]
        fits = (
            (step.op in UFUNCS or step.op in ("astype", "where"))
            and "layouts" not in step.attrs
            and all(spec.complete and spec.dtype.kind in "biuf" for spec in (result, *inputs))
            and math.prod(result.shape) >= MIN_ITEMS
            and (step.op != "pow" or result.dtype.kind == "f")
            and (step.op in EXACT or all(x.shape == result.shape or math.prod(x.shape) == 1 for x in inputs))
        )
        return result.shape if fits else None

    def write(self, *operands: Any, out: Any) -> None:
        """`call` with `out=`, for a kernel that lacks it."""
        out[...] = self.call(*operands)


def _picker(positions: list[int]) -> Callable[[Record], tuple[int, ...]]:
    first = positions[0] if positions else 0
    return itemgetter(*positions) if len(positions) > 1 else itemgetter(slice(first, first + len(positions)))


def _with_attributes(call: Callable[..., Any], names: tuple[str, ...], *operands: Any, **attrs: Any) -> Any:
    """The last operands are attributes that the caller gave as tensors."""
    for name, value in zip(names, operands[-len(names) :], strict=True):
        if value.dtype.kind not in "iu" or value.ndim > 1:
            raise ValueError(f"a shape or axis must be an integer scalar or vector, not {spec_of(value)}")
        attrs[name] = tuple(value.tolist()) if value.ndim else int(value)
    return call(*operands[: -len(names)], **attrs)


def _as_array(asarray: Callable[[Any], Any], call: Callable[..., Any], *operands: Any) -> Any:
    return asarray(call(*operands))  # for rank 0, a ufunc returns a scalar


class PreparedSteps(dict[bytes, Prepared]):
    """Prepared steps by their code, in bounded memory."""

    _CAPACITY = 8192

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.custom = CustomKernels()
        self.lost_digits = LostDigits()

    def prepare(self, step: Step) -> Prepared:
        return Prepared(step, self.hardware, self.custom, self.lost_digits)

    def forget(self, key: str) -> None:
        self.custom.forget(key)
        group = key.removeprefix(components.DEFINITION)
        for code in [code for code, op in self.items() if op.step.custom == key or op.step.device == group]:
            del self[code]

    def __missing__(self, code: bytes) -> Prepared:
        if len(self) >= self._CAPACITY:
            self.clear()
        prepared = self[code] = self.prepare(Step.decode(code))
        prepared.code = code
        return prepared
