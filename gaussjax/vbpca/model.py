"""The prior, the fitted model and the record of a fit. All three are pytrees."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from gaussjax._arguments import ArrayLike
from gaussjax.forms import DiagonalGaussian, Gaussian
from gaussjax.gamma import Gamma
from gaussjax.linalg._basic import diagonal


class Prior(NamedTuple):
    """Hyperparameters, for data measured from `center` in units of `scale`.

    None leaves a field to its default. `center` and `scale` then come from the data, so that
    units do not matter; `scale` is one number, or one per feature under diagonal noise.
    `mean_precision` is the precision of μ, and `alpha` and `tau` are the priors on the precision
    of each column of W and of the noise.
    """

    center: ArrayLike = None
    scale: ArrayLike = None
    mean_precision: ArrayLike = None
    alpha: Gamma = None  # type: ignore[assignment]
    tau: Gamma = None  # type: ignore[assignment]

    @classmethod
    def bishop(cls) -> Self:
        """The prior of Bishop (1999), which suits data of about unit size."""
        return cls(0.0, 1.0, 1e-3, Gamma(1e-3, 1e-3), Gamma(1e-3, 1e-3))


class Model(NamedTuple):
    """The posterior over the parameters of t = W x + μ + noise, in the data's own units.

    Attributes:
        w: The rows of W, with mean (d, q). They share one covariance if the data were complete
            and the noise is isotropic.
        mu: The d entries of μ.
        alpha: The precision of each of the q columns of W. Where features have their own scales,
            it is that of a feature whose scale is their root mean square.
        tau: The precision of the noise: one, or one per feature.
        prior: The hyperparameters, with every default filled in.
        counts: How many cells of each column were observed.
    """

    w: Gaussian
    mu: DiagonalGaussian
    alpha: Gamma
    tau: Gamma
    prior: Prior
    counts: Array

    @property
    def relevance(self) -> Array:
        """For each component, its squared mean loadings over their summed variances."""
        return relevance(self.w, (self.counts > 0) * relative_scale(self.prior) ** -2)

    @property
    def rank(self) -> Array:
        """The number of live components: those whose `relevance` exceeds one."""
        return jnp.sum(self.relevance > 1, axis=-1)


class Fit(NamedTuple):
    """A fitted model and how it was reached.

    Attributes:
        model: The posterior.
        elbo: Its evidence lower bound, in nats.
        elbo_trace: The bound after each sweep, repeating its last entry from `n_iter` on.
        n_iter: The number of sweeps.
        converged: Whether the bound stopped rising within `max_iter` sweeps.
    """

    model: Model
    elbo: Array
    elbo_trace: Array
    n_iter: Array
    converged: Array


def relevance(w: Gaussian, feature_weights: Array) -> Array:
    weights = feature_weights[..., None]
    return jnp.sum(weights * w.mean**2, axis=-2) / jnp.sum(weights * diagonal(w.cov), axis=-2)


def typical_scale(prior: Prior) -> Array:
    """The root mean square of the features' scales."""
    if prior.scale.ndim < prior.center.ndim:
        return prior.scale
    return jnp.sqrt(jnp.mean(prior.scale**2, axis=-1))


def relative_scale(prior: Prior) -> Array:
    if prior.scale.ndim < prior.center.ndim:
        return jnp.ones_like(prior.center)
    return prior.scale / typical_scale(prior)[..., None]
