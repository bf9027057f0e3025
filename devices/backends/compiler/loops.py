"""The body of a fused instruction as one loop over items, which each back end writes in its own language.

Sizes and Python scalars are arguments of the kernel, so its source does not change with them.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from eagre.devices.backends.compiler.formulas import Fold, as_scalar, cast, fold_of, formula_of, type_name
from eagre.devices.protocol.dtypes import DType
from eagre.devices.protocol.instructions import Role
from eagre.devices.protocol.programs import Instruction, Program
from eagre.devices.protocol.specs import Spec

TILE = 2048  # the items of one partial result; NumPy or CuPy then reduces those, which keeps long sums accurate


class Input(NamedTuple):
    """The C-ordered array `x<position>`, whose item is `v<position>`."""

    type: str
    varies: tuple[bool, ...]  # along each of the loop's axes; along the others it is broadcast


class Loop:
    def __init__(self, body: Program) -> None:
        self._specs, last = body.inputs, body.instructions[-1]
        self.fold: Fold | None = fold_of(last.step)
        elementwise = body.instructions[:-1] if self.fold else body.instructions
        shape = elementwise[0].step.outputs[0].shape
        kept = len(shape) - (self.fold.axes if self.fold else 0)
        self.sizes, patterns = _merged_axes(shape, body.inputs, kept)  # `n0`, `n1`...
        self.size = math.prod(shape)
        self.inputs = [Input(type_name(spec.dtype), varies) for spec, varies in zip(body.inputs, patterns, strict=True)]
        self.scalars: list[Any] = []  # `c0`, `c1`...
        self.statements = [self._statement(instruction) for instruction in elementwise]
        made = {instruction.output: instruction.step.outputs[0] for instruction in elementwise}
        self.stored = {f"v{id}": made[id] for id in body.outputs if id in made}  # in `y0`, `y1`...
        if self.fold:
            (source,), (self.result,) = last.step.inputs, last.step.outputs
            self.extent = math.prod(shape[kept:])  # the items behind each of the result's
            self.is_mean = last.step.op == "mean"
            self.start = self._scalar(self.fold.start)
            item = cast(f"v{last.operands[0]}", source.dtype, self.result.dtype)
            self.folded = cast(item, self.result.dtype, self.fold.dtype)

    def check(self, inputs: Sequence[Any]) -> None:
        """Compiled code checks no bounds."""
        for array, spec in zip(inputs, self._specs, strict=True):
            if (array.dtype, array.shape) != spec:
                raise ValueError(f"the kernel was compiled for an input of {spec}")

    def offset(self, varies: tuple[bool, ...], indices: list[str]) -> str:
        """Where in an input the item with these indices is."""
        offset = ""
        for axis, index in enumerate(indices):
            if varies[axis]:
                offset = f"({offset}) * n{axis} + {index}" if offset else index
        return offset or "0"

    def finish(self, partials: Any) -> Any:
        """The reduction's result, from its partial results in C order."""
        assert self.fold
        rows = partials.reshape(self.size // self.extent, -1)
        method = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}[self.fold.ufunc]
        totals = getattr(rows, method)(axis=1) if rows.shape[1] > 1 else rows
        return (totals / self.extent if self.is_mean else totals).reshape(self.result.shape).astype(self.result.dtype)

    def _statement(self, instruction: Instruction) -> str:
        step, formula = instruction.step, formula_of(instruction)
        assert formula
        operands = [
            self._operand(role, operand, spec.dtype, dtype)
            for role, operand, spec, dtype in zip(
                step.roles, instruction.operands, step.inputs, formula.dtypes, strict=True
            )
        ]
        return f"v{instruction.output} = {type_name(step.outputs[0].dtype)}({formula.write(*operands)})"

    def _operand(self, role: Role, operand: Any, source: DType, target: DType) -> str:
        return cast(f"v{operand:d}", source, target) if role is Role.VALUE else self._scalar(as_scalar(operand, target))

    def _scalar(self, value: Any) -> str:
        self.scalars.append(value)
        return f"c{len(self.scalars) - 1}"


def _merged_axes(shape: tuple[int, ...], inputs: tuple[Spec, ...], kept: int) -> tuple[list[int], list[Any]]:
    """Joins neighbouring axes that every input and the reduction treat alike. Gives sizes, and `Input.varies`."""
    shapes = [(1,) * (len(shape) - spec.ndim) + spec.shape for spec in inputs]
    sizes: list[int] = []
    patterns: list[tuple[bool, ...]] = []
    for axis, size in enumerate(shape):
        pattern = (axis < kept, *(own[axis] > 1 for own in shapes))
        if patterns and pattern == patterns[-1]:
            sizes[-1] *= size
        elif size > 1:
            sizes.append(size)
            patterns.append(pattern)
    if not sizes:
        return [1], [(False,)] * len(inputs)
    return sizes, list(zip(*patterns, strict=True))[1:]
