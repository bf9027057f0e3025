"""Gradients of programs on arrays, against finite differences of the same programs on NumPy."""

import numpy
import pytest

import eagre as eg
import eagre.numpy as np

X = numpy.random.default_rng(0).uniform(0.5, 2, (4, 4))

# Statements on a matrix `x`. The last is an expression, whose items the loss weighs.
PROGRAMS = """
x[1:, ::-2] * x.T[:3, :2]
x[1, 2] ** x[0, 1] + x[-1, -1]
x.reshape(2, 8)[1] + x.T.ravel()[:8] + x.ravel("F")[8:]
np.diagonal(x) * np.flip(x)[0] + np.split(x, 2)[1]
np.broadcast_to(x[0], (3, 4)) * 2
np.lib.stride_tricks.sliding_window_view(x, (2, 3)) ** 2
x.T + np.asfortranarray(x) * x.copy("F")
y = x.copy(); y[1:] = y[:-1] * x[1:]; y
y = x * 2; v = y[1:3]; v += x[0]; v.T[0] = 7; y[0, 0] = y[1, 1]; y
y = x.copy(); y[[0, 0, 2], 1:] = x[1:, :3] ** 2; y
y = x.copy(); y[y > 1.2] = x[0, 0]; y[x < 0.8] *= 3; y
y = np.zeros((2, 4)); y[:] = x[0]; y[1] = [x[1, 1], 2, 3, x[2, 2]]; y
y = np.empty_like(x); y.fill(x[0, 1]); y.flat[3] = x[1, 0]; y * np.ones_like(x)
x[1:] -= x[:-1]; x **= 2; x
y = np.zeros(4, np.float32); y[:] = x[0]; y * 0 + x[1]
z = x + 1j * x.T; z.real * z.imag
z = np.zeros((4, 4), complex); z.real = x; z.imag[1:] = x[:-1] ** 2; abs(z + z * z)
z = x + 1j * x.T; z[0] = z[1] * z[2]; z.imag[2] = 0; z.view(float)
z = x.view(complex); abs(z * (z + 2j))
y = x.copy(); y.view(complex)[1] *= 1 + 2j; y
z = x * (1 + 2j); np.broadcast_to(z.imag[0], (2, 4))
abs(np.broadcast_to(x.view(complex)[0], (3, 2)) + 1j)
x[[0, 2, 2], [1, 1, 1]] + x[x[:, 0].argsort()][0, :3] + x[x > 1].sum()
x[1:, [0, 0]] + x[np.argmax(x[0]), 2]
x.sum(0) * x.T.mean(axis=1) + x.max() + np.prod(x[::2], axis=0) + x.std(ddof=1) + np.cumsum(x)[:4]
x @ x.T + np.dot(x, x[0]) + np.einsum("ij,jk", x, x) + np.outer(x[0], x[1]) + x.dot(x)
np.linalg.solve(x, x[0]) * np.linalg.norm(x) + np.linalg.slogdet(x).logabsdet
np.linalg.eigh(x @ x.T)[0] + np.linalg.cholesky(x @ x.T)[3]
abs(np.fft.fft(x.T)) + np.fft.irfft2(np.fft.rfft2(x) ** 2)
np.concatenate([x, x[:1] * 2, np.ones((1, 4))]) + np.stack([x[0]] * 6) + np.roll(x, 1)[0]
np.where(x > 1, x**2, 0.5) + np.where(x.T > 1, 0, x[0]) + np.clip(x, 0.8, 1.5) + np.sort(x)
np.array([[x[0, 0], 1], [x[1, 1], x[2, 2]]]) + np.array(x[0, :2], ndmin=2) + x.astype(complex).real[:2, :2]
np.add.reduce(x) + np.multiply.outer(x[0], x[1]) + np.add.accumulate(x) + np.exp2(x) + np.deg2rad(x)
y = np.zeros((5, 4)); np.multiply(x, x, out=y[1:]); np.sum(x, axis=0, out=y[0]); y
y = x.copy(); y @= x; np.exp(x, out=y, where=x > 1); y
y = x.copy(); np.add.at(y[0], [0, 0, 3], x[1, :3]); np.fill_diagonal(y, x[2]); y[3].sort(); y
y = x.copy(); np.copyto(y[1:], x[0] ** 2, where=x[1:] > 1); y
np.linspace(x[0, 0], x[1, 1], 4) + np.full(4, x[2, 2]) + np.full_like(x, x[3, 3]) + np.trapezoid(x, x[0])
np.convolve(x[0], x[1, :2], "same") + np.convolve(x[1, :3], x[0])[:4] + np.convolve(x[0], x[2], "valid")
np.round(x) * x + x.astype(int) + np.diff(x, prepend=0) + np.pad(x, 1)[2:, 2:] + np.diag(x[0]) + np.trace(x)
sum(row * row[0] for row in x) + sum(x[0])
""".strip().splitlines()


def loss_of(source, xp):
    *statements, last = source.split("; ")

    def loss(x):
        names = {"np": xp, "x": x}
        exec("\n".join([*statements, f"result = {last}"]), names)
        result = names["result"]
        return (result * numpy.sin(1 + numpy.arange(result.size)).reshape(result.shape)).sum()

    return loss


def differences(f, x, step=1e-6):
    steps = step * numpy.eye(x.size).reshape(-1, *x.shape)
    return numpy.reshape([(f(x + h) - f(x - h)) / (2 * step) for h in steps], x.shape)


@pytest.mark.parametrize("source", PROGRAMS)
def test_agrees_with_finite_differences(ctx, source):
    x = np.array(X)
    value, gradient = eg.value_and_grad(loss_of(source, np))(x)
    assert isinstance(value, np.float64) and type(gradient) is np.ndarray
    numpy.testing.assert_allclose(float(value), loss_of(source, numpy)(X.copy()))
    numpy.testing.assert_allclose(gradient.numpy(), differences(loss_of(source, numpy), X), rtol=1e-5, atol=1e-6)
    numpy.testing.assert_array_equal(x.numpy(), X)


@pytest.mark.parametrize("source", [PROGRAMS[at] for at in (5, 8, 16, 25)])
def test_nests_with_tracing_and_with_itself(ctx, source):
    x, loss = np.array(X), loss_of(source, np)
    gradient = eg.grad(loss)
    for nested in (eg.function(gradient), eg.grad(eg.function(loss))):
        eg.testing.assert_close(nested(x), gradient(x))
    second = eg.grad(lambda x: (gradient(x) ** 2).sum())(x)
    expected = differences(lambda x: (gradient(np.array(x)).numpy() ** 2).sum(), X)
    numpy.testing.assert_allclose(second.numpy(), expected, rtol=1e-5, atol=1e-5)


def test_each_argument_keeps_its_kind(ctx):
    def loss(tree, scale):
        assert type(tree["view"]) is type(tree["host"]) is np.ndarray and type(tree["tensor"]) is eg.Tensor
        assert tree["view"].flags.f_contiguous
        return (tree["view"] * tree["host"]).sum() * tree["scalar"] * scale + tree["tensor"].sum()

    x = np.array(X)
    tree, scale = eg.grad(loss, (0, 1))({"view": x.T, "host": X, "scalar": x[0, 0], "tensor": eg.ones(2)}, 0.1)
    assert isinstance(scale, np.float64) and isinstance(tree["scalar"], np.float64)
    assert type(tree["view"]) is type(tree["host"]) is np.ndarray and type(tree["tensor"]) is eg.Tensor
    eg.testing.assert_close([tree["view"], tree["host"]], [X * X[0, 0] * 0.1, X.T * X[0, 0] * 0.1])


def test_half_precision_goes_through_views_and_writes(ctx):
    def loss(x):
        x[1:] = x[:-1] * 2
        return x[::2].sum() + np.broadcast_to(x[1], (3,)).sum()

    eg.testing.assert_equal(eg.grad(loss)(np.ones(4, np.float16)), numpy.float16([7, 2, 0, 0]), check_dtype=True)


def test_an_item_that_where_leaves_out_makes_no_nan(ctx):
    eg.testing.assert_equal(eg.grad(lambda x: np.where(x > 0, np.sqrt(x), 0).sum())(np.array([0.0, 4])), [0, 0.25])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("np.i0(x)", "np.i0, as it is called here, has no gradient rule"),
        ("np.cbrt(x)", "np.cbrt"),
        ("x.sum(where=x > 1)", "np.ndarray.sum"),
        ("y = x.copy(); np.putmask(y, x > 1, x[0]); y", "np.putmask"),
        ("np.random.default_rng(0).normal(x)", "scale and shift"),
        ("x.view(np.float32)", "a view of float64 bytes as float32"),
        ("y = x.copy(); np.lib.stride_tricks.as_strided(y, (2, 2), (8, 8))[...] = x[:2, :2]; y", "overlaps itself"),
    ],
)
def test_what_has_no_rule_says_so(ctx, source, message):
    with pytest.raises(NotImplementedError, match=message):
        eg.grad(loss_of(source, np))(np.array(X))


def test_a_function_that_runs_on_the_host_warns(ctx):
    with pytest.warns(UserWarning, match="no gradient flows"):
        eg.grad(lambda x: np.apply_along_axis(sum, 0, x).sum())(np.array(X))
