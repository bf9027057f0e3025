"""`eg.testing.assert_equal` and `assert_close`."""

import numpy as np
import pytest
from helpers import failing

import eagre as eg
from eagre.testing import assert_close, assert_equal

pytestmark = pytest.mark.usefixtures("ctx")
both = pytest.mark.parametrize("check", [assert_equal, assert_close])


def complaint(check, *values, **options):
    with pytest.raises(AssertionError) as caught:
        check(*values, **options)
    return str(caught.value)


@both
def test_equal_values_pass_in_every_form(check):
    x = eg.asarray([0.1, np.nan, np.inf])
    check(x, [0.1, np.nan, np.inf])
    check([0.1, np.nan, np.inf], x)
    check(x, x.numpy(), check_dtype=True)
    check(eg.ones((2, 3)), 1)
    check(eg.ones((0, 3)), np.ones((0, 3)))
    check(eg.asarray([0.1], dtype=eg.bfloat16), [0.1])
    check(eg.asarray([0.1j]), [0.1j])
    check(eg.asarray(["a", "b"]), ["a", "b"])
    check({"w": [eg.Variable([1, 2]), eg.asarray(True)], "step": 3}, {"step": 3, "w": ([1, 2], True)})
    check(eg.unstack(eg.eye(2)), np.eye(2))


@both
@pytest.mark.parametrize(
    ("actual", "expected", "report"),
    [
        ([1, 2], [[1, 2]], "the shapes differ: (2,), but expected (1, 2)"),
        ([1, 1], np.array(1), "the shapes differ: (2,), but expected ()"),
        ([1, 2], [1, 2.5], "[1]: 2, but expected 2.5"),
        ([2**60 + 1], [2**60], f"[0]: {2**60 + 1}, but expected {2**60}"),
        (np.nan, 1.0, "\n  nan, but expected 1.0"),
        ([1.0], [1 + 1j], "1.0, but expected (1+1j)"),
        (["a"], ["b"], "[0]: 'a', but expected 'b'"),
        (["1"], [1], "[0]: '1', but expected 1"),
        ([1], {"a": 1}, "the structures differ: Tensor of length 1, but expected a dict with the keys ['a']"),
    ],
)
def test_a_difference_is_named(check, actual, expected, report):
    assert report in complaint(check, eg.asarray(actual), expected)


@both
def test_the_report_has_the_place_the_items_and_the_provenance(check):
    data = np.arange(12.0).reshape(3, 4)
    report = complaint(check, {"w": [eg.square(data)]}, {"w": [eg.asarray(data)]})
    assert report.startswith("at ['w'][0], 10 of 12 items differ")
    assert "\n  [0, 2]: 4.0, but expected 2.0\n" in report
    assert "the largest difference is\n  [2, 3]: 121.0, but expected 11.0" in report
    actual, expected = report.split("\n\nactual")[1].split("\n\nexpected")
    assert "square" in actual
    assert "test_assertions.py" in actual
    assert "host data" in expected or "asarray" in expected


@both
def test_nests_must_match_and_dtypes_only_if_asked(check):
    x = eg.ones(2)
    assert "list of length 2, but expected list of length 1" in complaint(check, [x, x], [x])
    assert "keys ['a'], but expected a dict with the keys ['b']" in complaint(check, {"a": x}, {"b": x})
    check(x, np.ones(2))
    assert "the dtypes differ: float32, but expected float64" in complaint(check, x, np.ones(2), check_dtype=True)


def test_tolerances_follow_the_coarser_dtype_unless_given():
    third = np.array([1 / 3])
    assert_close(eg.asarray(third, dtype=eg.float32), third)
    assert_close(third, eg.asarray(third, dtype=eg.bfloat16))
    assert "rtol=1e-09, atol=1e-12" in complaint(assert_close, eg.asarray(third) + 1e-7, third)
    assert "rtol=0, atol=0" in complaint(assert_close, eg.asarray(third, dtype=eg.float32), third, rtol=0, atol=0)
    assert_close(eg.asarray([10]), [11], atol=1)
    with pytest.raises(ValueError, match="rtol must be"):
        assert_close(third, third, rtol=np.nan)


@both
def test_a_failed_tensor_raises_its_own_failure(check):
    with pytest.raises(eg.errors.InvalidArgumentError, match="planted"):
        check(failing("planted"), [1, 2])


def test_a_literal_that_is_too_large_for_the_dtype_does_not_match_infinity():
    with pytest.raises(AssertionError, match="inf, but expected 100000"):
        eg.testing.assert_close(np.array([np.inf, 0.1], np.float16), [100000.0, 0.1])
