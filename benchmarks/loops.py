"""Where the cost is per call: Kalman filters inside `scan`, and plain calls on one Gaussian."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import gaussjax as gj
from benchmarks import by_hand, timing
from benchmarks.cases import make_input
from benchmarks.peers import StockJax


def our_filter(
    mean: Any, cov: Any, dynamics: Any, drift: Any, emit: Any, noise: Any, ys: Any
) -> Any:
    transition = gj.LinearGaussian(dynamics, gj.Gaussian(jnp.zeros(4), drift))
    emission = gj.LinearGaussian(emit, gj.Gaussian(jnp.zeros(2), noise))

    def step(state: Any, y: Any) -> Any:
        return gj.update(gj.predict(state, transition), emission, y)

    return jax.lax.scan(step, gj.Gaussian(mean, cov), ys)[1].sum()


def stock_filter(
    mean: Any, cov: Any, dynamics: Any, drift: Any, emit: Any, noise: Any, ys: Any
) -> Any:
    def step(state: Any, y: Any) -> Any:
        predicted = by_hand.predict(*state, dynamics, 0, drift)
        mean, cov, evidence = by_hand.update(StockJax(), *predicted, emit, 0, noise, y)
        return (mean, cov), evidence

    with jax.default_matmul_precision("highest"):
        return jax.lax.scan(step, (mean, cov), ys)[1].sum()


def time_filters(count: int, steps: int) -> None:
    """Four states and two outputs; every filter has its own model."""
    names = ["mean", "cov", "lower", "cov2", "matrix", "noise"]
    arrays = [make_input(name, count, 4, "float32") for name in names]
    arrays[2] *= 0.5  # stable dynamics
    ys = np.random.default_rng(0).standard_normal((count, steps, 2), "float32")
    arguments = jax.device_put([x[0] if count == 1 else x for x in (*arrays, ys)])
    ours, stock = (jax.jit(f if count == 1 else jax.vmap(f)) for f in (our_filter, stock_filter))
    np.testing.assert_allclose(ours(*arguments), stock(*arguments), rtol=1e-3)
    mine, theirs = (timing.median_seconds(lambda f=f: f(*arguments), 1) for f in (ours, stock))
    print(
        f"Kalman filters: {count} of {steps} steps  {mine * 1e3:.1f} ms  JAX {theirs / mine:.1f}x"
    )


def time_plain_calls() -> None:
    mean, cov, values = (
        jnp.asarray(make_input(n, 1, 4, "float32")[0]) for n in ("mean", "cov", "half")
    )
    g, model = gj.Gaussian(mean, cov), gj.LinearGaussian(cov, gj.Gaussian(mean, cov))
    calls: dict[str, Callable[[], Any]] = {
        "Gaussian": lambda: gj.Gaussian(mean, cov),
        "condition": lambda: gj.condition(g, [0, 2], values),
        "log_prob": lambda: gj.log_prob(g, mean),
        "update": lambda: gj.update(g, model, mean),
    }
    for name, call in calls.items():
        call()
        print(f"plain {name} at d = 4  {timing.median_seconds(call) * 1e6:.0f} µs")


if __name__ == "__main__":
    print(f"{timing.device_name()}, JAX {jax.__version__}")
    time_filters(10_000, 100)
    time_filters(1, 10_000)
    time_plain_calls()
