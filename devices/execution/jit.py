"""What `jit_compile=True` does to a program. It may change rounding, so none of it may depend on timing."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from eagre.devices.backends.compiler.elements import Element, element_of
from eagre.devices.backends.interface import Unsupported
from eagre.devices.execution.grouping import Node, boundary, group
from eagre.devices.memory.allocator import LARGE
from eagre.devices.protocol.dtypes import float32, float64
from eagre.devices.protocol.instructions import Role, Step
from eagre.devices.protocol.programs import FUSED, Instruction, Program


def multiply_powers(program: Program) -> Program:
    """Squares and cubes of floats become products, which are many times quicker than `pow`."""
    instructions = []
    for step, output, operands in program.instructions:
        is_power = step.op == "pow" and not step.custom and step.roles == (Role.VALUE, Role.IMMEDIATE)
        dtypes = {step.inputs[0].dtype, step.outputs[0].dtype} if is_power else None
        if dtypes in ({float32}, {float64}) and operands[1] in (2, 3):
            step = step._replace(attrs=step.attrs | {"exponent": int(operands[1].real)})
        instructions.append(Instruction(_with_branches(step, multiply_powers), output, operands))
    return program._replace(instructions=tuple(instructions))


def _with_branches(step: Step, change: Callable[[Program], Program]) -> Step:
    branches = {name: change(value) for name, value in step.attrs.items() if type(value) is Program}
    return step._replace(attrs=step.attrs | branches) if branches else step


def fuse(program: Program, takes: Callable[[Element], bool]) -> Program:
    """The same program, with one instruction for each group of the ops that a back end `takes`."""
    nodes = [Node(each, _element(each.step, takes), True) for each in program.instructions]
    ids = {id: id for id in range(len(program.inputs))}
    instructions = []
    read = {id for each in program.instructions for id in each.input_ids}
    for members, dying in group(nodes, program.temporaries & read):
        last, element = members[-1][:2]
        step, inputs, outputs = last.step, last.operands, last.output_ids
        if len(members) > 1 or (element and not element.is_last and step.outputs[0].nbytes >= LARGE):
            inputs, outputs = boundary(members, dying)  # type: ignore[assignment]
            body = _body([node.instruction for node in members], inputs, outputs)
            specs = tuple(each.step.outputs[0] for each, *_ in members if each.output in outputs)
            roles = (Role.VALUE,) * len(inputs)
            step = step._replace(op=FUSED, attrs={"body": body}, roles=roles, inputs=body.inputs, outputs=specs)
        else:
            step = _with_branches(step, lambda branch: fuse(branch, takes))
        instructions.append(_renumbered(Instruction(step, 0, inputs), outputs, ids))
    return program._replace(instructions=tuple(instructions), outputs=tuple(ids[id] for id in program.outputs))


def _element(step: Step, takes: Callable[[Element], bool]) -> Element | None:
    """A fused instruction has only new outputs, so it takes no write."""
    with suppress(Unsupported):
        element = element_of(step)
        return element if element.target is None and takes(element) else None
    return None


def _body(members: Sequence[Instruction], inputs: Sequence[int], outputs: Sequence[int]) -> Program:
    """A group as a program of its own."""
    specs = {
        operand: spec
        for step, _, operands in members
        for role, operand, spec in zip(step.roles, operands, step.inputs, strict=True)
        if role is Role.VALUE
    }
    ids = {id: position for position, id in enumerate(inputs)}
    instructions = tuple(_renumbered(member, member.output_ids, ids) for member in members)
    return Program(FUSED, tuple(specs[id] for id in inputs), instructions, tuple(ids[id] for id in outputs))


def _renumbered(instruction: Instruction, outputs: Sequence[int], ids: dict[int, int]) -> Instruction:
    """Gives `outputs` the next ids, and notes them in `ids`."""
    step, first = instruction.step, len(ids)
    pairs = zip(step.roles, instruction.operands, strict=True)
    operands = tuple(ids[operand] if role is Role.VALUE else operand for role, operand in pairs)
    ids.update({id: first + offset for offset, id in enumerate(outputs)})
    return Instruction(step, first, operands)
