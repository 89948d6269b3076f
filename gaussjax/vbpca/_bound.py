"""The evidence lower bound, in standard units, where its size and rounding are always alike."""

import jax.numpy as jnp
from jax import Array, lax

import gaussjax as gj
from gaussjax.forms.base import LOG_TWO_PI
from gaussjax.vbpca._latents import Latents, cell_moments
from gaussjax.vbpca._rows import Rows
from gaussjax.vbpca._statistics import Statistics, latent_costs, squared_error
from gaussjax.vbpca.model import Model


def bound(model: Model, stats: Statistics) -> Array:
    likelihood = _likelihood(model.tau, stats.counts[None], squared_error(stats, model)[None])
    return likelihood[0] - stats.latent_cost - parameter_cost(model)


def bounds_of_rows(rows: Rows, found: Latents, model: Model) -> Array:
    """Their weighted sum, less `parameter_cost`, is the bound."""
    cells, trust = cell_moments(found.x, model), found.trust
    errors = trust * (jnp.where(trust > 0, rows.values - cells.mean, 0) ** 2 + cells.variance)
    return _likelihood(model.tau, jnp.ceil(trust), errors) - latent_costs(found)


def _likelihood(tau: gj.Gamma, counts: Array, errors: Array) -> Array:
    """⟨log p(t | x, W, μ, τ)⟩, summed over features, the second axis."""
    mean, mean_log = tau.mean.reshape(1, -1), tau.mean_log.reshape(1, -1)
    return jnp.sum(counts * (mean_log - LOG_TWO_PI) - mean * errors, axis=1) / 2


def parameter_cost(model: Model) -> Array:
    """⟨KL(q ‖ p)⟩ for W, μ, α and τ."""
    w, mu, alpha, tau, prior, counts = model
    # W is measured in its prior's deviations, so that no large logarithms cancel.
    root = jnp.sqrt(alpha.mean)[None]
    w = gj.Gaussian(w.mean * root, w.cov * (root.T * root)[None])
    log_gap = jnp.sum(jnp.log(alpha.concentration) - lax.digamma(alpha.concentration))
    w_costs = gj.kl(w, _centred(w.dim, 1, w.dtype)) + log_gap / 2
    mu_cost = gj.kl(mu, _centred(mu.dim, 1 / prior.mean_precision, w.dtype))
    precisions_cost = gj.kl(alpha, prior.alpha).sum() + gj.kl(tau, prior.tau).sum()
    return jnp.sum(w_costs, where=counts > 0) + mu_cost + precisions_cost


def _centred(dim: int, variance: Array | float, dtype: jnp.dtype) -> gj.DiagonalGaussian:
    return gj.DiagonalGaussian(jnp.zeros(dim, dtype), jnp.full(dim, variance, dtype))
