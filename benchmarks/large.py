"""Single large Gaussians, and with --huge a batch of over 2³¹ entries, which needs 18 GB."""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import gaussjax as gj
from benchmarks import timing
from benchmarks.cases import make_input


def seconds(function: Callable[..., Any], *arguments: Any) -> float:
    compiled, arguments = jax.jit(function), jax.device_put(arguments)
    compiled(*arguments)
    return timing.median_seconds(lambda: compiled(*arguments))


def rank_one_update(mean: Any, cov: Any, row: Any) -> Any:
    cross = cov @ row
    gain = cross / (row @ cross + 1)
    return mean - gain * (row @ mean), cov - jnp.outer(gain, cross)


def time_update(d: int) -> None:
    mean, cov, row = (make_input(name, 1, d, "float32")[0] for name in ("mean", "cov", "mean2"))
    model = gj.LinearGaussian(row[None], gj.Gaussian([0], [[1]]))
    by_hand = seconds(rank_one_update, mean, cov, row)
    for prior in gj.Gaussian(mean, cov), gj.CholeskyGaussian(mean, np.linalg.cholesky(cov)):
        ours = seconds(gj.update, prior, model, np.zeros(1, "float32"))
        label = f"update of a {type(prior).__name__} by one output, d = {d}"
        print(f"{label}: {ours * 1e3:.2f} ms, a bare rank-one update {by_hand * 1e3:.2f} ms")


def time_singular_draw(d: int) -> None:
    root = np.random.default_rng(0).standard_normal((d, d - 1), "float32")
    g = gj.Gaussian(np.zeros(d), root @ root.T / d)
    ours, eigh = seconds(gj.sample, jax.random.key(0), g), seconds(jnp.linalg.eigh, g.cov)
    print(f"sample at d = {d}, rank {d - 1}: {ours * 1e3:.0f} ms, eigh {eigh * 1e3:.0f} ms")


def check_huge_batch() -> None:
    batch, cov = 2**25 + 77, make_input("cov", 1, 8, "float32")[0]
    scale = 1 + (np.arange(batch) % 1021).astype("float32")
    a = jax.jit(lambda scale: scale[:, None, None] * cov)(scale).block_until_ready()
    inverses: list[jax.Array] = []
    spent = timing.seconds(lambda: inverses.append(gj.linalg.inverse(a)))
    for rows in np.s_[::1009], np.s_[-1000:]:
        unscaled = np.asarray(inverses[0])[rows] * scale[rows, None, None]
        np.testing.assert_allclose(unscaled - np.linalg.inv(cov), 0, atol=1e-4)
    print(f"inverse of {a.size:,} entries: right to the last row, in {spent:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.large", description=__doc__)
    parser.add_argument("--huge", action="store_true")
    is_huge = parser.parse_args().huge
    print(f"{timing.device_name()}, JAX {jax.__version__}")
    for size in 500, 1000, 2000:
        time_update(size)
    time_singular_draw(1000)
    if is_huge:
        check_huge_batch()
