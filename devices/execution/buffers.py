"""Gives each value of a program an allocation, which values share if they are views or never live together."""

from typing import NamedTuple

from eagre.devices.kernels.registry import KERNELS
from eagre.devices.memory.allocator import LARGE, is_sliver
from eagre.devices.protocol.programs import Instruction, Program
from eagre.devices.protocol.specs import Spec

_SELDOM_VIEWS = ("diff", "einsum", "fftn", "fftshift", "ifftn", "matrix_power", "pad")


class Assignment(NamedTuple):
    sizes: list[int]  # of the allocations, those of the inputs first
    holders: dict[int, int]  # the allocation of each value
    views: set[int]  # the values that are views of their op's input


def assign_buffers(program: Program) -> Assignment:
    """A large result takes a dying input that its kernel may overwrite, else a freed buffer of its size."""
    sizes = [spec.nbytes for spec in program.inputs]
    assignment = _, holders, views = Assignment(sizes, {id: id for id in range(len(sizes))}, set())
    owners = [1] * len(sizes)
    written: dict[int, Spec] = {}  # the values that were written into a buffer that they were given
    reusable: set[int] = set()  # those buffers
    freed: dict[int, list[int]] = {}
    last_uses = program.last_uses()
    for instruction in program.instructions:
        step, inputs, dying = instruction.step, instruction.input_ids, last_uses.get(instruction.output, [])
        kernel = None if step.custom else KERNELS.get(step.op)
        for id, spec in zip(instruction.output_ids, step.outputs, strict=True):
            nbytes, spare = spec.nbytes, []
            if nbytes >= LARGE and (kernel is None or kernel.writes_out):
                written[id] = spec
                donors = [x for x in inputs[: kernel.overwrites if kernel else 0] if x in dying]
                spare = [holders[x] for x in donors if owners[holders[x]] == 1 and written.get(x) == spec]
                spare = spare or freed.get(nbytes, [])
            if kernel and kernel.may_view and _views(instruction) and not is_sliver(nbytes, sizes[holders[inputs[0]]]):
                holders[id] = holders[inputs[0]]
                views.add(id)
            elif spare:
                holders[id] = spare.pop()
            else:
                holders[id] = len(sizes)
                sizes.append(nbytes)
                owners.append(0)
            if id in written:
                reusable.add(holders[id])
            owners[holders[id]] += 1
        for id in dying:
            owners[holders[id]] -= 1
            if owners[holders[id]] == 0 and holders[id] in reusable:
                freed.setdefault(sizes[holders[id]], []).append(holders[id])
    return assignment


def _views(instruction: Instruction) -> bool:
    """Whether a kernel that may return a view can be expected to. Indexing by a tensor copies."""
    op, inputs = instruction.step.op, instruction.input_ids
    return len(inputs) == 1 if op == "getitem" else bool(inputs) and op not in _SELDOM_VIEWS
