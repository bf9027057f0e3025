"""Gradients where a formula would give 0 / 0, 0 * inf or inf - inf, and in half precision."""

import itertools

import numpy as np
import pytest
from helpers import assert_same
from test_gradients_rules import CASES, listed

import eagre as eg
from eagre.engine.base import ufuncs
from eagre.engine.transforms.gradients import registry, tape

pytestmark = pytest.mark.usefixtures("ctx")
la, nn, INF, NAN = eg.linalg, eg.nn, np.inf, np.nan
HALVES = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


def gradient(f):
    return eg.grad(lambda x: eg.sum(f(x)))


def entropy(logits):
    logs = nn.log_softmax(logits)
    return eg.where(logs > -INF, -eg.exp(logs) * logs, 0)


def sinc(x):
    return eg.where(x == 0, 1, eg.sin(x) / x)


# Each is a function, a point, and the gradient of its sum there.
POINTS = {
    "logaddexp of -inf, passed on": (
        lambda x: eg.logaddexp(eg.logaddexp(x[0], x[1]), x[2]),
        [-INF, -INF, 0],
        [0, 0, 1],
    ),
    "logaddexp of infinities": (lambda x: eg.logaddexp(x[:2], x[2:]), [-INF, INF, -INF, INF], [0.5] * 4),
    "logsumexp of -inf, passed on": (
        lambda x: nn.logsumexp(nn.logsumexp(x, 1)),
        [[-INF, -INF], [1, 1]],
        [[0, 0], [0.5, 0.5]],
    ),
    "logsumexp of infinities": (lambda x: nn.logsumexp(x, 1), [[-INF, -INF], [INF, 1]], [[0.5, 0.5], [1, 0]]),
    "softmax": (lambda x: nn.softmax(x)[0], [0, 0, -INF], [0.25, -0.25, 0]),
    "log_softmax": (lambda x: nn.log_softmax(x)[0], [0, 0, -INF], [0.5, -0.5, 0]),
    "std": (lambda x: eg.std(x, axis=1), [[0.1] * 7, [0] * 7], np.zeros((2, 7))),
    "std of one row": (lambda x: eg.std(x, axis=1), [[3, 3], [0, 2]], [[0, 0], [-0.5, 0.5]]),
    "norms": (lambda x: eg.stack([la.vector_norm(x, ord=p) for p in (0.5, 1, 2, 3, INF, -1)]), [0, 0], [0, 0]),
    "a negative norm": (lambda x: la.vector_norm(x, axis=1, ord=-1), [[0, 2], [INF, 2]], [[0, 0], [0, 1]]),
    "matrix norms": (lambda x: eg.stack([la.matrix_norm(x, ord=p) for p in ("fro", "nuc", 2)]), [[0, 0]], [[0, 0]]),
    "abs of a complex zero": (lambda x: abs(x * (1 + 1j)), [0], [0]),
    "an angle": (lambda x: eg.atan2(x[0], x[1]), [0, 0], [0, 0]),
    "repeated values": (lambda x: la.eigh(x)[0] + la.svd(x).S, np.eye(2), 2 * np.eye(2)),
    "an infinite cotangent of max": (lambda x: eg.sqrt(eg.max(x)), [0, -1], [INF, 0]),
    "max of NaN": (eg.max, [NAN, 1], [NAN, NAN]),
    "a zero before an overflow": (eg.prod, [0, 0, 1e30, 1e30], [0, 0, 0, 0]),
    "the same, running": (lambda x: eg.cumulative_prod(eg.concat([eg.zeros(1), x])), [1e30] * 3, [0, 0, 0]),
    "x log x": (lambda x: eg.where(x > 0, x * eg.log(x), 0), [0, 1, -1], [0, 1, 0]),
    "entropy": (entropy, [0, 0, -INF], [0, 0, 0]),
    "sinc": (sinc, [0], [0]),
    "nested where": (lambda x: eg.where(x > -2, eg.where(x < 0, 0, eg.sqrt(x)) + x, 0), [-3, -1, 4], [0, 1, 1.25]),
    "an outer where": (lambda x: eg.where(x > 0, eg.where(x > 9, 0, eg.sqrt(x)), 0), [-1, 4], [0, 0.25]),
    "both branches": (lambda x: eg.where(x > 0, y := 1 / x, 0) + eg.where(x < 0, 2 * y, 0), [-1, 0, 1], [-2, 0, -1]),
    "masked and not": (lambda x: eg.where(x > 1, y := x * x, 0) + y, [1, 2], [2, 8]),
    "a broadcast branch": (lambda x: eg.where(eg.asarray([[0, 1], [0, 2]]), eg.log(x), 0), [0, 1], [0, 2]),
    "missing data": (lambda x: eg.where(eg.isnan(d := x - eg.asarray([NAN, 1])), 0, d * d), [0, 0], [0, -2]),
    "unknown sizes": (lambda x: sinc(x[x < 1]), [0, 2], [0, 0]),
    "a clipped log": (lambda x: eg.clip(eg.log(x), -9) + eg.maximum(eg.log(x), -9), [0, 1], [0, 2]),
    "the greatest log": (lambda x: eg.max(eg.log(x)), [0, 1], [0, 1]),
    "picked logs": (lambda x: eg.log(x)[x > 0] + eg.log(x)[np.array([1, 1])], [0, 1], [0, 4]),
    # The true slope is 1, which the chain rule cannot find. Zero would be wrong in silence.
    "a cotangent that happens to be zero": (lambda x: eg.sqrt(x) ** 2, [0], [NAN]),
}


@pytest.mark.parametrize("name", POINTS)
def test_a_gradient_at_a_singular_point(name):
    f, point, expected = POINTS[name]
    x = eg.asarray(point, dtype=eg.float32)
    for way in (gradient(f), eg.function(gradient(f)), gradient(eg.function(f))):
        np.testing.assert_allclose(way(x).numpy(), expected, atol=1e-7)


@pytest.mark.parametrize("name", ["logaddexp of -inf, passed on", "x log x"])
def test_a_compiled_gradient_at_a_singular_point(name):
    f, point, expected = POINTS[name]
    assert eg.function(gradient(f), jit_compile=True)(eg.asarray(point, dtype=eg.float32)).tolist() == expected


@pytest.mark.parametrize(
    ("f", "point", "expected"),
    [
        (lambda x: eg.logaddexp(eg.logaddexp(x[0], x[1]), x[2]), [-INF, -INF, 0], [0, 0, 0]),
        (lambda x: nn.logsumexp(nn.logsumexp(x, 1)), [[-INF, -INF], [1, 1]], np.zeros((2, 2))),
        (lambda x: eg.logaddexp(x, 0), [0], [0.25]),
        (lambda x: eg.where(x > 0, x * eg.log(x), 0), [0, 2], [0, 0.5]),
        (lambda x: eg.atan2(x, x), [0], [0]),
        (eg.std, [2, 2], [0, 0]),
    ],
)
def test_a_second_derivative_at_a_singular_point(f, point, expected):
    np.testing.assert_allclose(gradient(gradient(f))(np.array(point, float)).numpy(), expected, atol=1e-12)


UFUNCS = {name: getattr(eg, name) for name, op in ufuncs.OPS.items() if op in registry.rules}
ACTIVATIONS = {"erf": eg.erf, "gelu": nn.gelu, "sigmoid": nn.sigmoid}


@pytest.mark.parametrize("name", UFUNCS | ACTIVATIONS)
def test_no_elementwise_gradient_is_nan_where_the_function_is_finite(name):
    f, count = (UFUNCS | ACTIVATIONS)[name], getattr(np, name).nin if name in UFUNCS else 1
    grid = np.array(list(itertools.product([-INF, -1e30, -200, -1, 0, 0.5, 1, 200, 1e30, INF], repeat=count)), "f4")
    if name == "pow":  # it has no derivative at a negative base, or at 1 ** inf
        grid = grid[(grid[:, 0] >= 0) & ~((grid[:, 0] == 1) & np.isinf(grid[:, 1]))]
    (y,), pullback = tape.vjp(listed(f), list(map(eg.asarray, grid.T)))
    y, gradients = eg.get((y, [g for g in pullback([eg.ones_like(y)]) if g is not None]))
    assert [grid[np.isfinite(y) & np.isnan(g)].tolist() for g in gradients] == [[]] * len(gradients)


@HALVES
def test_a_half_precision_weight_that_is_used_often_gets_the_whole_gradient(dtype):
    def loss(w):
        return eg.sum(eg.stack([w * 5 for _ in range(500)]))

    w = eg.ones(2, dtype=dtype)
    for way in (eg.grad(loss), eg.function(eg.grad(loss))):
        assert_same(way(w), [2500, 2500], w.dtype)


@HALVES
@pytest.mark.parametrize(
    "f",
    [
        lambda w, x: eg.mean(w * x),
        lambda w, x: eg.max(w * x),
        lambda w, x: la.vector_norm(w * x, ord=INF),
        lambda w, x: nn.logsumexp(w * x),
        lambda w, x: eg.mean(w[None][eg.zeros_like(x, dtype=eg.int32)]),
        lambda w, x: eg.mean(x[:, None] @ w[None]),
        lambda w, x: eg.var(w * eg.concat([x, -x])) / 2,
        lambda w, x: eg.std(w * eg.concat([x, -x])),
    ],
)
def test_counts_beyond_half_precision(f, dtype):
    w = eg.ones((), dtype=dtype)
    assert_same(eg.grad(f)(w, eg.ones(300_000, dtype=dtype)), 1, w.dtype)


@HALVES
@pytest.mark.parametrize(
    ("f", "point"),
    [
        (eg.tanh, [3, 4]),
        (nn.sigmoid, [6, 8]),
        (eg.atan, [288]),
        (eg.log10, [40960]),
        (lambda x: eg.square(x) / 4096, [40960]),
        (lambda x: x**-1 / 1024, [2**-9]),
        (eg.var, [-49152, 49152, 49152]),
        (lambda x: nn.log_softmax(x)[0], [9, 0, 1]),
        (lambda x: eg.prod(x) / 1024, [512, 512, 2**-10]),
    ],
)
def test_a_half_precision_gradient_is_rounded_once(f, point, dtype):
    x = eg.asarray(point, dtype=dtype)
    assert_same(gradient(f)(x), gradient(f)(x.astype(eg.float32)).numpy().astype(x.dtype))


def test_every_rule_takes_half_precision():
    for name, (f, *shapes) in CASES.items():
        rng = np.random.default_rng(0)
        points = [eg.asarray(rng.uniform(0.15, 0.85, shape).astype("float16")) for shape in shapes]
        results = []
        for tensors in (points, [x.astype(eg.float32) for x in points]):
            outputs, pullback = tape.vjp(listed(f), tensors)
            results.append(pullback([eg.ones_like(y) for y in outputs]))
        for half, single in zip(*eg.get(results), strict=True):
            if single is not None:
                assert half.dtype == np.float16, name
                np.testing.assert_allclose(half, single, rtol=0.01, atol=0.01, err_msg=name)


@HALVES
def test_half_precision_through_cond_a_custom_rule_and_a_second_derivative(dtype):
    x, seen = eg.asarray([3], dtype=dtype), []
    double = eg.custom_op(infer=lambda x: x)(lambda x: x + x)
    double.register_gradient(lambda g, x: seen.append(g.dtype) or 2 * g)
    branch = gradient(lambda x: eg.cond(x[0] > 0, lambda: double(x**2), lambda: x))
    assert_same(eg.function(branch)(x), [12], x.dtype)
    assert_same(gradient(gradient(lambda x: x**3))(x), [18], x.dtype)
    assert seen == [x.dtype]


@pytest.mark.gpu
def test_a_gpu_multiplies_float16_gradients_in_float16(gpu):
    w = eg.ones((2, 2), dtype=eg.float16)
    result = gradient(lambda w: w @ w)(w)
    assert_same(result, np.full((2, 2), 4, "float16"))
    products = [line for line in str(result.explain()).splitlines() if "matmul" in line]
    assert products and all("float16" in line for line in products)


def test_masks_and_half_precision_on_a_parallel_device():
    parallel = eg.ParallelDevice(["CPU:0", "CPU:1"])
    x = parallel.pack([eg.asarray(part, dtype=eg.float16) for part in ([0, 1], [4, 0])])

    def shared(x):
        return eg.collective.all_reduce(eg.where(x > 0, eg.sqrt(x), 0), "max")

    for f, expected in ((shared, [[0, 1], [0.5, 0]]), (lambda x: parallel.unpack(x)[0], [[1, 1], [0, 0]])):
        for part, wanted in zip(parallel.unpack(gradient(f)(x)), expected, strict=True):
            assert_same(part, wanted, "float16")
