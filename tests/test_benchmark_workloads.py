"""The NumPy programs in benchmarks/workloads, at a small size."""

import runpy

import numpy as np
import pytest
from helpers import ROOT

import eagre.numpy

BENCHMARKS = ROOT / "benchmarks"
load = runpy.run_path(str(BENCHMARKS / "loading.py"))["load"]


@pytest.mark.parametrize("path", sorted(BENCHMARKS.glob("workloads/*.py")), ids=lambda path: path.stem)
def test_a_workload_gives_numpys_bits(ctx, path):
    ours, theirs = load(path, "eagre.numpy"), load(path, "numpy")
    assert ours["np"] is eagre.numpy
    for result, expected in zip(ours["main"](n=24, steps=3), theirs["main"](n=24, steps=3), strict=True):
        result = np.asarray(result)
        assert np.isfinite(expected).all() and expected.any()
        np.testing.assert_array_equal(result, expected, strict=True)
        assert result.tobytes() == expected.tobytes()  # zeros of either sign are equal
