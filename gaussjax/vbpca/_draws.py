"""Completed tables drawn from the posterior."""

import jax
import jax.numpy as jnp
from jax import Array

from gaussjax.density import sample
from gaussjax.forms import DiagonalGaussian, Gaussian
from gaussjax.gamma import Gamma
from gaussjax.linalg._basic import dot
from gaussjax.vbpca._latents import latents_of
from gaussjax.vbpca._posterior import Posterior, standardised
from gaussjax.vbpca._rows import Rows
from gaussjax.vbpca.model import Model, Prior


@jax.jit
def drawn_parameters(key: Array, model: Model) -> Posterior:
    """A posterior that is certain of one draw of W, μ and τ."""
    w, mu, alpha, tau, counts = standardised(model)
    w_key, mu_key, tau_key = jax.random.split(key, 3)
    w = Gaussian(sample(w_key, w), jnp.zeros((w.dim, w.dim), w.dtype))
    mu = DiagonalGaussian(sample(mu_key, mu), jnp.zeros_like(mu.variance))
    # An empty column's τ still has its prior, whose draws underflow.
    shape = jnp.maximum(tau.concentration, 0.5)
    tau = Gamma(jax.random.gamma(tau_key, shape, dtype=w.dtype), tau.rate)
    return Posterior(w, mu, alpha, tau, counts)


@jax.jit
def completed_table(
    key: Array, parameters: Posterior, prior: Prior, values: Array, observed: Array
) -> Array:
    """Matheron's rule: simulate a table, then correct it by how far off its observed cells are."""
    w, (n, d) = parameters.w, values.shape
    draws = jax.random.normal(key, (n, w.dim + d), w.dtype)
    noise = draws[:, w.dim :] / jnp.sqrt(parameters.noise_precision)[None]
    simulated = dot(draws[:, : w.dim], w.mean.T) + noise
    misses = Rows(values - simulated * prior.scale.reshape(1, -1), observed)
    correction = misses.map(latents_of, parameters, prior, row_size=w.dim**2).mean
    standard = simulated + dot(correction, w.mean.T) + parameters.mu.mean[None]
    return filled(Rows(values, observed), standard, parameters, prior)


def filled(rows: Rows, standard: Array, posterior: Posterior, prior: Prior) -> Array:
    """The observed cells as given, and elsewhere these guesses, in the data's units."""
    guess = prior.center[None] + standard * prior.scale.reshape(1, -1)
    guess = jnp.where(posterior.counts[None] > 0, guess, jnp.nan)
    return jnp.where(rows.observed, rows.values, guess)
