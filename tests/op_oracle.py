"""What NumPy gives for a row of the op table, and how results are compared with it."""

import warnings

import ml_dtypes
import numpy as np
from op_cases import Bad

HALVES = (np.dtype("float16"), np.dtype(ml_dtypes.bfloat16))
TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2, "float32": 1e-4, "complex64": 1e-4}


def flat(outputs):
    return [leaf for part in outputs for leaf in flat(part)] if isinstance(outputs, list | tuple) else [outputs]


def reference(row, call):
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return [np.asarray(part, "T" if isinstance(part, str) else None) for part in flat(call.into(row.reference))]


def assert_values(row, actual, expected):
    assert [x.shape for x in actual] == [x.shape for x in expected]
    tolerance = max(row.tolerance or 0, *(TOLERANCES.get(x.dtype.name, 1e-9) for x in actual))
    actual = [x.astype("float32") if x.dtype in HALVES else x for x in actual]
    if row.invariants:
        actual, expected = flat(row.invariants(*actual)), flat(row.invariants(*expected))
    for got, wanted in zip(actual, expected, strict=True):
        if row.exact or wanted.dtype.kind not in "fc":
            np.testing.assert_array_equal(got, wanted)
        else:
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)


def good_calls(row):
    return [call for call in row.calls if not isinstance(call, Bad)]
