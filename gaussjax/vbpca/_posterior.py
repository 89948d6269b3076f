"""The posterior in the prior's units, in which all arithmetic is done, and the way in and out."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from gaussjax.forms import DiagonalGaussian, Gaussian
from gaussjax.gamma import Gamma
from gaussjax.linalg._basic import diagonal, diagonal_matrix
from gaussjax.moments import expected_gram
from gaussjax.vbpca.model import Model, Prior, relative_scale, relevance, typical_scale


class Posterior(NamedTuple):
    """A `Model` of (x − center) / scale."""

    w: Gaussian
    mu: DiagonalGaussian
    alpha: Gamma
    tau: Gamma
    counts: Array

    @property
    def has_data(self) -> Array:
        """One for each feature that was ever observed, else zero."""
        return (self.counts > 0).astype(self.counts.dtype)

    @property
    def chance(self) -> Array:
        """√(d/N): chance alone gives a direction about twice this many noise variances extra."""
        return jnp.sqrt(self.has_data.sum() / self.counts.max())

    @property
    def is_live(self) -> Array:
        """As for `Model.rank`; but a wide table sustains components too blurred to count there."""
        return relevance(self.w, self.has_data) > jnp.minimum(0.5 / self.chance, 1)

    @property
    def noise_precision(self) -> Array:
        """⟨τ⟩, of shape (1,) or (d,)."""
        return self.tau.mean.reshape(-1)

    @property
    def gram(self) -> Array:
        """⟨WᵀW⟩. The rest of W follows its prior and has no say in anything."""
        return expected_gram(self.w, self.has_data)


def standardised(model: Model) -> Posterior:
    prior = model.prior
    scale = prior.scale.reshape(-1)
    return Posterior(
        Gaussian(model.w.mean / scale[:, None], model.w.cov / scale[:, None, None] ** 2),
        DiagonalGaussian((model.mu.mean - prior.center) / scale, model.mu.variance / scale**2),
        Gamma(model.alpha.concentration, model.alpha.rate / typical_scale(prior) ** 2),
        Gamma(model.tau.concentration, model.tau.rate / prior.scale**2),
        model.counts,
    )


def in_data_units(posterior: Posterior, prior: Prior) -> Model:
    w, mu, alpha, tau, counts = posterior
    scale = prior.scale.reshape(-1)
    # In very small units a dead component's variance would underflow to zero.
    tiny = jnp.finfo(w.dtype).tiny
    cov = w.cov * scale[:, None, None] ** 2
    cov += diagonal_matrix(jnp.where(diagonal(cov) < tiny, tiny, w.dtype.type(0)))
    return Model(
        Gaussian(w.mean * scale[:, None], cov),
        DiagonalGaussian(prior.center + mu.mean * scale, jnp.maximum(mu.variance * scale**2, tiny)),
        Gamma(alpha.concentration, jnp.maximum(alpha.rate * typical_scale(prior) ** 2, tiny)),
        Gamma(tau.concentration, jnp.maximum(tau.rate * prior.scale**2, tiny)),
        prior,
        counts,
    )


def presented(posterior: Posterior, prior: Prior) -> Model:
    """In data units, strongest component first, each with its largest loading positive."""
    loadings = posterior.w.mean * relative_scale(prior)[:, None]
    strength = jnp.where(posterior.is_live, jnp.sum(loadings**2, axis=0), 0)
    order = jnp.argsort(-strength)
    is_flipped = -loadings.min(axis=0) > loadings.max(axis=0)
    sign = jnp.where(is_flipped, -1, loadings.dtype.type(1))[None]
    mean, cov = posterior.w.mean * sign, posterior.w.cov * (sign.T * sign)[None]
    w = Gaussian(mean[:, order], cov[:, order][:, :, order])
    return in_data_units(posterior._replace(w=w, alpha=posterior.alpha[order]), prior)
