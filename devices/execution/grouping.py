"""Gathers elementwise ops of one shape into *groups*, each of which can run in one pass over its items."""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from eagre.devices.backends.compiler.elements import Element
from eagre.devices.protocol.programs import Instruction, last_uses

MAX_OPS = 256  # bounds a loop's compile time and arguments, and how long a cancellation goes unnoticed


class Node(NamedTuple):
    """An op, as far as grouping depends on it."""

    instruction: Instruction
    element: Element | None  # if it can join a group
    overtakes: bool  # it may run before an earlier group whose results it does not read
    item: Any = None  # whatever else the caller knows of it


def group(nodes: Sequence[Node], freed: Iterable[int]) -> list[tuple[list[Node], set[int]]]:
    """The ops in the order in which they run, alone or in groups, each with the `freed` values that die there."""
    groups = list(_groups(nodes))
    uses = [[id for each, *_ in members for id in (*each.input_ids, *each.output_ids)] for members in groups]
    return list(zip(groups, last_uses(uses, freed), strict=True))


def _groups(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """A group stays open until another op reads it or may not overtake it. So a stencil's slices do not end it."""
    open_groups: dict[tuple[int, ...], list[Node]] = {}
    waiting: dict[int, tuple[int, ...]] = {}  # the shape of each value that is not yet computed

    def close(shape: tuple[int, ...]) -> list[Node]:
        for member in open_groups[shape]:
            del waiting[member.instruction.output]
        return open_groups.pop(shape)

    for node in nodes:
        instruction, element = node.instruction, node.element
        read = set(map(waiting.get, instruction.input_ids))
        if element is None:
            yield from [close(shape) for shape in list(open_groups) if shape in read or not node.overtakes]
            yield [node]
            continue
        # A view may show any item, so all of its value must have been computed.
        views = [x.position for x in (*element.operands, element.target) if x and x.strides is not None]
        viewed = {waiting.get(instruction.operands[at]) for at in views if at is not None}
        for shape in list(open_groups):
            if shape in viewed or (shape != element.shape and (shape in read or element.is_last)):
                yield close(shape)
        open_groups.setdefault(element.shape, []).append(node)
        waiting[instruction.output] = element.shape
        if element.is_last or len(open_groups[element.shape]) == MAX_OPS:
            yield close(element.shape)
    yield from open_groups.values()


def boundary(members: Sequence[Node], dying: Container[int]) -> tuple[list[int], list[int]]:
    """The values that a group reads from outside; and the results that outlive it, or are a write or a reduction."""
    made = {node.instruction.output: node.element is not None and node.element.is_last for node in members}
    inputs = dict.fromkeys([id for node in members for id in node.instruction.input_ids if id not in made])
    return list(inputs), [id for id, is_last in made.items() if is_last or id not in dying]
