"""Every collective, and its gradient, against NumPy on 1, 2, 3 and 5 devices."""

import math

import numpy as np
import pytest
from helpers import PATIENCE, Gate

import eagre as eg
from eagre.collective import all_gather, all_reduce, broadcast, permute, reduce_scatter

pytestmark = pytest.mark.eagre(cpu_devices=5)

REDUCTIONS = ("sum", "mean", "max", "min", "prod")


@pytest.fixture(params=[5, 3, 2, 1])
def pd(request, eagre_context):
    return eg.ParallelDevice([f"CPU:{number}" for number in range(request.param)])


def cases(size):
    """Each collective, and the same from a list of all components' arrays to such a list."""
    pairs = [(source, (source + 2) % size) for source in range(max(1, size - 1))]
    sources = {destination: source for source, destination in pairs}
    return {
        **{
            op: (lambda x, op=op: all_reduce(x, op), lambda xs, op=op: [getattr(np, op)(xs, 0)] * size)
            for op in REDUCTIONS
        },
        "all_gather": (all_gather, lambda xs: [np.concatenate(xs)] * size),
        "reduce_scatter": (reduce_scatter, lambda xs: np.array_split(np.sum(xs, 0), size)),
        "broadcast": (lambda x: broadcast(x, size - 1), lambda xs: [xs[-1]] * size),
        "permute": (
            lambda x: permute(x, pairs),
            lambda xs: [xs[sources[rank]] if rank in sources else 0 * xs[rank] for rank in range(size)],
        ),
    }


def assert_collectives_agree_with_numpy(pd, arrays, names=None):
    x = pd.pack(arrays)
    chosen = {name: case for name, case in cases(len(pd)).items() if names is None or name in names}
    results = eg.get({name: pd.unpack(ours(x)) for name, (ours, _) in chosen.items()})
    for name, (_, numpy) in chosen.items():
        for actual, expected in zip(results[name], numpy(arrays), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-12, strict=True, err_msg=name)
        if name in REDUCTIONS:
            assert len({array.tobytes() for array in results[name]}) == 1


def drawn(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) for shape in shapes]


@pytest.mark.parametrize("shape", [(0, 3), (7, 2), (30_001,)], ids=["empty", "uneven", "large"])
def test_collectives_agree_with_numpy(pd, shape):
    assert_collectives_agree_with_numpy(pd, drawn(*[shape] * len(pd)))


def test_all_gather_and_permute_take_components_of_different_lengths(pd):
    assert_collectives_agree_with_numpy(
        pd, drawn(*((rank % 3, 2) for rank in range(len(pd)))), ["all_gather", "permute"]
    )


def test_sizes_that_only_the_devices_know_are_enough(pd):
    x = pd.pack([np.arange(9) + rank for rank in range(len(pd))])
    kept = x[x - x[0] < 7]
    total = np.arange(7) * len(pd) + sum(range(len(pd)))
    results = [all_reduce(kept), all_gather(reduce_scatter(kept)), broadcast(kept)]
    for actual, expected in zip(eg.get([pd.unpack(t) for t in results]), [total, total, np.arange(7)], strict=True):
        np.testing.assert_array_equal(actual, [expected] * len(pd))


def test_a_container_takes_one_exchange_of_n_log_n_messages_and_a_group_of_one_none(pd, eagre_context):
    size, rank = len(pd), pd.replica_id().wait()
    tree = {"rank": rank, "pair": (eg.astype(rank, "float64"), [eg.full((3,), 0.5) + rank * 0]), "none": None}
    eg.async_wait()

    def copies():
        return sum(eagre_context.get_transfer_info(name)["device_to_device"]["count"] for name in pd.components)

    before = copies()
    result = eg.get(eg.tree_map(lambda t: pd.unpack(t)[-1], all_reduce(tree)))
    assert copies() - before == 2 * size * math.ceil(math.log2(size))  # each counts at both ends
    assert (result["rank"], result["pair"][0], result["none"]) == (sum(range(size)), sum(range(size)), None)
    assert (result["rank"].dtype, result["pair"][1][0].tolist()) == ("int32", [size / 2] * 3)
    assert pd.unpack(all_reduce(rank, "mean"))[0].item() == (size - 1) / 2
    assert pd.unpack(all_gather(rank))[0].tolist() == list(range(size))


def assert_gradient_agrees_with_differences(pd, name, arrays, wrap=lambda f: f):
    """The gradient is that of the sum of the components' losses."""
    ours, numpy = cases(len(pd))[name]
    weights = drawn(*(array.shape for array in numpy(arrays)))
    packed = pd.pack(weights)
    found = eg.get(pd.unpack(wrap(eg.grad(lambda x: eg.sum(ours(x) * packed)))(pd.pack(arrays))))

    def total_loss(rank, index, change):
        moved = [array.copy() for array in arrays]
        moved[rank][index] += change
        return sum((y * w).sum() for y, w in zip(numpy(moved), weights, strict=True))

    for rank, (array, gradient) in enumerate(zip(arrays, found, strict=True)):
        slopes = [(total_loss(rank, i, 1e-6) - total_loss(rank, i, -1e-6)) / 2e-6 for i in np.ndindex(array.shape)]
        np.testing.assert_allclose(gradient, np.reshape(slopes, array.shape), atol=1e-7, strict=True, err_msg=name)


@pytest.mark.parametrize("pd", [3, 1], indirect=True)
@pytest.mark.parametrize("wrap", [lambda f: f, eg.function], ids=["eager", "traced"])
def test_gradients_agree_with_finite_differences(pd, wrap):
    arrays = drawn(*[(4, 2)] * len(pd))
    arrays[0][0, 0] = 0  # at which a product's gradient must not divide
    for name in cases(len(pd)):
        assert_gradient_agrees_with_differences(pd, name, arrays, wrap)
    for name in ("all_gather", "permute"):
        assert_gradient_agrees_with_differences(pd, name, drawn(*((rank + 2, 2) for rank in range(len(pd)))), wrap)


@pytest.mark.parametrize("pd", [3], indirect=True)
def test_a_component_killed_during_a_collective_is_rebuilt(pd):
    with pd:
        drawn = eg.random.uniform((50_000,))
    before = np.sum(eg.get(pd.unpack(drawn)), axis=0)
    with Gate() as gate:
        late = pd.pack([np.float32([0, 0]), np.float32([0, 0]), gate.tensor("CPU:2")])
        total = eg.function(lambda x: all_reduce(all_reduce(x) + eg.sum(late)))(drawn)
        assert not total.ready()
        eg.testing.kill_device("CPU:1")
    for array in eg.get(pd.unpack(total), timeout=PATIENCE):
        np.testing.assert_allclose(array, 3 * before + 3, rtol=1e-6)
    assert pd.unpack(all_gather(pd.replica_id()))[1].tolist() == [0, 1, 2]
