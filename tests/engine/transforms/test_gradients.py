"""`grad` and `value_and_grad`: structures, edge cases, errors, devices, custom rules and costs."""

import collections
import math

import numpy as np
import pytest
from helpers import CPU0, CPU1, Gate, assert_same, memory_meter

import eagre as eg
from eagre.engine.transforms.gradients.tape import vjp

pytestmark = pytest.mark.usefixtures("ctx")


def squares(x):
    return eg.sum(x * x)


def slope(f, x):
    return eg.grad(lambda x: eg.sum(f(x)))(np.array(x, float)).tolist()


def mlp_loss(parameters, images, labels):
    w1, b1, w2, b2 = parameters
    logits = eg.nn.relu(images @ w1 + b1) @ w2 + b2
    return -eg.mean(eg.sum(labels * eg.nn.log_softmax(logits), axis=1))


def mlp_problem():
    rng = np.random.default_rng(0)
    arrays = [0.1 * rng.normal(size=shape) for shape in ((784, 256), 256, (256, 10), 10, (8, 784))]
    *parameters, images, labels = (eg.asarray(array, dtype=eg.float32) for array in (*arrays, np.eye(8, 10)))
    return parameters, images, labels


def test_gradients_are_tensors_in_the_structure_of_the_argument():
    Pair = collections.namedtuple("Pair", "a b")
    tree = {"z": [eg.Variable([1.0, 2.0]), None], "pair": Pair(3.0, np.ones(1)), "unused": eg.ones(2)}
    value, gradient = eg.value_and_grad(lambda t: squares(t["z"][0]) * t["pair"].a + t["pair"].b[0])(tree)
    assert float(value) == 16
    assert list(gradient) == list(tree)
    assert type(gradient["z"][0]) is eg.Tensor
    assert eg.tree_map(lambda g: (g.tolist(), str(g.dtype)), gradient) == {
        "z": [([6, 12], "float32"), None],
        "pair": Pair((5, "float32"), ([1], "float64")),
        "unused": ([0, 0], "float32"),
    }


def test_tree_map_pairs_leaves_and_rejects_another_structure():
    assert eg.tree_map(lambda a, b: a + b, {"a": (1, 2)}, {"a": (10, 20)}) == {"a": (11, 22)}
    with pytest.raises(ValueError, match="arity mismatch"):
        eg.tree_map(lambda a, b: a + b, [1, 2], [1])


def test_argnums_keywords_and_aux():
    def f(a, name, b, *, scale):
        return a * b * scale, {name: a + b}

    (value, aux), (for_b, for_a) = eg.value_and_grad(f, (-1, 0), has_aux=True)(2.0, "sum", 3.0, scale=10)
    assert eg.get([value, aux, for_a, for_b]) == [60, {"sum": 5}, 30, 20]
    assert eg.get(eg.grad(f, 2, has_aux=True)(2.0, "sum", 3.0, scale=1)) == (2, {"sum": 5})


def test_each_use_of_one_tensor_is_its_own_argument():
    x = eg.asarray(3.0)
    assert eg.get(eg.grad(lambda a, b: a * b**2 * x, (0, 1))(x, x)) == (27, 54)


def test_nested_gradients_do_not_confuse_their_arguments():
    assert float(eg.grad(lambda x: x * eg.grad(lambda y: x + y)(x))(1.0)) == 1
    assert float(eg.grad(lambda x: x * eg.grad(lambda y: x * y)(x))(3.0)) == 6
    assert float(eg.grad(eg.grad(eg.grad(eg.grad(lambda x: x**4))))(0.0)) == 24


def test_python_control_flow_may_read_values():
    def f(x):
        while x < 10:
            x *= x
        return x

    x = eg.asarray(2.0)
    assert eg.get((eg.grad(f)(x), x)) == (32, 2)


def test_gradients_stop_at_stop_gradient_integers_and_variables():
    variable = eg.Variable([0.0], dtype=eg.float64)
    assert slope(lambda x: x * eg.stop_gradient(x), [3]) == [3]
    assert slope(lambda x: x * x.astype(eg.int32), [3.5]) == [3]
    assert slope(lambda x: x * variable.assign(x), [3]) == [3]


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (eg.nn.relu, [-1, 0, 1], [0, 0, 1]),
        (lambda x: eg.maximum(x, x), [1], [1]),
        (lambda x: eg.sqrt(eg.nn.relu(x)), [-1, 4], [0, 0.25]),
        (lambda x: eg.clip(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
        (abs, [0], [0]),
        (eg.max, [2, 1, 2], [0.5, 0, 0.5]),
        (eg.prod, [2, 0, 3], [0, 6, 0]),
        (eg.prod, [0, 0, 3], [0, 0, 0]),
        (eg.cumulative_prod, [2, 0, 3], [1, 8, 0]),
        (lambda x: x ** np.arange(3), [0, 0, 0], [0, 1, 0]),
        (lambda x: 0.0**x, [2], [0]),
        (eg.linalg.vector_norm, [0, 0], [0, 0]),
        (eg.nn.gelu, [-np.inf, np.inf], [0, 1]),
        (eg.nn.logsumexp, [1e4, -np.inf], [1, 0]),
        (lambda x: eg.mean(x[x > 5]), [1], [0]),
        (eg.mean, [], []),
    ],
)
def test_slopes_at_kinks_zeros_and_extremes(f, x, expected):
    assert slope(f, x) == expected


def test_the_hessian_of_a_product_is_right_at_zeros():
    assert slope(lambda x: eg.grad(eg.prod)(x)[0], [0, 0, 3]) == [0, 3, 0]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_gradient_has_the_dtype_of_its_argument(dtype):
    x = eg.ones(2, dtype=dtype)
    assert_same(eg.grad(lambda x: eg.sum(x * np.ones((3, 2))) + eg.mean(x))(x), [3.5, 3.5], x.dtype)


def test_a_complex_gradient_points_uphill():
    assert complex(eg.grad(lambda z: abs(z) ** 2)(3 + 4j)) == pytest.approx(6 + 8j)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: eg.grad(eg.sin)(eg.ones(2)), TypeError, r"not a \(2,\) float32 tensor. Reduce it"),
        (lambda: eg.grad(lambda x: x > 0)(1.0), TypeError, r"real float scalar, not a \(\) bool"),
        (lambda: eg.grad(lambda x: x * 1j)(1.0), TypeError, "take eg.real or eg.abs"),
        (lambda: eg.grad(lambda x: x.item())(1.0), TypeError, "not a float. .* carries no gradient"),
        (lambda: eg.grad(lambda x: (x, x))(1.0), TypeError, "pass has_aux=True"),
        (lambda: eg.grad(eg.sin, has_aux=True)(1.0), TypeError, r"must return \(scalar, aux\)"),
        (lambda: eg.grad(eg.sin)({"w": [1.0, 2]}), TypeError, r"argument 0\['w'\]\[1\] is a \(\) int32"),
        (lambda: eg.grad(eg.sin)("one"), TypeError, "argument 0 is a str"),
        (lambda: eg.grad(eg.sin, 1)(1.0), TypeError, "names argument 1, but the call has 1"),
        (lambda: eg.grad(eg.sin, (0, -1))(1.0), ValueError, "twice"),
        (lambda: eg.grad(eg.sin, "x"), TypeError, "argnums must be an integer"),
        (lambda: eg.grad(eg.ones(())), TypeError, "of a function"),
        (lambda: slope(lambda x: eg.linalg.eigvals(x).real, np.eye(2)), NotImplementedError, "^eigvals .* eigvalsh"),
        (lambda: slope(lambda x: eg.linalg.svd(x).U, np.eye(3, 2)), NotImplementedError, "^svd .*full_matrices=False"),
        (lambda: slope(lambda x: eg.linalg.qr(x).R, np.eye(2, 3)), NotImplementedError, "^qr .* R is square"),
        (lambda: slope(lambda x: x @ eg.ones(3), [1, 2]), eg.errors.InvalidArgumentError, "inner sizes differ"),
    ],
)
def test_misuse_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert slope(eg.square, [3]) == [6]


def test_an_op_without_a_rule_may_stand_off_the_path():
    def f(x):
        return eg.sum(x), eg.linalg.eigvals(x)

    assert_same(eg.grad(f, has_aux=True)(np.eye(2))[0], np.ones((2, 2)))


def test_a_failure_in_the_function_reaches_its_gradient():
    gradient = eg.grad(lambda x: eg.check_numerics(eg.log(x), message="the loss"))(-1.0)
    with pytest.raises(eg.errors.InvalidArgumentError, match="the loss"):
        gradient.numpy()


def test_differentiating_does_not_wait_even_for_sizes():
    with Gate([-1.0, 2.0]) as gate:
        gradient = eg.grad(lambda x: eg.mean(x[x > 0] * eg.concat([x[x > 1]])))(gate.tensor())
        assert not gradient.ready()
    assert gradient.tolist() == [0, 4]


def test_a_gradient_returns_to_the_device_of_its_argument(ctx):
    def f(a, b):
        with eg.device("CPU:1"):
            product = eg.identity(a) * b
        return eg.sum(product.cpu(0) * a)

    ctx.device_policy = "explicit"
    for_a, for_b = eg.grad(f, (0, 1))(eg.asarray([2.0], device="CPU:0"), eg.asarray([3.0], device="CPU:1"))
    assert (for_a.device, for_b.device) == (CPU0, CPU1)
    assert (for_a.tolist(), for_b.tolist()) == ([12], [4])


@pytest.mark.gpu
def test_a_gpu_gives_the_gradients_that_the_cpu_gives(gpu):
    def gradients_on(device):
        with eg.device(device):
            return eg.grad(mlp_loss)(*mlp_problem())

    on_cpu, on_gpu = gradients_on("CPU:0"), gradients_on("GPU:0")
    assert all(g.device.endswith("GPU:0") for g in on_gpu)
    for expected, actual in zip(*eg.get((on_cpu, on_gpu)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_tensor_brings_its_own_context(ctx, gpu):
    x = eg.asarray([1.0, 2.0])
    with ctx.as_default():
        gradient = eg.grad(lambda xs: eg.sum(eg.repeat(xs[0], 2)) * xs[1])([x, 3.0])
    assert eg.tree_map(eg.Tensor.tolist, gradient) == [[6, 6], 6]


def test_gradients_agree_inside_and_around_a_function():
    problem = mlp_problem()
    ways = eg.grad(mlp_loss), eg.function(eg.grad(mlp_loss)), eg.grad(eg.function(mlp_loss))
    eager, *others = eg.get([way(*problem) for way in ways])
    for other in others:
        for expected, actual in zip(eager, other, strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_a_step_of_an_mlp_issues_few_ops(ctx, caplog):
    problem = mlp_problem()
    ctx.log_device_placement = True
    with caplog.at_level("INFO", "eagre.placement"):
        eg.grad(mlp_loss)(*problem)
    ops = collections.Counter(record.args[0] for record in caplog.records)
    assert ops["matmul"] == 5  # none for the images
    assert ops.total() <= 34


def test_the_walk_frees_the_tape_as_it_goes(ctx):
    held, size = [], 80_000

    @eg.custom_op(infer=lambda x: x)
    def probe(x):
        return x.copy()

    @probe.register_gradient
    def _(g, x):
        held.append(gained())
        return g

    def f(x):
        x = probe(x)
        for _ in range(20):
            x = eg.sin(x)
        return eg.sum(probe(x))

    x = eg.ones(size // 4)
    gained = memory_meter(ctx)
    gradient = eg.grad(f)(x)
    assert held[0] > 20 * size > 4 * size > held[1]
    assert gained() == gradient.nbytes


def test_vjp_takes_none_for_zero_and_is_used_once():
    outputs, pullback = vjp(lambda a, b, n: [a * n, b * b, n + 1], [eg.asarray(2.0), eg.asarray(3.0), eg.asarray(4)])
    assert eg.get((outputs, pullback([eg.ones_like(outputs[0]), None, None]))) == ([8, 9, 5], [4, None, None])
    with pytest.raises(RuntimeError, match="only once"):
        pullback([None] * 3)


@pytest.mark.parametrize("infer", [None, lambda x, power: x])
def test_a_custom_rule_gets_attributes_and_has_any_order(infer):
    @eg.custom_op(infer=infer)
    def raised(x, power):
        return x**power

    with pytest.raises(NotImplementedError, match=r"raised has no gradient rule.*raised.register_gradient"):
        slope(lambda x: raised(x, power=3), [2])
    raised.register_gradient(lambda g, x, power: g * power * raised(x, power=power - 1))
    assert slope(lambda x: 2 * raised(x, power=3), [1, 2]) == [6, 24]
    assert float(eg.grad(eg.grad(lambda x: raised(x, power=3)))(2.0)) == 12


def test_a_custom_rule_for_several_inputs_and_outputs():
    @eg.custom_op(outputs=2)
    def both(a, b, n):
        return a * b * n, a + b

    both.register_gradient(lambda g, a, b, n: (g[0] * b * n + g[1], g[0] * a * n + g[1], None))
    for_a, for_b = eg.grad(lambda a, b: eg.sum(both(a, b, 2)[0]), (0, 1))(np.array([1.0, 2.0]), 5.0)
    assert (for_a.tolist(), for_b.tolist()) == ([10, 10], 6)


@pytest.mark.parametrize(
    ("gradient", "error", "message"),
    [
        (lambda g, x: (g, g), TypeError, "rule of double must return .* 1 inputs, but returned 2"),
        (lambda g, x: g[:1], ValueError, r"rule of double returned \(1,\) float64 for input 0, which is \(2,\)"),
    ],
)
def test_a_wrong_custom_rule_is_named(gradient, error, message):
    @eg.custom_op(infer=lambda x: x)
    def double(x):
        return 2 * x

    double.register_gradient(gradient)
    with pytest.raises(error, match=message):
        slope(double, [1, 2])


def test_a_draws_gradient_does_not_depend_on_how_narrow_its_distribution_is():
    def slope(name, centre, second):
        return eg.grad(lambda s: getattr(eg.random.Generator(3), name)((), centre, s))(second).item()

    normal, uniform = eg.random.Generator(3).normal().item(), eg.random.Generator(3).uniform().item()
    assert slope("normal", 0.0, 0.0) == slope("normal", 100.0, 1e-6) == normal
    assert slope("uniform", 5.0, 5.0) == uniform


@pytest.mark.parametrize("convert", [math.sin, np.asarray, complex])
def test_a_read_that_does_not_look_like_one_warns_that_it_stops_the_gradient(convert):
    def f(x):
        convert(eg.stop_gradient(x)), x.item()
        with pytest.warns(UserWarning, match="no gradient flows through what was read"):
            eg.grad(lambda y: (convert(x * 2), y)[1])(1.0)
        return x * x

    assert eg.grad(f)(3.0).item() == 6
