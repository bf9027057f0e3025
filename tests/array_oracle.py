"""Runs the same source on NumPy and on `eagre.numpy`, and compares all that a program could see."""

import warnings

import numpy

import eagre.numpy


def assert_same(ours, theirs, where=""):
    """The same structure, and for arrays the same kind, dtype, shape, order and bits."""
    if isinstance(theirs, list | tuple):
        assert (type(ours), len(ours)) == (type(theirs), len(theirs)), where
        for a, b in zip(ours, theirs, strict=True):
            assert_same(a, b, where)
    elif isinstance(theirs, numpy.ndarray | numpy.generic):
        assert isinstance(ours, eagre.numpy.ndarray if isinstance(theirs, numpy.ndarray) else type(theirs)), where
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), where
        if theirs.size and _strides(ours) != _strides(theirs):  # NumPy may return a part of a temporary array
            assert theirs.base is not None and ours.base is None, where
            assert _strides(ours) == _strides(theirs.copy("K")), where
        if isinstance(theirs, numpy.ndarray):
            assert ours.flags.writeable == theirs.flags.writeable, where
        numpy.testing.assert_array_equal(numpy.asarray(ours), numpy.asarray(theirs), where, strict=True)
    else:
        assert (type(ours), ours) == (type(theirs), theirs), where


def _strides(array):
    return [stride for stride, size in zip(array.strides, array.shape, strict=True) if size > 1]


class Both:
    """A namespace for each library."""

    def __init__(self, setup=""):
        self.ours, self.theirs = {"np": eagre.numpy}, {"np": numpy}
        self.run(setup)

    def run(self, source):
        """Returns what NumPy raised, if anything. Then eagre must raise its type too, and at the call."""
        expected, error = (_attempt(source, names) for names in (self.theirs, self.ours))
        if expected is None and error is not None:
            raise AssertionError(source) from error
        assert expected is None or isinstance(error, _public_type(expected)), f"{source}: {error!r} for {expected!r}"
        return expected

    def check(self, source):
        """Compares the value of the last of some statements."""
        *statements, last = source.split("; ")
        if (error := self.run("\n".join([*statements, f"result = {last}"]))) is not None:
            raise error
        assert_same(self.ours["result"], self.theirs["result"], source)


def _public_type(error):
    return next(kind for kind in type(error).__mro__ if "._" not in kind.__module__)


def _attempt(source, names):
    with warnings.catch_warnings(action="ignore"):
        try:
            exec(source, names)
        except Exception as error:
            return error
    return None
