"""Long sums and half precision, on the kernels alone. Equal terms are the hard case: their errors never cancel."""

import itertools
import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from eagre.devices.kernels import KERNELS

N = 200_003
HALVES = ["float16", ml_dtypes.bfloat16]
DTYPES = ["float32", "float64", "complex64", "complex128", *HALVES]
PLAIN = {"dtype": None, "precision": 32}


def run(name, /, *operands, **attrs):
    return KERNELS[name].run(np, *operands, **attrs)


def layouts(value, shape):
    """An array full of one value, laid out in every way."""
    full = np.full(shape, value)
    yield from (full, np.asfortranarray(full), np.flip(full), np.broadcast_to(value, shape))
    yield from (np.broadcast_to(full[:1], shape), np.broadcast_to(full[..., :1].copy(), shape))
    yield np.full((*shape[:-1], 2 * shape[-1] + 1), value)[..., 1::2]


def small(dtype):
    """A value that is not a power of two, and whose long sums fit half precision; and the same as a Python number."""
    value = np.asarray(0.1 + 0.3j if np.dtype(dtype).kind == "c" else 0.1).astype(dtype)
    return value, value.item()


def assert_accurate(actual, expected, dtype, roundings=32):
    """Half precision gets only the one last rounding."""
    tolerance = float(ml_dtypes.finfo(dtype).eps) * (0.51 if np.dtype(dtype).itemsize == 2 else roundings)
    error = np.abs(np.asarray(actual).astype(complex) - expected)
    assert np.all(error <= tolerance * np.abs(expected)), np.max(error / np.abs(expected))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "axis"), [((N, 3), 0), ((3, N), -1), ((N, 2), None), ((70, 2, 50, 90), (0, 2, 3))])
def test_reductions_are_accurate_in_every_layout(dtype, shape, axis):
    (value, exact), along = small(dtype), {"axis": axis, "keepdims": False}
    for x in layouts(value, shape):
        sums = run("sum", x, **PLAIN, **along)
        count = x.size // sums.size
        assert (sums.dtype, sums.shape) == (x.dtype, np.empty(shape, bool).any(axis).shape)
        assert_accurate(sums, exact * count, dtype)
        assert_accurate(run("mean", x, **along), exact, dtype)
        assert_accurate(run("vector_norm", x, ord=2, **along), abs(exact) * count**0.5, dtype)


def test_every_term_is_added_exactly_once():
    rng = np.random.default_rng(0)
    for shape in [(257, 1, 3), (5, 1031, 2), (131, 67, 130)]:
        whole = rng.integers(-9, 9, shape)
        for x in (whole.astype("float32"), np.flip(np.flip(whole).astype("float64", order="F"))):
            for axis in [(), 0, 1, -1, (0, 1), (2, 0), (1, 2), None]:
                found = run("sum", x, axis=axis, keepdims=True, **PLAIN)
                np.testing.assert_array_equal(found, whole.sum(axis, keepdims=True).astype(x.dtype), strict=True)
    for shape, axis in [((257,), 0), ((2, 70_001), 1), ((1024, 3), 0), ((2, 600, 3), -2)]:
        whole = rng.integers(-9, 9, shape)
        found = run("cumulative_sum", whole.astype("float32"), axis=axis, include_initial=False, **PLAIN)
        np.testing.assert_array_equal(found, whole.cumsum(axis))


@pytest.mark.parametrize("dtype", DTYPES)
def test_spreads_are_accurate(dtype):
    value, exact = small(dtype)
    x = np.tile(np.stack([value, -value])[:, None], (N, 3))
    assert_accurate(run("var", x, axis=0, keepdims=False, correction=0.0), abs(exact) ** 2, dtype)
    assert_accurate(run("std", x, axis=0, keepdims=False, correction=0.0), abs(exact), dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_softmax_and_its_kin_are_accurate_along_the_first_axis(dtype):
    x = np.full((N, 2), -2.0, dtype)
    x[0] = 0
    total = 1 + (N - 1) * math.exp(-2)
    assert_accurate(run("softmax", x, axis=0)[0], 1 / total, dtype)
    assert_accurate(run("log_softmax", x, axis=0)[0], -math.log(total), dtype)
    assert_accurate(run("logsumexp", x, axis=0, keepdims=False), math.log(total), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_running_sums_are_accurate_in_every_layout(dtype):
    value, exact = small(dtype)
    for x in layouts(value, (N, 2)):
        sums = run("cumulative_sum", x, axis=0, include_initial=False, **PLAIN)
        assert_accurate(sums[::97], exact * np.arange(1, N + 1)[::97, None], dtype, roundings=128)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_running_sum_of_weights_never_falls_and_is_flat_at_zeros(dtype):
    rng = np.random.default_rng(0)
    weights = (rng.random(N) * (rng.random(N) < 0.5)).astype(dtype)
    steps = np.diff(run("cumulative_sum", weights, axis=0, include_initial=True, **PLAIN))
    assert steps.min() == 0 and not steps[weights == 0].any()


@pytest.mark.parametrize("dtype", DTYPES)
def test_products_are_accurate_in_every_layout(dtype):
    value, exact = small(dtype)
    for x, ones in itertools.product(
        layouts(value, (N, 2)), [np.ones(N, dtype), np.broadcast_to(value.dtype.type(1), N)]
    ):
        for found in (
            run("matmul", x, ones, transpose_a=True, transpose_b=False),
            run("vecdot", ones, x, axis=0),
            run("tensordot", x, ones, axes=((0,), (0,))),
            run("einsum", x, ones, subscripts="ij,i->j"),
            run("einsum", x, subscripts="i...->..."),
        ):
            assert found.shape == (2,) and found.dtype == x.dtype
            assert_accurate(found, exact * N, dtype, roundings=512)


@pytest.mark.parametrize(
    ("a", "b"),
    [((20_000,), (20_000,)), ((2, 1, 3, 17_000), (4, 17_000, 2)), ((1100,), (2, 1100, 3)), ((2000,), (2000, 0))],
)
def test_a_product_in_blocks_is_the_product(a, b):
    a, b = (np.flip(np.random.default_rng(0).integers(-9, 9, shape).astype(float)) for shape in (a, b))
    for out in (None, np.empty(np.shape(a @ b))):
        found = run("matmul", a, b, transpose_a=False, transpose_b=False, out=out)
        np.testing.assert_array_equal(found, a @ b, strict=True)


@pytest.mark.parametrize(
    "case",
    [
        "ij-> 700,3", "iij->j 300,300,2", "ij,jk 4,600 600,5", "bij,bjk->kbi 2,3,600 2,600,4", "ij,ij->j 600,3 600,1",
        "...i,...i 2,1,600 3,600", "ij,k->k 700,2 3", "ij,ij->ij 700,2 700,2", "ij,ij->j 700,2 1,2", "i,->  2000 ",
        "ij,ik,il->jkl 600,3 600,4 600,5", "ij,jk,kl->li 2,600 600,30 30,1", "ijk,kji-> 20,30,4 4,30,20",
        "ij,jk->ik 0,2000 2000,2",
    ],
)  # fmt: skip
def test_a_long_einsum_is_numpys(case):
    subscripts, *shapes = case.replace("  ", " ").split(" ")
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-9, 9, [int(n) for n in shape.split(",") if n]).astype(float) for shape in shapes]
    found = run("einsum", *arrays, subscripts=subscripts)
    np.testing.assert_array_equal(found, np.einsum(subscripts, *arrays), strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bins", [2, 5000])
def test_sums_by_index_are_accurate(dtype, bins):
    (value, exact), indices = small(dtype), np.ones(N, "int32")
    found = run("scatter_add", np.ones((bins, 2), dtype), indices, value)
    assert_accurate(found[:2], np.array([[1], [1 + exact * N]]), dtype, roundings=4096 if dtype in DTYPES[1:4:2] else 1)
    if value.dtype.kind != "c":
        found = run("bincount", indices, np.full(N, value), minlength=bins)
        assert_accurate(found[1], exact * N, dtype, roundings=4096 if dtype == "float64" else 1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_add_n_is_accurate(dtype):
    value, exact = small(dtype)
    assert_accurate(run("add_n", *[value] * 3001, precision=32), exact * 3001, dtype, roundings=4)


@pytest.mark.parametrize("half", HALVES)
def test_kernels_of_several_steps_round_half_precision_once(half):
    x = np.random.default_rng(0).uniform(-2, 2, (6, 6)).astype(half)
    for name, operand, attrs in [
        ("diff", x, {"axis": 0, "n": 4, "precision": 32}),
        ("matrix_power", x, {"n": 5}),
        ("round", (x * 500).astype(half), {"decimals": 2}),
    ]:
        expected = run(name, operand.astype("float32"), **attrs).astype(half)
        np.testing.assert_array_equal(run(name, operand, **attrs), expected, strict=True)
    assert run("approximate_equal", x, x, tolerance=1e-9).all()


@pytest.mark.parametrize("x", [np.zeros((1 << 21, 2), "float32"), np.broadcast_to(np.float32(1), (1 << 23, 3))])
def test_a_long_sum_takes_little_memory(x):
    tracemalloc.start()
    try:
        run("sum", x, axis=0, keepdims=False, **PLAIN)
        assert tracemalloc.get_traced_memory()[1] < 1 << 19
    finally:
        tracemalloc.stop()


def test_a_huge_count_costs_nothing_when_the_answer_is_known():
    x, empty, huge = np.ones(3), np.ones((3, 0)), 10**12
    assert run("diff", x, axis=0, n=huge, precision=32).shape == (0,)
    assert run("diff", np.ones((huge, 0)), axis=0, n=huge - 2, precision=32).shape == (2, 0)
    assert run("tile", np.ones((2, 2)), repetitions=(3, huge, 0)).shape == (3, 2 * huge, 0)
    assert run("repeat", empty, np.array(huge), axis=0, times=huge).shape == (3 * huge, 0)
    assert run("repeat", empty, np.array([huge, 0, 1]), axis=0, times=None).shape == (huge + 1, 0)
    assert run("one_hot", np.ones(0, int), depth=huge, dtype=x.dtype).shape == (0, huge)
    assert run("round", x[:0], decimals=huge).shape == (0,)
