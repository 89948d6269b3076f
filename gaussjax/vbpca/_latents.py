"""q(x): the posterior of each row's latents, and what it says of the row's cells."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

import gaussjax as gj
from gaussjax._arguments import is_traced
from gaussjax.linalg._basic import diagonal, dot
from gaussjax.vbpca._host import constant, on_host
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
    forgone: Array | float = 0.0  # what lessened trust takes from the likelihood's normaliser


class Care(NamedTuple):
    is_needed: Array
    limits: Array  # on the trust in each feature's cells


def latents(rows: Rows, model: Model, care: Care | None) -> Latents:
    """`care` is `care_for(model)`."""
    w, tau = model.w, (model.tau.mean * (model.counts > 0))[None]
    observed = jnp.ones((1, 1), bool) if rows.observed is None else rows.observed
    centred = jnp.where(observed, rows.values - model.mu.mean[None], 0)

    def given(trust: Array) -> tuple[Latents, Array]:
        precision = jnp.eye(w.dim, dtype=w.dtype)[None] + gj.expected_gram(w, trust * tau)
        shift = dot(trust * tau * centred, w.mean)
        x, entropy = gj.Gaussian.from_natural(shift, precision, return_entropy=True)
        cancellation = jnp.max(diagonal(precision) * diagonal(x.cov), axis=1, keepdims=True)
        return Latents(x, entropy[: len(trust)], trust, centred), cancellation

    found, cancellation = given(observed.astype(w.dtype))
    if care is None or (rows.observed is None and model.noise == "isotropic"):
        return found  # in the second case, orthogonal columns of W cancel nothing
    usual = found.x, found.entropy, found.trust * jnp.ones_like(tau)

    def carefully() -> tuple[gj.Gaussian, Array, Array]:
        is_sound = cancellation * jnp.finfo(w.dtype).eps < _LARGEST_ERROR
        x, entropy, trust, *_ = given(found.trust * jnp.where(is_sound, 1, care.limits[None]))[0]
        return _refined(x, w, trust * tau, centred), entropy, trust

    x, entropy, trust = lax.cond(care.is_needed, carefully, lambda: usual)
    return Latents(x, entropy, trust, centred, -jnp.log(jnp.where(observed, trust, 1)).sum(1) / 2)


def _refined(x: gj.Gaussian, w: gj.Gaussian, weights: Array, centred: Array) -> gj.Gaussian:
    """A Newton step from the residual, in which a strong component no longer drowns weak ones."""
    pull = dot(weights * (centred - dot(x.mean, w.mean.T)), w.mean)
    blur = gj.expected_gram(gj.Gaussian(jnp.zeros_like(w.mean), w.cov), weights)
    slope = pull - x.mean - times(blur, x.mean)
    return gj.Gaussian(x.mean + lax.stop_gradient(times(x.cov, slope)), x.cov)


def times(matrices: Array, vectors: Array) -> Array:
    """Each symmetric matrix times its vector; a batch of one matrix serves them all."""
    if len(matrices) == 1:
        return dot(vectors, matrices[0])
    return jnp.sum(matrices * vectors[:, None], axis=-1)


@on_host
def care_for(xp: Any, model: Model) -> Care | None:
    """Discounts that keep any row's precision within reach of the float type.

    An almost noiseless cell pins one mixture of latents. If the row's other cells leave the rest
    loose, elimination cancels by τ times the squares of all the cell's loadings but the largest.
    Such a row is read as if its sharpest cells were a little noisier. The mean cancels sooner,
    by a factor of the largest loading; if even that is harmless, a plain call gets None.
    """
    squares = model.w.mean**2 * model.tau.mean.reshape(-1, 1)
    lesser = xp.sort(squares, axis=1)[:, :-1].sum(axis=1)
    limits = xp.minimum(_LARGEST_ERROR / (xp.finfo(squares.dtype).eps * lesser), 1)
    cancellation = xp.sqrt(lesser) * xp.sqrt(squares.max(axis=1))
    care = Care(cancellation.max() * xp.finfo(squares.dtype).eps > _LARGEST_ERROR, limits)
    return constant(care) if is_traced(care) or care.is_needed else None


def cell_moments(x: gj.Gaussian, model: Model) -> gj.DiagonalGaussian:
    """The mean and variance of wᵀx + μ, for each row and feature."""
    w, mu = model.w, model.mu

    def traces(by_row: Array, by_feature: Array) -> Array:
        return dot(by_row.reshape(len(by_row), -1), by_feature.reshape(len(by_feature), -1).T)

    spread = traces(x.cov, w.mean[:, :, None] * w.mean[:, None])
    spread += traces(gj.second_moment(x), w.cov)
    variance = jnp.maximum(spread, 0) + mu.variance[None]
    return gj.DiagonalGaussian(dot(x.mean, w.mean.T) + mu.mean[None], variance)
