"""The search for the first NaN, and memory by source line."""

import gc
import inspect
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import CPU0, CPU1, assert_same, bytes_held, eventually

import eagre as eg
from eagre.debug import first_nonfinite, memory_by_line
from eagre.devices.memory.allocator import Memory
from eagre.devices.memory.store import Store
from eagre.devices.memory.usage import LargestValues


def line():
    return inspect.currentframe().f_back.f_lineno


def checkpoint(context):
    """Cuts the log here."""
    runtime = context._runtime
    before = runtime.sender.history.checkpoint
    runtime.sender.run(runtime.supervisor.checkpoints.begin)
    assert eventually(lambda: runtime.sender.history.checkpoint is not before)


@pytest.fixture(autouse=True)
def fresh_log(ctx):
    """So that earlier tests' work brings about no checkpoint in the middle of this one."""
    checkpoint(ctx)


# The first NaN.


def test_it_finds_the_round_of_a_loop_in_which_a_value_overflowed():
    x, expected, rounds = eg.constant([1.0, 3.0]), np.float32([1, 3]), 0
    assert first_nonfinite(x) is None
    for _ in range(200):
        x, where = x * 2, line()
        x = x + 1
    with np.errstate(over="ignore"):
        while np.isfinite(expected * 2).all():
            expected, rounds = expected * 2 + 1, rounds + 1
    found = first_nonfinite(x - x)
    assert (found.op, found.device, found.lineno, found.dropped, found.caller) == ("multiply", CPU0, where, False, None)
    assert found.detail.startswith("1 infinite of 2 items, the first at (1,); its inputs: ")
    assert f"to {expected[1]:.4g}, 2" in repr(found)
    ops, record = Counter(), found
    while record.inputs:
        ops[(record := record.inputs[0]).op] += 1
    assert ops["add"] == rounds


def test_only_ops_behind_the_tensor_count_and_the_earliest_wins():
    x = eg.constant([0.0, 1.0])
    unrelated, early, late = eg.sqrt(x - 1), eg.log(x), 1 / x
    assert first_nonfinite(x + 1) is None
    assert first_nonfinite(late + early).op == "log"
    assert first_nonfinite(eg.exp(early)).op == "log"  # although that is finite again
    assert first_nonfinite(eg.isnan(unrelated)).op == "sqrt"
    assert first_nonfinite(early * x, nan_only=True).op == "multiply"
    assert first_nonfinite(early + late + unrelated[1], nan_only=True).op == "sqrt"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "complex64"])
def test_every_inexact_dtype_is_examined(dtype):
    zeros = eg.zeros(2, dtype=getattr(eg, dtype))
    assert first_nonfinite(zeros) is None
    assert first_nonfinite(-(zeros / zeros)).op == "divide"


def test_it_passes_strings_masks_empty_tensors_late_shapes_and_object_references():
    x = eg.from_object_ref(eg.constant([4.0, -1.0, 9.0]).object_ref())
    chosen = x[eg.constant(["a", "b", "c"]) != "a"]
    parts = eg.split(eg.reshape(eg.concat([chosen, eg.zeros(0)]), eg.shape(chosen)), 2)
    assert first_nonfinite(eg.sqrt(parts[1])) is None
    assert first_nonfinite(eg.sqrt(parts[0])).op == "sqrt"


@pytest.mark.parametrize("size", [2, 100_000])
def test_it_leads_through_moves_and_changes_nothing(ctx, no_garbage, size):
    data = np.linspace(-1, 1, size, dtype=np.float32)
    kept = eg.asarray(data, device="CPU:0") * 2
    result = eg.sum(eg.exp(eg.log(kept.cpu(1) + 1).cpu(0)) + kept)

    def state():
        return [(ctx.get_memory_info(name) | {"cached": 0}, ctx.get_transfer_info(name)) for name in (CPU0, CPU1)]

    before = state()
    found = first_nonfinite(result)
    assert (found.op, found.device, state()) == ("log", CPU1, before)
    assert_same(kept, data * 2)


@pytest.mark.parametrize("size", [2, 100_000])
def test_data_that_came_with_a_nan_is_blamed_where_it_was_given(size):
    with eg.device("CPU:1"):
        data, where = eg.asarray(np.full(size, np.nan, np.float32)), line()
    found = first_nonfinite(data.cpu(0) + 1)
    assert (found.op, found.lineno) == ("constant", where)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_it_names_the_op_inside_a_traced_function(jit_compile):
    def both(x):
        shifted = x - 2
        return eg.abs(shifted) + 1, eg.sqrt(shifted) * 2

    (good, bad), where = eg.function(jit_compile=jit_compile)(both)(eg.constant([1.0, 3.0])), line()
    found = first_nonfinite(bad)
    assert (found.op, found.function, found.lineno) == ("sqrt", "both", both.__code__.co_firstlineno + 2)
    assert (found.caller.lineno, found.caller.inputs[0].op) == (where, "constant")
    assert first_nonfinite(good) is None


def test_it_follows_the_branch_and_the_rounds_and_the_draws_that_a_function_took():
    @eg.function
    def descend(x, rounds):
        def body(state):
            count, x = state
            x = x - eg.random.uniform((), 1, 2)
            return count + 1, eg.cond(x > 0, lambda: x, lambda: x + eg.log(x))

        return eg.while_loop(lambda state: state[0] < rounds, body, (0, x))[1]

    assert first_nonfinite(descend(eg.constant(20.0), eg.constant(5))) is None
    assert first_nonfinite(descend(eg.constant(20.0), eg.constant(30))).op == "log"
    drawn = eg.random.uniform((1000,), -1, 1)
    assert first_nonfinite(eg.sqrt(drawn)).detail.startswith(f"{(drawn.numpy() < 0).sum()} NaN of 1,000")


def test_a_variable_is_followed_through_its_updates_but_not_past_an_overwrite():
    weights = eg.Variable([1.0, 2.0])
    step = eg.function(lambda: weights.assign(eg.log(weights)))
    for _ in range(4):
        step()
        weights.assign_add(0.0)
    assert first_nonfinite(weights).op == "log"
    weights.assign([1.0, 2.0])
    assert first_nonfinite(weights) is None


def test_a_failed_check_leads_to_the_cause_and_is_not_reported_again():
    weights = eg.Variable([1.0, 2.0])
    weights.assign(eg.check_numerics(eg.acos(weights), message="planted"))
    with pytest.raises(eg.errors.InvalidArgumentError, match="planted"):
        eg.async_wait()
    assert first_nonfinite(weights).op == "acos"
    eg.async_wait()
    eg.async_clear_error()
    assert first_nonfinite(weights) is None


def test_cancelled_work_is_not_run_after_all():
    weights = eg.Variable(1.0)
    endless = eg.function(lambda x: eg.while_loop(lambda x: x > 0, lambda x: x * 2, x))
    weights.assign(endless(weights))
    eg.cancel()
    with pytest.raises(eg.errors.CancelledError):
        first_nonfinite(weights)
    eg.async_clear_error()
    assert first_nonfinite(weights) is None


def test_it_names_the_component_of_a_parallel_tensor():
    pd = eg.ParallelDevice(["CPU:0", "CPU:1"])
    with pd:
        scaled = eg.random.uniform((2,), 1, 2) * pd.scalars([1.0, -1.0])
    assert first_nonfinite(eg.collective.all_reduce(scaled)) is None
    total = eg.collective.all_reduce(eg.log(scaled))
    for tensor in (total, pd.unpack(total)[0]):
        assert (first_nonfinite(tensor).op, first_nonfinite(tensor).device) == ("log", CPU1)
    assert first_nonfinite(pd.unpack(eg.log(scaled))[0]) is None


def test_an_impure_op_never_runs_again(tmp_path):
    calls = tmp_path / "calls"

    @eg.custom_op(pure=False)
    def load(*, value):
        with calls.open("a") as file:
            file.write(".")
        return np.float32([value])

    halve = eg.custom_op(lambda x: x / 2)
    kept, spoiled = load(value=-1), load(value=np.nan)
    assert first_nonfinite(eg.sqrt(halve(kept))).op == "sqrt"
    assert first_nonfinite(spoiled + 1).op == "load"
    for result in (eg.sqrt(load(value=-1)), eg.function(lambda: eg.sqrt(load(value=-1)))()):
        with pytest.raises(eg.errors.FailedPreconditionError, match="the impure op load is never run again"):
            first_nonfinite(result + 1)
    assert calls.read_text() == "...."


@pytest.mark.parametrize("size", [2, 100_000])
def test_it_starts_from_the_checkpoint_and_says_what_lies_before_it(ctx, size):
    double = eg.function(lambda x: x * 2)
    x, old = double(eg.ones(size) * 3), eg.log(eg.zeros(2)) + 1
    data = eg.constant([np.inf])
    checkpoint(ctx)
    x = double(x) - 13
    del double
    found = first_nonfinite(eg.sqrt(x := x + 0))
    assert (found.op, found.detail.endswith("its inputs: -1")) == ("sqrt", True)
    for tensor in (old, old * 2, old.cpu(1)):
        found = first_nonfinite(tensor)
        assert (bool(found), found.dropped, found.op) == (True, True, None)
        assert "dropped; a value after it had 2 infinite" in repr(found)
    assert (bool(first_nonfinite(x)), first_nonfinite(x).dropped) == (False, True)
    assert first_nonfinite(data.cpu(1) * 2).op == "constant"


@pytest.mark.gpu
def test_it_works_on_a_gpu_with_values_in_host_memory(gpu):
    x = eg.constant([4.0, 1.0]).gpu()
    found = first_nonfinite(eg.log(x - eg.astype(eg.size(x) + 1, eg.float32)).cpu())
    assert (found.op, found.device) == ("log", x.device)
    assert found.detail == "1 NaN of 2 items, the first at (1,); its inputs: -2 to 1"


def test_it_takes_only_a_tensor():
    with pytest.raises(TypeError, match="takes a tensor, not ndarray"):
        first_nonfinite(np.ones(2))


# Memory by line.


@pytest.mark.usefixtures("no_garbage")
def test_memory_is_credited_to_lines_and_adds_up(ctx):
    gc.collect()
    first = line()
    large = eg.ones((1000, 100))
    small = [eg.zeros(100) + 1 for _ in range(7)]
    shared = eg.Variable(large.T), eg.reshape(large, (-1,))  # <b>
    parallel = eg.ParallelDevice(["CPU:0", "CPU:1"]).scalars([1.0, 2.0]) + eg.zeros(1000)
    eg.exp(large)
    report = memory_by_line("CPU:0")
    ours = [(row.lineno - first, row.nbytes, row.tensors) for row in report if row.filename == __file__]
    assert ours == [(1, large.nbytes, 1), (4, 4000, 1), (2, 400 * len(small), 7)]
    assert report.total == bytes_held(ctx)
    assert f"test_debug.py:{first + 1}  large = eg.ones((1000, 100))" in repr(report)
    assert memory_by_line("CPU:1").total == bytes_held(ctx, "CPU:1") >= parallel._spec.nbytes
    del large
    report = memory_by_line("CPU:0")
    heir = next(row for row in report if row.filename == __file__)
    assert (heir.lineno - first, heir.nbytes, report.total) == (3, shared[1].nbytes, bytes_held(ctx))
    page = ElementTree.fromstring(report._repr_html_().replace("&ensp;", " "))
    assert "# <b>" in "".join(page.itertext())
    with pytest.raises(ValueError, match="No matching devices"):
        memory_by_line("CPU:9")


def test_running_out_of_memory_names_the_lines_that_held_it_at_that_moment():
    def train():
        activations = [eg.ones(1 << 18) for _ in range(3)]
        weights = eg.zeros(1 << 18)
        return eg.sum(eg.ones(1 << 44)) + eg.add_n([weights, *activations])  # all are dropped before the read

    with pytest.raises(eg.errors.ResourceExhaustedError) as caught:
        train().wait()
    largest, next_largest = str(caught.value).split("held by the results of\n")[1].splitlines()[:2]
    assert ("3 MiB" in largest, "activations = " in largest) == (True, True)
    assert ("1 MiB" in next_largest, "weights = " in next_largest) == (True, True)


def test_a_failure_stays_small_but_accounts_for_a_multitude_of_values():
    store = Store(Memory(1 << 30))
    for id in range(20_000):
        store.put(id, np.zeros(100 if id % 2 else 300, np.uint8))
    held = LargestValues(store)()
    assert len(held) <= 512
    assert sum(nbytes for _, nbytes in held) == pytest.approx(store.memory.current, rel=0.01)
    assert sum(nbytes for id, nbytes in held if id % 2) == pytest.approx(store.memory.current / 4, rel=0.3)
