"""The pipeline: plans a batch or a program, so that its large ops make fewer passes over less memory.

It gathers ops into groups, frees each value at its last use, and finds the buffers that results may be written over.
A plan only proposes: the executor checks each proposal against the real values, and can always run the ops singly.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from eagre.devices.backends.blocks import EXACT, Blocks
from eagre.devices.backends.interface import Backend, Unsupported
from eagre.devices.execution import buffers, grouping
from eagre.devices.execution.grouping import Node
from eagre.devices.execution.prepared import Prepared, PreparedSteps
from eagre.devices.kernels.registry import KERNELS
from eagre.devices.protocol.instructions import OPERANDS, OUTPUT, STEP, Entry, Record, Role
from eagre.devices.protocol.programs import FUSED, Instruction, Program

MIN_BYTES = 4 << 20  # of a group's results; less arithmetic stays in the cache, and ends before another thread wakes
_CAPACITY = 1024

Steps: TypeAlias = Any  # gives the prepared step of `record[STEP]`


class Task(NamedTuple):
    """One op, with the values whose buffers it may use."""

    op: Prepared
    record: Record
    donors: list[int]
    variables: list[set[int]]  # the old values of each variable that gets its result, which only its failure needs


class Variant(NamedTuple):
    backend: Backend
    donors: list[int | None]  # for each output, the position of the input that it is written over
    nbytes: int  # of the other outputs


class Fusion:
    """What all groups of one structure share: a body, and a variant for each set of inputs that are donated."""

    def __init__(self, name: str, body: Program, make: Callable[[dict[int, int]], Backend]) -> None:
        self.name, self.body, self._make = name, body, make
        made = {id: spec for each in body.instructions for id, spec in enumerate(each.step.outputs, each.output)}
        self.specs = [made[id] for id in body.outputs]
        self._variants: dict[tuple[int, ...], Variant | str] = {}

    def variant(self, donated: tuple[int, ...]) -> Variant:
        if donated not in self._variants:
            holders = buffers.assign_buffers(self.body, donated).holders
            donors = [holders[id] if holders[id] in donated else None for id in self.body.outputs]
            nbytes = sum(spec.nbytes for spec, donor in zip(self.specs, donors, strict=True) if donor is None)
            try:
                self._variants[donated] = Variant(self._make(holders), donors, nbytes)
            except Exception as error:  # remembered, since compiling again would be slow and fail again
                self._variants[donated] = str(error) if type(error) is Unsupported else repr(error)[:200]
        if isinstance(variant := self._variants[donated], str):
            raise Unsupported(variant)
        return variant


class Group(NamedTuple):
    """Ops that a back end runs in one go."""

    fusion: Fusion
    ops: Sequence[Prepared]
    ids: Sequence[int]  # of the ops
    inputs: Sequence[int]
    outputs: Sequence[int]
    fallback: Callable[[Collection[int]], Sequence[Any]]  # its plan, if the ops with these ids are to run singly
    immediates: Sequence[Any] = ()
    donors: Sequence[int] = ()  # positions in `inputs`


Planned: TypeAlias = Entry | Task | Group


class Pipeline:
    def __init__(self, steps: PreparedSteps) -> None:
        self._steps, self._hardware = steps, steps.hardware
        self._fusions: dict[Hashable, Fusion] = {}

    def plan_batch(self, entries: Sequence[Entry]) -> Sequence[Planned]:
        steps = self._steps
        ops = [steps[code] for code in {entry[STEP] for entry in entries if type(entry) is tuple}]
        if not any(op.is_large or op.step.op == FUSED for op in ops):
            return entries
        records = [entry for entry in entries if type(entry) is tuple]
        return self._plan(records, {entry for entry in entries if type(entry) is int}, steps)

    def plan_program(self, program: Program) -> tuple[Sequence[Planned], Steps]:
        """Its inputs are freed like any other value, as each call holds references of its own to them."""
        distinct = {id(step): step for step, _, _ in program.instructions}  # an unrolled loop repeats its steps
        steps = {key: self._steps.prepare(step) for key, step in distinct.items()}
        records = [(0, id(step), output, *operands) for step, output, operands in program.instructions]
        inputs = range(len(program.inputs))
        plan = self._plan(records, program.temporaries.union(inputs).difference(program.outputs), steps)
        ops = [steps[record[STEP]] for record in records]
        body = program._replace(outputs=tuple(id for id in dict.fromkeys(program.outputs) if id not in inputs))
        if (graph := self._hardware.capture(body, [op.call for op in ops])) is None:
            return plan, steps
        fusion, ids = Fusion("CUDA graph", body, lambda holders: graph), [record[OUTPUT] for record in records]
        return [Group(fusion, ops, ids, inputs, body.outputs, lambda single: plan)], steps

    def _plan(
        self, records: Sequence[Record], freed: set[int], steps: Steps, single: Collection[int] = ()
    ) -> list[Planned]:
        nodes = []
        for record in records:
            op, id = steps[record[STEP]], record[OUTPUT]
            outputs = (id,) if len(op.step.outputs) == 1 else tuple(range(id, id + len(op.step.outputs)))
            shape = None if id in single else op.block_shape
            nodes.append(Node((op, record), op.sources(record), outputs, shape, op.overtakes))
        groups = grouping.group(nodes, freed)
        plan: list[Planned] = list(freed.difference(*[dying for _, dying in groups]))
        for position, (members, dying) in enumerate(groups):
            node = members[0]
            op, record = node.item
            if node.shape is not None:
                plan += self._in_blocks(members, dying, steps)
            elif op.step.op == FUSED and record[OUTPUT] not in single:
                fallback = partial(self._plan, [record], dying, steps)
                plan.append(Group(self._compiled(op), [op], [record[OUTPUT]], node.sources, node.outputs, fallback))
            elif op.runs_programs:
                variables = _assigned(node, groups, position + 1)
                plan.append(Task(op, record, list(dying.intersection(node.sources)), variables))
            elif op.takes_buffer:
                variables = _assigned(node, groups, position + 1) if op.step.op == "setitem" else []
                plan.append(Task(op, record, buffers.donors(op.step, node.sources, dying.union(*variables)), variables))
            else:
                plan.append(record)
            plan += dying
        return plan

    def _in_blocks(self, members: list[Node], dying: set[int], steps: Steps) -> list[Planned]:
        ops, records = zip(*[node.item for node in members], strict=True)
        ids, fallback = [record[OUTPUT] for record in records], partial(self._plan, records, dying, steps)
        is_cheap = sum([op.nbytes for op in ops]) < MIN_BYTES and all(op.step.op in EXACT for op in ops)
        if is_cheap or len(ops) == self._hardware.workers.count == 1:
            return fallback(ids)
        inputs, outputs = grouping.boundary(members, dying)
        numbers = {id: number for number, id in enumerate(inputs + ids)}
        key = ops, *[numbers[id] for node in members for id in node.sources], *[numbers[id] for id in outputs]
        if (fusion := self._fusions.get(key)) is None:
            instructions = [Instruction(op.step, r[OUTPUT], r[OPERANDS:]) for op, r in zip(ops, records, strict=True)]
            body = grouping.body_of(instructions, inputs, outputs)
            calls = [op.call if op.kernel.writes_out else op.write for op in ops]
            fusion = self._add(key, "blocks", body, partial(Blocks, body, calls, workers=self._hardware.workers))
        immediates = [
            operand
            for op, record in zip(ops, records, strict=True)
            for role, operand in zip(op.step.roles, record[OPERANDS:], strict=True)
            if role is not Role.VALUE
        ]
        donors = [position for position, id in enumerate(inputs) if id in dying]
        return [Group(fusion, ops, ids, inputs, outputs, fallback, immediates, donors)]

    def _compiled(self, op: Prepared) -> Fusion:
        body = op.step.attrs["body"]
        return self._fusions.get(op) or self._add(op, "compiled loop", body, lambda _: self._hardware.compile(body))

    def _add(self, key: Hashable, name: str, body: Program, make: Callable[[dict[int, int]], Backend]) -> Fusion:
        if len(self._fusions) >= _CAPACITY:
            self._fusions.clear()
        return self._fusions.setdefault(key, Fusion(name, body, make))


def _assigned(node: Node, groups: Sequence[tuple[list[Node], set[int]]], start: int) -> list[set[int]]:
    """The dying old values of the variables to which an op's results are assigned straight after it."""
    variables, results = [], range(node.outputs[0], node.outputs[-1] + 1)
    for position in range(start, len(groups)):
        (later, *_), dying = groups[position]
        if later.item[0].kernel is not KERNELS["assign"] or later.sources[2] not in results:
            break
        if dying.issuperset(old := later.sources[:2]):
            variables.append(set(old))
    return variables
