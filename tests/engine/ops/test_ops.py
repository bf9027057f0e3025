"""Every op against NumPy. A device's kernels conform if this file passes with its name in the `device` fixture."""

import importlib
import pkgutil
from typing import NamedTuple

import numpy as np
import pytest
from op_cases import LARGE, Bad, Call, Draw
from op_oracle import HALVES, assert_values, flat, good_calls, reference
from op_table import ROWS

import eagre as eg
from eagre.devices.kernels import KERNELS
from eagre.devices.protocol.specs import Spec
from eagre.engine import ops
from eagre.engine.base import ufuncs
from eagre.engine.base.op import Op


@pytest.fixture(params=["CPU:0", pytest.param("GPU:0", marks=pytest.mark.gpu)])
def device(request):
    """The name of the device under test, whose scope is open. Dtypes that it lacks fall to the CPU."""
    request.getfixturevalue("gpu" if request.param == "GPU:0" else "ctx")
    with eg.device(request.param):
        yield request.param


@pytest.fixture
def sample(device, request):
    """A simulated GPU mostly runs the CPU's kernels, so a third of the calls is enough for it."""
    simulated = device == "GPU:0" and not request.config.getoption("--real-gpu")
    return lambda calls: calls[::3] if simulated else calls


def for_rows(wanted=lambda row: True):
    return pytest.mark.parametrize("row", [row for row in ROWS if wanted(row)], ids=lambda row: row.name)


def disguised(array):
    """A tensor that is not contiguous, and whose size along the first axis only the device knows."""
    if array.ndim == 0:
        return eg.asarray(array)
    return eg.asarray(array[::-1])[np.ones(len(array), bool)][::-1]


class Issued(NamedTuple):
    call: Call
    outputs: list[eg.Tensor]
    predicted: list[Spec]


def issue(row, call, to_tensor=eg.asarray):
    outputs = flat(call.map(to_tensor).into(row.function))
    return Issued(call, outputs, [output._spec for output in outputs])


def read(row, issued):
    """For each call, in one round trip: its results, with the spec that was predicted checked against them."""
    for (call, _, predicted), actual in zip(issued, eg.get([each.outputs for each in issued]), strict=True):
        for spec, result in zip(predicted, actual, strict=True):
            assert spec.admits(Spec(result.dtype, result.shape)), f"{row.name}{call}"
        yield call, predicted, actual


def ops_behind(provenance):
    return {provenance._step.op}.union(*map(ops_behind, provenance.inputs))


@for_rows(good_calls)
def test_predicts_and_computes_what_numpy_does(sample, row):
    calls, inputs = sample(good_calls(row)), []

    def kept(array):
        inputs.append((array, eg.asarray(array)))
        return inputs[-1][1]

    known = [issue(row, call, kept) for call in calls]
    unknown = [issue(row, call, disguised) for call in calls[::-3] if call.arrays()]
    assert row.op in ops_behind(known[0].outputs[0].provenance)
    for call, _, predicted in known:
        assert all(spec.complete if row.static else spec.ranked for spec in predicted), f"{row.name}{call}"
    for call, _, actual in read(row, known + unknown):
        expected = reference(row, call)
        try:
            assert [x.dtype for x in actual] == [x.dtype for x in expected]
            assert_values(row, actual, expected)
        except AssertionError as error:
            error.add_note(f"in {row.name}{call}")
            raise
    for (before, _), after in zip(inputs, eg.get([tensor for _, tensor in inputs]), strict=True):
        np.testing.assert_array_equal(after, before, "an op changed its input")


@for_rows(lambda row: len(good_calls(row)) < len(row.calls))
def test_bad_arguments_fail_at_the_read(device, row):
    bad = [call for call in row.calls if isinstance(call, Bad)]
    for call, outputs, _ in [issue(row, call, to_tensor) for call in bad for to_tensor in (eg.asarray, disguised)]:
        with pytest.raises((eg.errors.InvalidArgumentError, eg.errors.FailedPreconditionError)) as caught:
            eg.get(outputs)
            pytest.fail(f"{row.name}{call} did not fail")
        assert "was declared" not in str(caught.value), "the kernel accepted what it should refuse"


def single_precision_calls(row):
    """The calls whose only floats are `float32` arrays, and whose other arrays are masks or indices."""
    calls = [call for call in good_calls(row) if "dtype" not in call.kwargs]
    dtypes = [{x.dtype.name for x in call.arrays()} for call in calls]
    allowed = {"float32", "bool"} | ({"int32", "int64"} if row.op in INDEXED else set())
    return [call for call, found in zip(calls, dtypes, strict=True) if "float32" in found and found <= allowed]


INDEXED = {"getitem", "take", "take_along_axis", "scatter_add", "bincount"}


@for_rows(lambda row: row.halves and single_precision_calls(row))
def test_half_precision_is_single_precision_rounded(sample, row):
    def cast(call, old, new):
        return call.map(lambda x: x.astype(new) if x.dtype == old else x)

    for half in HALVES:
        calls = [cast(call, "float32", half) for call in sample(single_precision_calls(row))]
        for call, _, actual in read(row, [issue(row, call) for call in calls]):
            expected = reference(row, cast(call, half, "float32"))
            try:
                for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
                    rounded = wanted.dtype == "float32" and (row.halves == "kept" or got.dtype == half)
                    assert got.dtype == (half if rounded else wanted.dtype)
                    with np.errstate(over="ignore"):
                        expected[position] = wanted.astype(got.dtype).astype(wanted.dtype)
                assert_values(row, actual, expected)
            except AssertionError as error:
                error.add_note(f"in {row.name}{call}")
                raise


def defined_ops():
    modules = [importlib.import_module(found.name) for found in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}.")]
    values = [value for module in modules for value in vars(module).values()]
    values += [item for value in values if type(value) is dict for item in value.values()]
    return {value for value in values if isinstance(value, Op)} | set(ufuncs.OPS.values())


def test_every_op_has_a_kernel_a_rule_and_a_row():
    names = sorted(op.name for op in defined_ops())
    assert names == sorted(KERNELS)
    assert all(callable(op.rule) for op in defined_ops())
    assert set(names) == {row.op for row in ROWS}


@pytest.mark.parametrize("namespace", ["fft", "linalg", "nn"])
def test_every_function_of_a_namespace_has_a_row(namespace):
    module, tested = getattr(eg, namespace), [row.function for row in ROWS]
    assert [name for name in module.__all__ if getattr(module, name) not in tested] == []


def test_the_comparison_catches_a_wrong_value():
    (row,) = (row for row in ROWS if row.name == "sum")
    with pytest.raises(AssertionError):
        assert_values(row, [np.float32([1, 2.001])], [np.float32([1, 2])])


def test_unknown_sizes_do_not_make_dispatch_wait(device):
    failed = eg.check_numerics(eg.full((4, 4), eg.nan))
    x = failed[failed[0] > 0]  # waiting for its size would raise
    results = [
        *(eg.linalg.svd(x), eg.linalg.matrix_norm(x, ord=2), eg.linalg.trace(x), eg.linalg.lstsq(x, x)),
        *(eg.fft.hfft(x), eg.fft.fftshift(x), eg.nn.softmax(x), eg.unique_all(x), eg.diff(x, axis=0, prepend=0)),
        *(eg.pad(x, 1), eg.einsum("ij,kj", x, x), eg.tensordot(x, x), eg.vecdot(x, x), eg.assert_(x > 0)),
        *(eg.broadcast_arrays(x, failed[0]), eg.meshgrid(x[0], x[:, 0]), eg.unstack(x, axis=1)),
    ]
    assert all(result._spec.ranked for result in flat(results))
    with pytest.raises(eg.errors.InvalidArgumentError, match="check_numerics"):
        eg.get(results)


def test_large_temporaries_are_overwritten_without_harm(device):
    def compute(xp, x):
        y = xp.tanh(x * 2) + 1
        views = [y.T, xp.einsum("ij->ji", y), xp.linalg.diagonal(y), xp.fft.fftshift(y), xp.diff(y, n=0), y[::-1]]
        views += xp.broadcast_arrays(y, y[0])
        y = -y
        y[0] = y[1]
        return [y - y[::-1], *views]

    data = Draw("temporaries").array(LARGE)
    for got, wanted in zip(eg.get(compute(eg, eg.asarray(data))), compute(np, data), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.parametrize("half", HALVES, ids=str)
def test_long_sums_of_half_precision_do_not_stall(device, half):
    x = eg.ones((8192, 2), dtype=half)
    counts = eg.scatter_add(eg.zeros(2, dtype=half), eg.zeros((8192,), dtype=eg.int32), 1)
    totals = [eg.sum(x, axis=0), eg.cumulative_sum(x, axis=0)[-1], (x.T @ x)[0], eg.vecdot(x, x, axis=0), counts]
    *totals, mean = eg.get([*totals, eg.mean(x, axis=0)])
    assert [float(total[0]) for total in totals] == [8192] * 5
    assert float(mean[0]) == 1


def test_activations_keep_their_relative_accuracy_in_the_tails(device):
    x = eg.asarray([-10.0, -eg.inf])
    gelu, sigmoid, logs = eg.get([eg.nn.gelu(x), eg.nn.sigmoid(5 * x), eg.nn.log_softmax(eg.asarray([0.0, -200.0]))])
    np.testing.assert_allclose(gelu, [-7.619853e-23, 0], rtol=1e-4)
    np.testing.assert_allclose(sigmoid, [1.92875e-22, 0], rtol=1e-4)
    np.testing.assert_allclose(logs, [0, -200])


def test_a_singular_matrix_is_caught_as_numpy_users_expect(device):
    inverse = eg.linalg.inv(eg.zeros((2, 2)))
    with pytest.raises(np.linalg.LinAlgError) as caught:
        inverse.numpy()
    assert caught.value.op == "inv"


def test_an_assertion_that_nobody_reads_shows_its_data(device):
    x = eg.asarray([1, -2])
    eg.assert_(x > 0, "x is", x, "at step", 7)
    with pytest.raises(eg.errors.InvalidArgumentError, match=r"assertion failed: x is \[ 1 -2\] at step 7"):
        eg.async_wait()


def test_a_python_float_is_searched_for_at_the_precision_of_the_tensor(device):
    x = eg.asarray([0.1, 0.2])
    assert eg.get([eg.isin(x, 0.1)[0], eg.searchsorted(x, 0.1, side="right")]) == [True, 1]


@pytest.mark.parametrize(
    ("error", "message", "misuse"),
    [
        (TypeError, "without loss", lambda x: eg.scatter_add(eg.astype(x, eg.int32), [0], 0.5)),
        (TypeError, "must be integers", lambda x: eg.scatter_add(x, x, 1)),
        (TypeError, "must be integers", lambda x: eg.nn.one_hot(x, 2)),
        (TypeError, "must be integers", eg.bincount),
        (TypeError, "subscripts first", lambda x: eg.einsum(x, [0])),
        (TypeError, "frequencies are floats", lambda x: eg.fft.fftfreq(4, dtype=eg.int32)),
        (ValueError, "at least one sample", lambda x: eg.fft.fftfreq(0)),
        (ValueError, "norm must be one of", lambda x: eg.fft.fft(x, norm="unit")),
        (ValueError, "n must be positive", lambda x: eg.fft.fft(x, n=-1)),
        (ValueError, "mode must be one of", lambda x: eg.linalg.qr(x, mode="raw")),
        (ValueError, "ord must be one of", lambda x: eg.linalg.matrix_norm(x, ord=3)),
        (ValueError, "side must be one of", lambda x: eg.searchsorted(x, 1, side="middle")),
        (ValueError, "pad_width is", lambda x: eg.pad(x, (1, 2, 3))),
        (ValueError, "cannot sum over", lambda x: eg.tensordot(x, x, axes=-1)),
    ],
)
def test_misuse_raises_at_the_call(ctx, error, message, misuse):
    with pytest.raises(error, match=message):
        misuse(eg.ones(2))
