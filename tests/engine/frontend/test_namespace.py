"""The parts of the Array API that are not ops: dtypes, inspection, devices and DLPack."""

import inspect
import subprocess
import sys

import numpy as np
import pytest

import eagre as eg

pytestmark = pytest.mark.usefixtures("ctx")

CPU_1 = "/job:localhost/replica:0/task:0/device:CPU:1"


def test_importing_loads_no_slow_package():
    code = "import sys, eagre; print(*{'ray', 'scipy', 'optree', 'ml_dtypes'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_a_tensor_names_its_namespace_for_known_versions():
    x = eg.zeros(1)
    assert x.__array_namespace__() is x.__array_namespace__(api_version=eg.__array_api_version__) is eg
    with pytest.raises(ValueError, match=r"2025\.12, not '2099\.12'"):
        x.__array_namespace__(api_version="2099.12")


def test_limits_are_python_numbers():
    single = eg.finfo(eg.zeros(1, dtype=eg.complex64))
    assert (single.bits, single.eps, single.smallest_normal, single.dtype) == (32, 2**-23, 2**-126, eg.float32)
    assert type(single.max) is float
    assert (eg.finfo(eg.bfloat16).eps, eg.finfo(eg.float16).max) == (2**-7, 65504)
    assert eg.iinfo(eg.int8) == (8, 127, -128, eg.int8)
    with pytest.raises(ValueError, match="not int8"):
        eg.finfo(eg.int8)
    with pytest.raises(ValueError, match="not float32"):
        eg.iinfo(eg.float32)


def test_dtypes_have_kinds():
    assert eg.isdtype(eg.bfloat16, "real floating")
    assert eg.isdtype(eg.uint8, ("bool", "integral"))
    assert eg.isdtype(eg.int8, eg.int8)
    assert not any(eg.isdtype(dtype, "numeric") for dtype in (eg.bool, eg.string))
    with pytest.raises(ValueError, match="'real floating'"):
        eg.isdtype(eg.float32, "float")


def test_can_cast_follows_promotion():
    assert eg.can_cast(eg.zeros(1, dtype=eg.uint8), eg.int16)
    assert not eg.can_cast(eg.float64, eg.float32)


@pytest.mark.parametrize("name", ["bool", "uint8", "int32", "float16", "bfloat16", "float32", "complex64"])
def test_result_type_is_what_an_op_gives(name):
    x = eg.ones(1, dtype=name)
    for other in (True, 1, 1.0, 1j, np.float64(1), eg.ones(1, dtype=eg.int16), eg.ones(1, dtype=eg.float16)):
        assert eg.result_type(x, other) == (x * other).numpy().dtype


def test_inspection_describes_the_context():
    info = eg.__array_namespace_info__()
    assert info.devices() == (info.default_device(), CPU_1)
    with eg.device("CPU:1"):
        assert info.default_device() == CPU_1
    assert set(info.dtypes(kind=("bool", "real floating"))) == {"bool", "float32", "float64"}
    assert len(info.dtypes()) == 13
    assert info.default_dtypes()["real floating"] == eg.float32
    assert eg.zeros((1,) * info.capabilities()["max dimensions"]).numpy().size == 1


MAKERS = {
    "arange": lambda x, **where: eg.arange(2, **where),
    "asarray": lambda x, **where: eg.asarray([1], **where),
    "asarray of a tensor": lambda x, **where: eg.asarray(x, dtype=eg.int8, **where),
    "asarray of tensors": lambda x, **where: eg.asarray([x, x], **where),
    "astype": lambda x, **where: eg.astype(x, x.dtype, **where),
    "empty": lambda x, **where: eg.empty(2, **where),
    "empty_like": eg.empty_like,
    "eye": lambda x, **where: eg.eye(2, **where),
    "from_dlpack": lambda x, **where: eg.from_dlpack(np.ones(2), **where),
    "full": lambda x, **where: eg.full(2, x[0], **where),
    "full_like": lambda x, **where: eg.full_like(x, 2, **where),
    "linspace": lambda x, **where: eg.linspace(0, 1, 2, **where),
    "ones": lambda x, **where: eg.ones(2, **where),
    "ones_like": eg.ones_like,
    "zeros": lambda x, **where: eg.zeros(2, **where),
    "zeros_like": eg.zeros_like,
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_device_argument_wins_over_the_scope_and_attracts_later_ops(make):
    with eg.device("CPU:0"):
        made = make(eg.ones(2), device="CPU:1")
    assert made.wait().device == (made + 1).device == CPU_1


def test_asarray_copies_only_if_asked_or_it_must():
    x = eg.zeros(2)
    assert eg.asarray(x) is eg.asarray(x, dtype=x.dtype, device=x.device, copy=False) is x
    assert eg.asarray(x, copy=True) is not x
    for impossible in ({"dtype": eg.int8}, {"device": "CPU:1"}):
        with pytest.raises(ValueError, match="copy=False"):
            eg.asarray(x, copy=False, **impossible)


@pytest.mark.parametrize("size", [3, 100_000])
def test_dlpack_copies_both_ways(size):
    source = np.arange(size)
    x = eg.from_dlpack(source)
    source[0] = 7
    exported = np.from_dlpack(x)
    exported[1] = 7
    assert exported[:3].tolist() == [0, 7, 2]
    np.testing.assert_array_equal(x.numpy(), np.arange(size), strict=True)


def test_dlpack_names_the_standards_arguments():
    assert list(inspect.signature(eg.zeros(1).__dlpack__).parameters) == ["stream", "max_version", "dl_device", "copy"]


def test_dlpack_refuses_what_it_cannot_carry():
    with pytest.raises(BufferError):
        eg.asarray(["a"]).__dlpack__()
    with pytest.raises(AttributeError, match=r"eg\.asarray"):
        eg.from_dlpack([1])


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
@pytest.mark.parametrize("size", [4, 100_000])
def test_half_precision_survives_ops_moves_and_reads(name, size):
    dtype = getattr(eg, name)
    data = np.linspace(-2, 2, size).astype(dtype)
    result = eg.tanh(eg.asarray(data).cpu(1) * 0.5 + 1)
    assert result.dtype == dtype
    assert result.numpy().tobytes() == np.tanh(data * 0.5 + 1).tobytes()
    assert name in repr(result)


def test_a_half_precision_variable_takes_python_floats():
    assert eg.Variable(eg.zeros(1, dtype="bfloat16")).assign([1.5]).tolist() == [1.5]


def test_default_precision_64_gives_numpys_dtypes(new_context):
    new_context(default_precision=64)
    small = eg.ones(2, dtype=eg.int8)
    floats = [eg.asarray(0.1), eg.zeros(1), eg.eye(1), eg.full(1, 0.1), eg.arange(2.0), eg.linspace(0, 1, 2)]
    floats += [small * 0.5, small + [0.5, 0.5], small.astype(float), eg.where(small > 0, 1.0, 0.0)]  # noqa: RUF005
    floats += [eg.random.uniform((1,)), eg.random.normal((1,)), eg.Variable(1.0), eg.sqrt(2.0)]
    integers = [eg.asarray([1]), eg.arange(2), small.sum(), small.cumsum(), (small > 0) + 1]
    assert {array.dtype for array in eg.get(floats)} == {eg.float64, eg.result_type(small, 1.0)} == {eg.float64}
    assert {array.dtype for array in eg.get(integers)} == {eg.int64}
    assert eg.__array_namespace_info__().default_dtypes()["complex floating"] == eg.asarray(1j).dtype == eg.complex128
