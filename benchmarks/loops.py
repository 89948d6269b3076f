"""Where the cost is per call: Kalman filters inside `scan`, and plain calls on one Gaussian."""

import importlib
import importlib.util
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
    transition = gj.LinearGaussian(dynamics, gj.Gaussian(jnp.zeros(len(drift)), drift))
    emission = gj.LinearGaussian(emit, gj.Gaussian(jnp.zeros(len(noise)), noise))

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


def dynamax_filter(
    mean: Any, cov: Any, dynamics: Any, drift: Any, emit: Any, noise: Any, ys: Any
) -> Any:
    """Its prior is that of the first state, so it starts a step ahead."""
    inference = importlib.import_module("dynamax.linear_gaussian_ssm.inference")
    first = by_hand.predict(mean, cov, dynamics, 0, drift)
    parameters = inference.make_lgssm_params(*first, dynamics, drift, emit, noise)
    return inference.lgssm_filter(parameters, ys).marginal_loglik


def time_filters(count: int, states: int, steps: int) -> None:
    """Half as many outputs as states; every filter has its own model."""
    names = ["mean", "cov", "lower", "cov2", "matrix", "noise"]
    arrays = [make_input(name, count, states, "float32") for name in names]
    arrays[2] *= 0.5  # stable dynamics
    ys = np.random.default_rng(0).standard_normal((count, steps, max(states // 2, 1)), "float32")
    arguments = jax.device_put([x[0] if count == 1 else x for x in (*arrays, ys)])
    filters = {"gaussjax": our_filter, "JAX": stock_filter}
    if importlib.util.find_spec("dynamax"):
        filters["dynamax"] = dynamax_filter
    seconds, answers = {}, []
    for name, function in filters.items():
        compiled = jax.jit(function if count == 1 else jax.vmap(function))
        answers.append(compiled(*arguments))
        np.testing.assert_allclose(answers[-1], answers[0], rtol=1e-3)
        seconds[name] = timing.median_seconds(lambda f=compiled: f(*arguments), 1)
    ours = seconds.pop("gaussjax")
    ratios = "  ".join(f"{name} {theirs / ours:.1f}x" for name, theirs in seconds.items())
    print(f"{count} Kalman filters, {states} states: {ours / steps * 1e6:.2f} µs a step  {ratios}")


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
    time_filters(10_000, 4, 100)
    for states in 1, 2, 3, 4, 6, 8, 12, 16, 24, 32:
        time_filters(1, states, 2000)
    time_plain_calls()
