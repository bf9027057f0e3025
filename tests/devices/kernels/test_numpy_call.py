"""The kernel that calls NumPy by name."""

import pickle
import threading
import warnings

import numpy as np
import pytest

from eagre.devices.kernels import arrays
from eagre.devices.protocol.numpy_calls import Call, Output, Result, Template
from eagre.devices.protocol.specs import Spec

FLOAT = np.dtype(float)
MEAN = Call(
    "mean",
    Template((("array", FLOAT, (0,), None, None), ("size", 0)), ("axis",)),
    (Spec(FLOAT, ()),),
    0,
    Result(("new", 0), (Output(FLOAT, (), None, True),)),
)


def test_it_silences_only_its_own_thread(monkeypatch):
    inside, may_leave, results = threading.Event(), threading.Event(), []

    def mean(x, axis):
        inside.set()
        may_leave.wait(60)
        return np.mean(x, axis)  # which warns of the empty array

    monkeypatch.setattr(arrays, "function_named", lambda xp, name: mean)
    thread = threading.Thread(target=lambda: results.append(arrays.numpy_call(np, np.empty(0), call=MEAN)))
    thread.start()
    try:
        assert inside.wait(60)
        with pytest.raises(RuntimeWarning):  # warnings are errors in tests
            warnings.warn("from another thread", RuntimeWarning, stacklevel=1)
    finally:
        may_leave.set()
        thread.join()
    assert np.isnan(results).tolist() == [True]


def test_a_call_keeps_its_form_in_a_pickle():
    assert repr(vars(pickle.loads(pickle.dumps(MEAN)))) == repr(vars(MEAN))
