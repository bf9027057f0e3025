"""Failures as values: how they read, travel, are waited for, forgotten and cancelled."""

import collections
import enum
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import ray
from helpers import CPU0, CPU1, PATIENCE, Gate, assert_same, eventually, failing

import eagre as eg
from eagre.engine.core.dispatch import apply
from eagre.engine.ops.numerics import CHECK_NUMERICS
from eagre.errors import CancelledError, DeadlineExceededError, InvalidArgumentError, OpError

pytestmark = pytest.mark.usefixtures("ctx")


def project(a, b):
    return eg.matmul(a, b)


def error_of(tensor):
    with pytest.raises(OpError) as caught:
        tensor.numpy(PATIENCE)
    return caught.value


def test_a_message_gives_the_op_the_shapes_the_device_and_the_line():
    with eg.device("CPU:0"):
        error = error_of(project([[1]], [[2], [3]]) + 1)
    assert str(error).splitlines() == [
        "matmul: the inner sizes differ: (1, 1) @ (2, 1), both int32",
        f"  on {CPU0}, issued at",
        f'  File "{__file__}", line {inspect.getsourcelines(project)[1] + 1}, in project',
        "    return eg.matmul(a, b)",
    ]
    assert (type(error), error.op, error.device) == (InvalidArgumentError, "matmul", CPU0)
    assert error.message.startswith("the inner sizes differ")


def test_a_failure_that_only_the_device_can_see_gives_the_input_shapes():
    error = error_of(eg.take(eg.ones((3, 2), device="CPU:1"), eg.asarray([7]), axis=0))
    assert isinstance(error, eg.errors.OutOfRangeError)
    assert (error.op, error.device) == ("take", CPU1)
    assert "float32" in error.message
    assert "3, 2" in error.message


def test_a_kernels_own_exception_is_caught_by_its_own_type_too():
    error = error_of(eg.ones(2, dtype=eg.int8) + 1000)
    assert isinstance(error, OverflowError)
    revived = pickle.loads(pickle.dumps(error))
    assert isinstance(revived, OverflowError)
    assert isinstance(revived, InvalidArgumentError)
    assert (str(revived), revived.op, revived.device) == (str(error), error.op, error.device)


@pytest.mark.parametrize(
    ("name", "builtin"),
    [
        ("InvalidArgumentError", ValueError),
        ("OutOfRangeError", IndexError),
        ("OutOfRangeError", InvalidArgumentError),
        ("NotFoundError", LookupError),
        ("FailedPreconditionError", RuntimeError),
        ("ResourceExhaustedError", MemoryError),
        ("DeadlineExceededError", TimeoutError),
    ],
)
def test_an_error_is_also_the_builtin_that_a_numpy_user_would_catch(name, builtin):
    assert issubclass(getattr(eg.errors, name), builtin)


@pytest.mark.parametrize("name", eg.errors.__all__)
def test_every_error_survives_pickling(name):
    error = getattr(eg.errors, name)("it broke", "add", CPU1)
    revived = pickle.loads(pickle.dumps(error))
    assert isinstance(revived, OpError)
    assert type(revived) is type(error)
    assert (revived.message, revived.op, revived.device, str(revived)) == ("it broke", "add", CPU1, "add: it broke")


@pytest.mark.parametrize("read", [eg.Tensor.numpy, eg.Tensor.wait, eg.Tensor.item, float, bool, np.asarray, eg.get])
def test_every_kind_of_read_raises_the_failure_each_time(read):
    total = eg.sum(failing("planted"))
    for _ in range(2):
        with pytest.raises(InvalidArgumentError, match="planted"):
            read(total)


def test_printing_shows_a_failure_without_raising():
    assert "failed with InvalidArgumentError: check_numerics: planted" in repr(failing("planted"))


def test_a_failure_crosses_devices_untouched_while_independent_work_goes_on():
    bad, good = failing("planted", "CPU:0"), eg.ones(2, device="CPU:1")
    downstream = eg.split((bad.cpu(1) + good).cpu(0), 2)
    assert_same(good + 1, [2, 2])
    assert [str(error_of(part)) for part in downstream] == [str(error_of(bad))] * 2


def test_the_earliest_root_cause_wins():
    first, second = failing("first", "CPU:1"), failing("second", "CPU:0")
    assert "first" in error_of(second + first).message
    with pytest.raises(InvalidArgumentError, match="first"):
        eg.get([second, first])
    assert "second" in error_of(second).message


def test_misuse_of_the_api_raises_at_the_call():
    with pytest.raises(TypeError, match="object"):
        eg.add(eg.ones(2), object())
    with pytest.raises(TypeError, match="ObjectRef"):
        eg.from_object_ref(np.ones(2))


def test_a_synchronous_scope_raises_at_the_call_in_its_own_thread_alone():
    with eg.synchronous(), ThreadPoolExecutor(1) as pool:
        with pytest.raises(InvalidArgumentError, match="here"):
            failing("here")
        deferred = pool.submit(failing, "there").result()
    assert "there" in error_of(deferred).message


def test_async_wait_raises_each_unread_failure_once_and_in_order():
    failing("first", "CPU:1") + 1
    read = failing("already read", "CPU:0")
    failing("last", "CPU:0")
    error_of(read)
    with pytest.raises(InvalidArgumentError, match="first") as caught:
        eg.async_wait()
    assert "async_clear_error" in caught.value.__notes__[0]
    with pytest.raises(InvalidArgumentError, match="last"):
        eg.async_wait()
    eg.async_wait()


def test_async_clear_error_forgets_earlier_failures_even_those_still_to_happen():
    with Gate() as gate:
        failing("finished", "CPU:1")
        gate.tensor("CPU:0")
        pending = failing("pending", "CPU:0")
        eg.async_clear_error()
        failing("later", "CPU:0")
    with pytest.raises(InvalidArgumentError, match="later"):
        eg.async_wait()
    eg.async_wait()
    assert "pending" in error_of(pending).message


def test_a_timeout_abandons_the_wait_but_not_the_work():
    with Gate([1, 2]) as gate:
        result = gate.tensor() * 2
        assert (result.shape, result.dtype, result.ready()) == ((2,), eg.float32, False)
        for wait in (result.numpy, result.wait, eg.async_wait):
            with pytest.raises(DeadlineExceededError, match="the work goes on"):
                wait(timeout=0.05)
        with pytest.raises(ValueError, match="timeout"):
            result.numpy(timeout=-1)
    assert eventually(result.ready)
    assert_same(result, [2, 4])


def test_a_blocked_op_delays_neither_earlier_values_nor_other_devices():
    earlier = eg.ones(2, device="CPU:0")
    with Gate() as gate:
        blocked = gate.tensor("CPU:0")
        assert earlier.numpy(PATIENCE).tolist() == [1, 1]
        assert (eg.ones(2, device="CPU:1") + 1).numpy(PATIENCE).tolist() == [2, 2]
        assert not blocked.ready()


def test_cancel_fails_pending_work_on_every_device_and_nothing_else():
    finished = eg.ones(2, device="CPU:0").wait()
    with Gate() as gate:
        blocked = gate.tensor("CPU:0")
        constant = eg.constant([3.0, 4.0])
        pending = [blocked, finished + 1, blocked.cpu(1) + 1]
        eg.cancel()
        assert [type(error_of(tensor)) for tensor in pending] == [CancelledError] * 3
        eg.async_wait(PATIENCE)
        assert_same(finished + constant, [4, 5])


def test_a_root_cause_wins_over_an_earlier_cancellation():
    with Gate() as gate:
        cancelled = gate.tensor()
        eg.cancel()
        assert "planted" in error_of(cancelled + failing("planted")).message


def test_a_tensor_whose_copy_was_cancelled_can_be_copied_again():
    x = eg.ones(2, device="CPU:0").wait()
    with Gate() as gate:
        gate.tensor("CPU:0")
        with eg.device("CPU:1"):
            cancelled = x + 1
        eg.cancel()
        assert isinstance(error_of(cancelled), CancelledError)
    with eg.device("CPU:1"):
        assert_same(x + 1, [2, 2])


@pytest.mark.parametrize("size", [3, 100_000])
def test_a_value_passes_through_an_object_ref_and_outlives_its_tensor(size):
    ref = (eg.ones(size) * 2).object_ref()
    with eg.device("CPU:1"):
        back = eg.from_object_ref(ref)
    assert back.device == CPU1
    assert_same(back, np.full(size, 2, np.float32))
    np.testing.assert_array_equal(ray.get(ref), np.full(size, 2, np.float32), strict=True)


def test_ray_get_raises_the_failure_behind_an_object_ref_and_counts_as_a_read():
    with pytest.raises(InvalidArgumentError, match="planted"):
        ray.get(failing("planted").object_ref())
    eg.async_wait()


def test_a_failure_keeps_its_origin_through_an_object_ref():
    bad = failing("planted", "CPU:0")
    with eg.device("CPU:1"):
        back = eg.from_object_ref(bad.object_ref()) + 1
    assert str(error_of(back)) == str(error_of(bad))


def test_a_failed_task_fails_the_tensor_made_from_it_and_no_other():
    def lookup():
        raise KeyError("no such shard")

    bad, good = eg.from_object_ref(ray.remote(num_cpus=0)(lookup).remote()), eg.ones(2)
    error = error_of(bad + good)
    assert isinstance(error, KeyError)
    assert "no such shard" in str(error)
    assert_same(good, [1, 1])


@pytest.mark.parametrize("declared", [{"shape": (4,)}, {"dtype": eg.int32}], ids=["shape", "dtype"])
def test_a_declared_spec_is_checked_when_the_value_arrives(declared):
    error = error_of(eg.from_object_ref(ray.put(np.ones(3)), **declared))
    assert isinstance(error, InvalidArgumentError)
    assert "was declared" in error.message


def test_users_subclasses_of_strings_and_numbers_work_as_arguments(ctx):
    """Defined in a function, they cannot be pickled at all; defined in `__main__`, no device could load them."""
    text = enum.StrEnum("Text", ["right", "edge"])
    number, pair = enum.IntEnum("Number", ["ONE", "TWO"]), collections.namedtuple("Pair", "before after")

    def compute(x):
        return eg.searchsorted(x, x, side=text.right), eg.pad(x, pair(number.ONE, number.TWO), mode=text.edge)

    for function in (compute, eg.function(compute)):
        assert [part.tolist() for part in function(eg.arange(2))] == [[1, 2], [0, 0, 1, 1, 1]]
    assert eg.arange(number.ONE, number.TWO).tolist() == [1]


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


def test_a_step_that_its_device_cannot_load_fails_alone(ctx):
    def op(x):
        return apply(CHECK_NUMERICS, x, message=Unloadable())

    x = eg.ones(2)
    before, bad, after = x * 2, op(x), x * 3
    assert (before.tolist(), after.tolist()) == ([2, 2], [3, 3])
    with pytest.raises(InvalidArgumentError, match=r"(?s)check_numerics: .*cannot load.*no number.*test_errors.py"):
        bad.numpy()
