"""Cuts tensors and arrays in seeded random ways, and compares sharded results with NumPy's."""

import itertools
import warnings

import numpy

import eagre as eg
from eagre.devices.kernels.files.chunked import OpenArray
from eagre.devices.kernels.files.raw import RawArray
from eagre.devices.protocol.shardings import Sharding
from eagre.engine.frontend.arrays import handles
from eagre.engine.frontend.sharding import cutting

GATHERS = "cannot work on these sharded arrays"


def cut(x, rng):
    """Over one to four devices in any order, along any axis, and with uneven or empty pieces."""
    if not x.ndim or not x.size or x.dtype.hasobject:
        return x
    names = list(eg.context()._runtime.devices)  # the public list asks Ray each time
    devices, axis = rng.sample(names, rng.choice([1, 2, 2, 3, 3, 4])), rng.randrange(x.ndim)
    if rng.random() < 0.5:
        return eg.shard(x, devices, axis)
    tensor, form = (x, None) if isinstance(x, eg.Tensor) else x._taken_apart()
    size = tensor.shape[axis]
    bounds = (0, *sorted(rng.randint(0, size) for _ in devices[1:]), size)
    uneven = cutting.copied(handles.array_of(tensor), Sharding(axis, tuple(devices), bounds))._whole()
    return uneven if form is None else form(uneven)


def gathering(function):
    """What a function returns, and whether it warned that it gathers."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        eg.context()._runtime.warned_of_gathering.clear()
        result = function()
    return result, any(GATHERS in str(warning.message) for warning in caught)


def assert_close(ours, theirs, where=""):
    """The same structure, dtypes and shapes, and the same numbers but for the order of sums."""
    if isinstance(theirs, list | tuple):
        assert (type(ours), len(ours)) == (type(theirs), len(theirs)), where
        for a, b in zip(ours, theirs, strict=True):
            assert_close(a, b, where)
    elif isinstance(theirs, numpy.ndarray | numpy.generic) and theirs.dtype.kind in "fc":
        tolerance = numpy.finfo(theirs.dtype).eps ** 0.6
        numpy.testing.assert_allclose(numpy.asarray(ours), theirs, tolerance, tolerance, err_msg=where, strict=True)
    else:
        numpy.testing.assert_array_equal(numpy.asarray(ours), theirs, where, strict=True)


def through_the_caller(monkeypatch):
    """A list that gets the box of each block that the caller itself reads from a file, or writes to one."""
    seen = []
    for kind, name in itertools.product([RawArray, OpenArray], ["read", "write"]):
        method = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda self, box, *data, f=method: seen.append(box) or f(self, box, *data))
    return seen
