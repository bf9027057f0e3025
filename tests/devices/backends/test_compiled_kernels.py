"""The fusing compiler: what it gathers, and that its kernels agree with NumPy's. No test needs Ray or a GPU."""

import itertools
import pickle
import subprocess
import sys

import numpy as np
import pytest
from device_programs import Device, op_by_op, trace

from eagre.devices.backends import hardware
from eagre.devices.backends.compiler.cpu_source import cpu_source
from eagre.devices.backends.compiler.cuda_source import OPTIONS, cuda_source
from eagre.devices.backends.compiler.formulas import DTYPES, ELEMENTARY, formula_of
from eagre.devices.backends.compiler.loops import Loop
from eagre.devices.execution.grouping import MAX_OPS, fuse
from eagre.devices.kernels.elementwise import UFUNCS
from eagre.devices.protocol import errors
from eagre.devices.protocol.failures import Failure
from eagre.devices.protocol.programs import COND, FUSED, Instruction

pytest.importorskip("numba")

X = np.linspace(-3, 3, 24, dtype="float32").reshape(4, 6)


def ops(program):
    """The names of a program's ops, with a list for the body of each fused one."""
    return [ops(step.attrs["body"]) if step.op == FUSED else step.op for step, _, _ in program.instructions]


def bodies(program):
    return [step.attrs["body"] for step, _, _ in program.instructions if step.op == FUSED]


def compiled(program, *arrays, threads=2, give_ups=()):
    device = Device(threads).put(*arrays)
    fallbacks, results = device.fallbacks(), device.call(fuse(program))
    assert not device.executor.failures
    assert [reason for path, reason in fallbacks() if path == "compiled loop"] == list(give_ups)
    return results


def assert_identical(actual, expected, what=""):
    np.testing.assert_array_equal(actual, expected, what, strict=True)
    if expected.dtype.kind == "f":
        np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]), what)


def edges(dtype):
    if dtype.kind == "f":
        info = np.finfo(dtype)
        magnitudes = np.array([0, info.smallest_subnormal, info.tiny, 0.5, 1, 2.5, 7, info.max, np.inf, np.nan], dtype)
        return np.concatenate([magnitudes, -magnitudes])
    if dtype.kind == "b":
        return np.array([False, True])
    info = np.iinfo(dtype)
    return np.array(
        [x for x in (info.min, -7, -1, 0, 1, 3, info.bits - 1, info.bits, 64, info.max) if x >= info.min], dtype
    )


def every_formula(dtype):
    """A program with each exactly rounded op that the compiler takes for this dtype, and all pairs of edge cases."""
    x, y = (grid.ravel() for grid in np.meshgrid(edges(dtype), edges(dtype)))

    def function(xp, x, y):
        results = [xp.where(x, x, y), *(xp.astype(x, dtype=target) for target in DTYPES)]
        for name in sorted(UFUNCS.keys() - {*ELEMENTARY, "pow"}):
            if dtype.name in UFUNCS[name] and not (dtype.kind == "b" and name in "negative positive sign subtract"):
                results.append(xp.apply(name, *(x, y)[: getattr(np, name).nin]))
        return results

    program = trace(function, x, y)
    taken = [i for i in program.instructions if formula_of(i) and i.step.op not in ELEMENTARY]
    return program._replace(instructions=tuple(taken), outputs=tuple(i.output for i in taken)), x, y


# What is gathered.


def test_a_chain_and_its_reduction_become_one_instruction_with_only_the_needed_outputs():
    program = fuse(trace(lambda xp, x: [y := xp.exp(x * 2.0), xp.sum(y + 1.0, axis=(-1,))], X))
    assert ops(program) == [["multiply", "exp", "add", "sum"]]
    assert [spec.shape for spec in program.instructions[0].step.outputs] == [(4, 6), (4,)]


def test_other_instructions_keep_their_order_and_do_not_split_a_chain_that_they_do_not_read():
    def function(xp, x):
        y = x * 2.0
        z = xp.sin(x)
        return xp.cos(y + z), xp.sum(x - 1.0 - x, axis=(0,))

    program = trace(function, X)
    assert ops(fuse(program)) == ["sin", ["multiply", "add"], "cos", ["subtract", "subtract"], "sum"]
    for actual, expected in zip(compiled(program, X), op_by_op(program, X), strict=True):
        assert_identical(actual, expected)


def test_a_single_op_is_compiled_only_if_it_is_large():
    assert ops(fuse(trace(lambda xp, x: xp.exp(x), X))) == ["exp"]
    assert ops(fuse(trace(lambda xp, x: xp.exp(x), np.ones(1 << 16)))) == [["exp"]]


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda xp, x: x * x + x, X.astype("complex64")),
        (lambda xp, x: x * x + x, X.astype("float16")),
        (lambda xp, x: x * x + x, X[:0]),
        (lambda xp, x: xp.pow(xp.pow(x, 2), x), X.astype("int32")),
        (lambda xp, x: [x > 300, x > 400], X.astype("int8")),
        (lambda xp, x: [xp.astype(x, dtype=np.dtype(name)) for name in ("int8", "int32")], X),
    ],
)
def test_what_has_no_exact_formula_is_left_alone(function, x):
    program = trace(function, x)
    assert fuse(program) == program


def test_a_long_chain_is_cut_into_kernels_that_share_their_source():
    def function(xp, x):
        for step in range(3 * MAX_OPS):
            x = x + float(step)
        return x

    program = trace(function, X)
    assert len(bodies(fuse(program))) == 3
    assert len({cpu_source(Loop(body)) for body in bodies(fuse(program))}) == 1
    assert_identical(compiled(program, X)[0], function(np, X))


def test_the_branches_of_a_condition_are_fused():
    branch, yes = trace(lambda xp, x: x * x + 1.0, X), np.array(True)
    outer = trace(lambda xp, p, x: p * x, yes, X)
    step = outer.instructions[0].step._replace(op=COND, attrs=dict.fromkeys(("if_true", "if_false"), branch))
    outer = outer._replace(instructions=(Instruction(step, 2, (0, 1)),))
    assert ops(fuse(outer).instructions[0].step.attrs["if_false"]) == [["multiply", "add"]]
    assert_identical(compiled(outer, yes, X)[0], X * X + 1)


def test_fusing_and_writing_source_import_no_compiler():
    script = """if True:
        import pickle, sys
        from eagre.devices.backends.compiler import cpu_source, cuda_source, loops
        from eagre.devices.execution.grouping import fuse
        body = fuse(pickle.load(sys.stdin.buffer)).instructions[0].step.attrs["body"]
        assert "tanh" in cpu_source.cpu_source(loops.Loop(body)) and "tanh" in cuda_source.cuda_source(loops.Loop(body))
        assert not {"numba", "llvmlite", "cupy"} & sys.modules.keys()"""
    program = pickle.dumps(trace(lambda xp, x: xp.tanh(x + 1.0), X))
    assert subprocess.run([sys.executable, "-c", script], input=program, timeout=60).returncode == 0


# What the kernels compute.


@pytest.mark.parametrize(
    "dtype", [np.dtype(x) for x in ("bool", "int8", "int64", "uint16", "uint64", "f4", "f8")], ids=str
)
def test_exact_ops_agree_with_numpy_on_edge_cases(dtype):
    program, x, y = every_formula(dtype)
    assert len(program.instructions) > 20
    assert all(step.op == FUSED for step, _, _ in fuse(program).instructions)
    for (step, _, _), actual, expected in zip(
        program.instructions, compiled(program, x, y), op_by_op(program, x, y), strict=True
    ):
        if step.op in ("maximum", "minimum") and dtype.kind == "f":  # NumPy leaves the order of zeros open
            actual, expected = actual + 0, expected + 0
        assert_identical(actual, expected, f"{step.op} to {step.outputs[0]}")


def test_mixed_operands_promote_as_they_do_op_by_op():
    def function(xp, n, u, flag):
        return [
            n * 0.1,
            n / 3,
            n + u,
            n > 0.5,
            flag + 1,
            flag * 2.5,
            xp.where(flag, u, 1.5),
            xp.pow(n * 1.0, 3),
            u - True,
        ]

    arrays = np.arange(-5, 5, dtype="int32"), np.arange(10, dtype="uint8"), np.arange(10) % 3 == 0
    program = trace(function, *arrays)
    assert len(fuse(program).instructions) == 1
    for actual, expected in zip(compiled(program, *arrays), op_by_op(program, *arrays), strict=True):
        assert_identical(actual, expected)


def ulps(actual, exact):
    """The error in units of the last place of `actual`'s dtype, against more precise values."""
    return np.abs(actual - exact) / np.spacing(np.abs(exact.astype(actual.dtype)))


@pytest.mark.parametrize("dtype", [np.dtype("float32"), np.dtype("float64")], ids=str)
@pytest.mark.parametrize("name", ELEMENTARY)
@np.errstate(all="ignore")
def test_elementary_functions_are_within_four_ulp_and_exact_at_the_edges(name, dtype):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    any_bits = np.frombuffer(random.bytes(50_000 * dtype.itemsize), dtype)
    near = [random.uniform(-width, width, 20_000) + centre for centre in (0, 1) for width in (1e-3, 1, 20)]
    limits = [np.log(limit) + np.linspace(-2, 2, 5000) for limit in (info.max, info.tiny, info.smallest_subnormal)]
    x = np.concatenate([edges(dtype), any_bits, *near, *limits], dtype=dtype)
    program = trace(lambda xp, x: xp.apply(name, x), x)
    assert ops(fuse(program)) == [[name]]
    (actual,), exact = compiled(program, x), getattr(np, name)(x.astype(np.longdouble))
    rounded = exact.astype(dtype)
    special = ~np.isfinite(rounded) | (exact == 0) | ~np.isfinite(x)
    assert_identical(actual[special], rounded[special])
    assert ulps(actual, exact)[~special].max() <= 4


def broadcasting(xp, a, b, c, d):
    y = xp.sigmoid(a * b + c) - d
    return y, xp.sum(y, axis=(1, 2), keepdims=True)


def broadcast_inputs():
    random = np.random.default_rng(0)
    return random.random((2500, 70, 5)).T, random.random((70, 1)), random.random((5, 1, 2500)), np.array(2.0)


def test_broadcast_and_strided_inputs_give_the_same_bits_on_any_number_of_threads():
    arrays = broadcast_inputs()
    program = trace(broadcasting, *arrays)
    assert len(fuse(program).instructions) == 1
    for one, three, expected in zip(
        compiled(program, *arrays, threads=1),
        compiled(program, *arrays, threads=3),
        op_by_op(program, *arrays),
        strict=True,
    ):
        assert_identical(one, three)
        np.testing.assert_allclose(one, expected, rtol=1e-12, strict=True)


REDUCTIONS = list(itertools.product(("sum", "prod", "mean", "max", "min"), ("int8", "float32")))


@pytest.mark.parametrize(("name", "dtype"), REDUCTIONS)
def test_reductions_agree_with_numpy(name, dtype):
    x = np.random.default_rng(0).uniform(0.99, 1.01, (4, 5000)).astype(dtype)
    if dtype == "int8":
        x = 2 * np.random.default_rng(0).integers(-60, 60, x.shape, dtype) + 1
    else:
        x[1, 4100], x[2, 7] = np.nan, np.inf
    for axis in (None, (1,)):
        program = trace(lambda xp, x, axis=axis: xp.apply(name, xp.negative(x), axis=axis), x)
        assert ops(fuse(program)) == [["negative", name]]
        tolerance = 1e-4 if dtype == "float32" else 0
        np.testing.assert_allclose(compiled(program, x)[0], op_by_op(program, x)[0], rtol=tolerance, strict=True)


def test_a_long_sum_is_correctly_rounded():
    x = np.full(1 << 22, -0.1, "float32")
    assert compiled(trace(lambda xp, x: xp.sum(xp.negative(x)), x), x) == [np.float32(0.1) * x.size]


# How they run.


def test_a_failed_input_is_passed_on_also_by_a_kernel_that_has_run_before():
    program, failure = fuse(trace(lambda xp, x: x * x + 1.0, X)), Failure("client", 0, errors.OpError, "planted")
    device = Device().put(X)
    device.call(program, keep=False)
    assert_identical(device.call(program)[0], X * X + 1)
    device.run([0, *program.outputs])
    assert device.put(failure).call(program) == [failure]
    assert device.memory.current == 0


def test_a_kernel_refuses_an_input_of_another_spec():
    (result,) = Device().put(X[:1].copy()).call(fuse(trace(lambda xp, x: x * x + 1.0, X)))
    assert "compiled for an input of (4, 6) float32" in result.message


def test_a_kernel_keeps_to_the_memory_limit():
    x = np.ones(1 << 16, "float32")
    (result,) = Device(limit=x.nbytes + 1).put(x).call(fuse(trace(lambda xp, x: x * x + 1.0, x)))
    assert result.error_type is errors.ResourceExhaustedError


def test_without_numba_the_body_runs_with_numpys_bits(monkeypatch):
    monkeypatch.setattr(hardware, "_has_numba", lambda: False)
    arrays = broadcast_inputs()
    program = trace(broadcasting, *(arrays := [array.copy() for array in arrays]))
    results = compiled(program, *arrays, give_ups=["Numba cannot be imported"])
    for actual, expected in zip(results, op_by_op(program, *arrays), strict=True):
        assert_identical(actual, expected)


# CUDA.


def nvrtc_errors(source):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"fused.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(OPTIONS), [option.encode() for option in OPTIONS])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])  # NVRTC writes to it, and short `bytes` are shared
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    return "" if status == nvrtc.nvrtcResult.NVRTC_SUCCESS else log.decode()


def test_all_generated_cuda_compiles():
    programs = [every_formula(dtype)[0] for dtype in DTYPES]
    programs.append(trace(broadcasting, *broadcast_inputs()))
    for dtype in ("float32", "float64"):
        programs.append(trace(lambda xp, x: [xp.pow(xp.apply(f, x), 3) for f in ELEMENTARY], X.astype(dtype)))
    for name, dtype in [*REDUCTIONS, ("max", "uint64"), ("min", "float64")]:
        programs.append(trace(lambda xp, x, name=name: xp.apply(name, x + 1), X.astype(dtype)))
    for program in programs:
        (body,) = bodies(fuse(program))
        source = cuda_source(Loop(body))
        assert nvrtc_errors(source) == ""
    assert "undefined" in nvrtc_errors(source.replace("x0[", "missing["))
