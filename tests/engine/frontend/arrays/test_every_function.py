"""Every public function gives NumPy's result, on small arrays and on those whose sizes the prediction must scale."""

import re

import numpy
import pytest
from array_oracle import Both

import eagre.numpy
from eagre.engine.frontend.arrays import calls

SETUP = """
data = np.random.default_rng(0)
v, w, A, B = data.normal(size=n), data.normal(size=m), data.normal(size=(n, m)), data.normal(size=(m, n))
T, i, j = data.normal(size=(2, n, 4)), data.integers(0, n, n), data.integers(0, n, m)
S, z, mask, p = A @ A.T + np.eye(n), v + 1j * v[::-1], v > 0, np.arange(1.0, 5)
"""


def each(names, *forms, module="np"):
    return [form.replace("f(", f"{module}.{name}(") for name in names.split() for form in forms]


def lines(text):
    return [line.strip() for line in re.split(r"\n| \| ", text) if line.strip()]


# These return at once.
PREDICTED = [
    *each(
        """all amax amin any argmax argmin argsort average count_nonzero max mean median min nanargmax nanargmin nanmax
        nanmean nanmedian nanmin nanprod nanstd nansum nanvar prod ptp sort std sum var linalg.norm""",
        "f(v)",
        "f(A.T, axis=0)",
    ),
    *each("cumprod cumsum cumulative_prod cumulative_sum nancumprod nancumsum diff gradient", "f(A, axis=1)"),
    *each(
        """angle around array asanyarray asarray ascontiguousarray asfortranarray atleast_1d atleast_2d atleast_3d copy
        corrcoef cov diag diagonal fix flip fliplr flipud i0 imag iscomplex isneginf isposinf isreal matrix_transpose
        nan_to_num ones_like permute_dims ravel real require rot90 round sinc squeeze trace transpose trapezoid tril
        triu unstack unwrap zeros_like""",
        "f(A)",
        "f(A.T[::2])",
    ),
    *each("diag diagflat ediff1d imag real sort_complex vander", "f(z)"),
    *each("append convolve correlate meshgrid outer isin polyval linalg.outer", "f(v, w)"),
    *each("dot matmul linalg.matmul", "f(A, B)", "f(B, v)"),
    *each("broadcast_arrays inner isclose vdot vecdot linalg.vecdot", "f(v, v[::-1])"),
    *each("block column_stack concat concatenate dstack hstack row_stack stack vstack", "f([A, B.T])"),
    *each("array_split dsplit hsplit split vsplit", "f(T, [1])"),
    *each("bartlett blackman eye hamming hanning identity ones tri zeros fft.fftfreq", "f(n)"),
    *each("geomspace linspace logspace", "f(1, 2.5, n)"),
    *each("nanpercentile nanquantile percentile quantile", "f(A, 0.3, axis=0)", "f(v, [0.1, 0.9])"),
    *each(
        """cholesky cond det diagonal eigh eigvalsh inv matrix_norm matrix_rank matrix_transpose pinv qr slogdet svd
        svdvals trace vector_norm""",
        "f(S)",
        module="np.linalg",
    ),
    *each("fft.fft fft.fft2 fft.fftn fft.fftshift fft.hfft fft.ifft fft.ifft2 fft.ifftn fft.ifftshift", "f(A)"),
    *each("fft.irfft fft.irfft2 fft.irfftn", "f(A)"),
    *lines(
        """np.arange(n) | np.arange(0.5, n, 0.3) | np.arange(n, 0, -2, dtype=np.int8) | np.full((n, m), 2.5, order='F')
        np.full_like(A.T, 3) | np.empty((n, m)).shape | np.empty_like(A, int).dtype | np.indices((n, m))
        np.kaiser(n, 2.0) | np.roll(A, 50, 1) | np.divmod(v, 0.3)
        np.argpartition(v, 2) | np.partition(v, n - 2) | np.astype(A.T, np.float32) | np.broadcast_to(v, (2, n))
        np.choose(i % 2, [v, -v]) | np.clip(A, -1, 0.5) | np.cross(T[..., :3], p[:3]) | np.digitize(v, p)
        np.linalg.cross(T[..., :3], p[:3]) | np.einsum('ij,jk->ki', A, B) | np.expand_dims(A, 1) | np.histogram(v, m)
        np.histogram2d(v, v, 4) | np.histogramdd(T[0], 2) | np.histogram_bin_edges(v) | np.interp(v, p, p * p)
        np.lexsort((v, i)) | np.moveaxis(T, 0, 2) | np.rollaxis(T, 2) | np.swapaxes(T, 0, 1) | np.pad(A, 2)
        np.pad(v, (m, 1), 'reflect') | np.repeat(A, 2, axis=0) | np.reshape(A.T, -1) | np.resize(v, (m, m))
        np.searchsorted(p, v) | np.select([v > 1, v < 0], [v, -v], 9) | np.take(A, j, axis=0) | np.tile(v, (2, 3))
        np.take_along_axis(v, i, 0) | np.tensordot(A, B, 1) | np.where(mask, v, 0) | np.where(mask) | np.nonzero(A > 0)
        np.unravel_index(i, (n, m)) | np.ravel_multi_index((i, i), (n, n)) | np.unpackbits(i.astype(np.uint8))
        np.diag_indices_from(S) | np.linalg.solve(S, v) | np.linalg.matrix_power(S, 3) | np.linalg.multi_dot([A, B, S])
        np.linalg.tensordot(A, B, axes=1) | np.linalg.tensorinv(S, 1) | np.linalg.tensorsolve(S, v) | np.fft.fft(v, m)
        np.add.reduce(A) | np.add.accumulate(A) | np.multiply.outer(v, w) | np.add.reduceat(v, [0, 2])
        np.lib.stride_tricks.sliding_window_view(v, 3) | np.lib.stride_tricks.as_strided(v, (2, 2), (8, 8))
        np.shape(A), np.ndim(A), np.size(A), np.result_type(A, i), np.can_cast(A.dtype, int), np.common_type(i)
        np.iscomplexobj(z), np.isrealobj(z), np.isfortran(A.T), np.isscalar(v[0]), np.isscalar(v), np.iterable(v)
        np.shares_memory(v[::2], v[1::2]), np.may_share_memory(v[::2], v[1::2]), np.shares_memory(v, v.copy())
        np.einsum_path('ij,jk', A, B)[0] | x = A.copy(); np.copyto(x[1:], x[:-1], where=w > 0); x
        x = S.copy(); np.fill_diagonal(x[1:], 7); x | x = v.copy(); np.place(x, mask, [1, 2]); x
        x = A.copy(); np.put(x.T, j, w); x | x = v.copy(); np.putmask(x, mask, -x); x
        x = v.copy(); np.put_along_axis(x, i, 0.5, 0); x | x = v.copy(); np.add.at(x, i, 1.0); x
        x = z * 0; z.conjugate(x); x
        x = A.copy(); np.sum(B, 1, out=x[0]); x | x = v / 0; np.nan_to_num(x[1:], copy=False); x"""
    ),
]
# These wait for the device, at least the first time that they meet a shape.
REPORTED = [
    *each("argwhere bincount flatnonzero unique unique_all unique_counts unique_inverse unique_values", "f(i)"),
    *each("intersect1d setdiff1d setxor1d union1d ix_ kron", "f(i, j)"),
    *each("allclose array_equal array_equiv", "f(v, v)", "f(v, -v)"),
    *each("polyadd polydiv polymul polysub", "f(v, p)"),
    *each("asarray_chkfinite poly polyder polyint real_if_close roots trim_zeros", "f(p - 1)"),
    *each("fft.ihfft fft.rfft fft.rfft2 fft.rfftn tril_indices_from triu_indices_from cumsum", "f(A)"),
    *each("fft.rfftfreq tril_indices triu_indices diag_indices", "f(n)"),
    *each("linalg.eig linalg.eigvals", "f(S)", "f(A[:4, :4])"),
    *lines(
        """np.compress(mask, A, 0) | np.extract(mask, v) | np.delete(A, j, 0) | np.insert(v, 1, p) | np.packbits(mask)
        np.linalg.lstsq(A, v) | np.polyfit(v, v * v, 2) | np.min_scalar_type(i[0]) | np.repeat(v, i)
        np.histogram(v, 'auto')
        np.histogram(v, p) | np.zeros(i[:2]) | np.r_[v, 1, 0:3] | np.c_[v, v] | np.mgrid[0:n, 0:1:3j] | np.ogrid[:n, :m]
        x = S.copy(); np.einsum('ii->i', x)[:] = 0; x"""
    ),
]
# NumPy runs these in the caller's process.
ON_HOST = lines(
    """np.apply_along_axis(lambda row: np.sum(row * np.arange(m)), 1, A) | np.apply_over_axes(np.sum, T, [0, 2])
    np.piecewise(v, [mask], [np.sqrt, 0]) | np.fromfunction(lambda a, b: a * b, (n, m)) | np.mask_indices(n, np.triu)
    np.array2string(A), np.array_repr(A), np.array_str(A), np.base_repr(i[0]), np.binary_repr(i[0])
    np.format_float_positional(v[0]), np.format_float_scientific(v[0])
    np.asmatrix(A).tolist() | np.bmat([[A, A]]).shape
    np.broadcast_shapes(A.shape, (1,)), np.issubdtype(v.dtype, np.floating), np.isdtype(v.dtype, 'real floating')
    np.promote_types(int, 'f4'), np.mintypecode('fd'), np.typename('d'), np.datetime_data('M8[s]')
    np.from_dlpack(v) | np.frombuffer(v.tobytes()).tolist() | np.fromiter(v, float) | np.fromstring('1 2', sep=' ')
    np.frompyfunc(abs, 1, 1)(v).tolist()
    np.busday_offset('2024-01-05', j).tolist(), np.busday_count('2024-01', '2024-02'), np.is_busday('2024-01-06')
    np.datetime_as_string(i.astype('M8[D]')).tolist()
    np.geterr(), np.geterrcall(), np.getbufsize(), np.get_printoptions()
    np.seterr(), np.seterrcall(None), np.setbufsize(np.getbufsize()), np.set_printoptions(), np.get_include()
    [float(x) for x in np.nested_iters(A, [[0], [1]])[1]]"""
)
TESTED_ELSEWHERE = {"fromfile", "fromregex", "genfromtxt", "load", "loadtxt", "printoptions"}
TESTED_ELSEWHERE |= {"save", "savetxt", "savez", "savez_compressed"}
NUMPYS_OWN = {"info", "show_config", "show_runtime", "test"}  # they print about NumPy, or test it
LEFT_OUT = set()

SIZES = ["n, m = 7, 5", "n, m = 70, 45", "n, m = 41, 130"]


@pytest.fixture(params=SIZES)
def both(ctx, request):
    return Both(f"{request.param}\n{SETUP}")


def check_all(both, sources):
    failures = []
    for source in sources:
        try:
            both.check(source)
        except Exception as error:
            failures.append(f"{source}: {error!r:.300} {error.__cause__!r:.300}")
    assert not failures, "\n".join(failures)


def test_most_functions_are_predicted(both, monkeypatch):
    monkeypatch.setattr(calls, "_reported", lambda arguments: 1 / 0)
    monkeypatch.setattr(calls, "_is_in_try", lambda: False)
    check_all(both, PREDICTED)


def test_the_others_are_right_too(both):
    check_all(both, 2 * REPORTED + ON_HOST)


@pytest.mark.parametrize("operands", ["v, v[::-1]", "i, j[0]", "A.T, z", "mask, 2", "i.astype(np.uint8), 1.5"])
def test_every_ufunc(ctx, operands):
    both = Both(f"{SIZES[0]}\n{SETUP}\noperands = {operands}")
    for name in numpy.__all__:
        if isinstance(ufunc := getattr(numpy, name), numpy.ufunc):
            source = f"np.{name}(*operands[:{ufunc.nin}])"
            if both.run(source) is None:
                both.check(source)


def test_the_tables_have_every_function():
    called = set(re.findall(r"np\.([\w.]+)\(", " ".join(PREDICTED + REPORTED + ON_HOST)))
    for prefix, module in (("", numpy), ("linalg.", numpy.linalg), ("fft.", numpy.fft)):
        members = {prefix + name: getattr(module, name) for name in module.__all__}
        functions = {name for name, x in members.items() if callable(x) and not isinstance(x, type | numpy.ufunc)}
        assert functions - called - TESTED_ELSEWHERE - NUMPYS_OWN == LEFT_OUT


@pytest.mark.parametrize("module", ["", ".linalg", ".fft", ".random", ".testing", ".lib.stride_tricks"])
def test_each_module_has_all_of_numpys_names(module):
    ours, theirs = {}, {}
    exec(f"from eagre.numpy{module} import *", ours)
    exec(f"from numpy{module} import *", theirs)
    assert {name for name in theirs if name[0] != "_"} <= ours.keys()


def test_arrays_have_all_of_numpys_members():
    assert {name for name in dir(numpy.ndarray) if name[0] != "_"} <= set(dir(eagre.numpy.ndarray))
