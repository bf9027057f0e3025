"""The examples, run as programs."""

import re
import runpy
import sys

import numpy as np
import pytest
from helpers import ROOT

KMEANS = ROOT / "examples" / "kmeans.py"


@pytest.fixture
def run_kmeans(monkeypatch):
    def run(*paths):
        monkeypatch.setattr(sys, "argv", [str(KMEANS), *map(str, paths)])
        runpy.run_path(str(KMEANS), run_name="__main__")

    return run


def test_kmeans_clusters_the_digits_and_shows_an_error_provenance_and_memory(ctx, run_kmeans, capsys):
    run_kmeans()
    printed, complaints = capsys.readouterr()
    assert complaints == ""
    assert "Clustered 1797 points of 64 features" in printed
    assert "The centres match NumPy's." in printed
    assert re.search(r"InvalidArgumentError: matmul: .*\n.*CPU:1, issued at\n.*in show_deferred_error", printed)
    assert re.search(r"where at kmeans.py:\d+ in kmeans, on CPU:", printed)
    held = re.findall(r"CPU:[01]: ([\d,]+) bytes now", printed)
    assert [int(count.replace(",", "")) >= 898 * 64 * 8 for count in held] == [True, True]


@pytest.mark.parametrize("shape", [(2, 1), (7, 7), (301, 3)])
def test_kmeans_clusters_a_file(ctx, run_kmeans, tmp_path, capsys, shape):
    np.save(tmp_path / "points.npy", np.random.default_rng(0).integers(0, 9, shape))
    run_kmeans(tmp_path / "points.npy")
    printed = capsys.readouterr().out
    assert f"Clustered {shape[0]} points" in printed
    assert "The centres match NumPy's." in printed
    assert "InvalidArgumentError" in printed


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "cannot read it"),
        (b"", "not a .npy file"),
        (b"1,2\n3,4\n5,6\n", "not a .npy file"),
        (np.array([[{}], [{}]]), "allow_pickle=False"),
        (np.array([["a"], ["b"]]), "real numbers"),
        (np.ones(5), "shape (5,)"),
        (np.ones((1, 5)), "shape (1, 5)"),
        (np.array([[1.0], [np.nan]]), "NaN"),
    ],
)
def test_kmeans_says_what_is_wrong_with_a_file(run_kmeans, tmp_path, capsys, content, reason):
    path = tmp_path / "points.npy"
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif content is not None:
        np.save(path, content)
    with pytest.raises(SystemExit, match="2"):
        run_kmeans(path)
    printed = capsys.readouterr().err
    assert "points.npy" in printed
    assert reason in printed


def test_digits_trains_in_parallel_to_the_losses_of_one_device(ctx, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["digits.py", "--epochs", "10"])
    runpy.run_path(str(ROOT / "examples" / "digits.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert float(re.search(r"360 held-out images: ([\d.]+)%", printed)[1]) >= 95
    assert "10/10" in printed and "All 110 losses match those on one device" in printed
