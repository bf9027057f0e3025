"""What stays in the caller's process: dtypes that no device holds, files, and other libraries."""

import matplotlib.backends.backend_agg
import matplotlib.figure
import numpy
import pandas as pd
import pytest
from array_oracle import Both, assert_same

import eagre.numpy as np


@pytest.mark.parametrize(
    "source",
    [
        "r = np.zeros(3, [('x', float), ('n', int)]); r['x'] = v; r['x'][1:] += 1; r[v > 1], r['x'] * v",
        "s = np.array(['b', 'a', 'c']); s[np.argsort(-v)], np.where(s == 'a', v, 0), np.char.upper(s), v.astype(str)",
        "d = np.arange('2024-01', '2024-04', dtype='M8[M]'); d + v.astype(int), np.diff(d), d[v.argmax()]",
        "o = np.empty(3, object); o[0] = [1]; o.tolist(), (v.astype(object) * 2).tolist()",
        "m = np.ma.masked_less(v, 2); float(m.mean()), (m + v).tolist(), (v * m).tolist(), np.ma.filled(m, 0)",
        "np.vectorize(lambda x: x if x > 1 else 0.0)(v), np.poly1d(v)(2.0), np.polynomial.Polynomial(v)(v).tolist()",
        "[(at, float(x)) for at, x in np.ndenumerate(v)], [float(x) for x in np.nditer(v)]",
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
        bars.hist(grid.ravel(), bins=5, density=True)
        dots.scatter(x, x[::-1], c=x, s=x * 10)
        dots.set(xlim=(x.min(), x.max()), title=f"{x.sum():.1f}")
        canvas = matplotlib.backends.backend_agg.FigureCanvasAgg(figure)
        canvas.draw()
        return numpy.asarray(canvas.buffer_rgba())

    assert (pixels(np) == pixels(numpy)).all()


def test_pandas_takes_arrays(ctx):
    def table(xp):
        v = xp.arange(4.0)
        frame = pd.DataFrame({"x": v, "n": v.astype(int) % 2})
        frame["y"] = xp.sqrt(frame["x"]) * v + v.sum()
        frame.loc[0, "x"] = 5
        frame.loc[v == 2, "y"] = frame["x"][v > 1].sum()
        masked = frame[v > 0].groupby("n").mean(), frame.iloc[v > 1], frame.where(frame > v[1])
        return *masked, frame.iloc[xp.argsort(-v)], frame.assign(big=v > 1), pd.DataFrame(v.reshape(2, 2)) * 2

    for ours, theirs in zip(table(np), table(numpy), strict=True):
        pd.testing.assert_frame_equal(ours, theirs)
