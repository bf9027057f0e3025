"""A function's graph and programs as text, protobuf and dot. The IR is eagre's own; only field numbers are XLA's."""

import bisect
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from eagre.devices.backends.compiler.cuda_source import cuda_source
from eagre.devices.backends.compiler.llvm_source import llvm_source
from eagre.devices.backends.compiler.loops import Loop
from eagre.devices.execution import jit
from eagre.devices.execution.buffers import assign_buffers
from eagre.devices.protocol.instructions import Role
from eagre.devices.protocol.programs import FUSED, Program
from eagre.engine.transforms.functions.executable import Executable
from eagre.engine.transforms.functions.graph import Dataflow, Node, Ref


class Line(NamedTuple):
    id: int
    op: str
    inputs: list[int]
    text: str
    detail: str = ""  # the graphs, programs and source inside it


class Computation(NamedTuple):
    name: str
    lines: list[Line]
    outputs: list[int]
    sizes: list[int]  # of its allocations


def _line(id: int, op: str, operands: list[tuple[bool, Any]], attrs: dict[str, Any], specs: Any, suffix: str) -> Line:
    """`operands` says of each whether it is an id."""
    nested = {name: value for name, value in attrs.items() if isinstance(value, Dataflow | Program)}
    shown = [
        f"%{x:d}" if is_id else repr(x) if isinstance(x, int | float | complex) else "..." for is_id, x in operands
    ]
    shown += [f"{k}={v}" for k, v in attrs.items() if k not in (*nested, "precision", "specs", "attributes", "device")]
    text = f"%{id} = {op}({', '.join(shown)}) -> {'; '.join(map(str, specs))}{suffix}"
    inner = [_traced(value) if isinstance(value, Dataflow) else _program(value, name) for name, value in nested.items()]
    return Line(id, op, [int(x) for is_id, x in operands if is_id], text, _text(inner))


def _node_line(node: Node) -> Line:
    operands = [(type(x) is Ref, x) for x in node.operands]
    return _line(node.output, node.op.name, operands, node.attrs, node.specs, f" on {node.scope}" if node.scope else "")


def _traced(flow: Dataflow) -> Computation:
    lines = [Line(int(ref), "parameter", [], f"%{ref:d} = parameter -> {spec}") for ref, spec in flow.inputs.items()]
    return Computation(flow.name, lines + [_node_line(node) for node in flow.nodes], list(map(int, flow.outputs)), [])


def _program(program: Program, name: str, *, gpu: bool = False) -> Computation:
    buffers, holders = assign_buffers(program)
    lines = [Line(id, "parameter", [], f"%{id} = parameter -> {spec}") for id, spec in enumerate(program.inputs)]
    for step, id, operands in program.instructions:
        pairs = [(role is Role.VALUE, x) for role, x in zip(step.roles, operands, strict=True)]
        line = _line(id, step.op, pairs, step.attrs, step.outputs, f" in buffer {holders[id]}")
        if step.op == FUSED:
            loop = Loop.of(step.attrs["body"])
            source = cuda_source(loop.structure, loop.reduction) if gpu else llvm_source(loop.structure)
            line = line._replace(detail=line.detail + source)
        lines.append(line)
    return Computation(name, lines, list(program.outputs), [spec.nbytes for spec in buffers])


def _optimized(executable: Executable) -> Iterator[Computation]:
    runtime = executable.placement.context._runtime
    for stage in executable.stages:
        if isinstance(stage, Node):
            yield Computation("driven by the client", [_node_line(stage)], list(stage.outputs), [])
        else:
            queue = stage.beside.queue
            real_gpu = queue.is_gpu and not runtime.devices[queue.device].simulated
            shows_groups = executable.placement.flow.jit_compile and not queue.is_gpu
            program = jit.fuse(stage.program, lambda element: True) if shows_groups else stage.program
            yield _program(program, f"{program.name} on {queue.device}", gpu=real_gpu)


def _text(computations: list[Computation]) -> str:
    blocks = []
    for name, lines, outputs, _ in computations:
        body = "".join(f"{line.text}\n{textwrap.indent(line.detail, '  ')}" for line in lines)
        body += f"return {', '.join(f'%{id}' for id in outputs)}\n"
        blocks.append(f"{name} {{\n{textwrap.indent(body, '  ')}}}\n")
    return "".join(blocks)


def _dot(computations: list[Computation]) -> str:
    def quoted(text: str) -> str:
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;").replace("\n", "\\n") + '"'

    rows = ["digraph {", "  node [shape=box];"]
    for number, (name, lines, _, _) in enumerate(computations):
        rows.append(f"  subgraph cluster_{number} {{ label={quoted(name)};")
        rows += [f"    n{number}_{line.id} [label={quoted(line.text)}];" for line in lines]
        firsts = sorted(line.id for line in lines)
        for line in lines:  # an op's later outputs belong to the node of its first
            sources = [firsts[at - 1] for id in line.inputs if (at := bisect.bisect_right(firsts, id))]
            rows += [f"    n{number}_{source} -> n{number}_{line.id};" for source in sources]
        rows.append("  }")
    return "\n".join([*rows, "}\n"])


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _message(*fields: tuple[int, int | str | bytes]) -> bytes:
    parts = []
    for number, value in fields:
        if isinstance(value, int):
            parts += [_varint(number << 3), _varint(value)]
        else:
            data = value.encode() if isinstance(value, str) else value
            parts += [_varint(number << 3 | 2), _varint(len(data)), data]
    return b"".join(parts)


def _module_proto(name: str, computations: list[Computation]) -> bytes:
    """An `HloModuleProto`: name 1, computations 3; in each, name 1 and instructions 2."""

    def instruction(line: Line) -> bytes:  # name 1, opcode 2, id 35, operand_ids 36
        return _message((1, f"%{line.id}"), (2, line.op), (35, line.id), *((36, id) for id in line.inputs))

    bodies = (_message((1, c.name), *((2, instruction(line)) for line in c.lines)) for c in computations)
    return _message((1, name), *((3, body) for body in bodies))


def _proto(name: str, computations: list[Computation]) -> bytes:
    """An `HloProto`: hlo_module 1, buffer_assignment 3, whose buffer_allocations 3 have index 1 and size 2."""
    sizes = [size for computation in computations for size in computation.sizes]
    allocations = _message(*((3, _message((1, index), (2, size))) for index, size in enumerate(sizes)))
    return _message((1, _module_proto(name, computations)), (3, allocations))


def show(traced: Dataflow, executable: Executable, stage: str = "hlo") -> str | bytes:
    name = traced.name
    stages: dict[str, Callable[[], str | bytes]] = {
        "hlo": lambda: _text([_traced(traced)]),
        "hlo_serialized": lambda: _module_proto(name, [_traced(traced)]),
        "optimized_hlo": lambda: _text(list(_optimized(executable))) or f"{name} {{}}\n",
        "optimized_hlo_serialized": lambda: _module_proto(name, list(_optimized(executable))),
        "optimized_hlo_proto_serialized": lambda: _proto(name, list(_optimized(executable))),
        "optimized_hlo_dot": lambda: _dot(list(_optimized(executable))),
    }
    if stage not in stages:
        raise ValueError(f"unknown stage {stage!r}; the stages are {', '.join(stages)}")
    return stages[stage]()
