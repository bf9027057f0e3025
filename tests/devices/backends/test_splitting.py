"""A split op gives what the whole one does, at any number of threads."""

from functools import partial

import numpy as np
import pytest
import scipy.sparse

from eagre.devices.backends import splitting
from eagre.devices.backends.splitting import axes, pieces
from eagre.devices.backends.workers import Workers
from eagre.devices.kernels import KERNELS, arrays
from eagre.devices.kernels.indexing import OPERAND
from eagre.devices.protocol import numpy_calls
from eagre.devices.protocol.failures import Site
from eagre.devices.protocol.instructions import Role, Step
from eagre.devices.protocol.specs import UNKNOWN, spec_of

ALL = (None, None, None)
DTYPES = "f8", "f4", "f2", "c16", "c8", "i8", "u1", "?"
SHAPES = (37, 45), (300, 9), (5, 600), (6, 7, 20), (19, 1, 33), (3, 4, 5, 18)


class Counting(Workers):
    shares = 0

    def share(self, work, pieces):
        self.shares += 1
        super().share(work, pieces)


WORKERS = Counting()


@pytest.fixture
def small(monkeypatch):
    """Arrays of a few hundred items are split."""
    monkeypatch.setattr(splitting, "MEGABYTE", 16)
    monkeypatch.setattr(pieces, "PIECE", 2048)
    monkeypatch.setattr(axes, "LINE_BYTES", 1)
    monkeypatch.setattr(axes, "ROW_BYTES", 9)


def _step(op, attrs, operands, outputs):
    roles = tuple(Role.VALUE if type(x) is np.ndarray else Role.IMMEDIATE for x in operands)
    return Step(op, attrs, roles, tuple(map(spec_of, operands)), outputs, "CPU:0", "", Site("", 0, "", ""))


def tensor(op, *operands, **attrs):
    """The step of a tensors' op, its bound kernel, and its operands."""
    call = partial(KERNELS[op].run, np, **attrs)
    try:
        with np.errstate(all="ignore"):
            outputs = (spec_of(call(*operands)),)
    except Exception:
        outputs = (UNKNOWN,)
    return _step(op, attrs, operands, outputs), call, operands


def generic(name, *args, **kwargs):
    """The same for the NumPy layer's op. An array that is not in C order is a view of the array that owns it."""
    operands = []

    def node(x):
        if type(x) in (list, tuple):
            return "sequence", type(x), tuple(map(node, x))
        if type(x) is float:
            operands.append(x)
            return "number", float
        if type(x) is not np.ndarray:
            return "fixed", type(x), x
        if x.flags.c_contiguous:
            operands.append(x)
            return "array", x.dtype, x.shape, None, None
        operands.extend([x.base, numpy_calls.address(x) - numpy_calls.address(x.base)])
        return "array", x.dtype, x.shape, x.strides, None

    template = numpy_calls.Template(tuple(map(node, [*args, *kwargs.values()])), tuple(kwargs))
    with np.errstate(all="ignore"):
        result = numpy_calls.described(arrays.function_named(np, name)(*args, **kwargs), [])
    call = numpy_calls.Call(name, template, tuple(output.spec for output in result.outputs), 0, result)
    step = _step(numpy_calls.PREFIX + name, {"call": call}, operands, call.specs)
    return step, partial(arrays.numpy_call, np, call=call), operands


def _outcome(call, operands):
    try:
        with np.errstate(all="ignore"):
            results = call(*operands)
    except Exception as error:
        return type(error), str(error)
    return [_described(np.asarray(x)) for x in (results if type(results) is list else [results])]


def _described(x):
    strides = [stride for stride, size in zip(x.strides, x.shape, strict=True) if size > 1 and x.size]
    return x.dtype, x.shape, strides, np.where(x == x, x, x.dtype.type(7)).tobytes()  # a NaN's payload may differ


def check(step, call, operands, *, on_threads=True):
    """Compares the results, and tells whether a rule gave them at three threads."""
    whole = []

    def watched(*given, **attrs):
        whole.append(all(a is b for a, b in zip(given, operands, strict=True)))
        return call(*given, **attrs)

    expected, split = _outcome(call, operands), splitting.shared(step, watched, WORKERS)
    for threads in (1, 2, 3):
        WORKERS.resize(threads)
        whole.clear()
        before, is_same = WORKERS.shares, _outcome(split, operands) == expected
        assert is_same, (step.op, step.attrs, step.inputs, [getattr(x, "strides", x) for x in operands])
    return (WORKERS.shares > before or not on_threads) and not any(whole)


def sample(rng, shape, dtype="f8", *, plain=False):
    """Unless it is plain, it has its axes in any order, and perhaps gaps, reversed or broadcast axes, and NaNs."""
    dtype, order = np.dtype(dtype), np.arange(len(shape)) if plain else rng.permutation(len(shape))
    steps = [1 if plain else int(rng.choice([1, 1, 1, 1, 2, -1])) for _ in shape]
    full = [shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    x = rng.standard_normal(full) * 10.0 ** rng.integers(-2, 2, full)
    x = x + 1j * rng.standard_normal(full) if dtype.kind == "c" else x
    x = x > 0 if dtype.kind == "b" else abs(x) if dtype.kind == "u" else x
    x = np.array(x, dtype, order="C")
    if plain:
        return x
    if dtype.kind == "f" and x.size and rng.random() < 0.3:
        x.flat[rng.integers(0, x.size, 8)] = [np.nan, np.inf, 0.0, -0.0] * 2
    x = x[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))
    return np.ndarray(shape, dtype, x.base, 0, (0, *map(abs, x.strides[1:]))) if rng.random() < 0.1 else x


def samples(seed, dtypes=DTYPES, count=12):
    """Each with a generator, and one of its axes."""
    rng = np.random.default_rng(list(seed.encode()))
    for at in range(count):
        shape = SHAPES[at % len(SHAPES)]
        yield rng, sample(rng, shape, rng.choice(dtypes)), int(rng.integers(-len(shape), len(shape)))


REAL = "f8", "f4", "f2", "i8", "u1"
REDUCTIONS = """sum mean prod max min amax amin ptp count_nonzero var std nansum nanmean nanvar nanstd argmax argmin
median ndarray.sum ndarray.mean ndarray.std ndarray.argmax""".split()  # noqa: SIM905


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy, as the oracle, warns of a slice of NaNs
@pytest.mark.parametrize("name", REDUCTIONS)
def test_numpys_reductions(small, name):
    dtypes = REAL if name == "ptp" else DTYPES
    cases = [generic(name, x, axis, keepdims=bool(rng.integers(2))) for rng, x, axis in samples(name, dtypes)]
    assert sum(check(*case) for case in cases) >= 8


@pytest.mark.parametrize(
    ("name", "args"),
    [
        *[(name, ()) for name in ("sort", "argsort", "ndarray.argsort")],
        *[("linalg.norm", (order,)) for order in (None, 1, 3)],
        *[("percentile", (30,)), ("quantile", (0.7,)), ("fft.fft", (None,)), ("fft.ifft", (11,))],
        *[("fft.rfft", (64,)), ("fft.irfft", (None,))],
    ],
)
def test_numpys_other_functions_along_an_axis(small, name, args):
    dtypes = REAL if name in ("percentile", "quantile", "fft.rfft") else DTYPES
    cases = [(x, axis) for _, x, axis in samples(name, dtypes) if x.shape[axis] > 1]
    assert all(check(*generic(name, x, *args, axis)) for x, axis in cases[::2])
    assert all(check(*generic(name, x, *args, axis=axis)) for x, axis in cases[1::2])


@pytest.mark.parametrize("name", ["argmin", "mean", "median", "std"])
def test_a_list_of_arrays_is_stacked_piece_by_piece(small, name):
    rng = np.random.default_rng(0)
    for shape, count, axis in [((300,), 5, 0), ((9, 40), 3, 0), ((9, 40), 20, -1), ((2, 300), 4, 1)]:
        assert check(*generic(name, [sample(rng, shape).copy() for _ in range(count)], axis=axis))
        assert check(*generic(name, [sample(rng, shape[::-1], plain=True).T for _ in range(count)], axis=axis))
    assert not check(*generic(name, [sample(rng, (300,), dtype, plain=True) for dtype in ("f4", "i8")], axis=0))


@pytest.mark.parametrize("dtype", DTYPES)
def test_cumsum_by_rows(small, dtype):
    rng = np.random.default_rng(0)
    for shape, axis in [((37, 45), 0), ((6, 7, 20), -2), ((1, 300), 0)]:
        is_taken = check(*generic("cumsum", sample(rng, shape, dtype, plain=True), axis), on_threads=False)
        assert is_taken is (dtype not in ("f2", "u1", "?"))
        check(*generic("ndarray.cumsum", sample(rng, shape, dtype), axis=axis))
    check(*generic("cumsum", np.ones((300, 3), dtype), axis=1))
    check(*generic("cumsum", np.ones(300, dtype), axis=0))


def test_arguments_that_span_the_cut_keep_a_call_whole(small):
    x = sample(np.random.default_rng(0), (40, 40), plain=True)
    assert check(*generic("sort", x))
    assert not check(*generic("sum", x))
    assert not check(*generic("sum", x, axis=0, where=x > 0))
    assert not check(*generic("percentile", x, [10, 90], axis=0))
    assert not check(*generic("linalg.norm", x, axis=(0, 1)))


@pytest.mark.parametrize("dtype", ["f4", "f2", "i8"])
def test_sums_longer_than_numpys_buffer(small, dtype):
    rng = np.random.default_rng(0)
    for shape, axis in [((7, 9001), 1), ((9001, 9), 0), ((5, 3001), 1), ((4, 3001, 9), 1)]:
        x = sample(rng, shape, dtype, plain=True)
        assert check(*generic("mean", x, axis))
        assert check(*generic("sum", x, axis, "f4"))


_ALONG = {"keepdims": False}
TENSOR_OPS = {
    **dict.fromkeys(("max", "min", "argmax", "argmin", "count_nonzero", "mean"), _ALONG),
    **dict.fromkeys(("sum", "prod"), {"dtype": None, "precision": 32, "keepdims": True}),  # noqa: RUF024
    **dict.fromkeys(("var", "std"), _ALONG | {"correction": 1}),
    **dict.fromkeys(("sort", "argsort"), {"descending": False, "stable": True}),  # noqa: RUF024
}


@pytest.mark.parametrize("op", TENSOR_OPS)
def test_tensors_ops_along_an_axis(small, op):
    assert sum(check(*tensor(op, x, axis=axis, **TENSOR_OPS[op])) for _, x, axis in samples(op)) >= 6


def test_a_tensors_long_sum_keeps_its_order(small):
    x = sample(np.random.default_rng(0), (1100, 1000), "f4", plain=True)
    assert not check(*tensor("mean", x, axis=0, keepdims=False))
    assert check(*tensor("mean", x, axis=1, keepdims=False))
    assert not check(*tensor("sort", x[:20], axis=1, descending=True, stable=False))


@pytest.mark.parametrize("name", axes.TRANSFORMS)
def test_transforms(small, name):
    for rng, x, _ in samples(name, REAL if name == "rfft" else DTYPES):
        chosen = tuple(axis for axis in rng.permutation(x.ndim).tolist() if x.shape[axis] > 1)
        sizes, norm = tuple(rng.choice([-1, 6, 9], len(chosen)).tolist()), str(rng.choice(["ortho", "backward"]))
        assert check(*generic(f"fft.{name}2", x))
        assert check(*generic(f"fft.{name}n", x, norm=norm))
        assert check(*generic(f"fft.{name}n", x, sizes, chosen))
        assert check(*tensor(f"{name}n", x, s=sizes, axes=chosen, norm=norm))


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999, 1])
def test_masks(small, share):
    rng = np.random.default_rng(0)
    for shape, rank in [((3000,), 1), ((50, 50), 2), ((400, 3), 1), ((9, 20, 11), 2), ((9, 25, 11), 3)]:
        x, mask = sample(rng, shape, rng.choice(DTYPES), plain=True), rng.random(shape[:rank]) < share
        assert check(*tensor("getitem", x, mask, pattern=(OPERAND,))) is (share == 0.5 or rank < x.ndim)
        assert check(*tensor("nonzero", mask, count=rank)) is (rank > 1)
        assert check(*tensor("nonzero", x, count=x.ndim))
        check(*tensor("getitem", sample(rng, shape), mask, pattern=(OPERAND,)))
        check(*tensor("nonzero", sample(rng, shape), count=x.ndim))


@pytest.mark.parametrize("name", ["sum", "mean", "ndarray.sum", "ndarray.mean"])
def test_the_total_of_a_mask_is_a_count(small, name):
    for _, mask, axis in samples(name, ["?"]):
        assert check(*generic(name, mask), on_threads=False)
        check(*generic(name, mask, axis=axis))
        check(*generic(name, mask, dtype=np.dtype("i1")))
    assert check(*generic(name, np.arange(200, dtype="u1").view(bool)), on_threads=False)  # any byte but 0 is true


def test_gathers(small):
    for rng, x, axis in samples("gathers"):
        rows, columns = (rng.integers(-n, n, (60, 4)) for n in x.shape[:2])
        for make in (tensor, generic):
            assert check(*make("getitem", x, rows, pattern=(OPERAND,)))
            assert check(*make("getitem", x, rows.ravel().astype("i4"), pattern=(OPERAND, ALL)))
            assert check(*make("getitem", x, rows, columns, pattern=(OPERAND, OPERAND)))
            assert not check(*make("getitem", x, columns, pattern=(ALL, OPERAND)))
            assert not check(*make("getitem", x, rows, columns[0].copy(), pattern=(OPERAND, OPERAND)))
            assert check(*make("take", x.copy(), rows, axis=0))
            assert check(*make("take", x.copy(), rows, axis=None))
            check(*make("take", x, rows % x.shape[axis], axis=axis))


@pytest.mark.parametrize("dtype", ["f8", "f4", "i2"])
def test_histograms(small, dtype):
    rng = np.random.default_rng(0)
    x, weights = (sample(rng, (401, 500), dtype, plain=True) for _ in range(2))
    assert check(*generic("histogram", x, 50))
    assert check(*generic("histogram", x.T, 7, (-1.0, 2.5), True, weights.T))
    assert check(*generic("histogram", np.ones_like(x), weights=weights))


@pytest.mark.parametrize(("low", "high"), [(0.1, 0.7), (-3, 1e9), (1.0, 1 + 3e-14), (1.0, 1 + 3e-11)])
def test_items_at_a_histograms_edges_keep_their_bins(small, low, high):
    edges = np.linspace(low, high, 101)
    x = np.concatenate([edges, np.nextafter(edges, np.inf), np.nextafter(edges, -np.inf), [np.nan, np.inf]])
    assert check(*generic("histogram", x, 100, (low, high)))
    assert check(*generic("histogram", x[:-2], 100))


def test_copies(small):
    for rng, x, axis in samples("copies", count=36):
        y = sample(rng, x.shape, rng.choice(DTYPES))
        parts = [x, pieces.part_of(y, axis % x.ndim, slice(0)), pieces.part_of(y, axis % x.ndim, slice(1)), y]
        assert check(*generic("concatenate", parts, axis))
        assert check(*tensor("concat", *parts, axis=axis))
        assert check(*generic("stack", (x, y), axis=axis))
        assert check(*tensor("stack", x, x, axis=axis))
        assert check(*generic("roll", x, int(rng.integers(-50, 50)), axis))
        assert check(*tensor("roll", x, shift=(1, -2, 3), axis=(0, axis, -1)))
        assert check(*generic("roll", x, 5))


def test_concat_fills_its_buffer(small):
    x = np.arange(1000.0)
    (step, call, operands), out = tensor("concat", x, x, axis=0), np.zeros(2000)
    assert splitting.shared(step, call, WORKERS)(*operands, out=out) is out
    np.testing.assert_array_equal(out, np.tile(x, 2))


def test_errors_and_empty_inputs_are_the_whole_ops(small):
    x, rows = np.ones((40, 50)), np.arange(600) // 10
    for step, call, operands in [
        tensor("getitem", x, rows, pattern=(OPERAND,)),
        tensor("getitem", x, x.T.copy() > 0, pattern=(OPERAND,)),
        tensor("getitem", x[:0], rows, pattern=(OPERAND,)),
        tensor("getitem", x[:, :0], rows % 40, pattern=(OPERAND,)),
        tensor("take", x, rows, axis=0),
        tensor("concat", x, x[:, :1], axis=0),
        tensor("stack", x, x[:1], axis=0),
        tensor("roll", x, shift=(1, 2, 3), axis=(0, 1)),
        tensor("max", x, axis=2, keepdims=False),
        tensor("max", x[:0], axis=0, keepdims=False),
        tensor("fftn", x, s=(0, 4), axes=(0, 1), norm="backward"),
        tensor("rfftn", x, s=None, axes=(), norm="backward"),
    ]:
        check(step._replace(outputs=(spec_of(x),)), call, operands)
    step, call, _ = generic("histogram", x)
    assert not check(step, call, [x * np.nan])


def test_no_warning_escapes_a_thread(small):
    step, call, _ = generic("nanmean", np.ones((40, 50)), 0)
    assert check(step, call, [np.full((40, 50), np.nan)])


def test_an_unknown_size_decides_when_the_op_runs():
    for size, is_split in [(100, False), (500_000, True)]:
        step, call, operands = tensor("nonzero", np.arange(size) % 3, count=1)
        assert check(step._replace(inputs=(step.inputs[0]._replace(shape=(None,)),)), call, operands) is is_split


def test_a_small_op_keeps_its_kernel():
    large = np.ones((1000, 1000))
    for step, call, _ in [
        generic("std", large[:20, :20], 0),
        generic("getitem", large, np.arange(3), pattern=(OPERAND,)),
        tensor("getitem", large, pattern=((1, None, None),)),
        tensor("flip", large, axis=0),
    ]:
        assert splitting.shared(step, call, WORKERS) is call


@pytest.mark.parametrize("dtype", DTYPES)
def test_sparse_products(small, dtype):
    rng = np.random.default_rng(0)
    matrix = scipy.sparse.random_array((90, 40), density=0.2, format="csr", dtype="f4", rng=rng)
    parts = matrix.data, matrix.indices, matrix.indptr
    for shape in ((40,), (40, 3), (40, 2, 5)):
        assert check(*tensor("sparse_matmul", *parts, sample(rng, shape, dtype), columns=40, transposed=False))
    assert not check(*tensor("sparse_matmul", *parts, sample(rng, (90,), dtype), columns=40, transposed=True))
    check(*tensor("sparse_matmul", *parts, sample(rng, (39,), dtype), columns=40, transposed=False))
