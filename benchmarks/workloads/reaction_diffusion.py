"""Gray and Scott's reaction and diffusion of two chemicals, on a periodic grid."""

import numpy as np

DIFFUSION_U, DIFFUSION_V, FEED, KILL, DT = 0.16, 0.08, 0.035, 0.06, 1.0


def laplacian(a: np.ndarray) -> np.ndarray:
    return np.roll(a, 1, axis=0) + np.roll(a, -1, axis=0) + np.roll(a, 1, axis=1) + np.roll(a, -1, axis=1) - 4 * a


def seeded(n: int) -> tuple[np.ndarray, np.ndarray]:
    """A square of the second chemical in a bath of the first, with noise to break the symmetry."""
    rng = np.random.default_rng(7)
    u, v = np.ones((n, n)), np.zeros((n, n))
    middle = slice(2 * n // 5, 3 * n // 5)
    u[middle, middle], v[middle, middle] = 0.5, 0.25
    return u - 0.02 * rng.random((n, n)), v + 0.02 * rng.random((n, n))


def main(n: int = 384, steps: int = 100) -> tuple[np.ndarray, ...]:
    u, v = seeded(n)
    snapshots = []
    for step in range(steps):
        reaction = u * v**2
        u += DT * (DIFFUSION_U * laplacian(u) - reaction + FEED * (1 - u))
        v += DT * (DIFFUSION_V * laplacian(v) + reaction - (FEED + KILL) * v)
        if step % 50 == 0:
            snapshots.append(v.copy())
    return u, v, np.array(snapshots)
