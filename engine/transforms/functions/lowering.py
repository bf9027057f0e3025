"""Places a graph, and cuts it wherever the device changes into programs that one instruction each calls."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from eagre.devices.protocol.dtypes import bool_
from eagre.devices.protocol.instructions import Step
from eagre.devices.protocol.names import DeviceName, parse_name
from eagre.devices.protocol.programs import Instruction, Program
from eagre.devices.protocol.specs import Spec
from eagre.engine.base.sites import current_site
from eagre.engine.client.queues import DeviceQueue
from eagre.engine.core.planning import Beside, Plan, make_plan, warn_of_moves
from eagre.engine.core.tensor import Tensor
from eagre.engine.ops.filling import FULL
from eagre.engine.runtime.context import Context
from eagre.engine.runtime.scope import Scope, entered
from eagre.engine.runtime.value import Kind
from eagre.engine.transforms.functions.graph import Dataflow, Node, Ref, issue
from eagre.engine.transforms.functions.plans import Plans

_TOKEN = Spec(bool_, ())
_FOLD_BYTES = 1 << 20  # a folded value stays on its device for as long as the function is cached


class Placed(NamedTuple):
    node: Node
    step: Step
    kind: Kind  # of its first output
    driven: bool  # a collective, or a `cond` or loop over several devices, which the client must drive

    @property
    def queue(self) -> DeviceQueue:
        return self.kind.queue


class ProgramSegment(NamedTuple):
    """A program, and the graph's ids of its inputs and outputs."""

    program: Program
    beside: Kind
    inputs: list[int]
    outputs: list[int]


class PlacedGraph:
    """A graph's ops on their devices, for inputs of given kinds."""

    def __init__(
        self, context: Context, flow: Dataflow, inputs: Sequence[Kind], scope: DeviceName | None, *, fold: bool = True
    ) -> None:
        self.context, self.flow = context, flow
        self.kinds: dict[int, Kind] = dict(zip(flow.inputs, inputs, strict=True))
        self.constants: dict[int, Tensor] = {}
        self.folded: list[tuple[Node, str]] = []  # with their devices
        self.placed: list[Placed] = []
        self._plans = Plans(context._runtime)
        for node in flow.nodes:
            plan = self._plan(node, node.scope_within(scope))
            if fold and self._is_constant(node, plan):
                self._fold(node, scope)
            else:
                self.kinds.update(zip(node.outputs, plan.kinds, strict=True))
                step = None if node.op.exchanges else self._nest(node, plan) if node.op.drive else plan.step
                self.placed.append(Placed(node, step or plan.step, plan.kinds[0], driven=step is None))

    def stages(self, *, tokens: bool) -> list[ProgramSegment | Node]:
        """Runs of ops on one device, and driven ops. With `tokens`, each run also ends with a token output."""
        runs = [
            list(run)
            for _, run in itertools.groupby(self.placed, lambda placed: id(placed) if placed.driven else placed.queue)
        ]
        needed: set[int] = set(self.flow.outputs)
        stages: list[ProgramSegment | Node] = []
        for run in reversed(runs):
            made = [id for placed in run for id in placed.node.outputs]
            inputs: list[int] = sorted({ref for placed in run for ref in placed.node.refs}.difference(made))
            outputs = [id for id in made if id in needed]
            if run[0].driven:
                stages.append(run[0].node)
            else:
                stages.append(self.segment(run, inputs, outputs, run[0].kind, token=tokens))
            needed.update(inputs)
        return stages[::-1]

    def segment(
        self, run: Sequence[Placed], inputs: list[int], outputs: list[int], beside: Kind, *, token: bool
    ) -> ProgramSegment:
        """With `token`, the program takes and gives one more value, which fails if an earlier effect did."""
        local = {id: position for position, id in enumerate(inputs)}
        specs = [self.kinds[id].spec for id in inputs] + [_TOKEN] * token
        instructions = []
        free = len(specs)
        for placed in run:
            operands = tuple(local[x] if type(x) is Ref else x for x in placed.node.operands)
            instructions.append(Instruction(placed.step, free, operands))
            local.update(zip(placed.node.outputs, itertools.count(free), strict=False))
            free += len(placed.node.specs)
        results = [local[id] for id in outputs]
        if token:
            attrs = {"shape": (), "dtype": bool_, "device": Beside(beside)}
            plan = make_plan(self.context._runtime, FULL, [bool], attrs, Scope(), current_site())
            instructions.append(Instruction(plan.step, free, (True,)))
            results.append(free)
        return ProgramSegment(
            Program(self.flow.name, tuple(specs), tuple(instructions), tuple(results)), beside, inputs, outputs
        )

    def _plan(self, node: Node, scope: DeviceName | None) -> Plan:
        kinds: list[Any] = [self.kinds[x] if type(x) is Ref else type(x) for x in node.operands]
        plan = self._plans.of(node.op, kinds, node.attrs_given(kinds.__getitem__), scope, node.site)
        warn_of_moves(plan, kinds)
        return plan

    def _is_constant(self, node: Node, plan: Plan) -> bool:
        small = all(spec.complete and spec.nbytes <= _FOLD_BYTES for spec in plan.step.outputs)
        pure = not (node.effect or node.op.drive)
        return node.op.host_data or (small and pure and all(ref in self.constants for ref in node.refs))

    def _fold(self, node: Node, scope: DeviceName | None) -> None:
        """Runs an op once, now, with the kernel that every call would have used."""
        with self.context.as_default(), entered(scope, False, None):
            tensors = issue(node, [self.constants[x] if type(x) is Ref else x for x in node.operands])
        self.constants.update(zip(node.outputs, tensors, strict=True))
        self.kinds.update(zip(node.outputs, (tensor._value.kind for tensor in tensors), strict=True))
        self.folded.append((node, tensors[0].device))

    def _nest(self, node: Node, plan: Plan) -> Step | None:
        """A `cond` or loop with its graphs as programs; `None` if one of them leaves its device."""
        attrs = dict(plan.step.attrs)
        for name, flow in node.attrs.items():
            if isinstance(flow, Dataflow):
                here = [Kind(spec, plan.queue, True, False, False) for spec in flow.inputs.values()]
                inner = PlacedGraph(self.context, flow, here, parse_name(plan.queue.device), fold=False)
                if any(placed.driven or placed.queue is not plan.queue for placed in inner.placed):
                    return None
                whole = inner.segment(inner.placed, list(flow.inputs), list(flow.outputs), plan.kinds[0], token=False)
                attrs[name] = whole.program
        attrs.pop("specs")
        return plan.step._replace(attrs=attrs)
