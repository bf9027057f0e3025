"""Prices an Asian, a barrier and a lookback option on paths of Heston's stochastic volatility model."""

import numpy as np

SPOT, STRIKE, BARRIER, RATE, MATURITY = 100.0, 100.0, 125.0, 0.03, 1.0
REVERSION, LONG_RUN_VARIANCE, VOL_OF_VOL, CORRELATION = 1.5, 0.04, 0.5, -0.7


def main(n: int = 125_000, steps: int = 50) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(2024)
    dt = MATURITY / steps
    price, variance = np.full(n, SPOT), np.full(n, LONG_RUN_VARIANCE)
    total, lowest, alive = np.zeros(n), price.copy(), np.ones(n, dtype=bool)
    for _ in range(steps):
        z1 = rng.standard_normal(n)
        z2 = CORRELATION * z1 + np.sqrt(1 - CORRELATION**2) * rng.standard_normal(n)
        positive = np.maximum(variance, 0)  # Euler's steps can take the variance below zero
        price *= np.exp((RATE - 0.5 * positive) * dt + np.sqrt(positive * dt) * z1)
        variance += REVERSION * (LONG_RUN_VARIANCE - positive) * dt + VOL_OF_VOL * np.sqrt(positive * dt) * z2
        total += price
        lowest = np.minimum(lowest, price)
        alive &= price < BARRIER

    asian = np.maximum(total / steps - STRIKE, 0)
    up_and_out = np.where(alive, np.maximum(price - STRIKE, 0), 0.0)
    lookback = price - lowest
    payoffs = np.exp(-RATE * MATURITY) * np.stack([asian, up_and_out, lookback])
    return payoffs.mean(axis=1), payoffs.std(axis=1, ddof=1) / np.sqrt(n)
