"""Gathers a program's elementwise ops, and the reductions that end them, into fused instructions."""

from collections import Counter
from collections.abc import Iterator, Sequence

from eagre.devices.backends.compiler.formulas import fold_of, formula_of
from eagre.devices.execution.calls import Loaded
from eagre.devices.memory.allocator import LARGE
from eagre.devices.protocol.instructions import Role
from eagre.devices.protocol.programs import COND, FUSED, WHILE, Instruction, Program
from eagre.devices.protocol.specs import Shape, Spec

MAX_OPS = 64  # bounds a kernel's compile time and its number of arguments


def fuse(program: Program) -> Program:
    """The same program with fewer passes over memory. Instructions that are not fused keep their order."""
    reads = Counter(program.outputs)
    for instruction in program.instructions:
        reads.update(instruction.input_ids)
    ids = {id: id for id in range(len(program.inputs))}
    instructions = []
    for group in _groups(program.instructions):
        if len(group) > 1 or (group[0].step.outputs and _is_large_and_fusable(group[0])):
            instruction, outputs = _fused(group, reads)
        else:
            instruction, outputs = _with_fused_branches(group[0]), list(group[0].output_ids)
        instructions.append(_renumbered(instruction, outputs, ids))
    return program._replace(instructions=tuple(instructions), outputs=tuple(ids[id] for id in program.outputs))


def _groups(instructions: Sequence[Instruction]) -> Iterator[list[Instruction]]:
    """A group of one shape stays open until something else reads it: its ops have no effects, so they can wait."""
    open_groups: dict[Shape, list[Instruction]] = {}
    waiting: dict[int, Shape] = {}  # the group of each value that is not yet computed

    def close(shape: Shape) -> list[Instruction]:
        for member in open_groups[shape]:
            del waiting[member.output]
        return open_groups.pop(shape)

    for instruction in instructions:
        step, sources = instruction.step, instruction.input_ids
        if len(sources) == 1 and sources[0] in waiting and fold_of(step):
            yield [*close(waiting[sources[0]]), instruction]
            continue
        shape = step.outputs[0].shape if formula_of(instruction) else None
        if shape in open_groups and len(open_groups[shape]) == MAX_OPS:
            yield close(shape)
        for id in sources:
            if waiting.get(id, shape) != shape:
                yield close(waiting[id])
        if shape is None:
            yield [instruction]
        else:
            open_groups.setdefault(shape, []).append(instruction)
            waiting[instruction.output] = shape
    yield from open_groups.values()


def _is_large_and_fusable(instruction: Instruction) -> bool:
    return instruction.step.outputs[0].nbytes >= LARGE and formula_of(instruction) is not None


def _fused(group: list[Instruction], reads: Counter[int]) -> tuple[Instruction, list[int]]:
    """One instruction for a group, and the ids of the values that it must put out."""
    made = {member.output: member.step.outputs[0] for member in group}
    inputs: dict[int, Spec] = {}
    inner_reads: Counter[int] = Counter()
    for step, _, operands in group:
        for role, operand, spec in zip(step.roles, operands, step.inputs, strict=True):
            if role is Role.VALUE and operand in made:
                inner_reads[operand] += 1
            elif role is Role.VALUE:
                inputs[operand] = spec
    outputs = [id for id in made if not 0 < reads[id] == inner_reads[id]]
    ids = {id: position for position, id in enumerate(inputs)}
    members = tuple(_renumbered(member, member.output_ids, ids) for member in group)
    body = Program(FUSED, tuple(inputs.values()), members, tuple(ids[id] for id in outputs))
    step = group[-1].step._replace(
        op=FUSED,
        attrs={"body": body},
        roles=(Role.VALUE,) * len(inputs),
        inputs=body.inputs,
        outputs=tuple(made[id] for id in outputs),
    )
    return Instruction(step, outputs[0], tuple(inputs)), outputs


def _renumbered(instruction: Instruction, outputs: Sequence[int], ids: dict[int, int]) -> Instruction:
    """Gives `outputs` the next ids, and notes them in `ids`."""
    step, first = instruction.step, len(ids)
    pairs = zip(step.roles, instruction.operands, strict=True)
    operands = tuple(ids[operand] if role is Role.VALUE else operand for role, operand in pairs)
    # An instruction without outputs is still known by its id, so it takes one.
    ids.update({id: first + offset for offset, id in enumerate(outputs or [~first])})
    return Instruction(step, first, operands)


def _with_fused_branches(instruction: Instruction) -> Instruction:
    step = instruction.step
    if step.op not in (COND, WHILE):
        return instruction
    branches = {name: Loaded(fuse(value.program)) for name, value in step.attrs.items() if type(value) is Loaded}
    return instruction._replace(step=step._replace(attrs=step.attrs | branches))
