"""On an executor in this process: loops, compiled or in blocks, must behave as their ops do one by one."""

import random

import device_programs
import numpy as np
import pytest
from device_programs import entries_of, op_by_op, trace

from eagre.devices.backends import hardware as hardware_module
from eagre.devices.backends.hardware import MIN_BLOCKED, Hardware, SimulatedGpu
from eagre.devices.execution import pipeline
from eagre.devices.execution.executor import Executor
from eagre.devices.execution.regions import Run
from eagre.devices.kernels.elementwise import UFUNCS
from eagre.devices.protocol import errors
from eagre.devices.protocol.failures import Failure

SHAPE = (515, 1031)  # its last block is ragged


def data(seed, shape=SHAPE, dtype="float32"):
    array = (4 * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)
    if array.dtype.kind == "f" and array.size > 1000:
        array.flat[::997] = np.resize([np.inf, -np.inf, 0.0, -0.0, 1e-42], array.flat[::997].size)
    return array


def assert_same_bits(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert a.tobytes() == b.tobytes() or plain_nans(a).tobytes() == plain_nans(b).tobytes()


def plain_nans(x):
    return np.where(np.isnan(x), np.nan, x)


def chain(xp, x):
    return xp.tanh(x * 2.0 + 1.0) * 3.0 - 1.0


def Device(**options):
    return device_programs.Device(**options, compiles=Device.compiles)


@pytest.fixture(autouse=True, params=["blocks", "compiled"])
def backend(request, monkeypatch):
    monkeypatch.setattr(hardware_module, "_BLOCKED_SECONDS", 0)
    monkeypatch.setattr(pipeline, "_PLAN_SECONDS", 0)
    Device.compiles = request.param == "compiled"
    return request.param


@pytest.fixture
def runs(monkeypatch, backend):
    """The number of ops in each loop that has run."""
    lengths, finish = [], Executor._finish

    def spy(self, group, inputs, outputs, bound):
        assert {each.name for each in bound.backends} == {backend}
        lengths.extend(map(len, group.parts))
        finish(self, group, inputs, outputs, bound)

    monkeypatch.setattr(Executor, "_finish", spy)
    return lengths


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_every_ufunc_gives_the_same_bits_in_a_loop(dtype, runs):
    x, y = data(0, (MIN_BLOCKED + 37,), dtype), data(1, (MIN_BLOCKED + 37,), dtype)
    names = [name for name, accepts in UFUNCS.items() if dtype in accepts and (name, dtype) != ("pow", "int32")]
    for name in names:
        program = trace(lambda xp, x, y, f=name: xp.apply(f, *(xp.positive(x), y)[: getattr(np, f).nin]), x, y)
        assert_same_bits(Device().put(x, y).call(program), op_by_op(program, x, y))
    assert runs == [2] * len(names)


@pytest.mark.parametrize("hardware", [Hardware, SimulatedGpu])
@pytest.mark.parametrize("seed", range(4))
def test_a_random_batch_gives_the_same_bits_wherever_it_is_cut_and_frees_everything(seed, hardware, runs):
    choice, shape = random.Random(seed), (700, 400)
    arrays = [data(0, shape), data(1, shape, "float64"), data(2, shape[::-1]).T, data(3, (400,)), data(4, (700, 1))]
    arrays.append(np.asarray(data(5, ())))

    def function(xp, *inputs):
        values = list(inputs[:3])
        for _ in range(40):
            a, b = choice.choice(values[-4:]), choice.choice([*values, *inputs, 0.5, 3])
            makers = [xp.add, xp.multiply, xp.subtract, lambda a, b: xp.where(a > b, a, 1.5), lambda a, b: xp.tanh(a)]
            values.append(choice.choice([*makers, lambda a, b: xp.astype(a, dtype=np.dtype("f4"))])(a, b))
        return [values[-1], *choice.sample(values[3:-1], 3)]

    program = trace(function, *arrays)
    expected, entries = op_by_op(program, *arrays), [*entries_of(program), *range(len(arrays))]
    for cuts in ([], sorted(choice.sample(range(len(entries)), 5))):
        device = Device(hardware=hardware).put(*(array.copy(order="K") for array in arrays))
        for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
            device.run(entries[start:stop])
        assert_same_bits([device.store.values[id] for id in program.outputs], expected)
        device.run(list(program.outputs))
        assert (device.memory.current, device.store.values) == (0, {})
    assert max(runs) > 2


def test_intermediates_take_no_memory(runs):
    x = data(0)
    device = Device().put(x)
    device.call(trace(lambda xp, x: (x + 1.0) * (x + 2.0) + (x + 3.0) * (x + 4.0), x))
    assert (runs, device.memory.peak) == ([7], 2 * x.nbytes)


def test_results_that_nothing_reads_take_no_memory():
    x = data(0)
    device = Device().put(x)
    device.call(trace(lambda xp, x: [x + 1.0 for _ in range(9)][-1], x))
    assert device.memory.peak == 2 * x.nbytes


def test_a_dying_input_gives_its_buffer_to_the_result(runs):
    x = data(0)
    program, expected = trace(chain, x), chain(np, x)
    device = Device(limit=x.nbytes).put(x)
    device.run([*entries_of(program), 0])
    assert device.store.values[program.outputs[0]] is x
    assert_same_bits([x], [expected])
    assert (runs, device.memory.current) == ([5], x.nbytes)


def test_a_result_never_takes_part_of_a_buffer_which_would_change_how_its_slices_are_kept():
    x = data(0)
    program = trace(lambda xp, x: xp.getitem(x * 1.0, pattern=((1, None, None),)) * 2.0, x)
    device = Device().put(x)
    (result,) = device.call(program)
    assert device.memory.current == x.nbytes + result.nbytes


def test_an_input_with_a_view_is_not_overwritten():
    x = data(0)
    device = Device().put(x)
    device.store.put(99, x[::-1], [0])
    device.run([*entries_of(trace(chain, x)), 0])
    assert_same_bits([x], [data(0)])


def test_an_op_that_fails_is_blamed_and_the_ops_before_it_ran_once():
    x = data(0, dtype="int8")
    first, second, *entries = entries_of(trace(lambda xp, x: [y := x + 1, (y + 2) * 2], x))
    device = Device().put(x.copy())
    device.run([first, (*second[:-1], 300), *entries, 0])
    (failure,) = device.executor.failures
    assert (failure.op, failure.site.lineno, "300" in failure.message) == ("add", 2, True)
    assert device.store.values[3] is failure
    assert_same_bits([device.store.values[1]], [x + 1])


def test_a_failed_input_fails_only_what_depends_on_it():
    x, failure = data(0), Failure("client", 0, errors.OpError, "planted")
    program = trace(lambda xp, x, y: [x * 2.0 + 1.0, x + y + 1.0, x - 1.0], x, x)
    good, bad, later = Device().put(x, failure).call(program)
    assert bad is failure
    assert_same_bits([good, later], [x * 2 + 1, x - 1])


def test_cancelled_ops_do_not_run():
    x = data(0)
    device = Device().put(x)
    device.executor.cancel_below = 100
    (result,) = device.call(trace(chain, x))
    assert result.error_type is errors.CancelledError


def test_the_op_that_passes_the_memory_limit_is_blamed():
    x = data(0)
    device = Device(limit=2 * x.nbytes).put(x)
    fits, too_much = device.call(trace(lambda xp, x: [x * 2.0 + 1.0, x - 1.0], x))
    assert_same_bits([fits], [x * 2 + 1])
    assert (too_much.error_type, too_much.op) == (errors.ResourceExhaustedError, "subtract")
    assert device.memory.peak == 2 * x.nbytes


def test_a_run_that_breaks_down_after_overwriting_its_input_fails(monkeypatch):
    def planted():
        raise MemoryError("planted")

    def finish(self, group, inputs, outputs, bound):
        real(self, group, inputs, outputs, bound._replace(works=[*bound.works, planted]))

    x, real = data(0), Executor._finish
    monkeypatch.setattr(Executor, "_finish", finish)
    program, device = trace(chain, x), Device().put(x)
    device.run([*entries_of(program), 0])
    assert device.store.values[program.outputs[0]].error_type is errors.ResourceExhaustedError
    assert device.memory.current == 0


@pytest.mark.parametrize("limit", [None, 3], ids=["fused", "short of memory"])
def test_the_slices_of_a_stencil_do_not_end_its_run(limit, runs):
    def stencil(xp, x, wide):
        left, right = ((None, None, None), (None, -2, None)), ((None, None, None), (2, None, None))
        return x * 4.0 - xp.getitem(wide, pattern=left) - xp.getitem(wide, pattern=right)

    x, wide = data(0, (700, 400)), data(1, (700, 402))
    program = trace(stencil, x, wide)
    device = Device(limit=limit and limit * x.nbytes).put(x, wide.copy())
    device.run([*entries_of(program), 1])
    result = device.store.values[program.outputs[0]]
    if limit:
        assert (result.error_type, result.op) == (errors.ResourceExhaustedError, "multiply")
    else:
        assert_same_bits([result], op_by_op(program, x, wide))
    assert (runs, device.memory.current) == (([], x.nbytes) if limit else ([3], 2 * x.nbytes))


def test_a_strided_operand_takes_only_its_own_op_out_of_a_group_and_that_is_counted(runs):
    x, device = data(0).T, Device()
    program, fallbacks = trace(lambda xp, x: (xp.tanh(x) * 2.0 + 1.0) * x, x), device.fallbacks()
    assert_same_bits(device.put(x).call(program), op_by_op(program, x))
    assert runs == [3]
    assert fallbacks() == {("loop", "an operand is not contiguous, and the bits could depend on strides"): 1}


@pytest.mark.parametrize(
    ("reason", "limit", "cancel_below", "x"),
    [
        ("an input failed", None, 0, Failure("client", 0, errors.OpError, "planted")),
        ("it was cancelled", None, 100, data(0)),
        ("ResourceExhaustedError", data(0).nbytes, 0, data(0)),
    ],
)
def test_a_group_that_gives_up_is_counted_with_its_reason(reason, limit, cancel_below, x):
    device = Device(limit=limit).put(x)
    device.executor.cancel_below, fallbacks = cancel_below, device.fallbacks()
    (result,) = device.call(trace(chain, data(0)))
    assert (type(result), fallbacks()) == (Failure, {("loop", reason): 1})


def test_an_op_that_may_take_long_never_overtakes_a_group():
    x, device = data(0), Device()
    program = trace(lambda xp, x: [x * 2.0 + 1.0, xp.sum(x, axis=0), x - 1.0], x)
    plan = device.executor.pipeline.plan_batch(entries_of(program))
    loops = [type(entry) is Run and entry.group.outputs(entry.row) for entry in plan if type(entry) is not int]
    assert loops == [(2,), False, (4,)]
