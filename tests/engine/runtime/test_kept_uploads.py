"""A NumPy array that a loop uses again and again is uploaded again only when it has changed."""

import gc
import weakref

import numpy as np
import pytest
from helpers import CPU0, CPU1, assert_same, bytes_held, device_health, eventually, memory_meter

import eagre as eg
import eagre.numpy as enp
from eagre.devices.protocol.instructions import OUTPUT
from eagre.engine.runtime import uploads

SIZES = pytest.mark.parametrize("size", [1001, 100_000], ids=["inline", "stored"])


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(uploads, "IDLE_SECONDS", 600)


def upload_count(context, device="CPU:0"):
    return context.get_transfer_info(device)["host_to_device"]["count"]


def uploads_behind(record):
    if not record.inputs:
        yield record._record[OUTPUT]
    for earlier in record.inputs:
        yield from uploads_behind(earlier)


def value_ids(data, rounds=4):
    return [eg.asarray(data)._value.id for _ in range(rounds)]


@SIZES
@pytest.mark.parametrize("xp", [eg, enp], ids=["tensors", "arrays"])
def test_operands_and_indices_are_not_uploaded_again(ctx, xp, size):
    weights, order = np.linspace(1, 2, size), np.random.default_rng(0).permutation(size)
    x, expected = xp.asarray(weights), weights
    for _ in range(6):
        x, expected = (x * weights)[order], (expected * weights)[order]
    np.testing.assert_array_equal(x.numpy(), expected, strict=True)
    assert len({*uploads_behind(x.provenance)}) == 1 + 2 * 2  # the second upload of each is the one that is kept


@SIZES
def test_every_change_of_a_bit_is_seen(ctx, size):
    data = np.zeros(size)
    bits, nan = data.view(np.uint64), np.float64("nan").view(np.uint64)
    changes = [(at, new) for at in (1, size - 3) for new in (1 << 63, nan, nan + 1, 1, 0)]  # items outside the sample
    seen = []
    for at, new in changes:
        bits[at] = new
        seen += [(eg.asarray(data), data.tobytes()) for _ in range(2)]
    assert len({tensor._value.id for tensor, _ in seen}) == len(changes) + 1
    assert [tensor.numpy().tobytes() == expected for tensor, expected in seen] == [True] * len(seen)


def test_the_same_bytes_in_another_form_are_another_array(ctx):
    data = np.arange(16.0).reshape(4, 4)
    for form in [data, data.T, data.view(np.int64), data.reshape(2, 8), data[::-1]] * 3:
        assert_same(eg.asarray(form), form)


def test_a_write_reaches_no_other_array_from_the_same_upload(ctx):
    data = np.zeros(100_000)
    for at in range(4):
        array = enp.array(data)
        array[at] = 1
        assert float(array.sum()) == 1


def test_each_line_and_device_has_its_own_upload(ctx):
    data = np.ones(3)
    for device in [CPU0, CPU1] * 3:
        with eg.device(device):
            scoped = eg.asarray(data)
        pinned = eg.asarray(data, device=device)
        assert (scoped.device, pinned.device) == (device, device)
        assert pinned.provenance.lineno == scoped.provenance.lineno + 1


def test_a_gpu_keeps_its_copy(gpu):
    weights, x = np.full(100_000, 2.0), eg.ones(100_000, dtype=eg.float64)
    before = upload_count(gpu, "GPU:0")
    for _ in range(6):
        x = x * weights
    assert_same(x, weights**6)
    assert upload_count(gpu, "GPU:0") - before == 2


def test_gradients_and_traces_get_the_present_data(ctx):
    weights, x = np.ones(3), eg.asarray(np.arange(3.0))

    def loss(x):
        return eg.sum(x * x * weights)

    for step in range(6):
        weights[0] = step // 4
        assert_same(eg.grad(loss)(x), 2 * np.arange(3.0) * weights)
        assert_same(eg.function(lambda x: loss(x + 1))(x), np.sum(np.arange(1.0, 4) ** 2 * weights))


def test_a_kept_upload_is_not_counted_as_the_programs_memory(ctx):
    gained = memory_meter(ctx)
    assert len(set(value_ids(np.ones(100_000)))) == 2
    assert gained() == 0


def test_an_unused_upload_leaves_the_device(ctx, monkeypatch, no_garbage):
    before = bytes_held(ctx)
    value_ids(np.ones(100_000))
    eg.async_wait()
    assert device_health(ctx)["current"] == before + 800_000
    monkeypatch.setattr(uploads, "IDLE_SECONDS", 0)
    assert eventually(lambda: device_health(ctx)["current"] == before)


def test_kept_uploads_have_a_bound(ctx, monkeypatch):
    monkeypatch.setattr(uploads, "_MAX_BYTES", 2000)
    assert [len(set(value_ids(np.full(100, float(item))))) for item in range(3)] == [2, 2, 4]


def test_an_upload_survives_a_loss_and_does_not_keep_its_context(ctx):
    context, weights = eg.Context(recovery=False), np.ones(100_000)
    with context.as_default():
        assert len(set(value_ids(weights))) == 2
        eg.async_wait()
        eg.testing.kill_device("CPU:0")
        with pytest.raises(eg.errors.UnavailableError):
            eg.async_wait()
        eg.async_clear_error()
        ids = value_ids(weights)
        assert len(set(ids)) == 2
        assert min(ids) >= context._runtime.copies_from
    gc.disable()
    try:
        reference = weakref.ref(context)
        del context
        assert reference() is None
    finally:
        gc.enable()
