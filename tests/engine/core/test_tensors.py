"""Ops and tensors, through real device actors."""

import asyncio
import copy
import gc
import inspect
import operator
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_same, memory_meter

import eagre as eg

pytestmark = pytest.mark.usefixtures("either_mode")


def test_scalars_multiply():
    assert_same(eg.multiply(eg.constant(3), eg.constant(5)), 15, "int32")


def test_sums_of_int32_stay_int32():
    x = eg.constant([1, 2], dtype=eg.int32)
    assert_same(x + x + x, [3, 6], "int32")


def test_identity_takes_a_python_number_and_no_op_returns_nothing():
    assert_same(eg.identity(2), 2, "int32")
    assert eg.no_op() is None


@pytest.mark.parametrize(
    ("data", "dtype"),
    [(1.5, "float32"), (1j, "complex64"), (7, "int32"), (2**40, "int64"), (True, "bool"), (np.ones(2), "float64")],
)
def test_python_numbers_take_the_default_dtypes_and_numpy_data_keeps_its_own(data, dtype):
    assert_same(eg.asarray(data), data, dtype)


def test_check_numerics_passes_finite_data_and_fails_with_its_message_otherwise():
    assert_same(eg.check_numerics(eg.constant([3.0]), message="the loss"), [3.0])
    with pytest.raises(eg.errors.InvalidArgumentError, match="the loss"):
        eg.check_numerics(eg.constant([eg.inf]), message="the loss").numpy()


def test_approximate_equal_heeds_its_tolerance():
    assert eg.approximate_equal(3.0, 2.8, tolerance=0.3)
    assert not eg.approximate_equal(3.0, 2.8, tolerance=0.1)


def test_add_n_sums_a_list():
    assert_same(eg.add_n([eg.constant(3), eg.constant(4), eg.constant(5)]), 12, "int32")


def test_matmul_transposes_integer_matrices_when_asked():
    assert_same(eg.matmul([[1, 2], [3, 4]], [[1], [10]], transpose_a=True), [[31], [42]], "int32")


@pytest.mark.parametrize("as_axis", [int, eg.constant])
@pytest.mark.parametrize("count", [1, 3])
def test_split_returns_a_list_and_takes_an_int_or_a_tensor_as_axis(as_axis, count):
    data = np.arange(6).reshape(2, 3)
    parts = eg.split(eg.asarray(data), count, axis=as_axis(1))
    assert type(parts) is list
    for part, expected in zip(parts, np.split(data, count, axis=1), strict=True):
        assert_same(part, expected)


def test_unstack_of_an_empty_vector_is_an_empty_tuple():
    assert eg.unstack(eg.zeros(0)) == ()


def test_listdiff_names_its_outputs():
    result = eg.listdiff([1, 2, 3, 4, 5, 6], [1, 3, 5])
    assert result._fields == ("out", "idx")
    assert_same(result.out, [2, 4, 6])
    assert_same(result.idx, [1, 3, 5])


def test_sparse_split_names_its_three_lists():
    result = eg.sparse_split(1, [[0, 2], [0, 4], [0, 5], [1, 0], [1, 1]], [2, 3, 5, 7, 11], [2, 7], num_split=2)
    assert [type(field) for field in result] == [list] * 3
    assert [part.tolist() for part in result.output_indices] == [[[0, 2], [1, 0], [1, 1]], [[0, 0], [0, 1]]]
    assert [part.tolist() for part in result.output_values] == [[2, 7, 11], [3, 5]]
    assert [part.tolist() for part in result.output_shape] == [[2, 4], [2, 3]]


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "mod", "pow", "lt", "le", "gt", "ge", "eq", "ne"])
def test_binary_operators_equal_numpys_on_integers_of_both_signs(name):
    function = getattr(operator, name)
    left = np.array([[-7], [-2], [0], [3], [8]], np.int32)
    right = np.array([0, 1, 2, 3] if name == "pow" else [-3, -2, 3, 5], np.int32)
    assert_same(function(eg.asarray(left), eg.asarray(right)), function(left, right))
    assert_same(function(left, eg.asarray(right)), function(left, right))
    assert_same(function(eg.asarray(left), 3), function(left, 3))
    assert_same(function(-5, eg.asarray(right)), function(-5, right))


def test_negation_and_abs_equal_numpys():
    data = np.array([-3, 0, 4], np.int32)
    assert_same(-eg.asarray(data), -data)
    assert_same(abs(eg.asarray(data)), abs(data))


@pytest.mark.parametrize(
    "key",
    [
        np.s_[::2],
        np.s_[::-1, 3:0:-2],
        np.s_[1:1],
        np.s_[:, 3:1],
        np.s_[..., 1],
        np.s_[1, ...],
        np.s_[0, ..., ::-2],
        np.s_[-1],
        np.s_[2, -3, 4],
        np.s_[None, 1:, -100:100],
    ],
    ids=str,
)
def test_indexing_equals_numpys(key):
    data = np.arange(60).reshape(3, 4, 5)
    assert_same(eg.asarray(data)[key], data[key])


def test_a_scalar_tensor_indexes_and_bounds_a_slice():
    data, one = np.arange(12).reshape(3, 4), eg.constant(1)
    assert_same(eg.asarray(data)[one], data[1])
    assert_same(eg.asarray(data)[one:, one], data[1:, 1])


def test_shapes_may_be_tensors():
    shape = eg.constant([2, 3], dtype=eg.int64)
    assert_same(eg.fill(shape, eg.constant(7.0)), np.full((2, 3), 7, np.float32))
    assert_same(eg.reshape(eg.arange(6), shape), [[0, 1, 2], [3, 4, 5]])


@pytest.mark.parametrize("make_shape", [list, lambda: eg.constant([], dtype=eg.int32)], ids=["list", "tensor"])
def test_a_random_scalar_lies_between_tensor_bounds(make_shape):
    drawn = eg.random.uniform(make_shape(), minval=eg.constant(5.0), maxval=eg.constant(6.0))
    assert (drawn.shape, drawn.dtype) == ((), eg.float32)
    assert 5 <= drawn < 6
    assert not drawn > 6


@pytest.mark.parametrize(
    ("values", "allowed", "default", "expected"),
    [
        ([3, 4], [eg.int32, eg.int64], eg.int64, eg.int32),
        ([2**48], [eg.int32, eg.int64], eg.int32, eg.int64),
        (["text"], [eg.int32, eg.string], eg.int32, eg.string),
        ([3, 4], [eg.uint32], eg.uint32, eg.uint32),
        ([3, 4], [eg.uint32], eg.uint64, eg.uint64),
        ([], [eg.int32], eg.float32, eg.float32),
    ],
)
def test_convert_to_matching_takes_the_natural_dtype_if_allowed_else_the_default(values, allowed, default, expected):
    dtype, tensors = eg.convert_to_matching(values, allowed, default)
    assert dtype == expected
    assert [(tensor.dtype, tensor.item()) for tensor in tensors] == [(expected, value) for value in values]


def test_flatten_keeps_the_first_axis():
    assert_same(eg.nn.flatten(np.arange(8).reshape(2, 2, 2)), np.arange(8).reshape(2, 4))


def test_set_shape_accepts_only_a_compatible_shape():
    x = eg.ones((2, 3))
    for shape in ([2, 3], [None, 3], [None, None]):
        x.set_shape(shape)
    for shape in ([3, 2], [None], [2, 3, 1]):
        with pytest.raises(ValueError, match="not compatible"):
            x.set_shape(shape)
    assert x.get_shape() == (2, 3)
    assert x.get_shape().ndims == 2


@pytest.mark.parametrize("make", [eg.constant, eg.Variable])
def test_scalars_convert_to_python_numbers(make):
    x = make(np.complex128(1.3 + 1j))
    with pytest.warns(np.exceptions.ComplexWarning):
        numbers = [int(x), float(x), complex(x)]
    assert [(type(number), number) for number in numbers] == [(int, 1), (float, 1.3), (complex, 1.3 + 1j)]
    assert list(range(make(3))) == [0, 1, 2]
    assert f"{make(3.14159):.2f}" == "3.14"


@pytest.mark.parametrize("convert", [int, float])
@pytest.mark.parametrize("make", [eg.constant, eg.Variable])
def test_vectors_do_not_convert_to_python_numbers(make, convert):
    with pytest.raises(TypeError, match=r"shape \(2,\)"):
        convert(make([1.0, 2.0]))


def test_del_frees_a_tensor_and_its_attributes_at_once_even_if_it_fed_another():
    x = eg.constant(1.0)
    x.companion = eg.constant(2.0)
    y = x + 1
    watched = [weakref.ref(x), weakref.ref(x.companion)]
    del x
    assert [reference() for reference in watched] == [None, None]
    assert float(y) == 2


def test_tensors_in_a_cycle_are_collected(ctx):
    gained = memory_meter(ctx)
    x, y = eg.constant(1.0), eg.constant(2.0)
    x.other, y.other = y, x
    watched = weakref.ref(x)
    del x, y
    gc.collect()
    assert watched() is None
    assert gained() == 0


def test_a_ref_is_a_weak_dictionary_key_that_goes_with_its_tensor():
    x = eg.constant(1.0)
    key = x.ref()
    table = weakref.WeakKeyDictionary({key: "found"})
    assert table[x.ref()] == "found"
    assert eg.constant(1.0).ref() not in table
    assert key.deref() is x
    with pytest.raises(TypeError, match="unhashable"):
        hash(x)
    del x, key
    assert len(table) == 0


def test_a_new_thread_executes_eagerly_even_while_another_traces():
    def observe():
        with eg.init_scope():
            inside = eg.executing_eagerly()
        return eg.executing_eagerly(), inside, int(eg.constant(2) + 1)

    def stepped_out():
        with eg.init_scope():
            return eg.executing_eagerly()

    @eg.function
    def traced():
        with ThreadPoolExecutor(1) as pool:
            return eg.executing_eagerly(), pool.submit(observe).result(), stepped_out()

    assert traced() == (False, (True, True, 3), True)


def test_a_shape_error_names_the_function_that_issued_it_and_work_goes_on(ctx):
    def mismatched_product():
        return eg.matmul([[1]], [[2], [3]])

    issue_or_read = mismatched_product if ctx.synchronous else mismatched_product().numpy
    with pytest.raises(eg.errors.InvalidArgumentError, match="in mismatched_product"):
        issue_or_read()
    eg.async_clear_error()
    assert_same(eg.matmul([[2]], [[3]]), [[6]])


def test_equal_constants_of_two_contexts_both_read_after_switching_back(ctx, eagre_context_factory):
    ours, other = eg.constant(42.0), eagre_context_factory(gpus=0, simulated_gpus=2, synchronous=ctx.synchronous)
    with other.as_default():
        theirs = eg.constant(42.0)
    assert [float(ours), float(theirs), float(theirs + 1), float(eg.constant(42.0))] == [42, 42, 43, 42]
    with pytest.raises(ValueError, match="different contexts"):
        ours + theirs


@pytest.mark.parametrize("size", [3, 100_000])
def test_a_tensor_shares_no_memory_with_the_arrays_that_go_in_and_come_out(size):
    data = np.ones(size)
    x = eg.asarray(data)
    data[:] = 2
    x.numpy()[:] = 3
    assert_same(x, np.ones(size))


@pytest.mark.parametrize("size", [4, 100_000])
def test_updates_in_place_change_no_other_tensor(size):
    x = eg.zeros(size) + 1
    twin, part = copy.copy(x), x[1:]
    x[1] = 5
    x += 1
    assert x[:3].tolist() == [2, 6, 2]
    assert_same(twin, np.ones(size, np.float32))
    assert_same(part, np.ones(size - 1, np.float32))


def test_get_reads_a_nested_structure_from_several_devices():
    tree = {"a": [eg.asarray(1, device="CPU:0"), (eg.asarray(2, device="CPU:1"),)], "b": "kept"}
    values = eg.get(tree)
    assert values == {"a": [1, (2,)], "b": "kept"}
    assert type(values["a"][0]) is np.ndarray


def test_a_tensor_can_be_awaited_pickled_and_printed():
    async def read(tensor):
        return await tensor

    x = eg.asarray([1, 2]) * 2
    assert asyncio.run(read(x)).tolist() == [2, 4]
    assert_same(pickle.loads(pickle.dumps(x)), [2, 4], "int32")
    assert "[2 4]" in repr(x)


def test_a_list_of_floats_keeps_its_digits_beside_a_double():
    assert (eg.asarray(np.float64([0.1])) == [0.1]).item()
    assert (eg.asarray([0.1]) + [0.1]).dtype == eg.float32  # noqa: RUF005


def test_an_operator_takes_two_operands_and_says_so():
    assert list(inspect.signature(eg.Tensor.__add__).parameters) == ["self", "other"]
    with pytest.raises(TypeError, match="positional arguments"):
        pow(eg.asarray(2), 3, 5)


def test_one_line_can_issue_an_op_with_any_number_of_operands():
    parts = [eg.asarray([number]) for number in range(4)]
    for count in (1, 2, 3, 4) * 2:  # the second round finds the plans of the first
        assert eg.concat(parts[:count]).tolist() == list(range(count))
