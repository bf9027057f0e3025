"""Errors have NumPy's types and come at the call, unless values decide them."""

import sys

import numpy
import pytest
from array_oracle import Both, assert_same

import eagre as eg
import eagre.numpy as np


@pytest.mark.parametrize(
    "source",
    [
        *("a + a.T", "a @ a", "a.reshape(5)", "a.sum(axis=2)", "np.concatenate([a, a.T])", "np.zeros(-1)"),
        *("i += 0.5", "np.add(a, a, out=i)", "i.astype('i1', casting='safe')", "i.astype('u1') + 300", "a & a"),
        *("a[2]", "a[0, 0, 0]", "a[[0, 5]]", "a[0.5]", "a[np.ones(3, bool)]", "a['x']", "a.flat[6]", "a.flat[0, 1]"),
        *("a[0, 0] = [1]", "a[0, 0] = a[0, :1]"),
        *("a[0] = [1, 2]", "a[:, 3] = 0", "i[0, 0] = 'x'", "i[0, 0] = 2**70", "a[0] = a", "a[0] += a", "a.flat[6] = 0"),
        *("np.broadcast_to(a, (2, 2, 3))[0] = 1", "a.diagonal()[0] = 1", "a.flags.writeable = False; a += 1"),
        *("bool(a)", "float(a)", "a.item()", "hash(a)", "np.array([[1], [1, 2]])", "a[:0].max()", "np.linalg.inv(a)"),
        *("np.sum(a, colour=1)", "np.no_such_function", "a.no_such_member", "np.sqrt()", "del a[0]"),
    ],
)
def test_numpys_error_comes_at_the_call_and_changes_nothing(ctx, source):
    both = Both("a, i = np.arange(6.0).reshape(2, 3), np.arange(6).reshape(2, 3)")
    assert both.run(source) is not None
    both.check("a, i")


@pytest.mark.parametrize(
    ("compute", "error"),
    [
        (lambda a: a[a.astype(int) + 5], IndexError),
        (lambda a: np.linalg.inv(a), numpy.linalg.LinAlgError),
        (lambda a: a.astype(int) ** -a.astype(int), ValueError),
    ],
)
def test_a_failure_that_values_decide_comes_at_the_read_with_its_line(ctx, compute, error):
    result = compute(np.ones((2, 2))) + 1
    with pytest.raises(error, match=f'test_array_errors.py", line {compute.__code__.co_firstlineno}'):
        result.numpy()


def test_linear_algebra_in_a_try_block_raises_at_the_call(ctx):
    try:
        np.linalg.cholesky(-np.eye(2))
    except np.linalg.LinAlgError:
        return
    pytest.fail("the handler did not run")


def test_floating_point_errors_follow_the_error_state(ctx):
    zeros = np.zeros(2)
    assert_same(1 / zeros, numpy.full(2, numpy.inf))
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        1 / zeros
    with eg.synchronous(), pytest.warns(RuntimeWarning, match="divide by zero") as caught:
        _, line = np.log(zeros), sys._getframe().f_lineno
    assert (caught[0].filename, caught[0].lineno) == (__file__, line)


def test_a_write_that_numpy_would_share_is_never_lost_in_silence(ctx):
    host = numpy.zeros(3)
    with pytest.warns(UserWarning, match="the write does not change"):
        np.asarray(host)[0] = 1
    np.array(host)[0] = 1
    with pytest.raises(ValueError, match="read-only"):
        numpy.asarray(np.zeros(3))[0] = 1
    with pytest.raises(TypeError, match="would get a copy"):
        numpy.lib.stride_tricks.as_strided(np.zeros(9)[::3], strides=(24,))
    with pytest.warns(UserWarning, match="shares no memory"):
        np.zeros(2).view([("x", float)])


def test_a_view_issues_no_op(ctx):
    a = np.ones((4, 6))
    with eg.profile() as profile:
        views = [a[1:, ::2], a.T, a.reshape(2, 12), a.ravel(), *np.split(a, 2), np.flip(a), a.diagonal(), a.real, *a]
        views += [a.view("i8"), np.broadcast_to(a, (2, 4, 6)), np.lib.stride_tricks.sliding_window_view(a, 2, 0)]
        np.negative(a)
    assert [row.name for row in profile.summary().ops] == ["negative"]
    assert all(np.shares_memory(view, a) for view in views)


@pytest.mark.parametrize(("other", "message"), [(2, "enough dimensions"), ([1, 2], "at least two dimensions")])
def test_a_product_in_place_needs_a_matrix(ctx, other, message):
    a = np.ones((2, 2))
    with pytest.raises(ValueError, match=message):
        a @= other
    assert a.tolist() == [[1, 1], [1, 1]]


@pytest.mark.filterwarnings("ignore:.*gather")
def test_a_list_that_does_not_fit_a_sharded_array_gives_numpys_error(sharded):
    with pytest.raises(ValueError, match="broadcast"):
        np.clip(np.ones((100, 4)), [0, 0, 0], 1).numpy()
