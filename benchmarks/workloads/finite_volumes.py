"""A blast wave: the Euler equations in two dimensions, with a minmod limiter and the HLL flux."""

import numpy as np

GAMMA, COURANT = 1.4, 0.4


def primitives(state: np.ndarray) -> np.ndarray:
    rho, u, v = state[0], state[1] / state[0], state[2] / state[0]
    return np.array([rho, u, v, (GAMMA - 1) * (state[3] - 0.5 * rho * (u**2 + v**2))])


def minmod(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(a * b > 0, np.sign(a) * np.minimum(np.abs(a), np.abs(b)), 0.0)


def state_and_flux(w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rho, u, v, p = w
    energy = p / (GAMMA - 1) + 0.5 * rho * (u**2 + v**2)
    state = np.stack([rho, rho * u, rho * v, energy])
    return state, np.stack([rho * u, rho * u**2 + p, rho * u * v, u * (energy + p)])


def hll(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    (state_l, flux_l), (state_r, flux_r) = state_and_flux(left), state_and_flux(right)
    sound_l, sound_r = np.sqrt(GAMMA * left[3] / left[0]), np.sqrt(GAMMA * right[3] / right[0])
    slow = np.minimum(left[1] - sound_l, right[1] - sound_r)
    fast = np.maximum(left[1] + sound_l, right[1] + sound_r)
    between = (fast * flux_l - slow * flux_r + slow * fast * (state_r - state_l)) / (fast - slow)
    return np.where(slow >= 0, flux_l, np.where(fast <= 0, flux_r, between))


def net_flux(w: np.ndarray) -> np.ndarray:
    """What leaves each cell along the last axis. The boundaries let waves out."""
    w = np.pad(w, ((0, 0), (0, 0), (2, 2)), mode="edge")
    jumps = np.diff(w, axis=-1)
    slope = minmod(jumps[..., :-1], jumps[..., 1:])
    flux = hll(w[..., 1:-2] + 0.5 * slope[..., :-1], w[..., 2:-1] - 0.5 * slope[..., 1:])
    return flux[..., 1:] - flux[..., :-1]


def main(n: int = 160, steps: int = 12) -> tuple[np.ndarray, ...]:
    dx = 1 / n
    x, y = np.meshgrid((np.arange(n) + 0.5) * dx, (np.arange(n) + 0.5) * dx)
    state = np.zeros((4, n, n))
    state[0] = 1.0
    state[3] = np.where((x - 0.4) ** 2 + (y - 0.5) ** 2 < 0.2**2, 10.0, 0.1) / (GAMMA - 1)
    swap = [0, 2, 1, 3]  # along y, the two velocities change places
    for _ in range(steps):
        w = primitives(state)
        dt = COURANT * dx / np.max(np.sqrt(GAMMA * w[3] / w[0]) + np.sqrt(w[1] ** 2 + w[2] ** 2))
        state -= dt / dx * (net_flux(w) + net_flux(w[swap].transpose(0, 2, 1))[swap].transpose(0, 2, 1))
    return (primitives(state),)
