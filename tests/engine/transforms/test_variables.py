"""Variables: assignment, and what a failed assignment leaves behind."""

import pickle

import numpy as np
import pytest
from helpers import CPU1, Gate, assert_same, failing, memory_meter

import eagre as eg
from eagre.errors import CancelledError, FailedPreconditionError, InvalidArgumentError


def test_assignments_apply_in_order_and_change_no_earlier_read(either_mode):
    v = same = eg.Variable([1.0, 2.0])
    before = v.read_value()
    v.assign([10, 20])
    v.assign_add([1.0, 2.0])
    v.assign_sub(5)
    v += 1
    v[0] = -1
    assert v is same
    assert_same(v, [-1, 18], "float32")
    assert_same(before, [1, 2], "float32")


def test_a_variable_is_usable_wherever_a_tensor_is(either_mode):
    v = eg.Variable([[1, 2], [3, 4]])
    assert_same(v @ v.T + eg.sum(v), [[15, 21], [21, 35]], "int32")
    assert_same(eg.concat([v[0], v[1]]), [1, 2, 3, 4])
    assert eg.get({"v": v})["v"].tolist() == [[1, 2], [3, 4]]


def test_a_variable_stays_on_its_device(either_mode):
    with eg.device("CPU:1"):
        v = eg.Variable([0.0, 0.0])
    with eg.device("CPU:0"):
        v.assign(eg.ones(2))
        v += eg.ones(2)
    assert v.device == v.read_value().device == CPU1
    assert_same(v, [2, 2])


def test_an_uninitialized_variable_cannot_be_read_until_it_is_assigned(either_mode):
    v = eg.Variable.uninitialized((2,), eg.float32)
    assert (v.shape, v.dtype) == ((2,), eg.float32)
    with pytest.raises(FailedPreconditionError, match="uninitialized"):
        (v + 1).numpy()
    v.assign([1, 2])
    assert_same(v, [1, 2], "float32")


@pytest.mark.parametrize(("value", "message"), [([1, 2, 3], "shape"), ([0.5, 1.5], "astype")])
def test_a_variable_keeps_its_shape_and_dtype(either_mode, value, message):
    v = eg.Variable([1, 2])
    with pytest.raises((InvalidArgumentError, TypeError), match=message):
        v.assign(value).numpy()
    eg.async_clear_error()
    assert_same(v, [1, 2], "int32")


def test_a_failed_assignment_fails_every_read_until_the_last_good_value_is_restored(ctx):
    v, other = eg.Variable([1.0, 2.0]), eg.Variable([0.0, 0.0])
    v.assign_add(1)
    v.assign_sub(failing("bad step"))
    v.assign_add(1)
    other.assign_add(1)
    for read in (v, v.read_value(), v * 2):
        with pytest.raises(InvalidArgumentError, match="bad step"):
            read.numpy()
    assert_same(other, [1, 1])
    eg.async_clear_error()
    assert_same(v, [2, 3])
    assert_same(v.assign_add(1), [3, 4])


def test_a_later_assignment_does_not_hide_a_failed_one(ctx):
    v = eg.Variable([1.0, 2.0])
    v.assign(failing("bad step"))
    v.assign([5.0, 6.0])
    with pytest.raises(InvalidArgumentError, match="bad step"):
        v.numpy()


def test_the_last_good_value_of_a_large_variable_is_never_overwritten(ctx):
    v = eg.Variable(eg.zeros(100_000))
    for _ in range(5):
        v += 1
    v.assign(eg.check_numerics((v + 1) / 0))
    v += 1
    eg.async_clear_error()
    assert_same(v, np.full(100_000, 5, np.float32))


def test_a_cancelled_update_leaves_the_last_good_value(ctx):
    v = eg.Variable([1.0, 2.0]).wait()
    with Gate() as gate:
        v += gate.tensor()
        eg.cancel()
        with pytest.raises(CancelledError):
            v.numpy()
    eg.async_clear_error()
    assert_same(v, [1, 2])


def test_cancelling_does_not_destroy_a_variable_just_made_from_host_data(ctx):
    with Gate() as gate, eg.device("CPU:0"):
        gate.tensor()
        v = eg.Variable([1.0, 2.0])
        eg.cancel()
    eg.async_clear_error()
    assert_same(v, [1, 2])


@pytest.mark.parametrize("size", [10, 100_000])
def test_a_variable_holds_one_value_however_often_it_is_assigned(ctx, size):
    gained = memory_meter(ctx)
    v = eg.Variable(eg.zeros(size, device="CPU:0"))
    for _ in range(20):
        v += 1
    assert gained() == 4 * size
    del v
    assert gained() == 0


def test_a_variable_cannot_be_pickled(ctx):
    with pytest.raises(TypeError, match="read_value"):
        pickle.dumps(eg.Variable(1.0))


SIZE = 1 << 20


def growth(ctx, work):
    """The least that the device's peak grows in a few runs: a batch that ends at the write forces a copy."""

    def once():
        ctx.reset_memory_stats("CPU:0")
        before = ctx.get_memory_info("CPU:0")["current"]
        work()
        return ctx.get_memory_info("CPU:0")["peak"] - before

    return min(once() for _ in range(5))


def bump(x, index):
    x[index] += 1
    return x


def bump_thrice(x, index):
    return eg.while_loop(lambda state: state[1] < 3, lambda state: (bump(state[0], index), state[1] + 1), (x, 0))[0]


def bump_if(x, index):
    return eg.cond(index > 0, lambda: bump(x.copy(), index), lambda: x)


@pytest.mark.usefixtures("no_garbage")
@pytest.mark.parametrize("make", [eg.asarray, eg.Variable])
@pytest.mark.parametrize(
    "wrap", [lambda f: f, eg.function, eg.function(jit_compile=True)], ids=["eager", "traced", "jit"]
)
def test_a_write_of_one_item_copies_nothing(ctx, make, wrap):
    x, index, step = make(eg.zeros(SIZE, device="CPU:0")), eg.asarray(5, device="CPU:0"), wrap(bump)
    assert growth(ctx, lambda: step(x, index)) < 1000
    assert (x[5].item(), eg.sum(x).item()) == (5, 5)


@pytest.mark.usefixtures("no_garbage")
@pytest.mark.parametrize(("function", "total"), [(bump_thrice, 15), (bump_if, 5)])
def test_a_write_inside_control_flow_copies_nothing(ctx, function, total):
    v, index = eg.Variable(eg.zeros(SIZE, device="CPU:0")), eg.asarray(5, device="CPU:0")
    step = eg.function(lambda index: v.assign(function(v.read_value(), index)))
    assert growth(ctx, lambda: step(index)) < 1000
    assert (v[5].item(), eg.sum(v).item()) == (total, total)


@pytest.mark.parametrize("wrap", [lambda f: f, eg.function])
def test_a_write_spares_earlier_reads_of_a_large_variable_and_other_variables_with_its_value(ctx, wrap):
    v, step = eg.Variable(eg.zeros(SIZE)), wrap(bump)
    for keep in (eg.Variable.read_value, eg.Variable, lambda v: v[::-1]):
        kept, total = keep(v), eg.sum(v)
        step(v, 5)
        assert eg.sum(kept).item() == total.item() == eg.sum(v).item() - 1
        del kept


def test_a_call_that_fails_after_a_write_leaves_the_last_good_value_of_a_large_variable(ctx):
    v = eg.Variable(eg.zeros(SIZE))

    @eg.function
    def step(indices, divisor):
        v[indices] = 1 / divisor
        return eg.check_numerics(v[indices])

    step(eg.asarray([1, 2]), eg.asarray(2.0))
    step(eg.asarray([2, 3, 3]), eg.asarray(0.0))
    with pytest.raises(InvalidArgumentError, match="infinite"):
        v.numpy()
    eg.async_clear_error()
    v[eg.asarray([4, SIZE])] = 9
    with pytest.raises(IndexError):
        v.numpy()
    eg.async_clear_error()
    assert (v[:5].tolist(), eg.sum(v).item()) == ([0, 0.5, 0.5, 0, 0], 1)
