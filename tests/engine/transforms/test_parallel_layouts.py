"""The collectives' rounds and kernels, run in this process for many numbers of components."""

import math

import ml_dtypes
import numpy as np
import pytest

from eagre.devices.kernels.collectives import KERNELS
from eagre.devices.protocol.components import Component
from eagre.devices.protocol.specs import Spec, merged, spec_of
from eagre.engine.transforms.parallel import layouts

SIZES = [2, 3, 4, 5, 6, 7, 8, 13]


class Spread:
    def __init__(self, arrays, spec=None):
        self.arrays, self.spec = arrays, spec or merged([spec_of(array) for array in arrays])


class LocalTransport:
    """Checks each result against its declared spec, and counts rounds and what each component sends."""

    def __init__(self, size):
        self.size, self.rounds, self.sent = size, 0, np.zeros(size, int)
        self._names = tuple(f"CPU:{rank}" for rank in range(size))

    def spec(self, x):
        return x.spec

    def run(self, kernel, *operands, specs, **attrs):
        kernel, results = KERNELS[f"collective {kernel}"], []
        for rank in range(self.size):
            own = {"component": Component("pd", rank, self._names)} if kernel.per_component else {}
            inputs = [x.arrays[rank] if isinstance(x, Spread) else x for x in operands]
            result = kernel.run(np, *inputs, specs=specs, **attrs, **own)
            results.append(result if isinstance(result, list) else [result])
            assert all(spec.admits(spec_of(array)) for spec, array in zip(specs, results[-1], strict=True))
        return [Spread(arrays, spec) for arrays, spec in zip(zip(*results, strict=True), specs, strict=True)]

    def shift(self, x, distance, nbytes):
        self.rounds += 1
        self.sent += [array.nbytes for array in x.arrays]
        arrived = [x.arrays[(rank - distance) % self.size].copy() for rank in range(self.size)]
        for array in arrived:
            array.flags.writeable = False
        return Spread(arrived, x.spec)


def drawn(size, shape, dtype="float32", *, known=True):
    stacked = np.random.default_rng(size).uniform(-9, 9, (size, *shape)).astype(dtype)
    x = Spread([stacked[rank, ...] for rank in range(size)])
    return stacked, x if known else Spread(x.arrays, x.spec._replace(shape=None))


def log2(size):
    return math.ceil(math.log2(size))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("known", [True, False])
def test_all_reduce_gives_every_component_the_same_bits(size, known):
    kinds = [((), "float64"), ((3,), "int8"), ((0, 2), "float32"), ((5, 7), "float32"), ((20_011,), "float64")]
    for op in ("sum", "max", "min", "prod"):
        for chosen in (kinds[:4], kinds):
            stacks, tensors = zip(*(drawn(size, *kind, known=known) for kind in chosen), strict=True)
            with np.errstate(over="ignore"):
                for stacked, result in zip(stacks, layouts.all_reduce(LocalTransport(size), tensors, op), strict=True):
                    expected = getattr(np, op)(stacked, axis=0).astype(stacked.dtype)
                    np.testing.assert_allclose(result.arrays[0], expected, rtol=1e-4, atol=1e-4, strict=True)
                    assert len({array.tobytes() for array in result.arrays}) == 1


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16, "complex128", "uint64"])
def test_all_reduce_keeps_the_dtype_of_a_tensor_in_any_layout(dtype):
    base = np.arange(6).reshape(2, 3).astype(dtype)
    (result,) = layouts.all_reduce(LocalTransport(3), [Spread([base, np.asfortranarray(base), base[:, ::-1]])], "sum")
    np.testing.assert_array_equal(result.arrays[1], base + base + base[:, ::-1], strict=True)


@pytest.mark.parametrize("half", ["float16", ml_dtypes.bfloat16])
@pytest.mark.parametrize("size", [2, 3, 13])
@pytest.mark.parametrize("length", [50, 20_011])
def test_half_precision_is_rounded_once(half, size, length):
    stacked = np.random.default_rng(0).integers(30_000, 60_000, (size, length)).astype(half)
    for op, parts in (("mean", stacked), ("sum", (stacked / 64).astype(half))):
        expected = getattr(parts.astype("float32"), op)(0).astype(half)
        for x in (Spread(list(parts)), Spread(list(parts), Spec(None, None))):
            (result,) = layouts.all_reduce(LocalTransport(size), [x], op)
            np.testing.assert_array_equal(result.arrays[-1], expected, strict=True)
    scattered = layouts.reduce_scatter(LocalTransport(size), x)
    np.testing.assert_array_equal(np.concatenate(scattered.arrays), expected, strict=True)


@pytest.mark.parametrize("size", [*SIZES, 16, 33])
def test_a_large_all_reduce_sends_about_twice_the_data_in_few_rounds(size):
    transport, data = LocalTransport(size), np.ones(100_003, np.float32)
    layouts.all_reduce(transport, [Spread([data] * size)], "sum")
    assert transport.sent.max() <= 2 * data.nbytes
    assert transport.rounds <= 2 * log2(size)


@pytest.mark.parametrize("size", [*SIZES, 33])
def test_small_tensors_share_one_exchange(size):
    transport = LocalTransport(size)
    layouts.all_reduce(transport, [drawn(size, (3,), dtype)[1] for dtype in ("int8", "float64", "float32") * 7], "sum")
    assert transport.rounds == log2(size)


@pytest.mark.parametrize("size", [1, *SIZES])
@pytest.mark.parametrize("ragged", [False, True])
def test_all_gather_joins_in_order_and_sends_each_block_once(size, ragged):
    parts = [np.full(((rank * 5) % 4 if ragged else 2, 3), rank) for rank in range(size)]
    transport = LocalTransport(size)
    for array in layouts.all_gather(transport, Spread(parts)).arrays:
        np.testing.assert_array_equal(array, np.concatenate(parts), strict=True)
    if not ragged:
        assert (transport.rounds, set(transport.sent)) == (log2(size), {(size - 1) * parts[0].nbytes})


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("rows", [0, 1, 16, 37])
@pytest.mark.parametrize("known", [True, False])
def test_reduce_scatter_splits_the_sum_as_numpy_would(size, rows, known):
    stacked, x = drawn(size, (rows, 2), "int64", known=known)
    result = layouts.reduce_scatter(LocalTransport(size), x)
    for array, expected in zip(result.arrays, np.array_split(stacked.sum(0), size), strict=True):
        np.testing.assert_array_equal(array, expected, strict=True)


def test_a_disagreement_among_many_components_is_told_briefly():
    parts = [np.ones(2, "float32")] * 40
    parts[17] = np.ones(2, "int32")
    with pytest.raises(ValueError, match=r"and 35 more; \(2,\) int32 on component 17 \(CPU:17\)$"):
        layouts.all_reduce(LocalTransport(40), [Spread(parts)], "sum")
