import numpy as np
import pytest
from boxes import Box

import eagre as eg

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("either_mode")]


@pytest.fixture(params=[False, True], ids=["asynchronous", "synchronous"])
def either_mode(request, gpu):
    gpu.synchronous = request.param


@eg.custom_op
def ten_boxes(payload):
    return [Box(np.array(payload)) for _ in range(10)]


def serialized():
    return eg.serialize_tensor(eg.constant(Box(np.array(0xDEADBEEF, np.int64)), dtype=eg.variant))


def test_a_variant_survives_serialization():
    assert b"tests.Box" in serialized()
    with eg.device("CPU:0"):
        parsed = eg.parse_tensor(serialized())
    box = parsed.item()
    assert (parsed.dtype, parsed.shape) == (eg.variant, ())
    assert (type(box), box.value.dtype, box.value, box.copies) == (Box, np.int64, 0xDEADBEEF, [])


def test_a_gpu_constant_is_copied_there_and_back():
    data = serialized()
    with eg.device("GPU:0"):
        box = eg.parse_tensor(data).item()
    assert (box.value, box.copies) == (0xDEADBEEF, ["host_to_device", "device_to_host"])


def test_a_gpu_constant_cannot_hold_strings():
    with eg.device("GPU:0"), pytest.raises(eg.errors.OpError, match="GPU copy from non-DMA string tensor"):
        eg.constant(Box(np.array(["text"])), dtype=eg.variant).numpy()


@pytest.mark.parametrize("payload", [np.int32(42), "text"])
def test_a_custom_op_makes_variants_on_the_cpu(payload):
    boxes = ten_boxes(payload)
    with eg.device("CPU:0"):
        kept = eg.identity(boxes).tolist()
    assert boxes.device.endswith("CPU:0") and boxes.dtype == eg.variant
    assert [(box.value.item(), box.copies) for box in kept] == [(payload, [])] * 10
    assert boxes[3].item().value == payload


def test_identity_on_the_gpu_copies_both_ways():
    with eg.device("GPU:0"):
        kept = eg.identity(ten_boxes(42)).tolist()
    assert [(box.value.item(), box.copies) for box in kept] == [(42, ["host_to_device", "device_to_host"])] * 10


def test_strings_cannot_follow_a_variant_to_the_gpu():
    message = "During Variant Host->Device Copy: non-DMA-copy attempted of tensor type: string"
    with eg.device("GPU:0"):
        with pytest.raises(eg.errors.InvalidArgumentError, match=message):
            eg.identity(ten_boxes("text")).numpy()
        assert (eg.ones(1) + 1).item() == 2


def test_between_gpus_the_copy_is_device_to_device():
    box = eg.constant(Box(np.arange(3)), dtype=eg.variant).gpu(0).gpu(1).item()
    assert box.copies == ["host_to_device", "device_to_device", "device_to_host"] and box.value.tolist() == [0, 1, 2]


def test_a_local_type_without_a_copy_function_moves_and_is_snapshotted():
    class Pair(tuple):
        pass

    eg.register_variant("tests.Pair", Pair, encode=lambda pair: (None, list(pair)), decode=lambda _, parts: Pair(parts))
    large = np.ones(50_000)
    tensor = eg.constant([Pair((large, np.zeros(1)))], dtype=eg.variant)
    large[:] = 5
    (pair,) = tensor.gpu().tolist()
    assert type(pair) is Pair and pair[0].sum() == 50_000


def test_an_unregistered_object_is_refused():
    with pytest.raises(TypeError, match="register_variant"):
        eg.constant({"a": 1}, dtype=eg.variant)


def test_a_failing_encode_fails_the_read_alone():
    class Unsendable:
        pass

    eg.register_variant("tests.Unsendable", Unsendable, encode=lambda _: 1 / 0, decode=lambda *_: Unsendable())
    with pytest.raises(ZeroDivisionError):
        eg.custom_op(lambda: Unsendable())().numpy()
    assert ten_boxes(1).shape == (10,)
