"""Placement, memory and copies with a GPU."""

import logging

import numpy as np
import pytest

import eagre as eg

pytestmark = pytest.mark.gpu

LOCAL = "/job:localhost/replica:0/task:0/device:"
CPU0, GPU0, GPU1 = LOCAL + "CPU:0", LOCAL + "GPU:0", LOCAL + "GPU:1"


@pytest.fixture(params=[False, True], ids=["asynchronous", "synchronous"], autouse=True)
def either_mode(request, gpu):
    gpu.synchronous = request.param


def test_ops_run_on_gpu_tensors():
    product = eg.matmul(eg.asarray([[3.0]]).gpu(), eg.asarray([[5.0]]).gpu())
    assert (product.device, product.tolist()) == (GPU0, [[15.0]])
    with eg.device("/gpu:0"):
        total = eg.asarray(1) + eg.asarray(2)
        flag = eg.Variable(True)
    assert (total.device, total.dtype, total.item()) == (GPU0, eg.int32, 3)
    assert flag.device == GPU0 and eg.identity(flag).item() is True
    reshaped = eg.reshape(eg.asarray([1.0, 2.0]).gpu(), eg.asarray([2, 1]).cpu())
    assert reshaped.device == GPU0 and reshaped.cpu().tolist() == [[1.0], [2.0]]
    assert eg.shape(reshaped).tolist() == [2, 1]


def test_an_unscoped_op_prefers_the_gpu():
    a = eg.asarray(1.0)
    assert (a.device, (a + a).device) == (CPU0, GPU0)
    with eg.device("CPU"):
        assert (a + a).device == CPU0


def test_an_op_without_a_gpu_kernel_falls_to_the_cpu():
    with eg.device("GPU:0"):
        total, word = eg.asarray(1) + 2, eg.asarray(["a", "b"])[1]
    assert (total.device, word.device, word.item()) == (GPU0, CPU0, "b")
    assert "soft placement" in word.provenance.placement_reason


@pytest.mark.parametrize("absent", ["GPU:42", "GPU:110"])
def test_an_absent_gpu_falls_to_the_first(absent):
    with eg.device("CPU:0"), eg.device(absent):
        assert (eg.ones(2) + 1).device == GPU0


def test_copies_never_fall_back():
    with pytest.raises(eg.errors.InvalidArgumentError, match="unknown device"):
        eg.ones(2).gpu(42)
    with pytest.raises(eg.errors.InvalidArgumentError, match="unknown device"):
        eg.ones(2, device="GPU:42")


def test_hard_placement_names_the_missing_kernel(gpu):
    gpu.soft_device_placement = False
    with eg.device("GPU:0"), pytest.raises(eg.errors.InvalidArgumentError, match=r"no kernel for string.*CPU for"):
        eg.asarray(["a"])[0]


def test_shapes_and_their_arithmetic_stay_in_host_memory():
    with eg.device("GPU:0"):
        sums = [eg.ones(2, dtype=dtype) + eg.ones(2, dtype=dtype) for dtype in (eg.float32, eg.int64, eg.int32)]
        grown = eg.shape(sums[0]) + eg.asarray([1], dtype=eg.int32)
        mixed = grown * sums[1]
        filled = eg.fill(grown, 7.0)
    assert [x.backing_device for x in sums] == [GPU0] * 3
    assert (grown.device, grown.backing_device, grown.tolist()) == (GPU0, CPU0, [3])
    assert (mixed.backing_device, mixed.tolist()) == (GPU0, [6, 6])
    assert (filled.backing_device, filled.tolist()) == (GPU0, [7.0] * 3)
    assert grown.gpu().backing_device == GPU0 and grown.gpu().tolist() == [3]


def test_constants_report_the_scope(gpu):
    gpu.soft_device_placement = False
    with eg.device("GPU:0"):
        constants = [eg.constant(value) for value in (1.0, 1, "text")]
    assert [x.device for x in constants] == [GPU0] * 3
    assert [x.backing_device for x in constants] == [GPU0, GPU0, CPU0]
    assert [x.item() for x in constants] == [1.0, 1, "text"]


def test_the_silent_policy_mixes_devices():
    assert (eg.asarray(1.0).cpu() + eg.asarray(2.0).gpu()).item() == 3


def test_the_explicit_policy_allows_only_asked_for_copies(gpu):
    gpu.device_policy = "explicit"
    with eg.device("CPU:0"):
        x = eg.asarray(1.0)
    with eg.device("GPU:0"):
        made = [eg.ones([]), eg.zeros([]), eg.fill([1], 1.0), eg.ones([]) * 3]
        copy = eg.identity(x)
        with pytest.raises(eg.errors.InvalidArgumentError, match="explicit"):
            x + 1
    assert [t.item() for t in made] == [1, 0, 1, 3] and {t.device for t in made} == {GPU0}
    assert (x.device, x.backing_device, copy.device, copy.backing_device) == (CPU0, CPU0, GPU0, GPU0)


@pytest.mark.usefixtures("no_garbage")
def test_memory_counts_the_tensors_held(gpu):
    before = gpu.get_memory_info("GPU:0")["current"]
    gpu.reset_memory_stats("GPU:0")
    with eg.device("GPU:0"):
        x, uploaded, text = eg.zeros((1000, 1000)), eg.asarray(np.ones(1 << 16)), eg.asarray(["host"])
        shape = eg.shape(x)
    assert gpu.get_memory_info("GPU:0")["current"] - before == 4_000_000 + 8 * (1 << 16)
    del x, uploaded, text, shape
    info = gpu.get_memory_info("GPU:0")
    assert info["current"] == before and info["peak"] >= before + 4_000_000


def test_running_out_of_memory_fails_that_op_alone():
    kept = eg.ones(3, device="GPU:0")
    with pytest.raises(eg.errors.ResourceExhaustedError, match="out of memory"):
        eg.ones((1 << 20, 1 << 20), device="GPU:0").numpy()
    assert (kept + 1).tolist() == [2, 2, 2]


def test_transfers_are_counted_by_direction(gpu):
    def totals():
        return {way: (total["count"], total["bytes"]) for way, total in gpu.get_transfer_info("GPU:0").items()}

    before = totals()
    x = eg.asarray(np.ones(100, np.float32), device="GPU:0")
    for _ in range(5):
        x = x + x  # stays on the card
    x.gpu(1).wait()
    x.numpy()
    moved = {way: tuple(np.subtract(now, before[way])) for way, now in totals().items()}
    assert moved == {"host_to_device": (1, 400), "device_to_host": (1, 400), "device_to_device": (1, 400)}


def test_a_loop_copies_an_input_once(gpu):
    data = eg.asarray(np.ones(50_000))
    before = gpu.get_transfer_info("GPU:0")["host_to_device"]["count"]
    assert [eg.sum(data).item() for _ in range(4)] == [50_000] * 4
    assert gpu.get_transfer_info("GPU:0")["host_to_device"]["count"] == before + 1


def test_the_placement_log_gives_reasons(gpu, caplog):
    gpu.log_device_placement = True
    with caplog.at_level(logging.INFO, "eagre.placement"), eg.device("GPU:42"):
        eg.ones(2)
    assert f"full runs on {GPU0}: in the scope /device:GPU:42, by soft placement: unknown device" in caplog.text


def test_kernel_lists_differ_in_strings(gpu):
    on_cpu, on_gpu = gpu.list_kernels("CPU:0"), gpu.list_kernels("GPU:0")
    assert "string" in on_cpu["add"] and "string" not in on_gpu["add"] and "float32" in on_gpu["matmul"]


def test_status_labels_simulated_gpus(gpu):
    eg.ones(1, device="GPU:1").wait()
    rows = {row.device: row for row in gpu.status()}
    assert rows[GPU1].simulated and rows[GPU1].state == "running" and rows[GPU1].pid and not rows[CPU0].simulated
    assert "running, simulated" in repr(gpu.status())


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x, i: x[i],
        lambda x, i: x[..., i],
        lambda x, i: x[None, 0:1, -i - 1],
        lambda x, i: eg.take(x, i, axis=1),
        lambda x, i: eg.take_along_axis(x, i[None], axis=1),
        lambda x, i: x.__setitem__(i, 0) or x,
    ],
)
def test_an_array_index_out_of_range_fails_as_on_a_cpu(misuse):
    with eg.device("GPU:0"), pytest.raises(eg.errors.OutOfRangeError, match="out of bounds"):
        misuse(eg.ones((2, 3)), eg.asarray([0, 3])).numpy()


def test_arithmetic_keeps_numpys_edge_cases():
    edges = np.array([1.0, 0.1, -0.1, 0.0, -0.0, 6.0, -7.5, 1e20, np.inf, -np.inf, np.nan])
    a, b = np.meshgrid(edges, edges)
    with eg.device("GPU:0"), np.errstate(all="ignore"):
        for ours, numpys in ((eg.floor_divide, np.floor_divide), (eg.remainder, np.remainder)):
            found, wanted = ours(a, b).numpy(), numpys(a, b)
            np.testing.assert_array_equal(found, wanted)
            np.testing.assert_array_equal(np.signbit(found[wanted == 0]), np.signbit(wanted[wanted == 0]))
        for exponent in (-1, eg.asarray([1, -1])):
            with pytest.raises(eg.errors.InvalidArgumentError, match="negative integer powers"):
                (eg.asarray([2, 3]) ** exponent).numpy()
        with pytest.raises(np.linalg.LinAlgError):
            eg.linalg.inv(eg.zeros((2, 2))).numpy()
