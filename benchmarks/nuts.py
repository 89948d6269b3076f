"""How well NUTS mixes on a non-centred Gaussian process, by each factor. It needs NumPyro."""

import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import gaussjax as gj

POINTS = np.linspace(0, 1, 25)
FACTORS: dict[str, Callable[[Any], Any]] = {
    "scale_tril": lambda cov: gj.Gaussian(jnp.zeros(len(cov)), cov).scale_tril,
    "jitter of 1e-5": lambda cov: jnp.linalg.cholesky(cov + 1e-5 * jnp.eye(len(cov))),
}


def report(name: str, seed: int) -> None:
    numpyro = importlib.import_module("numpyro")
    y = np.sin(6 * POINTS) + 0.3 * np.random.default_rng(0).standard_normal(len(POINTS))
    normal = numpyro.distributions.Normal

    def model() -> None:
        log_length = numpyro.sample("log_length", normal(np.log(0.25), 0.5))
        z = numpyro.sample("z", normal(jnp.zeros(len(POINTS)), 1))
        cov = jnp.exp(-0.5 * ((POINTS[:, None] - POINTS) / jnp.exp(log_length)) ** 2)
        numpyro.sample("y", normal(FACTORS[name](cov) @ z, 0.3), obs=y)

    sampler = numpyro.infer.MCMC(
        numpyro.infer.NUTS(model), num_warmup=500, num_samples=2000, progress_bar=False
    )
    sampler.run(jax.random.key(seed), extra_fields=["num_steps"])
    draws, steps = sampler.get_samples()["log_length"], sampler.get_extra_fields()["num_steps"]
    size = numpyro.diagnostics.effective_sample_size(np.asarray(draws)[None])
    summary = f"log length {draws.mean():.2f}, {size:.0f} effective draws"
    print(f"{name:15} seed {seed}: {summary}, {steps.mean():.0f} steps a draw")


if __name__ == "__main__":
    for factor in FACTORS:
        for number in range(3):
            report(factor, number)
