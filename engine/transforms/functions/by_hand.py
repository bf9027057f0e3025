"""Graphs that are built by hand, with placeholders for their inputs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from eagre.devices.protocol.dtypes import as_dtype
from eagre.devices.protocol.specs import Spec
from eagre.engine.base.blocks import Block, Changes
from eagre.engine.base.lazy import optree
from eagre.engine.core.tensor import Tensor, TensorLike
from eagre.engine.core.tensor_base import unwrapped
from eagre.engine.ops import arguments, creation
from eagre.engine.runtime.context import Context, context
from eagre.engine.runtime.scope import current_trace
from eagre.engine.transforms.functions import executable, listing, passes
from eagre.engine.transforms.functions.graph import Dataflow
from eagre.engine.transforms.functions.tracing import Trace
from eagre.engine.transforms.variable import assign_together

_MAX_CACHED = 16


class Placeholder(Tensor):
    """An input of a graph. Unlike other tensors it can be a dictionary's key, to be fed."""

    __slots__ = ()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)


class _GraphTrace(Trace):
    """The one kind of trace that takes placeholders. Its block runs once, so what is set there is set once."""

    def note_seed(self, context: Context, seed: int) -> None:
        pass

    def note_setting(self, name: str) -> None:
        pass

    def note_update(self, handle: Tensor) -> None:
        self.captures.discard(handle)  # from now on it is a tensor of this graph


class Graph:
    """Records the ops issued inside `as_default()`, for `run` to run."""

    def __init__(self) -> None:
        self._trace = _GraphTrace("graph", context())
        self._flows: dict[Any, Dataflow] = {}

    def as_default(self) -> "Block[Graph]":
        """Adds the ops inside to this graph, instead of running them."""

        def start(changes: Changes) -> Graph:
            self._flows.clear()
            self._trace.resume(changes)
            return self

        return Block(start)

    def get_operations(self) -> list[listing.GraphNode]:
        """The placeholders, then the ops in the order in which they were issued."""
        inputs = [listing.GraphNode(f"input_{value.id}", "Placeholder", (), "") for value in self._trace.parameters]
        return inputs + self._listing().nodes

    def _repr_html_(self) -> str:
        return self._listing()._repr_html_()

    def _listing(self) -> listing.GraphListing:
        flow = self._trace.dataflow([])
        self._trace.seal(flow)
        return listing.listed(flow)

    def run(self, fetches: Any, feeds: Mapping[Any, TensorLike] | None = None) -> Any:
        """Computes a tensor of this graph, or a nest of them, and runs all of its effects and assignments.

        `feeds` gives a value for each placeholder that this needs.
        """
        trace = self._trace
        wanted, structure = optree.tree_flatten(fetches)
        with Block(trace.resume):
            wanted = list(map(unwrapped, wanted))
        if not all(isinstance(x, Tensor) for x in wanted):
            raise TypeError("fetches must be a tensor of this graph, or nested lists, tuples and dicts of them")
        variables = [variable for variable, _ in trace.assigned.values()]
        with Block(trace.resume):
            flow = trace.dataflow([*wanted, *variables], assigns=bool(variables))
        trace.seal(flow)
        key = tuple(flow.outputs), len(flow.inputs)
        if key not in self._flows:
            if len(self._flows) >= _MAX_CACHED:
                self._flows.clear()
            self._flows[key] = self._without_unused_placeholders(passes.optimized(flow))
        flow = self._flows[key]
        with trace.context.as_default(), trace.context._assigning:
            outputs = executable.run(trace.context, flow, self._fed(flow, feeds or {}) + trace.supplied())
            assign_together(variables, outputs[len(wanted) :])
        return structure.unflatten(outputs[: len(wanted)])

    def _without_unused_placeholders(self, flow: Dataflow) -> Dataflow:
        used = {*flow.outputs, *(ref for node in flow.nodes for ref in node.refs)}
        unused = {value.id for value in self._trace.parameters} - used
        return replace(flow, inputs={ref: spec for ref, spec in flow.inputs.items() if ref not in unused})

    def _fed(self, flow: Dataflow, feeds: Mapping[Any, TensorLike]) -> list[Any]:
        given = {getattr(key, "_value", None): value for key, value in feeds.items()}
        if not given.keys() <= set(self._trace.parameters):
            raise ValueError("the keys of feeds must be placeholders of this graph")
        tensors = []
        for value in (value for value in self._trace.parameters if value.id in flow.inputs):
            spec = value.kind.spec
            if value not in given:
                raise ValueError(f"feeds lacks the {spec} placeholder made at\n{value.site}")
            tensors.append(creation.fitted(given[value], spec.dtype))
            if not spec.admits(Spec(spec.dtype, tensors[-1].shape)):
                raise ValueError(f"{tensors[-1]._spec} cannot feed the {spec} placeholder made at\n{value.site}")
        return tensors


def placeholder(dtype: Any, shape: Any = None) -> Tensor:
    """An input of the graph being built. `None` stands for any size, or any shape."""
    trace = current_trace()
    if not isinstance(trace, _GraphTrace):
        raise RuntimeError("a placeholder belongs to a graph: call this inside `with eg.Graph().as_default():`")
    precision = arguments.precision()
    tensor = object.__new__(Placeholder)
    tensor._value = trace.parameter(arguments.declared_spec(shape, as_dtype(dtype, precision), precision))._value
    return tensor
