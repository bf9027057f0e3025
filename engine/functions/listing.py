"""Graphs as users inspect them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from eagre.engine.functions.graph import Dataflow, Node
from eagre.engine.functions.lowering import Placement


class GraphNode(NamedTuple):
    name: str
    op: str
    inputs: tuple[str, ...]
    device: str  # before placement, what the scopes inside the function ask for, which may be nothing


class GraphListing(NamedTuple):
    name: str
    nodes: list[GraphNode]


def listed(flow: Dataflow, nodes: Sequence[tuple[Node, str]] | None = None) -> GraphListing:
    """The graph's nodes, or the given ones with their devices."""
    names = {int(ref): f"input_{ref}" for ref in flow.inputs}
    rows = []
    for node, device in [(node, str(node.scope or "")) for node in flow.nodes] if nodes is None else nodes:
        op = "Const" if node.op.host_data else node.op.name
        name = f"{op}_{node.output}"
        rows.append(GraphNode(name, op, tuple(names[ref] for ref in node.refs), device))
        names.update({id: f"{name}:{offset}" if offset else name for offset, id in enumerate(node.outputs)})
    return GraphListing(flow.name, rows)


_collectors: ContextVar[tuple[list[GraphListing], ...]] = ContextVar("eagre_graphs", default=())


@contextmanager
def collect_graphs() -> Iterator[list[GraphListing]]:
    """Gives a list that receives the optimised, placed graph of each function called inside."""
    graphs: list[GraphListing] = []
    token = _collectors.set((*_collectors.get(), graphs))
    try:
        yield graphs
    finally:
        _collectors.reset(token)


def note_call(placement: Placement) -> None:
    for graphs in _collectors.get():
        nodes = placement.folded + [(placed.node, placed.lane.device) for placed in placement.placed]
        graphs.append(listed(placement.flow, sorted(nodes, key=lambda pair: pair[0].output)))
