"""The parallel device over two CPUs: tensors, variables, functions, gradients and bad input."""

import asyncio
import pickle
import threading
import time
import weakref

import numpy as np
import pytest
import ray
from helpers import CPU0, CPU1, PATIENCE, Gate, assert_same, eventually, memory_meter
from op_oracle import assert_values, flat, good_calls, reference
from op_table import ROWS

import eagre as eg
from eagre.collective import all_gather, all_reduce, broadcast, permute, reduce_scatter
from eagre.errors import FailedPreconditionError, InvalidArgumentError

BOTH = rf"{CPU0}, {CPU1}"


@pytest.fixture
def pd(ctx):
    return eg.ParallelDevice(["CPU:0", "CPU:1"])


def parts(pd, t):
    return [array.tolist() for array in eg.get(pd.unpack(t))]


def errors_of(pd, t, kind=InvalidArgumentError):
    """What reading each component raises."""
    found = []
    for part in pd.unpack(t):
        with pytest.raises(kind) as caught:
            part.numpy(PATIENCE)
        found.append(caught.value.with_traceback(None))
    return found


def transferred(ctx, direction):
    return [ctx.get_transfer_info(name)[direction]["bytes"] for name in (CPU0, CPU1)]


# Tensors.


def test_ops_run_on_each_component_and_ordinary_tensors_are_replicated(pd, either_mode):
    x, elsewhere = pd.pack([[1.0, 2.0], [3.0, 4.0]]), eg.ones(2, device="CPU:1") * 10
    assert (len(pd), pd.components, x.device) == (2, (CPU0, CPU1), pd.name)
    assert parts(pd, x * 2 + elsewhere + [0.5, 0.5]) == [[12.5, 14.5], [16.5, 18.5]]
    assert [part.device for part in pd.unpack(x)] == [CPU0, CPU1]
    with pd:
        assert (elsewhere + 1).device == eg.constant("text").device == pd.name
        with eg.device("CPU"):
            assert (eg.ones(1).device, (x + 1).device) == (CPU0, pd.name)
    assert (elsewhere + 1).device == CPU1
    assert parts(pd, eg.zeros(1, device=x.device)) == [[0], [0]]


def test_every_op_runs_on_a_parallel_device(pd):
    calls = [(row, good_calls(row)[len(good_calls(row)) // 2]) for row in ROWS if good_calls(row)]
    with pd:
        outputs = [flat(call.map(eg.asarray).into(row.function)) for row, call in calls if "random" not in row.op]
    arrays = eg.get([[pd.unpack(output)[1] for output in results] for results in outputs])
    for (row, call), actual in zip((each for each in calls if "random" not in each[0].op), arrays, strict=True):
        assert_values(row, actual, reference(row, call))


def test_the_caller_records_an_op_once(pd, ctx):
    x, ids = pd.scalars([1, 2]), ctx._runtime.sender.live
    before = len(ids)
    kept = [x + step for step in range(50)]
    assert len(ids) - before <= len(kept)
    assert parts(pd, kept[-1]) == [50, 51]


def test_components_compute_at_the_same_time(pd, tmp_path):
    @eg.custom_op(pure=False)
    def meet(rank, *, folder):
        (folder / str(rank)).touch()
        deadline = time.monotonic() + 20
        while not (folder / str(1 - rank)).exists() and time.monotonic() < deadline:
            time.sleep(0.005)
        return (folder / str(1 - rank)).exists()

    assert parts(pd, meet(pd.replica_id(), folder=tmp_path)) == [True, True]


def test_an_op_returns_before_its_components_finish_and_a_declared_shape_needs_no_wait(pd):
    total = eg.custom_op(infer=lambda x: eg.TensorSpec((), x.dtype))(np.sum)
    wrong = eg.custom_op(infer=lambda x: eg.TensorSpec((), x.dtype))(lambda x: x)
    with Gate() as gate:
        x = pd.pack([np.ones(2, "float32"), gate.tensor("CPU:1")])
        good, bad = all_reduce(total(x)), wrong(x)
        assert (good.shape, bad.shape, good.ready()) == ((), (), False)
    assert parts(pd, good) == [5, 5] and eventually(good.ready)
    assert all("() float32 was declared" in str(error) for error in errors_of(pd, bad))


def test_components_may_differ_in_shape_rank_and_dtype(pd, either_mode):
    ragged = pd.pack([[1.0, 2.0], [1.0, 2.0, 3.0]])
    assert (ragged.shape, ragged.ndim, (ragged * 2).shape) == ((None,), 1, (None,))
    assert [part.shape for part in pd.unpack(ragged)] == [(2,), (3,)]
    assert parts(pd, eg.sum(ragged)) == [3, 6]
    mixed = pd.pack([1.0, [1.0, 2.0]])
    assert (eg.size(mixed).shape, parts(pd, eg.size(mixed)), parts(pd, mixed + 1)) == ((), [1, 2], [2, [2, 3]])
    sizes = (lambda f=f: f(ragged) for f in (len, np.size, eg.unstack, np.median, lambda x: np.array_equal(x, x)))
    for ask in (lambda: mixed.shape, lambda: pd.pack([1, 1.0]).dtype, *sizes):
        with pytest.raises(InvalidArgumentError, match=rf"on component 0 \({CPU0}\); .* on component 1 \({CPU1}\)"):
            ask()


def test_scalars_give_each_component_its_own_number(pd, either_mode):
    for numbers, dtype in (([1.5, 2], "float32"), ([1, 2], "int32"), ([True, False], "bool")):
        assert (parts(pd, pd.scalars(numbers)), pd.scalars(numbers).dtype) == (numbers, dtype)
    assert parts(pd, pd.replica_id()) == [0, 1]
    flipped = eg.ParallelDevice([CPU1, CPU0])
    assert parts(flipped, flipped.replica_id()) == [0, 1]


@pytest.mark.parametrize(("shape", "axis"), [((5, 2), 0), ((2, 3), -1), ((1,), 0), ((0, 2), 0), ((50_001,), 0)])
@pytest.mark.parametrize("convert", [np.asarray, eg.asarray])
def test_shard_splits_as_numpy_does_and_gather_joins(pd, shape, axis, convert):
    data = np.arange(np.prod(shape)).reshape(shape)
    x = pd.shard(convert(data), axis)
    assert parts(pd, x) == [part.tolist() for part in np.array_split(data, 2, axis)]
    assert_same(whole := pd.gather(x, axis), data)
    assert whole.device == CPU0


def test_data_goes_between_devices_and_never_through_the_caller(pd, ctx):
    make = ray.remote(num_cpus=0)(lambda value: np.full(50_000, value, np.float32))
    reads, moves = transferred(ctx, "device_to_host"), transferred(ctx, "device_to_device")
    total = all_reduce(pd.pack([make.remote(1), make.remote(2)])).wait()
    assert transferred(ctx, "device_to_host") == reads
    moved = np.subtract(transferred(ctx, "device_to_device"), moves)
    assert all(400_000 <= nbytes < 410_000 for nbytes in moved)  # out and in
    assert parts(pd, total[:2]) == [[3, 3], [3, 3]]


def test_memory_is_counted_on_the_components_and_freed(pd, ctx):
    gained = [memory_meter(ctx, device) for device in pd.components]
    x = all_reduce(pd.shard(np.ones(200_000, np.float32)))
    assert [meter() for meter in gained] == [400_000, 400_000]
    kept = pd.unpack(x)[1]
    del x
    assert [meter() for meter in gained] == [0, 400_000]
    del kept
    assert [meter() for meter in gained] == [0, 0]
    with pytest.raises(ValueError, match="Allocator stats not available"):
        ctx.get_memory_info(pd.name)


def test_a_parallel_device_belongs_to_its_context_and_keeps_it_alive(ctx):
    context = eg.Context(gpus=0)
    with context.as_default():
        pd = eg.ParallelDevice(["CPU:0"])
    with pd:
        assert eg.context() is context
    assert eg.context() is ctx
    with pytest.raises(InvalidArgumentError, match="not a parallel device of this tensor's context"):
        eg.ones(1, device=pd.name)
    watched = weakref.ref(context)
    del context, pd
    assert watched() is None


def test_dropped_parallel_devices_are_freed_with_their_copies(ctx):
    weight, groups = eg.ones(1000, device="CPU:0") + 1, []
    gained, queues = memory_meter(ctx, CPU1), len(ctx._runtime.sender.queues)
    for _ in range(20):
        pd = eg.ParallelDevice(["CPU:0", "CPU:1"])
        assert parts(pd, all_reduce(eg.sum(weight * pd.scalars([1, 2])))) == [6000, 6000]
        groups.append((pd.name, weakref.ref(pd._group)))
    assert gained() == weight.nbytes and len(ctx._runtime.sender.queues) <= queues + 1
    del pd, weight
    assert eventually(lambda: not any(group() for _, group in groups))
    assert eventually(lambda: not any(f"component {name}" in ctx._queue(CPU1).kernels for name, _ in groups))
    with pytest.raises(InvalidArgumentError, match="has been freed"):
        eg.ones(1, device=groups[0][0])


def test_tensors_traces_and_history_outlive_their_parallel_device(ctx):
    def total(x):
        pd = eg.ParallelDevice(["CPU:1", "CPU:0"])
        return pd.gather(x * pd.replica_id()).sum()

    traced = eg.function(lambda x: eg.cond(x > 0, lambda: total(x), lambda: x))
    assert traced(eg.asarray(2, device="CPU:0")).item() == 2
    kept, pd = eg.ParallelDevice(["CPU:0", "CPU:1"]).scalars([1, 2]), eg.ParallelDevice(["CPU:1", "CPU:0"])
    bad, group = pd.gather(eg.log(-eg.astype(pd.replica_id(), "float32")) + 1), weakref.ref(pd._group)
    key = f"component {pd.name}"
    del pd
    assert eventually(lambda: group() is None and key not in ctx._queue(CPU0).kernels)
    assert traced(eg.asarray(3, device="CPU:1")).item() == 3
    assert "CPU:0: 6\nCPU:1: 6" in repr(all_reduce(kept * 2))
    found = eg.debug.first_nonfinite(bad, nan_only=True)
    assert (found.op, found.device) == ("log", CPU0)


def test_each_component_draws_differently_and_repeatably(pd, ctx):
    def draws():
        ctx.set_global_seed(3)
        shared = eg.random.normal((3,))
        with pd:
            made = [eg.random.uniform((3,)), eg.random.normal((3,)), eg.random.integers((3,), 0, 1 << 30)]
            traced = eg.function(lambda: eg.random.uniform((3,)))
            made += [eg.random.permutation(30), traced(), traced(), shared + 0]
        return [parts(pd, t) for t in made]

    *own, shared = first = draws()
    assert len({tuple(part) for pair in own for part in pair}) == 2 * len(own) and shared[0] == shared[1]
    assert draws() == first


def test_a_parallel_tensor_prints_its_components_and_knows_its_origin(pd):
    x = pd.pack([[1], [2, 3]]) * 2
    assert "CPU:0: [2]\nCPU:1: [4 6]" in repr(x.wait())
    assert (x.provenance.op, x.provenance.device) == ("multiply", pd.name)


# Variables.


def test_reading_an_uninitialized_variable_fails_and_later_ops_succeed(pd, either_mode):
    with pd:
        v = eg.Variable.uninitialized((), "float32")
        with pytest.raises(FailedPreconditionError, match="uninitialized"):
            v.read_value().numpy()
        assert parts(pd, eg.ones(()) * 2) == [2, 2]


def test_a_variable_has_a_component_on_each_device(pd, either_mode):
    with pd:
        v = eg.Variable([1.0, 2.0])
    v += eg.astype(pd.replica_id(), "float32")
    assert (v.device, parts(pd, v)) == (pd.name, [[1, 2], [2, 3]])
    assert parts(pd, v.assign([5, 6])) == [[5, 6], [5, 6]]
    ragged = eg.Variable(pd.shard(np.arange(3.0)))
    assert parts(pd, ragged.assign_add(ragged)) == [[0, 2], [4]]
    with pytest.raises(InvalidArgumentError, match=r"shape \(1,\) cannot take a value of shape \(2,\)"):
        ragged.assign(np.ones(2)).wait()


def test_an_ordinary_variable_takes_no_parallel_tensor(pd):
    v, x = eg.Variable(1.0), pd.scalars([2.0, 3.0])
    for assign in (v.assign, v.assign_add, eg.function(v.assign)):
        with pytest.raises(InvalidArgumentError, match=f"{BOTH}.*ordinary variable"):
            assign(x)
    with pd:
        v.assign(4.0)
        v += np.float32(1)
    assert (v.device, v.item()) == (CPU0, 5)


# Functions.


def test_a_function_is_traced_once_for_a_parallel_device(pd):
    mean = eg.function(lambda x: all_reduce(x * 2, "mean") + eg.sum(all_gather(x)))
    assert [parts(pd, mean(pd.scalars([1.0, n]))) for n in (2.0, 3.0)] == [[6, 6], [8, 8]]
    assert mean.trace_count == 1
    alone = eg.ParallelDevice(["CPU:1"])
    assert parts(alone, mean(alone.scalars([1.0]))) == [3]


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_function_may_open_the_scope_and_pack_and_unpack(pd, jit_compile):
    @eg.function(jit_compile=jit_compile)
    def spread(x):
        eg.assert_(eg.all(x >= 0))
        with pd:
            scaled = pd.shard(x) * eg.astype(pd.replica_id() + 1, x.dtype)
        return pd.gather(scaled), pd.unpack(all_reduce(eg.sum(scaled)))[1] + 1

    whole, total = spread(eg.arange(5))
    assert (whole.tolist(), whole.device, total.item(), total.device) == ([0, 1, 2, 6, 8], CPU0, 18, CPU1)


def test_a_traced_training_step_waits_for_nothing(pd):
    with pd:
        w = eg.Variable([0.0, 0.0])

    @eg.function
    def step(x):
        eg.assert_(eg.all(x > 0))
        w.assign_sub(all_reduce(eg.grad(lambda w: eg.sum(w * x))(w), "mean"))
        return broadcast(w)

    with Gate() as gate:
        x = pd.pack([np.float32([3, 4]), gate.tensor("CPU:1")])
        results = [step(x) for _ in range(3)]
        assert not results[0].ready()
    assert parts(pd, results[-1]) == parts(pd, w) == [[-6, -9], [-6, -9]]


def test_control_flow_without_a_collective_goes_its_own_way_on_each_component(pd):
    @eg.function
    def doubled(x):
        x = eg.while_loop(lambda x: x < 10, lambda x: x * 2, x)
        return eg.cond(x > 12, lambda: -x, lambda: x)

    assert parts(pd, doubled(pd.scalars([1, 3]))) == [-16, 12]


@pytest.mark.parametrize("wrap", [eg.function, lambda f: f])
def test_control_flow_around_a_collective_needs_one_predicate(pd, wrap):
    grown = wrap(lambda x: eg.while_loop(lambda x: all_reduce(x, "max") < 10, lambda x: x + all_reduce(x), x) + 1)
    assert parts(pd, grown(pd.scalars([1, 2]))) == [14, 15]
    summed = wrap(lambda x: eg.cond(x > 1, lambda: all_reduce(x), lambda: x))
    assert parts(pd, summed(pd.scalars([2, 3]))) == [5, 5]
    with pytest.raises(InvalidArgumentError, match=rf"False on component 0 \({CPU0}\); True on component 1"):
        summed(pd.scalars([1, 2]))


def test_a_branch_may_use_the_parallel_device_of_its_call_or_its_own(pd):
    counted = eg.function(lambda go: eg.cond(go, lambda: all_reduce(eg.ones(())), lambda: eg.zeros(())) + 1)
    go = eg.asarray(True)
    with pd:
        assert parts(pd, counted(go)) == [3, 3]
    ranks = eg.function(lambda go: eg.cond(go, pd.replica_id, lambda: -pd.replica_id()) + 1)
    assert parts(pd, ranks(go)) == [1, 2]
    summed = eg.function(
        lambda go: eg.while_loop(lambda x: all_reduce(x + 0 * pd.replica_id()) < 4, lambda x: x + 1, 0)
    )
    assert parts(pd, summed(go)) == [2, 2]


# Gradients.


def test_gradients_are_per_component_and_never_summed_unasked(pd):
    w, x = eg.asarray([1.0, 2.0]), pd.pack([np.ones((1, 2), "float32"), np.ones((3, 2), "float32")])
    gradient = eg.grad(lambda w: eg.sum(x @ w) + eg.sum(w * w))
    assert parts(pd, gradient(w)) == parts(pd, eg.function(gradient)(w)) == [[3, 5], [5, 7]]


def test_gradients_pass_through_shard_and_gather(pd):
    def loss(x):
        parallel = pd.shard(x) ** 2
        return eg.sum(pd.gather(parallel) * np.float32([1, 2, 3])) + eg.sum(pd.unpack(parallel)[1])

    x = eg.asarray([1.0, 2.0, 3.0])
    assert eg.grad(loss)(x).tolist() == eg.function(eg.grad(loss))(x).tolist() == [2, 8, 24]


# Failures.


@pytest.mark.parametrize("collective", [all_reduce, all_gather, broadcast, lambda x: permute(x, [(0, 1)])])
def test_a_failed_assertion_fails_every_component_and_the_next_collective_works(pd, either_mode, collective):
    @eg.function
    def checked(x, condition):
        eg.assert_(condition)
        return collective(x)

    x = pd.scalars([1.0, 2.0])
    expected = parts(pd, collective(x))
    assert parts(pd, checked(x, pd.scalars([True, True]))) == expected
    with pytest.raises(InvalidArgumentError, match="assertion failed"):
        result = checked(x, pd.scalars([True, False]))
        for error in errors_of(pd, result):
            assert "assertion failed" in str(error) and f"on {CPU1} (component 1 of {pd.name})" in str(error)
            assert error.device == CPU1
        result.wait()
    assert parts(pd, checked(x, pd.scalars([True, True]))) == expected
    assert parts(pd, all_reduce(x)) == [3, 3]


@pytest.mark.parametrize("collective", [all_reduce, eg.identity])
def test_the_scheduler_releases_a_peer_from_its_queue_of_slow_ops(pd, tmp_path, collective):
    """Component 1 fails once its peer has begun five minutes of work, and then has to wait for something else."""

    @eg.custom_op(infer=lambda rank: rank, pure=False)
    def slow(rank):
        (tmp_path / f"ran {rank} {time.monotonic_ns()}").touch()
        while rank == 1 and not any(tmp_path.glob("ran 0 *")):
            time.sleep(0.005)
        time.sleep(0.5 * (rank == 0))
        return rank

    @eg.function
    def work(rank):
        eg.assert_(slow(rank) == 0)
        for _ in range(600):
            rank = slow(rank)
        return collective(rank)

    with Gate() as gate:
        peer, failed = pd.unpack(work(pd.replica_id()))
        gate.tensor("CPU:1")
        with pytest.raises(InvalidArgumentError, match="assertion failed") as caught:
            peer.numpy(PATIENCE)
    assert caught.value.device == CPU1 and len(list(tmp_path.glob("ran 0 *"))) < 100
    with pytest.raises(InvalidArgumentError, match="assertion failed"):
        failed.numpy()
    assert parts(pd, all_reduce(pd.replica_id())) == [1, 1]


def test_a_failed_component_passes_through_collectives_and_spares_its_peers_otherwise(pd):
    x = eg.check_numerics(pd.pack([[np.nan, 1.0], [2.0, 3.0]]), message="bad data")
    for collective in (all_reduce, all_gather, reduce_scatter, broadcast):
        assert [(e.device, "bad data" in e.message) for e in errors_of(pd, collective(x))] == [(CPU0, True)] * 2
    assert pd.unpack(x + 1)[1].tolist() == [3, 4]


def test_a_failed_step_leaves_the_variables_of_all_components_as_they_were(pd):
    with pd:
        w = eg.Variable(1.0)
    step = eg.function(lambda g: w.assign_sub(all_reduce(eg.check_numerics(g, message="diverged"))))
    step(pd.scalars([1.0, 1.0]))
    step(pd.scalars([1.0, np.inf]))
    with pytest.raises(InvalidArgumentError, match="diverged"):
        eg.async_wait()
    eg.async_clear_error()
    assert parts(pd, w) == [-1, -1]


def test_threads_that_take_the_devices_in_opposite_orders_do_not_deadlock(pd):
    results = {}

    def work(device):
        x = device.scalars([1.0, 3.0])
        for _ in range(40):
            x = all_reduce(x, "mean") + 1
        results[device.name] = eg.get(device.unpack(x), timeout=PATIENCE)

    threads = [threading.Thread(target=work, args=(each,)) for each in (pd, eg.ParallelDevice([CPU1, CPU0]))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert list(results.values()) == [[42, 42]] * 2


# Bad input.


@pytest.mark.parametrize("collective", [all_reduce, all_gather, reduce_scatter, broadcast])
@pytest.mark.parametrize("other", [np.ones((2, 3), "float32"), np.ones((2, 2), "int32"), np.ones(2, "float32")])
def test_specs_that_differ_in_a_collective_are_named(pd, collective, other):
    wanted = f"(2, 2) float32 on component 0 ({CPU0}); {other.shape} {other.dtype} on component 1 ({CPU1})"
    for error in errors_of(pd, collective(pd.pack([np.ones((2, 2), "float32"), other]))):
        assert wanted in str(error) and error.op == collective.__name__


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        (["CPU:1", "CPU:0", "/cpu:1"], InvalidArgumentError, f"components 0 and 2 are both {CPU1}"),
        (["CPU:0", "CPU:7"], InvalidArgumentError, f"component 1, 'CPU:7': unknown device.*{BOTH}"),
        (["GPU:0"], InvalidArgumentError, "component 0, 'GPU:0': unknown device"),
        ([], InvalidArgumentError, "at least one"),
        (["TPU:0"], ValueError, "Failed parsing"),
        ("CPU:0", TypeError, "a list of devices"),
        (2, TypeError, "a list of devices"),
    ],
)
def test_bad_components_are_refused(ctx, names, error, message):
    with pytest.raises(error, match=message):
        eg.ParallelDevice(names)


def test_misuse_is_refused_at_the_call(pd):
    other = eg.ParallelDevice([CPU1, CPU0])
    x, y = pd.scalars([1.0, 2.0]), other.scalars([1.0, 2.0])

    def within(action):
        with pd:
            return action()

    refusals = {
        f"each of the 2 components of .*{BOTH}.*but got 3": [
            lambda: pd.scalars([1, 2, 3]),
            lambda: pd.pack(["a", "b", "c"]),
        ],
        f"two parallel devices, .*{BOTH}.* and .*{CPU1}, {CPU0}": [
            lambda: x + y,
            lambda: all_reduce([x, y]),
            lambda: pd.unpack(y),
            lambda: within(lambda: y + 1),
        ],
        f"cannot nest: .*{CPU1}, {CPU0}.*{BOTH}": [lambda: within(other.__enter__)],
        f"ordinary tensors, but got one of .*{BOTH}": [lambda: pd.pack([x, x]), lambda: pd.shard(x)],
        f"no component 2 of .*{BOTH}": [lambda: broadcast(x, 2), lambda: permute(x, [(0, 2)])],
        rf"component 1 \({CPU1}\) is a destination twice": [lambda: permute(x, [(0, 1), (1, 1)])],
        "needs a parallel tensor": [lambda: all_reduce(eg.ones(2))],
        "is itself a parallel device": [lambda: eg.ParallelDevice([pd])],
        r"Use parallel.unpack\(\)": [x.cpu],
        "op must be": [lambda: all_reduce(x, "median")],
        "use pack": [lambda: pd.scalars([[1], [2]])],
        "a scalar has none": [lambda: reduce_scatter(x).wait()],
    }
    wrong_types = {
        rf"{BOTH}.*parallel.unpack": [
            x.numpy,
            x.object_ref,
            lambda: float(x),
            lambda: eg.get([x]),
            lambda: asyncio.run(_read(x)),
        ],
        "sum of bool components": [lambda: all_reduce(x > 1)],
        "cannot be pickled": [lambda: pickle.dumps(pd)],
        "pairs of": [lambda: permute(x, [0, 1])],
        "a list with a value": [lambda: pd.pack(3)],
    }
    for error, cases in ((ValueError, refusals), (TypeError, wrong_types)):
        for message, actions in cases.items():
            for action in actions:
                with pytest.raises(error, match=message):
                    action()
    assert (eg.ones(1).device, parts(pd, all_reduce(x))) == (CPU0, [3, 3])


async def _read(x):
    return await x


# GPUs.


@pytest.mark.gpu
def test_gpus_and_cpus_work_together(gpu):
    pd = eg.ParallelDevice(["GPU:0", "CPU:0", "GPU:1"])
    data = np.arange(60_000 * 3, dtype="float32").reshape(3, -1)
    x = pd.pack(data)
    assert [part.backing_device for part in pd.unpack(x + 1)] == list(pd.components)
    assert parts(pd, all_reduce({"x": x, "rank": pd.replica_id()})["x"]) == [data.sum(0).tolist()] * 3
    assert parts(pd, all_gather(reduce_scatter(x[:, None][:7]))[:, 0]) == [data.sum(0)[:7].tolist()] * 3
    assert parts(pd, all_gather(pd.pack([["a"], ["b", "c"], ["d"]]))) == [["a", "b", "c", "d"]] * 3
    cpu_only = eg.custom_op(lambda x: np.asarray(x)[::-1])
    assert parts(pd, all_reduce(cpu_only(x[:2]) + 1)) == [(data.sum(0)[1::-1] + 3).tolist()] * 3
    gpu.soft_device_placement = False
    with pytest.raises(InvalidArgumentError, match=r"cannot be placed on .*GPU:0.*no kernel"):
        cpu_only(x)
