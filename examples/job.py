"""Ridge regression with the data spread over a cluster's nodes, and a Ray task for each penalty.

Usage: python examples/job.py
       ray job submit --working-dir examples -- python job.py
"""

import numpy as np
import ray

import eagre as eg

ROWS, FEATURES = 2000, 32  # on each device
PENALTIES = (0.1, 10.0, 1000.0)


def make_shard(seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(ROWS, FEATURES))
    return x, x @ np.linspace(-1, 1, FEATURES) + rng.normal(size=ROWS)


@ray.remote
def fit(gram: eg.Tensor, moments: eg.Tensor, penalty: float) -> eg.Tensor:
    """Its ops run on the job's devices, wherever Ray puts the task."""
    return eg.linalg.solve(gram + penalty * np.eye(FEATURES), moments)


def main() -> None:
    devices = eg.init().list_logical_devices("CPU")  # joins the job's cluster, or starts a private Ray
    shards = [make_shard(seed) for seed in range(len(devices))]
    grams, moments = [], []
    for device, shard in zip(devices, shards, strict=True):
        with eg.device(device):
            x, y = map(eg.asarray, shard)
            grams.append(x.T @ x)
            moments.append(x.T @ y)
        print(f"{ROWS} rows on {x.device}")

    gram, moment = eg.add_n(grams), eg.add_n(moments)
    fits = [fit.remote(gram, moment, penalty) for penalty in PENALTIES]  # nothing has waited so far

    x, y = map(np.concatenate, zip(*shards, strict=True))
    for penalty, weights in zip(PENALTIES, ray.get(fits), strict=True):
        expected = np.linalg.solve(x.T @ x + penalty * np.eye(FEATURES), x.T @ y)
        np.testing.assert_allclose(weights.numpy(), expected, atol=1e-9)
        print(f"penalty {penalty:g}: the weights have norm {float(eg.linalg.vector_norm(weights)):.3f}")
    eg.async_wait()  # a failure that nobody has read fails the job
    print("The weights match NumPy's.")


if __name__ == "__main__":
    main()
