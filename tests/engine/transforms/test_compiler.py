"""`jit_compile` and the compiler's stages, seen from the client."""

import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

import eagre as eg

pytestmark = pytest.mark.usefixtures("ctx")

STAGES = [
    "hlo",
    "hlo_serialized",
    "optimized_hlo",
    "optimized_hlo_serialized",
    "optimized_hlo_proto_serialized",
    "optimized_hlo_dot",
]


def parse_hlo_proto(data):
    """Reads the fields of XLA's `HloProto` that eagre fills, by XLA's numbers."""
    field = descriptor_pb2.FieldDescriptorProto
    messages = {
        "HloProto": [("hlo_module", 1, "Module"), ("buffer_assignment", 3, "Assignment")],
        "Module": [("name", 1, field.TYPE_STRING), ("computations", 3, "Computation")],
        "Computation": [("instructions", 2, "Instruction")],
        "Instruction": [("opcode", 2, field.TYPE_STRING)],
        "Assignment": [("buffer_allocations", 3, "Allocation")],
        "Allocation": [("size", 2, field.TYPE_INT64)],
    }
    file = descriptor_pb2.FileDescriptorProto(name="hlo.proto", syntax="proto3")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for label, number, kind in fields:
            typed = {"type_name": kind} if isinstance(kind, str) else {"type": kind}
            count = field.LABEL_REPEATED if label.endswith("s") else field.LABEL_OPTIONAL
            message.field.add(name=label, number=number, label=count, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("HloProto")).FromString(data)


def allocated(f, *args):
    proto = parse_hlo_proto(f.get_compiler_ir(*args)(stage="optimized_hlo_proto_serialized"))
    return sum(allocation.size for allocation in proto.buffer_assignment.buffer_allocations)


def test_every_stage_shows_the_program():
    @eg.function(jit_compile=True)
    def double(x):
        return 2 * x

    x = eg.ones((1000, 1000))
    stages = {stage: double.get_compiler_ir(x)(stage=stage) for stage in STAGES}
    assert all(stages.values()) and "fused kernel" in stages["optimized_hlo"] and "fused" not in stages["hlo"]
    module = parse_hlo_proto(stages["optimized_hlo_proto_serialized"]).hlo_module
    assert module.name == "double" and module.computations[0].instructions[0].opcode == "parameter"
    assert 8_000_000 <= allocated(double, x) < 16_000_000
    with pytest.raises(ValueError, match="optimized_hlo_dot"):
        double.get_compiler_ir(x)(stage="ptx")


@pytest.mark.usefixtures("no_garbage")
def test_the_buffer_assignment_is_the_memory_that_a_call_takes(ctx):
    @eg.function
    def chain(x):
        for _ in range(4):
            x = eg.tanh(x @ x)
        return x

    x = eg.ones((200, 200))
    before = ctx.get_memory_info("CPU:0")["current"] - x.nbytes
    ctx.reset_memory_stats("CPU:0")
    chain(x)
    assert ctx.get_memory_info("CPU:0")["peak"] - before == allocated(chain, x) == 3 * x.nbytes


def test_users_text_stays_text_in_dot():
    f = eg.function(lambda x: eg.check_numerics(x, '"]; evil -> node; ["\\'))
    dot = f.get_compiler_ir(eg.ones(1))(stage="optimized_hlo_dot")
    assert '\\"]; evil -> node; [\\"\\\\' in dot


STEPS = [
    lambda xp, a, b: a + b,
    lambda xp, a, b: a * b * 0.5,
    lambda xp, a, b: 1.5 - a,
    lambda xp, a, b: xp.tanh(a),
    lambda xp, a, b: xp.exp(-xp.abs(a)),
    lambda xp, a, b: xp.log(a * a + 1),
    lambda xp, a, b: xp.maximum(a, b),
    lambda xp, a, b: xp.where(a > b, a, b),
    lambda xp, a, b: a - xp.mean(b, axis=-1, keepdims=True),
    lambda xp, a, b: a / (1 + xp.max(xp.abs(b))),
    lambda xp, a, b: a[::-1] + b[0],
]


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_agree_eagerly_traced_and_compiled(seed):
    rng = np.random.default_rng(seed)
    script = [(rng.integers(len(STEPS)), rng.integers(2 + n, size=2)) for n in range(10)]

    def program(xp, *values):
        values = list(values)
        for step, (a, b) in script:
            values.append(STEPS[step](xp, values[a], values[b]))
        return values[-1], xp.sum(values[-2]), values[5]

    hosts = rng.standard_normal((2, *[(3, 5), (300, 700)][seed % 2])).astype(["float32", "float64"][seed % 3 == 0])
    tensors = [eg.asarray(host) for host in hosts]
    eager, traced, compiled = eg.get(
        [f(eg, *tensors) for f in (program, eg.function(program), eg.function(program, jit_compile=True))]
    )
    for wanted, *found in zip(program(np, *hosts), eager, traced, compiled, strict=True):
        np.testing.assert_array_equal(found[0], found[1], strict=True)
        for result in found:
            np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-4 if wanted.ndim else 0.05, strict=True)
