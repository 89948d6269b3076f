"""The evidence lower bound."""

import math

import jax.numpy as jnp
from jax import Array, lax

from gaussjax import linalg
from gaussjax.density import kl
from gaussjax.linalg._basic import diagonal
from gaussjax.vbpca._posterior import Posterior
from gaussjax.vbpca._statistics import Statistics, squared_error
from gaussjax.vbpca.model import Prior


def standard_bound(posterior: Posterior, stats: Statistics, prior: Prior) -> Array:
    """The bound for data in the prior's units, where its size and rounding are always alike."""
    tau, mu = posterior.tau, posterior.mu
    normaliser = stats.counts * (tau.mean_log - math.log(2 * math.pi))
    likelihood = jnp.sum(normaliser - tau.mean * squared_error(stats, posterior)) / 2
    shrinkage = prior.mean_precision * mu.variance
    mu_cost = jnp.sum(shrinkage - 1 - jnp.log(shrinkage) + prior.mean_precision * mu.mean**2) / 2
    precisions_cost = kl(posterior.alpha, prior.alpha).sum() + kl(tau, prior.tau).sum()
    return likelihood - stats.latent_cost - _loadings_cost(posterior) - mu_cost - precisions_cost


def change_of_units(counts: Array, prior: Prior) -> Array:
    """What turns `standard_bound` into the bound for the data as given."""
    return -jnp.sum(counts * jnp.log(prior.scale))


def _loadings_cost(posterior: Posterior) -> Array:
    """⟨KL(q(W) ‖ p(W | α))⟩, measured in prior deviations so that no large logarithms cancel."""
    w, alpha = posterior.w, posterior.alpha
    root = jnp.sqrt(alpha.mean)[None]
    mean, cov = w.mean * root, w.cov * (root.T * root)[None]
    logdet = linalg.logdet(cov)
    log_gap = jnp.sum(jnp.log(alpha.concentration) - lax.digamma(alpha.concentration))
    by_feature = jnp.sum(mean**2 + (diagonal(cov) - 1), axis=1) - logdet + log_gap
    return jnp.sum(posterior.has_data * by_feature) / 2
