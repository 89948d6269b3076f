"""Bishop's updates of μ, W, α and τ, as a whole step or part of one."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gaussjax import linalg
from gaussjax.forms import DiagonalGaussian, Gaussian
from gaussjax.gamma import Gamma
from gaussjax.linalg._basic import diagonal, diagonal_matrix
from gaussjax.vbpca._algebra import complete_square
from gaussjax.vbpca._posterior import Posterior
from gaussjax.vbpca._statistics import Statistics, squared_error
from gaussjax.vbpca.model import Prior


def updated(
    old: Posterior, stats: Statistics, prior: Prior, step_size: Array | None = None
) -> Posterior:
    """Each factor in turn moves to its optimum, or `step_size` of the way in natural parameters."""
    new = old._replace(counts=_blend(old.counts, stats.counts, step_size))
    new = new._replace(mu=_mean(old, stats, prior, step_size))
    new = new._replace(w=_loadings(old, new.mu.mean - old.mu.mean, stats, step_size))
    alpha = relevance_precision(jnp.diag(new.gram), new.has_data.sum(), prior)

    count, error = stats.counts, squared_error(stats, new, old)
    if old.tau.batch_shape == ():
        count, error = count.sum(), error.sum()
    tau = Gamma(prior.tau.concentration + count / 2, prior.tau.rate + error / 2)
    return new._replace(
        alpha=_blend(old.alpha, alpha, step_size), tau=_blend(old.tau, tau, step_size)
    )


def relevance_precision(squares: Array, n_features: Array, prior: Prior) -> Gamma:
    """The optimal q(α) for columns of W with these expected squared lengths."""
    concentration = prior.alpha.concentration + n_features / 2
    return Gamma(concentration, prior.alpha.rate + squares / 2).broadcast()


def _blend(old: Any, new: Any, step_size: Array | None) -> Any:
    if step_size is None:
        return new
    return jax.tree.map(lambda a, b: (1 - step_size) * a + step_size * b, old, new)


def _mean(
    old: Posterior, stats: Statistics, prior: Prior, step_size: Array | None
) -> DiagonalGaussian:
    tau = old.noise_precision
    precision = jnp.broadcast_to(prior.mean_precision + tau * stats.by_feature.n, stats.r.shape)
    precision = _blend(1 / old.mu.variance, precision, step_size)
    gradient = tau * stats.r - prior.mean_precision * old.mu.mean
    move = gradient / precision
    return DiagonalGaussian(old.mu.mean + _blend(0, move, step_size), 1 / precision)


def _loadings(
    old: Posterior, moved_mu: Array, stats: Statistics, step_size: Array | None
) -> Gaussian:
    w, tau, alpha = old.w, old.noise_precision[:, None], old.alpha.mean[None]
    gradient = tau * (stats.pull(w.mean) - moved_mu[:, None] * stats.by_feature.m) - alpha * w.mean
    precision = diagonal_matrix(alpha) + tau[..., None] * stats.by_feature.gram
    # A feature seen in a few almost noiseless rows has a matrix that is singular to rounding.
    # Damping by that rounding keeps it definite and, as we solve for a move, biases no mean.
    damping = (w.dim + 8) * jnp.finfo(w.dtype).eps
    precision += diagonal_matrix(damping * diagonal(precision))
    if step_size is not None:
        precision = _blend(linalg.inverse(w.cov), precision, step_size)
    move, cov, _ = complete_square(precision, gradient)
    return Gaussian(w.mean + _blend(0, move, step_size), cov)
