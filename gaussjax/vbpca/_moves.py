"""Switches components on and off at once. The updates take ages to do one, and cannot the other."""

from typing import Any

from jax import Array

import gaussjax as gj
from gaussjax.vbpca._host import on_host
from gaussjax.vbpca._residual import Residual, spectrum
from gaussjax.vbpca.model import Model


def is_retired(model: Model) -> Array:
    return (model.w.mean == 0).all(axis=0)


@on_host
def retired(xp: Any, model: Model, which: Array) -> Model:
    """With zero loadings in these components. The variance that they explained goes to noise."""
    tau, lost = model.tau, model.counts * ((model.w.mean * which) ** 2).sum(axis=1)
    tau = gj.Gamma._of(tau.concentration, tau.rate + (lost if tau.rate.ndim else lost.sum()) / 2)
    return _with_loadings(xp, model._replace(tau=tau), which, xp.zeros_like(model.w.mean))


@on_host
def grown(xp: Any, model: Model, residual: Residual, most: Array, margin: Array) -> Model:
    """With new components along the residual's directions that exceed chance by this factor."""
    directions, sizes = spectrum(residual)
    is_real = (sizes > margin * by_chance(xp, residual.counts)) & (xp.arange(len(sizes)) < most)
    return with_more(model, loadings_along(xp, directions, is_real * (sizes - 1), residual))


@on_host
def with_more(xp: Any, model: Model, loadings: Array) -> Model:
    """With as many of these columns as there are retired components to hold them."""
    is_free = is_retired(model)
    place = xp.cumsum(is_free) - 1
    loadings = loadings[:, xp.clip(place, 0, loadings.shape[1] - 1)] * (place < loadings.shape[1])
    return _with_loadings(xp, model, is_free, loadings)


def by_chance(xp: Any, counts: Array) -> Array:
    """The largest eigenvalue of pure noise, by Marchenko and Pastur."""
    return (1 + xp.sqrt((counts > 0).sum(dtype=counts.dtype) / counts.max())) ** 2


def loadings_along(xp: Any, directions: Array, sizes: Array, residual: Residual) -> Array:
    """Those that would add `sizes` to the residual's eigenvalues."""
    counts = residual.counts
    per_cell = residual.unit / (counts + (counts == 0))[:, None]
    return directions * per_cell * xp.sqrt(xp.maximum(sizes, 0) * counts.max())


def _with_loadings(xp: Any, model: Model, which: Array, loadings: Array) -> Model:
    """These components get the variances and the α that the updates would leave alone."""
    w, prior, d = model.w, model.prior.alpha, (model.counts > 0).sum(dtype=loadings.dtype)
    evidence = model.tau.mean * model.counts
    # With e an average of the evidence, α solves b α² + (b e − a) α = e (a + d/2).
    shares = (evidence > 0)[:, None] / (1 + evidence[:, None] / model.alpha.mean)
    e = evidence @ shares / shares.sum(axis=0)
    a, b = prior.concentration, prior.rate + (loadings**2).sum(axis=0) / 2
    linear = b * e - a
    half_sum = (xp.abs(linear) + xp.hypot(linear, 2 * xp.sqrt(b * e * (a + d / 2)))) / 2
    alpha = xp.where(linear < 0, half_sum / b, e * (a + d / 2) / half_sum)
    # That is only nearly their fixed point, so what has settled is left to them.
    is_settled = (loadings == w.mean).all(axis=0) & (xp.abs(alpha / model.alpha.mean - 1) < 0.25)
    which = which & ~(is_settled & (w.cov[0].diagonal() > 0))
    variance = 1 / (alpha + evidence[: len(w.cov), None, None])
    cov = xp.where(which[:, None] | which, xp.eye(w.dim, dtype=w.dtype) * variance, w.cov)
    rate = xp.where(which, model.alpha.concentration / alpha, model.alpha.rate)
    w = gj.Gaussian._of(xp.where(which, loadings, w.mean), cov)
    return model._replace(w=w, alpha=gj.Gamma._of(model.alpha.concentration, rate))
