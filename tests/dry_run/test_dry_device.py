"""The generated kernels, and a GPU device's copies and memory."""

import ctypes
import functools

import dry_cuda
import numpy as np
import pytest
from device_programs import group_everything

import eagre as eg
import eagre.numpy
from eagre.devices.backends.compiler import background
from eagre.devices.kernels import gpu_indexing
from eagre.devices.kernels.runs import last_of_equal

FORMULAS = {
    "a host integer": lambda x: x * 2 / eg.shape(x)[0],
    "host integers": lambda x: (x + 1) * eg.astype(eg.shape(x), x.dtype)[1:] + eg.size(x),
    "broadcasting": lambda x: eg.where(x > x[0], x * 2, x[:, :1] + 1),
    "a transpose": lambda x: (x.T + 1) * 3,
    "casts": lambda x: eg.astype(x * 2, eg.int16) + 1,
    "a sum": lambda x: eg.sum(x * x + 1, axis=1),
    "a mean": lambda x: eg.mean(eg.tanh(x * 2)),
    "a maximum": lambda x: eg.max(x * 2 - 1),
    "a branch": lambda x: eg.cond(eg.shape(x)[0] > 1, lambda: x * 2 / eg.shape(x)[0], lambda: x * 3 / eg.size(x)),
}


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
@pytest.mark.parametrize("name", FORMULAS)
def test_compiled_functions(name, dtype, launches):
    data = np.ones((300, 500), dtype)
    with eg.device("CPU:0"):
        wanted = FORMULAS[name](eg.asarray(data))
    with eg.device("GPU:0"):
        x = eg.asarray(data)
        result = eg.function(FORMULAS[name], jit_compile=True)(x).numpy()
    assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
    assert "loop" in launches


def test_a_number_in_place_of_an_address_is_caught():
    import cupy

    kernel = cupy.RawKernel('extern "C" __global__ void loop(char* x0, int64 n0) {}', "loop")
    kernel((1,), (1,), (cupy.empty(1), np.int64(1)))
    with pytest.raises(AssertionError, match="x0 is given"):
        kernel((1,), (1,), (np.ones(1), np.int64(1)))


@pytest.mark.parametrize("devices", [["GPU:0"], ["GPU:0", "GPU:1"]], ids=["whole", "sharded"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
def test_the_statements_of_a_loop_become_kernels(devices, dtype, launches, monkeypatch):
    group_everything(monkeypatch.setattr)
    monkeypatch.setattr(background, "BASE_SECONDS", -1)
    u = eagre.numpy.array(np.ones((300, 500), dtype))
    u = eg.shard(u, devices) if len(devices) > 1 else u + 0
    for _ in range(4):
        u[1:-1, 1:-1] = 2 * (u[:-2, 1:-1] + u[2:, 1:-1]) - u[1:-1, 2:]
        u[::-1, 0] += u[:, 5] * 3
        total = np.asarray(eagre.numpy.where(u > 1, u, 0) * 2 + 1)
    assert (total.dtype, total.shape) == (dtype, (300, 500)) and "loop" in launches


def test_a_long_function_of_small_ops_is_captured(launches):
    f, x = eg.function(lambda x: functools.reduce(lambda x, _: x + 1, range(50), x)), eg.ones(16, device="GPU:0")
    for _ in range(3):
        launches.clear()
        assert f(x).numpy().shape == (16,)
    assert not [name for name in launches if "add" in name]


@pytest.mark.parametrize("size", [3, 100_000])
def test_gradients_and_collectives(size):
    def loss(w):
        rows = eg.take(w, eg.asarray([0, 2, 2]), axis=0)
        return eg.sum(eg.nn.softmax(rows * w[0]) ** 2)

    with eg.ParallelDevice(["GPU:0", "GPU:1"]) as both:
        gradient = eg.grad(loss)(eg.ones(size))
        results = [eg.collective.all_reduce(gradient), eg.collective.all_gather(gradient)]
    assert [[x.numpy().shape for x in both.unpack(each)] for each in results] == [[(size,)] * 2, [(2 * size,)] * 2]


@pytest.mark.parametrize(
    "write",
    [
        lambda x: eg.asarray(np.float64(-0.0)),
        lambda x: eg.full(3, -0.0, dtype=eg.float64),
        lambda x: eg.where(x > 0, x, -0.0),
        lambda x: x.__setitem__(..., -0.0) or x,
        lambda x: x.__setitem__(eg.asarray([0, 1]), -0.0) or x,
        lambda x: eagre.numpy.full_like(eagre.numpy.asarray(x), -0.0),
    ],
)
def test_a_negative_zero_reaches_the_card(write):
    first_arguments = []
    dry_cuda.watchers.append(lambda launch: first_arguments.append(ctypes.string_at(launch.first_argument, 8)))
    with eg.device("GPU:0"):
        np.asarray(write(eg.asarray(np.ones(3))))
    assert np.float64(-0.0).tobytes() in first_arguments


def test_no_scan_of_floats_is_left_to_cub(launches):
    """CuPy gives it those without an axis and, from 14.3 on, those of vectors. The batched kernel takes the rest."""
    with eg.device("GPU:0"):
        x = eagre.numpy.ones((3, 4))
        of_vectors = [functools.partial(f, eg.ones(3)) for f in (eg.cumulative_sum, eg.cumulative_prod)]
        for scan in (x.cumsum, x.cumprod, lambda: eagre.numpy.cumsum(x[0], -1), *of_vectors):
            launches.clear()
            np.asarray(scan())
            assert "cupy_inclusive_batch_scan_kernel" in launches


@pytest.mark.parametrize("xp", [eg, eagre.numpy], ids=["tensors", "arrays"])
def test_writes_to_a_repeated_index_are_made_equal(xp, monkeypatch):
    sorted_sizes = []
    monkeypatch.setattr(gpu_indexing, "_may_repeat", lambda *_: True)
    monkeypatch.setattr(gpu_indexing, "last_of_equal", lambda *a: sorted_sizes.append(a[1].size) or last_of_equal(*a))
    with eg.device("GPU:0"):
        x = xp.ones((4, 5))
        x[xp.asarray([1, 1, 2]), ::2] = xp.ones((3, 1))
        assert np.asarray(x).shape == (4, 5) and sorted_sizes == [9]


def test_pinned_memory_stops_growing(monkeypatch):
    from eagre.devices.backends import cuda

    monkeypatch.setattr(cuda, "PINNED_BYTES", 1 << 20)
    gpu, arrays = cuda.CudaGpu(None), [np.arange(float(size)) for size in (1, 1000, 30_000, 200_000) * 8]
    before = set(dry_cuda.pinned)
    copies = [gpu.to_host(gpu.to_device(array)) for array in arrays]
    pinned = sum(size for at, size in dry_cuda.pinned.items() if at not in before)
    assert 1 << 19 < gpu.memory.stats()["pinned"] == pinned <= 1 << 20
    assert all(map(np.array_equal, copies, arrays))


def test_running_out_of_memory_fails_that_op_alone():
    kept = eg.asarray([1.0, 2.0], device="GPU:0")
    with pytest.raises(eg.errors.ResourceExhaustedError):
        eg.linalg.outer(*[eg.ones(1 << 15, device="GPU:0")] * 2).numpy()
    assert kept.tolist() == [1, 2]
