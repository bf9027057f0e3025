"""What stays in the caller's process: dtypes that no device holds, files, and other libraries."""

import matplotlib.backends.backend_agg
import matplotlib.figure
import numpy
import pytest
from array_oracle import Both, assert_same

import eagre.numpy as np


@pytest.mark.parametrize(
    "source",
    [
        "r = np.zeros(3, [('x', float), ('n', int)]); r['x'] = v; r['x'][1:] += 1; r[v > 1], r['x'] * v",
        "s = np.array(['b', 'a', 'c']); s[np.argsort(-v)], np.where(s == 'a', v, 0), np.char.upper(s), v.astype(str)",
        "d = np.arange('2024-01', '2024-04', dtype='M8[M]'); d + v.astype(int), np.diff(d), d[v.argmax()]",
        "np.fromstring('1 2 3', int, sep=' ') * v",
        "o = np.empty(3, object); o[0] = [1]; o.tolist(), (v.astype(object) * 2).tolist()",
        "m = np.ma.masked_less(v, 2); float(m.mean()), (m + v).tolist(), (v * m).tolist(), np.ma.filled(m, 0)",
        "np.vectorize(lambda x: x if x > 1 else 0.0)(v), np.poly1d(v)(2.0), np.polynomial.Polynomial(v)(v).tolist()",
    ],
)
def test_what_no_device_holds_works_as_before(ctx, source):
    Both("v = np.array([1.0, 3, 2])").check(source)


def test_arrays_mix_with_numpys_own(ctx):
    ours, host = np.arange(3.0), numpy.arange(3.0)
    for result in (ours + host, host + ours, numpy.add(host, ours), numpy.float64(2) * ours, [0, 1, 2] + ours):  # noqa: RUF005
        assert type(result) is np.ndarray
        assert_same(result, 2 * host)
    same = host
    host += ours
    host[ours > 1] = ours[0]
    assert host is same and host.tolist() == [0, 2, 0]


@pytest.mark.parametrize(
    ("text", "call"),
    [
        ("1 2\n3 4\n", "loadtxt(path)"),
        ("# x y\r\n1\t2\r\n\r\n3\t4\r\n\r\n", "loadtxt(path, unpack=True)"),
        ("\ufeffx;y\n1;2\n3;4\n", "loadtxt(path, delimiter=';', skiprows=1, dtype=int)"),
        ("x,y\n1,\n3,4\n", "genfromtxt(path, delimiter=',', skip_header=1)"),
        ("x,y\na,2\nb,4\n", "genfromtxt(path, delimiter=',', names=True, dtype=None, encoding='utf-8')"),
        ("1,2,3", "fromfile(path, sep=',')"),
        ("a=1 b=2", "fromregex(path, r'=(\\d)', [('n', int)])"),
    ],
)
def test_text_files_mean_what_they_mean_to_numpy(ctx, tmp_path, text, call):
    (path := tmp_path / "data").write_bytes(text.encode())
    both = Both(f"path = {str(path)!r}")
    both.check(f"np.{call}")
    path.write_text("A title\n1,5;2\n")
    assert isinstance(both.run("np.loadtxt(path)"), ValueError)


def test_saved_files_are_numpys(ctx, tmp_path):
    a, expected = np.arange(6.0).reshape(2, 3).T, numpy.arange(6.0).reshape(2, 3).T
    np.save(tmp_path / "a.npy", a)
    np.savetxt(tmp_path / "a.txt", a)
    assert_same(np.load(tmp_path / "a.npy"), expected)
    assert type(np.load(tmp_path / "a.npy")) is np.ndarray
    assert_same(numpy.loadtxt(tmp_path / "a.txt"), expected.copy())
    for save in (np.savez, np.savez_compressed):
        save(tmp_path / "a.npz", a, total=a.sum())
        with np.load(tmp_path / "a.npz") as saved:
            assert_same([saved["arr_0"], saved["total"]], [expected, numpy.array(15.0)])
    np.load(tmp_path / "a.npy", mmap_mode="r+")[0] = a[1]
    assert numpy.load(tmp_path / "a.npy")[0].tolist() == [1, 4]


def test_plots_are_the_same(ctx):
    def pixels(xp):
        x = xp.linspace(0, 3, 20)
        figure = matplotlib.figure.Figure(figsize=(4, 3), dpi=50)
        lines, image, bars, dots = figure.subplots(2, 2).flat
        lines.plot(x, xp.sin(x))
        lines.fill_between(x, 0, x / 3, where=x > 1)
        lines.errorbar(x[::4], x[::4], yerr=x[:5])
        lines.axhline(x.mean())
        image.imshow(grid := x[:, None] * x)
        image.contour(grid)
        bars.bar(x[:5], x[5:10], width=x[1])
        bars.hist(grid[:, :3], bins=5, density=True)
        bars.boxplot(grid[:, :2])
        dots.scatter(x, x[::-1], c=x, s=x * 10)
        dots.set(xlim=(x.min(), x.max()), title=f"{x.sum():.1f}")
        canvas = matplotlib.backends.backend_agg.FigureCanvasAgg(figure)
        canvas.draw()
        return numpy.asarray(canvas.buffer_rgba())

    assert (pixels(np) == pixels(numpy)).all()


@pytest.mark.parametrize(
    "source",
    [
        "df['y'] = np.sqrt(df['x']) * v + v.sum(); df.loc[0, 'x'] = v[3]; df['mean'] = v.mean(); df.assign(big=v > 1)",
        "df.loc[v == 2, 'x'] = df['x'][v > 1].sum(); df[v > 0], df.iloc[v > 1], df.where(df > v[1]), df.iloc[k[::-1]]",
        "s = pd.Series([v[3], v[0] / v[0], v[2], 1]); s, s.max(), s.count(), s.sort_values(), s.fillna(v[1])",
        "s = pd.Series([x > 1 for x in (v[1], v[2], v[3], v[0])]); s.sum(), df[s], pd.Series({'a': v[1]})",
        "r = pd.DataFrame([{'m': v.mean(), 'n': k[1]}, {'m': v.max(), 'n': k[2]}]); r, r.describe(), r.to_json()",
        "pd.DataFrame([[v[0], k[1]]]), pd.DataFrame({'a': [v[1]], 'b': v[2]}), pd.DataFrame([v, v]), pd.Index([k[1]])",
        "df.x.apply(lambda x: np.mean(v * x)), df.apply(lambda row: np.sum(v) * row.x, axis=1), df * v[2], v[2] * df",
        "df.groupby(k // 2).sum(), df.groupby('n').x.agg(lambda x: np.array(x).sum()), pd.unique(k // 2).tolist()",
        "at = v.argmax(); df.at[at, 'x'] = 9; df.loc[at], df.x[at], df.iloc[at], df.loc[at, 'n'], df.iloc[at, at - 3]",
        "s = pd.Series(np.zeros(3)); s.iloc[0] = 1; s, pd.DataFrame(v.reshape(2, 2)) * 2",
    ],
)
def test_pandas_takes_arrays_and_scalars(ctx, source):
    both = Both("import pandas as pd; v, k = np.arange(4.0), np.arange(4); df = pd.DataFrame({'x': v, 'n': k % 2})")
    *statements, last = source.split("; ")
    both.check("; ".join([*statements, f"[(repr(x), str(getattr(x, 'dtypes', ''))) for x in [{last}]]"]))


def test_images_and_optimizers_take_arrays(ctx):
    both = Both("from PIL import Image; from scipy import optimize")
    both.check("Image.fromarray(np.arange(6, dtype=np.uint8).reshape(2, 3).T).tobytes()")
    for method in ("L-BFGS-B", "SLSQP", "BFGS", "CG"):
        both.run("target = np.arange(2.0); f = lambda x: (np.sum((x - target) ** 2), 2 * (x - target))")
        both.check(f"optimize.minimize(f, np.full(2, 3.0), jac=True, method={method!r}).x.tolist()")
