"""Which allocation holds each value of a program, given the last uses by which its executor frees and reuses."""

from typing import NamedTuple

from eagre.devices.kernels.registry import KERNELS
from eagre.devices.memory import LARGE
from eagre.devices.programs import Program
from eagre.devices.specs import Spec


class Assignment(NamedTuple):
    sizes: list[int]  # of the allocations, those of the inputs first
    holders: dict[int, int]  # the allocation of each value


def assign_buffers(program: Program) -> Assignment:
    """A result takes a dying input that its kernel may overwrite, else a freed large buffer of its size."""
    specs: dict[int, Spec] = dict(enumerate(program.inputs))
    sizes = [spec.nbytes for spec in program.inputs]
    holders = {id: id for id in specs}
    owners = [1] * len(sizes)
    freed: dict[int, list[int]] = {}
    last_uses = program.last_uses()
    for instruction in program.instructions:
        step, inputs, dying = instruction.step, instruction.input_ids, last_uses.get(instruction.output, [])
        kernel = None if step.custom else KERNELS.get(step.op)
        for id, spec in zip(instruction.output_ids, step.outputs, strict=True):
            specs[id] = spec
            reusing = spec.nbytes >= LARGE and (kernel is None or kernel.writes_out)
            overwritable = inputs[: kernel.overwrites] if kernel and reusing else []
            spare = [holders[x] for x in overwritable if x in dying and owners[holders[x]] == 1 and specs[x] == spec]
            if kernel and kernel.may_view and inputs and 2 * spec.nbytes >= sizes[holders[inputs[0]]]:
                holders[id] = holders[inputs[0]]
            elif spare or (reusing and freed.get(spec.nbytes)):
                holders[id] = spare[0] if spare else freed[spec.nbytes].pop()
            else:
                holders[id] = len(sizes)
                sizes.append(spec.nbytes)
                owners.append(0)
            owners[holders[id]] += 1
        for id in dying:
            owners[holders[id]] -= 1
            if owners[holders[id]] == 0:
                freed.setdefault(sizes[holders[id]], []).append(holders[id])
    return Assignment(sizes, holders)
