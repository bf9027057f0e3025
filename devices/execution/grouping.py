"""Gathers elementwise ops of one shape into *groups*, each of which can run in one pass over its items."""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from eagre.devices.backends.compiler.formulas import fold_of, formula_of
from eagre.devices.kernels.lost_digits import may_lose_digits
from eagre.devices.memory.allocator import LARGE
from eagre.devices.protocol.instructions import Role
from eagre.devices.protocol.programs import FUSED, Instruction, Program, last_uses
from eagre.devices.protocol.specs import Shape

MAX_OPS = 64  # bounds a kernel's compile time and arguments, and how long a cancellation goes unnoticed


class Node(NamedTuple):
    """An op, as far as grouping depends on it."""

    item: Any  # whatever the caller knows it by
    sources: tuple[int, ...]
    outputs: tuple[int, ...]
    shape: Shape | None  # of the group that it can join
    overtakes: bool  # it may run before an earlier group whose results it does not read
    reduces: bool = False  # it can end the group of its source


def group(nodes: Sequence[Node], freed: Iterable[int]) -> list[tuple[list[Node], set[int]]]:
    """The ops in the order in which they run, alone or in groups, each with the `freed` values that die there."""
    groups = list(_groups(nodes))
    return list(zip(groups, last_uses(list(map(_uses, groups)), freed), strict=True))


def _uses(members: list[Node]) -> tuple[int, ...]:
    ids: tuple[int, ...] = ()
    for node in members:
        ids += node.sources + node.outputs
    return ids


def _groups(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """A group stays open until another op reads it or may not overtake it. So a stencil's slices do not end it."""
    open_groups: dict[Shape, list[Node]] = {}
    waiting: dict[int, Shape] = {}  # the group of each value that is not yet computed

    def close(shape: Shape) -> list[Node]:
        for member in open_groups[shape]:
            del waiting[member.outputs[0]]
        return open_groups.pop(shape)

    for node in nodes:
        if node.reduces and node.sources[0] in waiting:
            yield [*close(waiting[node.sources[0]]), node]
            continue
        for shape in tuple(open_groups):
            if shape == node.shape:
                must_close = len(open_groups[shape]) == MAX_OPS
            else:
                must_close = not node.overtakes or shape in map(waiting.get, node.sources)
            if must_close:
                yield close(shape)
        if node.shape is None:
            yield [node]
        else:
            open_groups.setdefault(node.shape, []).append(node)
            waiting[node.outputs[0]] = node.shape
    yield from open_groups.values()


def boundary(members: Sequence[Node], dying: Container[int]) -> tuple[list[int], list[int]]:
    """The values that a group reads from outside, and those of its results that outlive it."""
    made = dict.fromkeys([node.outputs[0] for node in members])
    inputs = dict.fromkeys([id for node in members for id in node.sources if id not in made])
    return list(inputs), [id for id in made if id not in dying]


def body_of(members: Sequence[Instruction], inputs: Sequence[int], outputs: Sequence[int]) -> Program:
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


def fuse(program: Program) -> Program:
    """For `jit_compile`: the same program, with one instruction for each group that the compiler takes.

    Compiled code may round differently, so these groups are fixed here, and never depend on what a device finds.
    """
    nodes = list(map(_compilable, program.instructions))
    ids = {id: id for id in range(len(program.inputs))}
    instructions = []
    for members, dying in group(nodes, program.temporaries & {id for node in nodes for id in node.sources}):
        last: Instruction = members[-1].item
        step, inputs, outputs = last.step, last.operands, last.output_ids
        if len(members) > 1 or (members[0].shape is not None and step.outputs[0].nbytes >= LARGE):
            inputs, outputs = boundary(members, dying)  # type: ignore[assignment]
            body = body_of([node.item for node in members], inputs, outputs)
            specs = tuple(node.item.step.outputs[0] for node in members if node.outputs[0] in outputs)
            roles = (Role.VALUE,) * len(inputs)
            step = step._replace(op=FUSED, attrs={"body": body}, roles=roles, inputs=body.inputs, outputs=specs)
        elif branches := {name: fuse(value) for name, value in step.attrs.items() if type(value) is Program}:
            step = step._replace(attrs=step.attrs | branches)
        instructions.append(_renumbered(Instruction(step, 0, inputs), outputs, ids))
    return program._replace(instructions=tuple(instructions), outputs=tuple(ids[id] for id in program.outputs))


def _compilable(instruction: Instruction) -> Node:
    step = instruction.step
    shape = step.outputs[0].shape if formula_of(instruction) and not may_lose_digits(step) else None
    sources, outputs = tuple(instruction.input_ids), tuple(instruction.output_ids)
    return Node(instruction, sources, outputs, shape, True, fold_of(step) is not None)
