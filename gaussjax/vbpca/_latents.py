"""q(x): the posterior of each row's latents, and what it says of the row's cells."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

import gaussjax as gj
from gaussjax._arguments import is_traced
from gaussjax.linalg._basic import diagonal, dot
from gaussjax.vbpca._host import on_host
from gaussjax.vbpca._rows import Rows
from gaussjax.vbpca.model import Model

# The largest relative rounding error tolerated in a row's covariance.
_LARGEST_ERROR = 0.01


class Latents(NamedTuple):
    """Complete rows share a covariance, an entropy and `trust`, which then have length one."""

    x: gj.Gaussian
    entropy: Array
    trust: Array  # the share of ⟨τ⟩ that each cell was given: 0 if unobserved, else nearly always 1
    centred: Array  # t − ⟨μ⟩, and zero where unobserved


def latents(rows: Rows, model: Model, limits: Array | None) -> Latents:
    """`limits` are the model's `limits_of_trust`."""
    w, tau = model.w, (model.tau.mean * (model.counts > 0))[None]
    observed = jnp.ones((1, 1), bool) if rows.observed is None else rows.observed
    centred = jnp.where(observed, rows.values - model.mu.mean[None], 0)

    def given(trust: Array) -> tuple[Latents, Array]:
        precision = jnp.eye(w.dim, dtype=w.dtype)[None] + gj.expected_gram(w, trust * tau)
        shift = dot(trust * tau * centred, w.mean)
        x, entropy = gj.Gaussian.from_natural(shift, precision, return_entropy=True)
        cancellation = jnp.max(diagonal(precision) * diagonal(x.cov), axis=1, keepdims=True)
        return Latents(x, entropy[: len(trust)], trust, centred), cancellation

    trust = observed.astype(w.dtype)
    if limits is not None and (rows.observed is not None or model.tau.batch_shape):
        cancellation = lax.stop_gradient(given(trust)[1])
        is_sound = cancellation * jnp.finfo(w.dtype).eps < _LARGEST_ERROR
        trust = jnp.where(is_sound, trust, trust * limits[None])
    return given(trust)[0]


@on_host
def limits_of_trust(xp: Any, model: Model) -> Array | None:
    """Discounts that keep any row's precision within reach of the float type; None if none is due.

    An almost noiseless cell pins one mixture of latents. If the row's other cells leave the rest
    loose, elimination cancels by τ times the squares of all the cell's loadings but the largest.
    Such a row is read as if its sharpest cells were a little noisier.
    """
    squares = model.w.mean**2 * model.tau.mean.reshape(-1, 1)
    lesser = xp.sort(squares, axis=1)[:, :-1].sum(axis=1)
    limits = xp.minimum(_LARGEST_ERROR / (xp.finfo(squares.dtype).eps * lesser), 1)
    if is_traced(limits):
        return lax.stop_gradient(limits)
    return limits if limits.min() < 1 else None


def cell_moments(x: gj.Gaussian, model: Model) -> gj.DiagonalGaussian:
    """The mean and variance of wᵀx + μ, for each row and feature."""
    w, mu = model.w, model.mu

    def traces(by_row: Array, by_feature: Array) -> Array:
        return dot(by_row.reshape(len(by_row), -1), by_feature.reshape(len(by_feature), -1).T)

    spread = traces(x.cov, w.mean[:, :, None] * w.mean[:, None]) + traces(
        gj.second_moment(x), w.cov
    )
    variance = jnp.maximum(spread, 0) + mu.variance[None]
    return gj.DiagonalGaussian(dot(x.mean, w.mean.T) + mu.mean[None], variance)
