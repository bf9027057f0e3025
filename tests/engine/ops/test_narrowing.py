"""No value wraps around to fit a dtype that the program did not ask for, and one that fits passes silently."""

import numpy as np
import pytest
from helpers import assert_same

import eagre as eg
from eagre.devices.kernels import indexing
from eagre.devices.protocol.casts import check_fits

pytestmark = pytest.mark.usefixtures("ctx")

HUGE = np.int64(2**32 + 5)


def set_item(x, value):
    x[...] = value
    return x


def add_in_place(x, value):
    x += value
    return x


def feed(x, value):
    graph = eg.Graph()
    with graph.as_default():
        fed = eg.placeholder(x.dtype)
        result = fed + x
    return graph.run(result, {fed: value})


def carry(x, value):
    return eg.while_loop(
        lambda state: state[0] < 1, lambda state: (state[0] + 1, add_in_place(state[1].copy(), value)), (0, x)
    )[1]


# Each puts a scalar into a vector of one zero.
TRACEABLE = {
    "item": lambda x, value: set_item(x.copy(), value),
    "+=": lambda x, value: add_in_place(x.copy(), value),
    "out=": lambda x, value: np.add(x, value, out=x.copy()),
    "scatter_add": lambda x, value: eg.scatter_add(x, [0], value),
    "full_like": eg.full_like,
    "full_like elsewhere": lambda x, value: eg.full_like(x, value, device="CPU:1"),
    "pad": lambda x, value: eg.pad(x, (1, 0), constant_values=value)[:1],
    "clip": lambda x, value: eg.clip(x, value, value),
    "convert_to_matching": lambda x, value: eg.convert_to_matching([value], [x.dtype], x.dtype)[1][0] + x,
    "while_loop": carry,
}
WAYS = TRACEABLE | {
    "assign": lambda x, value: eg.Variable(x[0]).assign(value)[None],
    "assign_add": lambda x, value: eg.Variable(x).assign_add(value),
    "assign_sub": lambda x, value: eg.Variable(x).assign_sub(-value),
    "item of a variable": lambda x, value: set_item(eg.Variable(x), value),
    "feed": feed,
}
CASTING = ["item", "full_like", "full_like elsewhere", "pad", "clip", "convert_to_matching", "feed"]  # between kinds


@pytest.mark.parametrize("given", [np.int64, lambda n: eg.asarray(np.int64(n))], ids=["host", "device"])
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_wider_integer_is_stored_only_if_it_fits(way, given):
    for limit, beyond in ((2**31 - 1, 2**31), (-(2**31), -(2**31) - 1)):
        assert_same(way(eg.asarray([0]), given(limit)), np.int32([limit]))
        with pytest.raises(OverflowError, match=f"{beyond} is out of bounds for int32"):
            way(eg.asarray([0]), given(beyond)).numpy()
        eg.async_clear_error()


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("way", TRACEABLE.values(), ids=TRACEABLE)
def test_a_traced_function_checks_each_call(way, jit_compile):
    f = eg.function(way, jit_compile=jit_compile)
    assert_same(f(eg.asarray([0]), np.int64(5)), np.int32([5]))
    with pytest.raises(OverflowError, match="4294967301 is out of bounds"):
        f(eg.asarray([0]), HUGE).numpy()


@pytest.mark.parametrize("name", CASTING)
@pytest.mark.parametrize(
    ("dtype", "fits", "beyond"),
    [("uint8", np.int8(5), np.int8(-5)), ("int64", np.uint64(5), np.uint64(2**63)), ("int8", np.float32(5), 128.0)],
)
def test_values_of_another_kind_must_fit_too(name, dtype, fits, beyond):
    x = eg.zeros(1, dtype=dtype)
    assert_same(WAYS[name](x, eg.asarray(fits)), [5], dtype)
    with pytest.raises(OverflowError, match=f"out of bounds for {dtype}"):
        WAYS[name](x, eg.asarray(beyond)).numpy()


def test_host_data_is_refused_at_the_call_and_spoils_nothing():
    x, v = eg.asarray([1]), eg.Variable([1])
    for update in (lambda: set_item(x, HUGE), lambda: set_item(v, [HUGE]), lambda: v.assign([HUGE])):
        with pytest.raises(OverflowError):
            update()
    assert x.tolist() == v.tolist() == [1]


def test_a_failure_names_its_line_and_a_large_variable_keeps_its_items():
    v = eg.Variable(np.arange(100_000, dtype=np.int32))
    v[0] = 7
    v[1:3] = eg.asarray(np.int64([9, HUGE]))
    with pytest.raises(eg.errors.InvalidArgumentError, match=r"v\[1:3\] = "):
        v.numpy()
    eg.async_clear_error()
    assert v[:4].tolist() == [7, 1, 2, 3]


def test_an_assignment_in_place_fails_before_it_writes():
    x = np.int32([1, 2])
    with pytest.raises(OverflowError):
        indexing.setitem(np, x, np.int64([9, HUGE]), pattern=(...,), out=x)
    assert x.tolist() == [1, 2]


def test_each_component_checks_its_own_values():
    device = eg.ParallelDevice(["CPU:0", "CPU:1"])
    x = add_in_place(device.scalars([1, 1]), device.pack([np.int64(1), HUGE]))
    with pytest.raises(OverflowError, match="CPU:1"):
        eg.get(device.unpack(x))


def test_it_is_the_sums_that_must_fit():
    assert_same(eg.scatter_add(np.uint8([5]), [0, 0], -1), np.uint8([3]))
    assert_same(eg.scatter_add(np.int8([-100]), [0], np.int64(200)), np.int8([100]))
    for updates in (np.int64(100), 300):
        with pytest.raises(OverflowError):
            eg.scatter_add(np.int8([0]), [0, 0], updates).numpy()


def test_an_explicit_cast_and_arithmetic_in_one_dtype_still_wrap():
    x = eg.asarray([0])
    for cast in (eg.asarray(HUGE, dtype=x.dtype), eg.astype(HUGE, x.dtype), eg.full_like(x, HUGE, dtype=x.dtype)):
        assert cast.item() == 5
    assert add_in_place(eg.asarray(np.uint8([255])), 1).item() == 0
    assert eg.scatter_add(np.uint8([255]), [0], np.uint8(1)).item() == 0


def test_a_custom_ops_result_must_fit_its_declared_dtype():
    listed = eg.custom_op(infer=lambda x: eg.TensorSpec((1, 1), eg.int32))(lambda x: [x])
    assert_same(listed(np.int64([5])), np.int32([[5]]))
    with pytest.raises(OverflowError, match="out of bounds for int32"):
        listed(np.int64([HUGE])).numpy()


def test_integers_do_not_pass_through_narrower_floats():
    times = eg.asarray(np.int64([1700000000, 1700000002]))
    assert eg.searchsorted(times, [1700000001.0]).tolist() == [1]
    assert (times - [1700000001.0]).tolist() == [-1, 1]
    assert eg.where(times > 0, [0.5], [1.5]).dtype == eg.take([0.5], times * 0).dtype == eg.float32
    assert set_item(times, [1700000001.0]).tolist() == [1700000001] * 2
    assert eg.clip(eg.asarray([2**63 - 1, 2**60 + 1, -1]), 0.0, 1e19).tolist() == [2**63 - 1, 2**60 + 1, 0]


@pytest.mark.parametrize(
    ("value", "dtype", "error"),
    [
        (np.float32([1, np.nan]), "int32", ValueError),
        (np.array([np.nan, 1], eg.bfloat16), "int32", ValueError),
        (np.array([300], eg.bfloat16), "int8", OverflowError),
        (np.float64(2.0**63), "int64", OverflowError),
        (-np.inf, "int64", OverflowError),
        (-1, "uint64", OverflowError),
        (np.complex64([1, 1j]), "float32", TypeError),
        (np.complex64(300), "int8", OverflowError),
    ],
)
def test_what_no_cast_can_keep_is_refused(value, dtype, error):
    with pytest.raises(error, match=dtype):
        check_fits(value, np.dtype(dtype))


def test_fractions_are_dropped_as_in_numpy():
    assert set_item(eg.zeros(2, dtype=eg.uint8), np.float32([-0.5, 255.5])).tolist() == [0, 255]
    assert set_item(eg.zeros(0, dtype=eg.uint8), eg.zeros(0)).tolist() == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["item", "+=", "scatter_add", "full_like", "pad", "clip", "assign"])
def test_a_gpu_checks_too(gpu, name):
    with eg.device("GPU:0"):
        assert_same(WAYS[name](eg.asarray([0]), eg.asarray(np.int64(5))), np.int32([5]))
        with pytest.raises(OverflowError):
            WAYS[name](eg.asarray([0]), eg.asarray(HUGE)).numpy()
    eg.async_clear_error()
