"""A star cluster under softened gravity: all pairs by broadcasting, and leapfrog steps."""

import numpy as np

SOFTENING, DT = 0.05, 0.01


def separations(position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The vector from each body to each other, and its softened length."""
    offset = position[np.newaxis, :, :] - position[:, np.newaxis, :]
    return offset, np.sqrt(np.sum(offset**2, axis=-1) + SOFTENING**2)


def acceleration(position: np.ndarray, mass: np.ndarray) -> np.ndarray:
    offset, distance = separations(position)
    return np.sum(offset * (mass / distance**3)[:, :, np.newaxis], axis=1)


def energy(position: np.ndarray, velocity: np.ndarray, mass: np.ndarray) -> np.ndarray:
    potential = -np.outer(mass, mass) / separations(position)[1]
    np.fill_diagonal(potential, 0)
    return 0.5 * np.sum(mass * np.sum(velocity**2, axis=1)) + 0.5 * potential.sum()


def main(n: int = 600, steps: int = 10) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(1)
    mass = rng.uniform(0.5, 1.5, n) / n
    position, velocity = rng.normal(size=(n, 3)), rng.normal(scale=0.3, size=(n, 3))
    velocity -= np.average(velocity, axis=0, weights=mass)
    initial = energy(position, velocity, mass)
    pull = acceleration(position, mass)
    for _ in range(steps):
        velocity += 0.5 * DT * pull
        position += DT * velocity
        pull = acceleration(position, mass)
        velocity += 0.5 * DT * pull
    return position, velocity, energy(position, velocity, mass) / initial - 1
