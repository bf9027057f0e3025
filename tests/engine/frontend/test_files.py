import json
import pathlib
import pickle

import numpy as np
import pytest
import safetensors.numpy
from boxes import Box
from helpers import ROOT

import eagre as eg
from eagre.devices.protocol import dtypes

pytestmark = pytest.mark.usefixtures("ctx")

VERSION_1 = ROOT / "tests" / "data" / "format-1.safetensors"


def sample_tree():
    return {
        "layers": [{"w": eg.reshape(eg.arange(6.0), (2, 3)).T, "b": eg.Variable([1, 2])}],
        "layers.0.w": eg.asarray(1 + 2j),
        3: (eg.asarray([["", "naïve ☃\0"]]), None, 0.5, "note"),
        "boxes": eg.constant([Box(np.array(["text"]), ["kept"])], dtype=eg.variant),
    }


def check_sample(tree):
    assert list(tree) == ["layers", "layers.0.w", 3, "boxes"]
    assert tree["layers"][0]["w"].tolist() == [[0, 3], [1, 4], [2, 5]] and tree["layers"][0]["b"].dtype == eg.int32
    assert tree["layers.0.w"].item() == 1 + 2j and tree["layers.0.w"].dtype == eg.complex64
    assert tree[3][0].tolist() == [["", "naïve ☃\0"]] and tree[3][1:] == (None, 0.5, "note")
    (box,) = tree["boxes"].tolist()
    assert (box.value.tolist(), box.copies) == (["text"], ["kept"])


def test_a_tree_survives_saving(tmp_path):
    eg.save(tmp_path / "tree", sample_tree())
    check_sample(eg.load(tmp_path / "tree"))
    assert safetensors.numpy.load_file(tmp_path / "tree")["layers.0.b"].tolist() == [1, 2]


def test_format_version_1_always_loads():
    check_sample(eg.load(VERSION_1))


@pytest.mark.parametrize("name", sorted(dtypes.ANY))
def test_every_dtype_and_shape_survives(name, tmp_path):
    shapes = [(), (0, 2), (3, 2), (40_000,)]
    tensors = [eg.astype(eg.reshape(eg.arange(np.prod(shape, dtype=int)) % 3, shape), name) for shape in shapes]
    eg.save(tmp_path / "all", tensors)
    parsed = [eg.parse_tensor(eg.serialize_tensor(t)) for t in tensors]
    for copies in (eg.load(tmp_path / "all"), parsed):
        for found, wanted in zip(eg.get(copies), eg.get(tensors), strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)


def test_another_writers_file_loads_in_the_scope(tmp_path):
    safetensors.numpy.save_file({"a.b": np.eye(2, dtype=np.float16)}, tmp_path / "other", {"format": "pt"})
    with eg.device("CPU:1"):
        ((name, tensor),) = eg.load(tmp_path / "other").items()
    assert (name, tensor.dtype, tensor.tolist()) == ("a.b", eg.float16, [[1, 0], [0, 1]])
    assert tensor.device.endswith("CPU:1")


def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    eg.save(tmp_path / "weights", eg.ones(2))

    def disk_full(arrays, path, metadata):
        pathlib.Path(path).write_bytes(b"half")
        raise OSError("no space left")

    with pytest.raises(eg.errors.InvalidArgumentError):
        eg.save(tmp_path / "weights", eg.ones(2) + eg.ones(3))
    with pytest.raises(TypeError, match="cannot save the set at"):
        eg.save(tmp_path / "weights", {"a": {1}})
    monkeypatch.setattr(safetensors.numpy, "save_file", disk_full)
    with pytest.raises(OSError, match="no space"):
        eg.save(tmp_path / "weights", eg.zeros(2))
    assert [path.name for path in tmp_path.iterdir()] == ["weights"]
    assert eg.load(tmp_path / "weights").tolist() == [1, 1]


def file_with(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def described(tree, version="1"):
    return file_with({"__metadata__": {"eagre.format": version, "eagre.tree": tree}})


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "truncated"),
        (safetensors.numpy.save({"a": np.ones(9)})[:-1], "truncated"),
        (pickle.dumps([1, 2, 3]), "not in the safetensors format"),
        (b"\xff" * 64, "not in the safetensors format"),
        (file_with({"a": {"dtype": "U8", "shape": [2**40], "data_offsets": [0, 2**40]}}, b"x"), "truncated"),
        (file_with({"a": {"dtype": "F8_E4M3", "shape": [1], "data_offsets": [0, 1]}}, b"x"), "F8_E4M3"),
        (described("{}", version="2"), "format version is 2"),
        (described('{"tensor": "absent"}'), "damaged"),
        (described("[" * 100_000), "damaged"),
        (described('{"variant": [], "shape": [1000000000000]}'), "cannot reshape"),
        (described('{"variant": [["os.system", "null", []]], "shape": []}'), "'os.system' is not registered"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_bytes_get_an_error_that_names_the_cause(data, cause, tmp_path):
    (tmp_path / "bad").write_bytes(data)
    with pytest.raises(eg.errors.OpError, match=cause):
        eg.load(tmp_path / "bad")
    with pytest.raises(eg.errors.OpError, match=cause):
        eg.parse_tensor(data)
