"""Random tensors: their distributions, and what makes them repeatable."""

import numpy as np
import pytest

import eagre as eg

pytestmark = pytest.mark.usefixtures("ctx")


def draws(source):
    tensors = [source.uniform(4), source.normal(4), source.integers(4, 0, 1000), source.permutation(9)]
    return [tensor.tolist() for tensor in tensors]


def test_a_global_seed_repeats_the_draws_that_follow_it(either_mode):
    either_mode.set_global_seed(7)
    first, second = draws(eg.random), draws(eg.random)
    assert all(a != b for a, b in zip(first, second, strict=True))
    either_mode.set_global_seed(7)
    assert [draws(eg.random), draws(eg.random)] == [first, second]


def test_a_generator_is_unaffected_by_the_global_seed_and_by_other_draws(ctx):
    expected, generator = draws(eg.random.Generator(3)), eg.random.Generator(3)
    ctx.set_global_seed(99)
    draws(eg.random)
    assert draws(eg.random.Generator(4)) != expected
    assert draws(generator) == expected


def test_unseeded_generators_differ():
    assert draws(eg.random.Generator()) != draws(eg.random.Generator())


def test_draws_depend_on_neither_the_device_nor_the_order_of_reading():
    def draw_on(names):
        generator = eg.random.Generator(5)
        return [generator.normal(3, device=name) for name in names]

    forwards = [tensor.tolist() for tensor in draw_on(["CPU:0", "CPU:0"])]
    backwards = [tensor.tolist() for tensor in reversed(draw_on(["CPU:1", "CPU:0"]))]
    assert backwards[::-1] == forwards


@pytest.mark.parametrize("dtype", [eg.float16, eg.float32, eg.float64], ids=str)
def test_uniform_fills_its_range_and_excludes_the_upper_bound(dtype):
    drawn = eg.random.Generator(0).uniform((200, 100), -1, 3, dtype=dtype).numpy()
    assert (drawn.shape, drawn.dtype) == ((200, 100), dtype)
    assert -1 <= drawn.min() <= drawn.max() < 3
    np.testing.assert_allclose(np.histogram(drawn.astype(float), 4, (-1, 3))[0], 5000, rtol=0.06)


def test_normal_has_the_mean_and_spread_asked_for():
    drawn = eg.random.Generator(0).normal((20_000, 2), mean=eg.asarray([-5.0, 5.0]), stddev=2).numpy()
    assert drawn.dtype == np.float32
    np.testing.assert_allclose(drawn.mean(axis=0), [-5, 5], atol=0.1)
    np.testing.assert_allclose(drawn.std(axis=0), [2, 2], atol=0.1)


def test_integers_cover_their_range_and_exclude_the_upper_bound():
    drawn = eg.random.Generator(0).integers(1000, -2, 3)
    assert (drawn.dtype, set(drawn.tolist())) == (eg.int32, {-2, -1, 0, 1, 2})


def test_permutation_reorders_whole_rows():
    rows = np.arange(40).reshape(20, 2).tolist()
    shuffled = eg.random.Generator(0).permutation(eg.asarray(rows)).tolist()
    assert shuffled != rows
    assert sorted(shuffled) == rows


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: eg.random.uniform(2, 3, 1), "minval is greater"),
        (lambda: eg.random.normal(2, stddev=-1), "stddev is negative"),
        (lambda: eg.random.normal(-2), "negative"),
        (lambda: eg.random.integers(2, 5, 5), "random_integers"),
    ],
)
def test_impossible_parameters_fail_the_draw(draw, message):
    drawn = draw()
    with pytest.raises(eg.errors.InvalidArgumentError, match=message):
        drawn.numpy()


def test_a_dtype_of_the_wrong_kind_is_refused_at_the_call():
    with pytest.raises(TypeError, match="not int32"):
        eg.random.normal(2, dtype=eg.int32)
