"""The prior, the fitted model and the record of a fit. All three are pytrees."""

from typing import Any, NamedTuple, Self

import jax
from jax import Array

from gaussjax._arguments import ArrayLike
from gaussjax.forms import DiagonalGaussian, Gaussian
from gaussjax.gamma import Gamma
from gaussjax.vbpca._host import on_host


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
    def noise(self) -> str:
        """Which kind it has, "isotropic" or "diagonal"."""
        return "diagonal" if self.tau.rate.ndim == self.counts.ndim else "isotropic"

    @property
    def relevance(self) -> Array:
        """How well the data determine each component; it is live if this exceeds one.

        It is the geometric mean of the signal-to-noise ratios of its loadings and of its latents.
        """
        return jax.device_put(relevance(self))

    @property
    def rank(self) -> Array:
        """The number of live components."""
        return jax.device_put((relevance(self) > 1).sum(axis=-1))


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


@on_host
def signal_and_blur(xp: Any, model: Model) -> tuple[Array, Array]:
    """The precision that a row gives each latent through ⟨W⟩, and through the variance of W."""
    w, tau, counts = model.w, model.tau, model.counts
    per_feature = (*counts.shape[:-1], -1, 1)
    share = (counts / counts.max(axis=-1, keepdims=True))[..., None]
    share, rate = share * tau.concentration.reshape(per_feature), tau.rate.reshape(per_feature)
    variance = xp.linalg.diagonal(w.cov)
    return (share * (w.mean**2 / rate)).sum(axis=-2), (share * (variance / rate)).sum(axis=-2)


def relevance(model: Model) -> Array:
    """Chance alone sustains no component below one, in tall tables and in wide ones."""
    signal, blur = signal_and_blur(model)
    return (signal / blur) ** 0.5 * (signal + blur) ** 0.5
