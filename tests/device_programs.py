"""Writes programs with NumPy's syntax and runs them on an executor in this process, without Ray."""

from functools import partial

import numpy as np

from eagre.devices.backends.hardware import Hardware
from eagre.devices.execution.calls import Loaded
from eagre.devices.execution.executor import Executor
from eagre.devices.kernels import KERNELS
from eagre.devices.kernels.elementwise import UFUNCS
from eagre.devices.protocol.failures import Site
from eagre.devices.protocol.instructions import Role, Step
from eagre.devices.protocol.programs import Instruction, Program
from eagre.devices.protocol.specs import Spec, spec_of

_ALONG = {"axis": None, "keepdims": False}
_DEFAULTS = {
    **{name: {"precision": 32} for name in (*UFUNCS, "where")},
    **dict.fromkeys(("max", "min", "mean"), _ALONG),
    **dict.fromkeys(("sum", "prod"), _ALONG | {"dtype": None, "precision": 32}),
}


class Symbol:
    def __init__(self, tracer, id, spec):
        self.tracer, self.id, self.dtype, self.shape = tracer, id, *spec


for _method, _op in {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "gt": "greater"}.items():
    setattr(Symbol, f"__{_method}__", lambda a, b, op=_op: a.tracer.apply(op, a, b))
    setattr(Symbol, f"__r{_method}__", lambda a, b, op=_op: a.tracer.apply(op, b, a))


class Tracer:
    """A namespace whose functions record instructions. An op's line number is its output's id."""

    def __init__(self, first_id):
        self.instructions, self.first_id = [], first_id

    def __getattr__(self, op):
        return partial(self.apply, op)

    def apply(self, op, *operands, **attrs):
        attrs, id = _DEFAULTS.get(op, {}) | attrs, self.first_id + len(self.instructions)
        roles = tuple(Role.VALUE if type(x) is Symbol else Role.IMMEDIATE for x in operands)
        inputs = tuple(map(spec_of, operands))
        samples = [s.dtype(1) if type(s.dtype) is type else np.ones(s.shape, s.dtype) for s in inputs]
        with np.errstate(all="ignore"):
            output = spec_of(KERNELS[op].run(np, *samples, **attrs))
        step = Step(op, attrs, roles, inputs, (output,), "CPU:0", "", Site("model.py", id, "f", ""))
        self.instructions.append(Instruction(step, id, tuple(getattr(x, "id", x) for x in operands)))
        return Symbol(self, id, output)


def trace(function, *arrays):
    """The program of `function(xp, *arrays)`."""
    tracer, specs = Tracer(len(arrays)), tuple(Spec(array.dtype, array.shape) for array in arrays)
    results = function(tracer, *(Symbol(tracer, id, spec) for id, spec in enumerate(specs)))
    outputs = tuple(result.id for result in (results if isinstance(results, list | tuple) else [results]))
    return Program("f", specs, tuple(tracer.instructions), outputs)


class Device:
    def __init__(self, threads=2, limit=None, hardware=Hardware):
        self.executor = Executor("client", hardware(limit))
        self.executor.hardware.workers.resize(threads)
        self.store, self.memory = self.executor.store, self.executor.store.memory

    def put(self, *arrays):
        """Stores a program's inputs."""
        for id, array in enumerate(arrays):
            self.store.put(id, array)
        return self

    def run(self, entries):
        self.executor.run(entries, None)

    def call(self, program, keep=True):
        """Runs a program as one batch, and gives its outputs, or else frees them."""
        self.run(Loaded(program).entries)
        if keep:
            return [self.executor.value(id) for id in program.outputs]
        return self.run(list(program.outputs))


def op_by_op(program, *arrays):
    """A program's outputs, from one plain call of each kernel."""
    values = dict(enumerate(arrays))
    for step, output, operands in program.instructions:
        operands = [values[x] if role is Role.VALUE else x for role, x in zip(step.roles, operands, strict=True)]
        with np.errstate(all="ignore"):
            values[output] = np.asarray(KERNELS[step.op].run(np, *operands, **step.attrs))
    return [values[id] for id in program.outputs]
