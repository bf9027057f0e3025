"""Where ops run, and when their inputs are copied, on two CPU devices."""

import asyncio
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import CPU0, CPU1, assert_same, memory_meter

import eagre as eg

pytestmark = pytest.mark.usefixtures("either_mode")


@pytest.fixture
def hard(ctx):
    ctx.soft_device_placement = False
    return ctx


def test_a_named_device_wins_over_a_scope():
    with eg.device("CPU:0"):
        x = eg.ones(2)
        placed = [eg.ones(2, device="CPU:1"), eg.asarray([1.0, 1.0], device="CPU:1"), x.cpu(1), x.to_device(CPU1)]
    assert [(tensor.device, tensor.tolist()) for tensor in placed] == [(CPU1, [1, 1])] * 4


def test_a_named_device_never_falls_back():
    with pytest.raises(eg.errors.InvalidArgumentError, match="unknown device"):
        eg.ones(2, device="CPU:7")
    with pytest.raises(eg.errors.InvalidArgumentError, match="unknown device"):
        eg.ones(2).gpu(42)


@pytest.mark.parametrize("name", ["CPU:1", "cpu:1", "/cpu:1", "/device:CPU:1", "/job:localhost/cpu:1", CPU1])
def test_a_scope_wins_over_the_inputs_however_it_is_spelt(name):
    x = eg.ones(2, device="CPU:0")
    with eg.device(name):
        y = x + 1
    assert y.device == CPU1
    assert_same(y, [2, 2])


def test_a_partial_name_takes_the_lowest_device():
    x = eg.ones(2, device="CPU:1")
    with eg.device("CPU"):
        assert (x + 1).device == CPU0


def test_nested_scopes_merge_field_by_field_and_end_with_their_block():
    with eg.device("CPU:1"):
        with eg.device("/job:localhost"), eg.device("CPU"):
            assert eg.ones(1).device == CPU1
        with pytest.raises(KeyError), eg.device("CPU:0"):
            assert eg.ones(1).device == CPU0
            raise KeyError
        assert eg.ones(1).device == CPU1
    assert eg.constant(1).device == CPU0


def test_a_scope_holds_for_one_thread_or_asyncio_task_alone():
    async def place(name):
        with eg.device(name):
            await asyncio.sleep(0)
            return eg.ones(1).device

    async def place_both():
        return await asyncio.gather(place("CPU:1"), place("CPU:0"))

    assert asyncio.run(place_both()) == [CPU1, CPU0]
    with eg.device("CPU:1"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(eg.constant, 1).result().device == CPU0


def test_an_op_goes_to_most_of_its_inputs_bytes_and_a_tie_to_the_first():
    small0, small1 = (eg.ones(1, device=name) for name in (CPU0, CPU1))
    large0, large1 = (eg.ones(100, device=name) for name in (CPU0, CPU1))
    pairs = [(small0, large1), (small1, large0), (large0, large1), (large1, large0)]
    assert [(a + b).device for a, b in pairs] == [CPU1, CPU0, CPU0, CPU1]
    assert eg.concat([large0, small1, large1]).device == CPU1


def test_what_derives_from_a_placed_tensor_counts_as_placed_and_host_data_does_not():
    derived, host = eg.ones(1, device="CPU:1") * 2, eg.asarray(np.ones(1000))
    assert host.device == CPU0
    assert (host + derived).device == CPU1
    assert (host * 2 + derived).device == CPU1


def test_a_shape_argument_has_no_vote():
    shape = eg.asarray([1, 1, 1], dtype=eg.int64, device="CPU:0")
    reshaped = eg.reshape(eg.ones(1, device="CPU:1"), shape)
    assert reshaped.device == CPU1
    assert_same(reshaped, [[[1]]])


def test_without_a_gpu_an_unplaced_op_runs_on_the_first_cpu():
    assert (eg.ones(2) + eg.constant(1.0)).device == CPU0


def test_soft_placement_falls_back_to_the_first_device_of_the_type():
    with eg.device("CPU:7"):
        x = eg.ones(2)
    assert x.device == CPU0
    assert "soft placement" in x.provenance.placement_reason


def test_hard_placement_refuses_an_absent_device_at_the_call_and_lists_what_there_is(ctx):
    def ones():
        with eg.device("CPU:7"):
            return eg.ones(2)

    assert ctx.soft_device_placement is True
    assert ones().device == CPU0
    ctx.soft_device_placement = False
    assert ctx.soft_device_placement is False
    with pytest.raises(eg.errors.InvalidArgumentError, match=f"unknown device.*CPU:7.*{CPU0}, {CPU1}"):
        ones()


def test_hard_placement_refuses_an_absent_kernel_at_the_call_and_lists_what_there_is(hard):
    with eg.device("CPU:1"), pytest.raises(eg.errors.InvalidArgumentError, match=r"no kernel for complex64.*float32"):
        eg.sort(eg.constant([1j]))


@pytest.mark.parametrize("value", [1.5, 7, "text"])
@pytest.mark.parametrize("name", [CPU0, CPU1])
def test_constants_report_the_device_of_their_scope(hard, name, value):
    with eg.device(name):
        constant = eg.constant(value)
    assert (constant.device, constant.item()) == (name, value)


def test_the_explicit_policy_allows_creation_scalars_and_host_data(hard):
    hard.device_policy = "explicit"
    host = eg.constant(3.0)
    with eg.device("CPU:1"):
        results = [eg.ones([]), eg.zeros([]), eg.fill([1], 1.0), eg.ones([]) * 2.0, eg.ones([]) * host]
    assert [result.tolist() for result in results] == [1, 0, [1], 2, 3]
    assert {result.device for result in results} == {CPU1}


def test_the_explicit_policy_refuses_an_input_from_another_device_but_allows_copies(hard):
    hard.device_policy = "explicit"
    x = eg.ones(2, device="CPU:0")
    with eg.device("CPU:1"):
        with pytest.raises(eg.errors.InvalidArgumentError, match=f"{CPU0}.*{CPU1}.*to_device"):
            x + 1
        copies = [eg.identity(x), x.cpu(1), x.to_device("CPU:1")]
        assert [(copy.device, (copy + 1).tolist()) for copy in copies] == [(CPU1, [2, 2])] * 3


def test_the_warn_policy_warns_of_a_copy_at_the_users_line(ctx):
    x, y = eg.ones(2, device="CPU:0"), eg.ones(2, device="CPU:1")
    with warnings.catch_warnings(action="error"):
        assert_same(x + y, [2, 2])
    ctx.device_policy = "warn"
    with pytest.warns(UserWarning, match=f"add: copying an input from {CPU1} to {CPU0}") as caught:
        assert_same(x + y, [2, 2])
    assert caught[0].filename == __file__


@pytest.mark.parametrize("size", [3, 100_000])
def test_an_input_is_copied_once_and_the_copy_goes_with_it(ctx, size):
    gained = memory_meter(ctx, "CPU:1")
    x = eg.ones(size, device="CPU:0")
    with eg.device("CPU:1"):
        assert [float(eg.sum(x)) for _ in range(3)] == [size] * 3
    assert gained() == x.nbytes
    del x
    assert gained() == 0


def test_the_placement_log_tells_of_each_op_while_it_is_on(ctx, caplog):
    x = eg.ones(2, device="CPU:1")
    for logging in (False, True, True, False):
        ctx.log_device_placement = logging
        eg.tanh(x)
    messages = [record.getMessage() for record in caplog.records if record.name == "eagre.placement"]
    assert [message.partition(": ")[0] for message in messages] == [f"tanh runs on {CPU1}"] * 2
