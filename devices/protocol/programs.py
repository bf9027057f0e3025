"""A program: one device's part of a traced function, which a single instruction calls."""

from typing import Any, NamedTuple

from eagre.devices.protocol.instructions import Role, Step
from eagre.devices.protocol.specs import Spec

CALL, COND, WHILE, FUSED = "function call", "cond", "while_loop", "fused kernel"


class Instruction(NamedTuple):
    """Like a record. Ids are the program's own: its inputs count from 0, and each id is written once."""

    step: Step
    output: int  # the first of consecutive ids
    operands: tuple[Any, ...]  # an id or an immediate, as the step's roles say

    @property
    def input_ids(self) -> list[int]:
        return [operand for role, operand in zip(self.step.roles, self.operands, strict=True) if role is Role.VALUE]

    @property
    def output_ids(self) -> range:
        return range(self.output, self.output + len(self.step.outputs))


class Program(NamedTuple):
    """It runs whole or fails whole: the first failure ends it, and is the failure of all its outputs."""

    name: str
    inputs: tuple[Spec, ...]
    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]

    def last_uses(self) -> dict[int, list[int]]:
        """For each instruction, by its output id, the values that are not needed after it."""
        needed = {*self.outputs, *range(len(self.inputs))}  # the inputs are only borrowed
        dying: dict[int, list[int]] = {}
        for instruction in reversed(self.instructions):
            for id in (*instruction.output_ids, *instruction.input_ids):
                if id not in needed:
                    needed.add(id)
                    dying.setdefault(instruction.output, []).append(id)
        return dying
