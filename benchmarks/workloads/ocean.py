"""A wind-driven gyre: the nonlinear shallow-water equations on a beta plane, on a C grid in a closed basin."""

import numpy as np

GRAVITY, DEPTH, DENSITY, WIDTH = 0.03, 500.0, 1025.0, 2e6  # reduced gravity; SI units
F0, BETA, WIND, DRAG, VISCOSITY = 7e-5, 2e-11, 0.1, 1e-7, 400.0


def laplacian(a: np.ndarray, dx: float) -> np.ndarray:
    return (a[1:-1, 2:] + a[1:-1, :-2] + a[2:, 1:-1] + a[:-2, 1:-1] - 4 * a[1:-1, 1:-1]) / dx**2


def tendencies(
    h: np.ndarray, u: np.ndarray, v: np.ndarray, f: np.ndarray, stress: np.ndarray, dx: float
) -> list[np.ndarray]:
    """Sadourny's enstrophy-conserving scheme. u lies on a cell's east face and v on its north face."""
    flux_u, flux_v, q, bernoulli = (np.zeros_like(h) for _ in range(4))
    flux_u[:, :-1] = 0.5 * (h[:, :-1] + h[:, 1:]) * u[:, :-1]
    flux_v[:-1] = 0.5 * (h[:-1] + h[1:]) * v[:-1]
    vorticity = (v[:-1, 1:] - v[:-1, :-1]) / dx - (u[1:, :-1] - u[:-1, :-1]) / dx
    q[:-1, :-1] = (f[:-1] + vorticity) / (0.25 * (h[:-1, :-1] + h[:-1, 1:] + h[1:, :-1] + h[1:, 1:]))
    kinetic = 0.25 * (u[1:, 1:] ** 2 + u[1:, :-1] ** 2 + v[1:, 1:] ** 2 + v[:-1, 1:] ** 2)
    bernoulli[1:, 1:] = GRAVITY * h[1:, 1:] + kinetic

    dh = -(flux_u[1:-1, 1:-1] - flux_u[1:-1, :-2] + flux_v[1:-1, 1:-1] - flux_v[:-2, 1:-1]) / dx
    mean_v = 0.25 * (flux_v[1:-1, 1:-1] + flux_v[1:-1, 2:] + flux_v[:-2, 1:-1] + flux_v[:-2, 2:])
    mean_u = 0.25 * (flux_u[1:-1, 1:-1] + flux_u[2:, 1:-1] + flux_u[1:-1, :-2] + flux_u[2:, :-2])
    du = 0.5 * (q[1:-1, 1:-1] + q[:-2, 1:-1]) * mean_v - (bernoulli[1:-1, 2:] - bernoulli[1:-1, 1:-1]) / dx
    dv = -0.5 * (q[1:-1, 1:-1] + q[1:-1, :-2]) * mean_u - (bernoulli[2:, 1:-1] - bernoulli[1:-1, 1:-1]) / dx
    du += stress[1:-1] / (DENSITY * h[1:-1, 1:-1]) - DRAG * u[1:-1, 1:-1] + VISCOSITY * laplacian(u, dx)
    dv += VISCOSITY * laplacian(v, dx) - DRAG * v[1:-1, 1:-1]
    return [dh, du, dv]


def main(n: int = 400, steps: int = 20) -> tuple[np.ndarray, ...]:
    dx = WIDTH / n
    dt = 0.1 * dx / np.sqrt(GRAVITY * DEPTH)
    x, y = np.linspace(0, WIDTH, n), np.linspace(0, WIDTH, n)[:, np.newaxis]
    f, stress = F0 + BETA * y, -WIND * np.cos(2 * np.pi * y / WIDTH)
    h = DEPTH + 50 * np.exp(-((x - WIDTH / 2) ** 2 + (y - WIDTH / 2) ** 2) / (WIDTH / 10) ** 2)
    u, v = np.zeros((n, n)), np.zeros((n, n))
    before = None
    for _ in range(steps):
        now = tendencies(h, u, v, f, stress, dx)
        for field, new, old in zip((h, u, v), now, before or now, strict=True):
            field[1:-1, 1:-1] += dt * (1.6 * new - 0.6 * old)  # Adams-Bashforth, slightly off centre for stability
        before = now
        u[:, -2] = v[-2, :] = 0
        h[0], h[-1] = h[1], h[-2]
        h[:, 0], h[:, -1] = h[:, 1], h[:, -2]
    return h, u, v
