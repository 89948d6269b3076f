"""The data's centre and scale. All arithmetic is on (x − centre) / scale, in standard units."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from gaussjax._arguments import ArrayLike
from gaussjax.forms import DiagonalGaussian, Gaussian
from gaussjax.gamma import Gamma
from gaussjax.vbpca._host import on_host
from gaussjax.vbpca._rows import Rows
from gaussjax.vbpca.model import Model, Prior, relevance

# A rate is a floor under a variance, and must lie below any noise that float32 can show.
_BROAD = Gamma._of(1e-3, 1e-14)


class Moments(NamedTuple):
    """Of each column's observed cells; zeros for an empty column."""

    cells: ArrayLike
    mean: ArrayLike
    variance: ArrayLike

    def merged(self, other: "Moments") -> "Moments":
        cells, gap = self.cells + other.cells, other.mean - self.mean
        share = other.cells / (cells + (cells == 0))
        within = self.variance + share * (other.variance - self.variance)
        return Moments(cells, self.mean + share * gap, within + share * (1 - share) * gap * gap)

    @property
    def varies(self) -> Array:
        """By more than the rounding with which a constant may have been made."""
        rounding = max(float(np.finfo(self.mean.dtype).eps) / 16, 1e-14)
        return self.variance**0.5 > rounding * abs(self.mean)


@on_host
def moments_of(xp: Any, rows: Rows) -> Moments:
    """In two passes, the second about the mean from the first."""
    values, observed, weights, _ = rows
    weights = None if weights is None else weights[:, None]
    if observed is not None:
        weights = observed.astype(values.dtype) if weights is None else weights * observed
    values = values if weights is None else xp.where(weights != 0, values, 0)
    cells = xp.zeros(values.shape[1], values.dtype) + (
        len(values) if weights is None else weights.sum(axis=0)
    )

    def average(terms: Array) -> Array:
        return (terms if weights is None else weights * terms).sum(axis=0) / (cells + (cells == 0))

    rough = average(values)
    centred = values - rough
    error, square = average(centred), average(centred**2)
    return Moments(cells, rough + error, xp.maximum(square - error**2, 0))


@on_host
def completed_prior(xp: Any, prior: Prior, moments: Moments, *, noise: str, dtype: Any) -> Prior:
    """With defaults for None, and every leaf in the shape and dtype that a `Model` holds."""
    variance = xp.where(moments.varies, moments.variance, 0)
    if noise == "diagonal":
        smallest = xp.min(variance, where=variance > 0, initial=xp.inf)
        variance = xp.where(variance > 0, variance, xp.where(smallest < xp.inf, smallest, 1))
    else:
        variance = variance.sum() / (moments.cells > 0).sum(dtype=variance.dtype)
        variance = xp.where(variance == 0, 1, variance)
    default = Prior(moments.mean, xp.sqrt(variance), 1e-3, _BROAD, _BROAD)

    def like(given: Array, model: Array) -> Array:
        return xp.broadcast_to(given, xp.shape(model)).astype(dtype)

    fields = zip(prior, default, strict=True)
    return Prior(*(jax.tree.map(like, b if a is None else a, b) for a, b in fields))


@on_host
def in_units(xp: Any, model: Model, center: Array, scale: Array) -> Model:
    """The same model, of data that have this centre and scale instead of its prior's."""
    w, mu, alpha, tau, prior, counts = model
    ratio = scale / prior.scale
    each, typical = ratio.reshape(-1, 1), xp.mean(scale**2) / xp.mean(prior.scale**2)
    return Model(
        Gaussian._of(w.mean * each, w.cov * each[..., None] ** 2),
        DiagonalGaussian._of(center + (mu.mean - prior.center) * ratio, mu.variance * ratio**2),
        Gamma._of(alpha.concentration, alpha.rate * typical),
        Gamma._of(tau.concentration, tau.rate * ratio**2),
        prior._replace(center=center, scale=scale),
        counts,
    )


@on_host
def standard_prior(xp: Any, prior: Prior) -> Prior:
    return prior._replace(center=xp.zeros_like(prior.center), scale=xp.ones_like(prior.scale))


def standardised(model: Model) -> Model:
    """In standard units, and then in a float type that JAX allows."""
    dtype = jax.dtypes.canonicalize_dtype(model.prior.center.dtype)
    return cast(in_units(model, *standard_prior(model.prior)[:2]), dtype=dtype)


def in_data_units(model: Model, prior: Prior) -> Model:
    """A standard model in the units, and the float type, of `prior`."""
    dtype = prior.center.dtype
    model = in_units(cast(model, dtype=dtype), prior.center, prior.scale)
    return cast(model._replace(prior=prior), dtype=dtype)


@on_host
def change_of_units(xp: Any, counts: Array, prior: Prior) -> Array:
    """What a log density of cells, counted along the last axis, gains in the data's units."""
    return -(counts * xp.log(prior.scale)).sum(axis=-1)


@on_host
def arranged(xp: Any, model: Model) -> Model:
    """Strongest component first, each with its largest loading positive."""
    w = model.w
    order = xp.argsort(-xp.where(relevance(model) > 1, (w.mean**2).sum(axis=0), 0), stable=True)
    sign = 1 - 2 * (-w.mean.min(axis=0) > w.mean.max(axis=0)).astype(w.dtype)
    mean, cov = w.mean * sign, w.cov * (sign[:, None] * sign)
    alpha = jax.tree.map(lambda x: x[order], model.alpha)
    return model._replace(w=Gaussian._of(mean[:, order], cov[:, order][:, :, order]), alpha=alpha)


@on_host
def cast(xp: Any, model: Model, *, dtype: Any) -> Model:
    """In very small units a dead component's variance would underflow to zero."""
    w, mu, alpha, tau, prior, counts = jax.tree.map(lambda x: xp.asarray(x, dtype), model)
    tiny = xp.finfo(dtype).tiny
    lift = (xp.linalg.diagonal(w.cov) < tiny)[..., None] * (xp.eye(w.dim, dtype=dtype) * tiny)
    return Model(
        w._replace(cov=w.cov + lift),
        mu._replace(variance=xp.maximum(mu.variance, tiny)),
        alpha._replace(rate=xp.maximum(alpha.rate, tiny)),
        tau._replace(rate=xp.maximum(tau.rate, tiny)),
        prior,
        counts,
    )
