"""Measures eagre on a real GPU, beside CuPy called directly in this process."""

import sys
from typing import Any

import numpy as np
from large import gelu
from timing import Result, medians

import eagre as eg


def main() -> None:
    if not eg.init().list_logical_devices("GPU"):
        sys.exit("this benchmark needs a GPU and CuPy")
    import cupy

    def finished(array: Any) -> Any:
        cupy.cuda.runtime.deviceSynchronize()
        return array

    host = np.random.default_rng(0).random((8192, 8192), np.float32)
    x, direct = eg.asarray(host, device="GPU:0"), cupy.asarray(host)
    np.testing.assert_allclose((x @ x)[:4].numpy(), (direct @ direct)[:4].get(), rtol=1e-4)
    ours, theirs = medians(lambda: (x @ x).wait(), lambda: finished(direct @ direct), rounds=21)
    print(Result("matmul, 8192 x 8192 float32", ours, "CuPy", theirs, 1.03))

    count = 20_000

    def summed(one: Any) -> Any:
        total = one
        for _ in range(count):
            total = total + one
        return total

    def chain(one: Any) -> None:
        assert summed(one)[0].item() == count + 1

    ones = eg.ones(16, device="GPU:0"), cupy.ones(16, "float32")
    ours, theirs = medians(*(lambda one=one: chain(one) for one in ones), rounds=11, per=count)
    print(Result("20,000 chained adds of 16 floats, per op", ours, "CuPy", theirs, 1.15))
    traced = eg.function(summed, jit_compile=True)
    assert traced(ones[0])[0].item() == count + 1
    (ours,) = medians(lambda: traced(ones[0]).wait(), rounds=11, per=count)
    print(Result("the same, traced", ours, "CuPy", theirs, 0.3))

    x, direct = eg.linspace(-5, 5, 1 << 28, device="GPU:0"), cupy.zeros(1 << 28, "float32")
    compiled = eg.function(lambda x: gelu(eg, x, None), jit_compile=True)
    np.testing.assert_allclose(compiled(x)[::4096].numpy(), gelu(np, x[::4096].numpy(), None), atol=1e-5)
    # Ten calls for each wait, so that the round trip does not count as bandwidth.
    ours, theirs = medians(
        lambda: [compiled(x) for _ in range(10)][-1].wait(),
        lambda: finished([direct.copy() for _ in range(10)]),
        rounds=11,
        per=10,
    )
    print(Result("gelu on 1 GB, compiled", ours, "a copy on the card", theirs, 1.25))


if __name__ == "__main__":
    main()
