"""Data for the tests. Shapes repeat, because each new one is compiled."""

import numpy as np


def bishop_example(seed=0, n=100):
    return np.random.default_rng(seed).normal(size=(n, 10)) * [5, 4, 3, 2, 1, 1, 1, 1, 1, 1]


def low_rank(n, d, rank, noise=0.5, seed=0):
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=(n, rank)) @ rng.normal(size=(rank, d))
    return signal + noise * rng.normal(size=(n, d)) + rng.normal(size=d)


def line(noise=0.01):
    """Twenty rows t·(1, 2, 3, 4)."""
    rows = np.arange(1.0, 21)[:, None] * [1, 2, 3, 4]
    return rows + noise * np.random.default_rng(0).normal(size=rows.shape)


def mask(x, hidden=0.2, seed=0):
    return np.random.default_rng(seed).random(x.shape) >= hidden


def rmse(guess, x, observed, unit=1.0):
    return np.sqrt(np.mean(((np.asarray(guess) - x) / unit)[~observed] ** 2))
