"""Bishop's updates of μ, W, α and τ, as a whole step or part of one."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import gaussjax as gj
from gaussjax.linalg._basic import diagonal, diagonal_matrix
from gaussjax.vbpca._statistics import Statistics, squared_error
from gaussjax.vbpca.model import Model


def updated(old: Model, stats: Statistics, step_size: Array | None = None) -> Model:
    """Each factor in turn moves to its optimum, or `step_size` of the way in natural parameters.

    The Gaussians are solved for a move from the old mean, which keeps small noise accurate.
    """
    new = old._replace(counts=_blend(old.counts, stats.counts, step_size))
    new = new._replace(mu=_mean(old, stats, step_size))
    new = new._replace(w=_loadings(old, new.mu.mean - old.mu.mean, stats, step_size))
    squares = jnp.where(new.counts[:, None] > 0, new.w.mean**2 + diagonal(new.w.cov), 0)
    alpha = precision(old.prior.alpha, n_features(new), squares.sum(axis=0))
    count, error = stats.counts, squared_error(stats, new, old)
    if not old.tau.batch_shape:
        count, error = count.sum(), error.sum()
    tau = precision(old.prior.tau, count, error)
    return new._replace(
        alpha=_blend(old.alpha, alpha, step_size), tau=_blend(old.tau, tau, step_size)
    )


def precision(prior: gj.Gamma, count: Array, squares: Array) -> gj.Gamma:
    """Of `count` numbers with this expected sum of squares."""
    return gj.Gamma(prior.concentration + count / 2, prior.rate + squares / 2).broadcast()


def n_features(model: Model) -> Array:
    """Those with data. The rest of W follows its prior and has no say in anything."""
    return (model.counts > 0).sum(dtype=model.counts.dtype)


def _mean(old: Model, stats: Statistics, step_size: Array | None) -> gj.DiagonalGaussian:
    tau, beta = old.tau.mean, old.prior.mean_precision
    precision = jnp.broadcast_to(beta + tau * stats.by_feature.n, stats.e.shape)
    precision = _blend(1 / old.mu.variance, precision, step_size)
    move = (tau * stats.e - beta * old.mu.mean) / precision
    return gj.DiagonalGaussian(old.mu.mean + _blend(0, move, step_size), 1 / precision)


def _loadings(
    old: Model, moved_mu: Array, stats: Statistics, step_size: Array | None
) -> gj.Gaussian:
    w, tau, alpha = old.w, old.tau.mean.reshape(-1, 1), old.alpha.mean[None]
    shift = tau * (stats.ex - moved_mu[:, None] * stats.by_feature.x) - alpha * w.mean
    precision = diagonal_matrix(alpha) + tau[..., None] * stats.by_feature.gram
    if step_size is not None:
        precision = _blend(gj.linalg.inverse(_damped(w.cov)), precision, step_size)
    move = gj.Gaussian.from_natural(shift, _damped(precision))
    return gj.Gaussian(w.mean + _blend(0, move.mean, step_size), move.cov)


def _damped(matrices: Array) -> Array:
    """A feature seen in a few almost noiseless rows has a matrix that is singular to rounding.

    Adding that rounding keeps it definite and, as we solve for a move, biases no mean.
    """
    rounding = (matrices.shape[-1] + 8) * jnp.finfo(matrices.dtype).eps
    return matrices + diagonal_matrix(rounding * diagonal(matrices))


def _blend(old: Any, new: Any, step_size: Array | None) -> Any:
    if step_size is None:
        return new
    return jax.tree.map(lambda a, b: (1 - step_size) * a + step_size * b, old, new)
