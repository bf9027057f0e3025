"""Long sums and half precision, through every path that runs them. The kernels' own tests cover the layouts."""

import numpy as np
import pytest
from helpers import assert_same

import eagre as eg

pytestmark = pytest.mark.usefixtures("ctx")

ROWS = 2**24 + 2**20  # float32 ones, added one by one, stop counting at 2**24
PATHS = {"eager": lambda f: f, "traced": eg.function, "compiled": eg.function(jit_compile=True)}


@pytest.fixture(params=PATHS)
def path(request):
    return PATHS[request.param]


def test_long_sums_of_ones_keep_counting(path):
    def statistics(one):
        x = eg.broadcast_to(one, (ROWS, 2))
        return eg.mean(x, axis=0), eg.sum(x * x, axis=0), eg.std(x, axis=0), eg.cumulative_sum(x[:, 0])[-1:]

    found = eg.get(path(statistics)(eg.ones(2)))
    assert [x.tolist() for x in found] == [[1, 1], [ROWS, ROWS], [0, 0], [ROWS]]


def test_a_long_batch_gives_the_bias_and_the_weights_their_gradients(path):
    def loss(parameters, x):
        return eg.mean((x @ parameters["w"])[:, None] + parameters["b"])

    found = eg.get(path(eg.grad(loss))({"w": eg.ones(2), "b": eg.ones(3)}, eg.ones((1_000_000, 2))))
    np.testing.assert_allclose(found["b"], 1 / 3, rtol=2e-6)
    np.testing.assert_allclose(found["w"], 1, rtol=5e-5)


def test_half_precision_is_rounded_once(path):
    assert_same(path(lambda x: eg.add_n([x] * 500))(eg.ones((), dtype="bfloat16")), 500, eg.bfloat16)
    x = eg.asarray([-400, 400], dtype="float16")
    assert_same(path(lambda x: eg.std(x))(x), 400, "float16")
    assert_same(path(eg.grad(eg.std))(x), [-0.5, 0.5], "float16")
    assert_same(path(lambda x: eg.mean(x * x))(eg.full((70_000,), 2, dtype="float16")), 4, "float16")


def test_the_mean_of_large_half_components_does_not_overflow(path):
    pd = eg.ParallelDevice(["CPU:0", "CPU:1"])
    mean = path(lambda x: eg.collective.all_reduce(x, "mean"))(pd.pack([np.float16(50_000)] * 2))
    assert_same(pd.unpack(mean)[1], np.float16(50_000))


def test_numpys_averages_of_half_precision_do_not_overflow():
    x = eg.full((70_000,), 2, dtype="float16")
    assert_same(np.nanmean(x), 2, "float16")
    assert_same(np.average(x, weights=x), 2, "float16")


def test_add_n_takes_python_numbers_and_text():
    assert_same(eg.add_n([1, 2, 3]), 6, "int32")
    assert_same(eg.add_n([1, eg.asarray([2, 3]), 0.5]), [3.5, 4.5], "float32")
    assert_same(eg.add_n([0.5, 1, eg.ones(1, dtype="float16"), [[2], [3]]]), [[4.5], [5.5]], "float64")
    assert eg.add_n([eg.asarray(text) for text in "abcde"]).item() == "abcde"


def test_the_spread_of_constant_data_has_a_zero_gradient():
    x = eg.asarray([[0.1] * 7, [2.0] * 7, [0.0] * 6 + [7.0]])
    found = eg.grad(lambda x: eg.sum(eg.std(x, axis=1)))(x).numpy()
    np.testing.assert_allclose(found, [[0] * 7, [0] * 7, np.array([-1] * 6 + [6]) / 7 / 6**0.5], rtol=1e-6)


def test_a_difference_of_huge_order_is_empty_and_so_has_a_zero_gradient():
    value, gradient = eg.value_and_grad(lambda x: eg.sum(eg.diff(x, n=10**12)))(eg.ones(3))
    assert value.item() == 0 and gradient.tolist() == [0, 0, 0]
