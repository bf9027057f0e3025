"""Data as people have it gives the right tensor, or an error that names the cause."""

import array
import collections
import datetime
import enum
import io
import types

import numpy as np
import pandas as pd
import pytest
import ray
import scipy.sparse

import eagre as eg
from eagre.devices.protocol.host_data import leaf_types

pytestmark = pytest.mark.usefixtures("ctx")

GRID = np.arange(12.0).reshape(3, 4)


class Convertible:
    """Like an array of PyTorch or JAX in main memory."""

    def __array__(self, dtype=None, copy=None):
        return GRID


class Exportable:
    def __dlpack__(self, **request):
        return GRID.__dlpack__(**request)

    def __dlpack_device__(self):
        return GRID.__dlpack_device__()


class OnAccelerator(Exportable):
    """Like an array on a GPU, which only DLPack brings to the host."""

    def __array__(self, dtype=None, copy=None):
        raise TypeError("no implicit conversion")


class Masking:
    """Like a variable of a NetCDF file."""

    def __array__(self, dtype=None, copy=None):
        return np.ma.masked_less(GRID, 1)


class Colour(str, enum.Enum):  # noqa: UP042 (unlike a StrEnum's, its `str()` is not its value)
    R = "red"


def archive():
    file = io.BytesIO()
    np.savez(file, a=GRID)
    return np.load(io.BytesIO(file.getvalue()))


def strings(items):
    return np.array(items, eg.string)


GAPS = pd.DataFrame({"a": pd.array([1, None], "Int64"), "b": [0.1, 2]})

ACCEPTED = {
    "floats": ([[1.5], [2.5]], np.float32([[1.5], [2.5]])),
    "tuple": ((1, True), np.int32([1, 1])),
    "range": (range(3), np.int32([0, 1, 2])),
    "ranges": ([range(2), range(2)], np.int32([[0, 1], [0, 1]])),
    "wide ints": ([1, 2**40], np.int64([1, 2**40])),
    "widest ints": ([1, 2**63], np.uint64([1, 2**63])),
    "huge int among floats": ([0.5, 2**70], np.float32([0.5, 2**70])),
    "complex": (1j, np.complex64(1j)),
    "empty list": ([], np.float32([])),
    "text": (["é", "a\0"], strings(["é", "a\0"])),
    "scalar": (np.float64(0.1), np.float64(0.1)),
    "scalars": ([np.int8(1), np.int8(2)], np.int8([1, 2])),
    "arrays": (list(GRID), GRID),
    "arrays of text": ([np.array(["a"]), ["b"]], strings([["a"], ["b"]])),
    "read-only": (np.broadcast_to(GRID, (2, 3, 4)), np.stack([GRID, GRID])),
    "strided": (GRID[::-1, ::2], GRID[::-1, ::2]),
    "Fortran": (np.asfortranarray(GRID), GRID),
    "big-endian": (GRID.astype(">f8"), GRID),
    "big-endian text": (np.array(["ab"], ">U2"), strings(["ab"])),
    "empty": (np.zeros((0, 3), np.int16), np.zeros((0, 3), np.int16)),
    "buffer": (array.array("h", [1, 2]), np.int16([1, 2])),
    "deque": (collections.deque([0.1]), np.float64([0.1])),
    "series": (pd.Series([3, 4], index=[1, 0]), np.int64([3, 4])),
    "frame": (pd.DataFrame(GRID), GRID),
    "mixed frame": (pd.DataFrame({"a": [True], "b": [0.1]}), np.float64([[1, 0.1]])),
    "nullable": (pd.Series([1, 2], dtype="Int16"), np.int16([1, 2])),
    "missing integers": (pd.Series([1, None], dtype="Int64"), np.float64([1, np.nan])),
    "frame with missing integers": (GAPS, np.float64([[1, 0.1], [np.nan, 2]])),
    "listed frames": ([GAPS], np.float64([[[1, 0.1], [np.nan, 2]]])),
    "nullable frame": (pd.DataFrame({"a": pd.array([2**60 + 1], "Int64"), "b": [1]}), np.int64([[2**60 + 1, 1]])),
    "matrix": (GRID.view(np.matrix), GRID),
    "enum": (Colour.R, strings("red")),
    "listed enums": ([Colour.R, "a\0"], strings(["red", "a\0"])),
    "enums beside an array": ([[Colour.R], np.array(["a"])], strings([["red"], ["a"]])),
    "text column": (pd.Series(["a", "bc"]), strings(["a", "bc"])),
    "text frame": (pd.DataFrame({"a": ["x"], "b": ["y"]}), strings([["x", "y"]])),
    "categories": (pd.Series(["u", "v", "u"], dtype="category"), strings(["u", "v", "u"])),
    "__array__": (Convertible(), GRID),
    "DLPack": (Exportable(), GRID),
    "DLPack from a GPU": (OnAccelerator(), GRID),
}

REFUSED = {
    "masked": (np.ma.masked_less(GRID, 1), "mask"),
    "masked in a list": ([np.ma.masked_less(GRID, 1)], "mask"),
    "masked item": ([1.0, np.ma.masked], "mask"),
    "masked in a deque": (collections.deque([np.ma.masked_less(GRID, 1)]), "mask"),
    "masked by __array__": (Masking(), "mask"),
    "masked by __array__ in a list": ([Masking()], "mask"),
    "archive": (archive(), "maps keys"),
    "mapping": (collections.UserDict(a=1), "maps keys"),
    "mapping in a list": ([collections.ChainMap({0: 1})], "maps keys"),
    "dict": ({"a": 1}, "tree_map"),
    "dates": (np.array(["2020-01-01"], "datetime64[D]"), "datetime64"),
    "durations": ([np.timedelta64(1, "s")], "timedelta64"),
    "date objects": ([datetime.date(2020, 1, 1)], "date objects"),
    "date column": (pd.Series(pd.to_datetime(["2020-01-01"], utc=True)), "Timestamp"),
    "objects": (np.array([1.0], object), "object array"),
    "records": (np.zeros(1, [("a", "f4")]), "cannot have dtype"),
    "bytes": (b"abc", "cannot have dtype"),
    "None": ([1.0, None], "NoneType"),
    "set": ({1, 2}, "set"),
    "generator": ((n for n in range(2)), "generator"),
    "sparse": (scipy.sparse.eye_array(2), "toarray"),
    "text and numbers": (["a", 1], "mixes text"),
    "text and NumPy numbers": ([np.str_("a"), np.float32(1)], "mixes text"),
    "text and number columns": (pd.DataFrame({"a": ["x"], "b": [1]}), "mixes text"),
    "missing text": (pd.Series(["a", None]), "missing"),
    "missing NumPy text": (np.array(["a", None], np.dtypes.StringDType(na_object=None)), "missing"),
    "missing booleans": (pd.Series([True, None], dtype="boolean"), "NAType"),
    "ragged": ([[1], [2, 3]], "ragged"),
    "too wide": ([-1, 2**63], "fit neither|too large"),
}


@pytest.mark.parametrize(("data", "expected"), ACCEPTED.values(), ids=ACCEPTED)
def test_data_is_read_exactly(data, expected):
    np.testing.assert_array_equal(eg.asarray(data).numpy(), np.asarray(expected), strict=True)


@pytest.mark.parametrize(("data", "cause"), REFUSED.values(), ids=REFUSED)
def test_data_that_would_be_misread_is_refused(data, cause):
    with pytest.raises((TypeError, ValueError, OverflowError), match=cause):
        eg.asarray(data)


def through_file(data, folder):
    eg.save(folder / "data", data)
    return eg.load(folder / "data")


def through_feed(data, dtype):
    graph = eg.Graph()
    with graph.as_default():
        fed = eg.placeholder(dtype)
    return graph.run(fed, {fed: data})


def assigned(data, like):
    x = eg.zeros(like.shape, dtype=like.dtype)
    x[...] = data
    return x


def sendable(data):
    """Whether a device can unpickle it: it is no stream, and holds no class of this file."""
    is_ours = any(found.__module__ == __name__ for found in leaf_types(data))
    return not is_ours and not isinstance(data, types.GeneratorType | np.lib.npyio.NpzFile)


def ways_in(data, like, folder):
    """For each way into eagre that takes such data, a function that gives its tensor, which should be `like` this."""
    device = eg.ParallelDevice(["CPU:0", "CPU:1"])
    ways = {
        "operand": lambda: eg.identity(data),
        "variable": lambda: eg.Variable(data),
        "assign": lambda: eg.Variable(like).assign(data),
        "item": lambda: assigned(data, like),
        "feed": lambda: through_feed(data, like.dtype),
        "NumPy function": lambda: np.broadcast_arrays(eg.ones(()), data)[1],
        "pack": lambda: device.unpack(device.pack([data, data]))[1],
        "bytes": lambda: eg.parse_tensor(eg.serialize_tensor(data)),
    }
    if like.ndim:
        ways["shard"] = lambda: device.gather(device.shard(data))
    if hasattr(data, "__array__"):  # anything else is a tree to `save`
        ways["save"] = lambda: through_file(data, folder)
    if hasattr(data, "__dlpack__"):
        ways["from_dlpack"] = lambda: eg.from_dlpack(data)
    if isinstance(data, np.ndarray | np.generic):  # anything else is part of the signature
        ways["argument"] = lambda: eg.function(lambda x: x)(data)
        ways["result"] = eg.function(lambda: data)
    if sendable(data):
        ways["object reference"] = lambda: eg.from_object_ref(ray.put(data))
        ways["packed reference"] = lambda: device.unpack(device.pack([ray.put(data), 0]))[0]
        ways["custom op"] = lambda: eg.custom_op(outputs=2)(lambda x: (x, data))(0)[1]
    return ways


PRECISE = ("NumPy function", "object reference", "packed reference", "custom op")  # Python's numbers get 64 bits


@pytest.mark.parametrize(("data", "expected"), ACCEPTED.values(), ids=ACCEPTED)
def test_every_way_in_reads_data_alike(data, expected, tmp_path):
    expected = np.asarray(expected)
    for name, way in ways_in(data, expected, tmp_path).items():
        actual = way().numpy()
        assert name in PRECISE or actual.dtype == expected.dtype, name
        np.testing.assert_array_equal(actual, expected, err_msg=name)


@pytest.mark.parametrize(("data", "cause"), REFUSED.values(), ids=REFUSED)
def test_every_way_in_refuses_data_alike(data, cause, tmp_path):
    for name, way in ways_in(data, np.zeros(1, np.int64), tmp_path).items():
        with pytest.raises((TypeError, ValueError, OverflowError), match=cause):
            way().numpy()
            pytest.fail(f"{name} took it")
        eg.async_clear_error()


def test_a_column_of_enums_gives_their_values():
    assert eg.asarray(pd.Series([Colour.R], dtype=object)).tolist() == ["red"]


def test_a_tasks_masked_result_is_refused():
    x = eg.from_object_ref(ray.remote(num_cpus=0)(lambda: np.ma.masked_less([0, 1], 1)).remote())
    with pytest.raises(eg.errors.InvalidArgumentError, match="mask"):
        x.numpy()


def test_a_variants_masked_array_is_refused():
    class Box:
        pass

    parts = [np.ma.masked_less([0, 1], 1)]
    eg.register_variant("masked box", Box, encode=lambda box: (None, parts), decode=lambda metadata, arrays: Box())
    with pytest.raises(TypeError, match="mask"):
        eg.asarray(Box(), dtype=eg.variant)


@pytest.mark.parametrize("name", ["masked", "dates", "objects", "None"])
def test_a_dtype_does_not_get_past_a_refusal(name):
    data, cause = REFUSED[name]
    with pytest.raises(TypeError, match=cause):
        eg.asarray(data, dtype=eg.float64)


def test_an_int_that_does_not_fit_the_dtype_does_not_wrap():
    with pytest.raises(OverflowError):
        eg.asarray([300], dtype=eg.uint8)


@pytest.mark.parametrize("rows", [4, 400])  # in the batch, and through the object store
def test_a_memory_map_is_snapshotted_in_any_layout(tmp_path, rows):
    mapped = np.memmap(tmp_path / "data", ">i4", "w+", shape=(rows, 300), order="F")
    mapped[:] = expected = np.arange(mapped.size, dtype=np.int32).reshape(mapped.shape)
    x = eg.asarray(mapped[::-2])
    mapped[:] = 0
    np.testing.assert_array_equal(x.numpy(), expected[::-2], strict=True)


def test_python_floats_listed_beside_a_tensor_keep_its_precision():
    x = eg.asarray([[eg.asarray(np.float64(1)), 0.1], [0.2, 3]])
    np.testing.assert_array_equal(x.numpy(), np.array([[1, 0.1], [0.2, 3]]), strict=True)
