"""The model that a fit starts from."""

from typing import Any

import jax.numpy as jnp
from jax import Array

import gaussjax as gj
from gaussjax.linalg._basic import dot
from gaussjax.vbpca._host import on_host
from gaussjax.vbpca._moves import by_chance, loadings_along, with_more
from gaussjax.vbpca._residual import Residual, first_probes, next_probes, scaled, spectrum
from gaussjax.vbpca._rows import Rows, Table
from gaussjax.vbpca._units import Moments, cast, standardised
from gaussjax.vbpca.model import Model, Prior

_POWER_ITERATIONS = 3
_GAP = 3  # a ratio of eigenvalues that the noise from filling holes does not reach


def first_model(
    table: Table, prior: Prior, moments: Moments, n_components: int, keeps_all: bool
) -> Model:
    """The principal components of the table with its holes filled by column means.

    Unless it `keeps_all`, it leaves out those that look like noise, for the search to find.
    """
    blank = _blank(prior, moments, n_components=n_components, is_complete=table.is_complete)
    probes = first_probes(blank)
    for _ in range(_POWER_ITERATIONS):
        sketch = table.total(_sketch, blank.mu.mean, probes)
        residual = scaled(probes, sketch, blank.counts, blank.counts)
        probes = next_probes(residual)
    variance = (moments.variance / prior.scale**2).sum().astype(blank.w.dtype)
    return _with_principal_components(blank, residual, variance, keeps_all)


@on_host
def resumed(xp: Any, start: Model, prior: Prior, counts: Array, *, is_complete: bool) -> Model:
    """`start` under this prior, with the covariances laid out as sweeps will give them."""
    model = standardised(cast(start._replace(prior=prior, counts=counts), dtype=prior.center.dtype))
    w, length = model.w, _covariances(prior, is_complete)
    cov = w.cov.mean(axis=0) if length == 1 else w.cov
    return model._replace(w=gj.Gaussian._of(w.mean, xp.broadcast_to(cov, (length, w.dim, w.dim))))


def _covariances(prior: Prior, is_complete: bool) -> int:
    """One serves if every row of W meets the same rows of data with the same noise."""
    return 1 if is_complete and not prior.scale.ndim else len(prior.center)


@on_host
def _blank(
    xp: Any, prior: Prior, moments: Moments, *, n_components: int, is_complete: bool
) -> Model:
    """In standard units, with no component and unit noise."""
    (counts, mean, _), q, dtype = moments, n_components, prior.center.dtype
    tau = prior.tau.concentration + (counts if prior.scale.ndim else counts.sum()) / 2
    alpha = xp.full(q, prior.alpha.concentration + (counts > 0).sum(dtype=dtype) / 2)
    cov = xp.zeros((_covariances(prior, is_complete), q, q), dtype)
    model = Model(
        gj.Gaussian._of(xp.zeros((len(counts), q), dtype), cov),
        gj.DiagonalGaussian._of(xp.where(counts > 0, mean, prior.center), xp.zeros_like(mean)),
        gj.Gamma._of(alpha, alpha * xp.mean(prior.scale**2)),
        gj.Gamma._of(tau, tau * prior.scale**2),
        prior,
        counts,
    )
    return standardised(model)


def _sketch(rows: Rows, mean: Array, probes: Array) -> Array:
    centred = rows.values - mean[None]
    centred = centred if rows.observed is None else jnp.where(rows.observed, centred, 0)
    return dot(centred.T, rows.weights[:, None] * dot(centred, probes))


@on_host
def _with_principal_components(
    xp: Any, blank: Model, residual: Residual, variance: Array, keeps_all: Array
) -> Model:
    (directions, sizes), counts = spectrum(residual), blank.counts
    place, d = xp.arange(len(sizes), dtype=sizes.dtype), (counts > 0).sum(dtype=sizes.dtype)
    # With d or n − 1 components nothing would be left over, and the noise would take ages to find.
    is_real = place < xp.clip(xp.minimum(d - 1, counts.max() - 2), 1, blank.w.dim)
    is_real &= sizes > 64 * xp.finfo(sizes.dtype).eps * sizes[0]
    # The noise under which even the weakest component just stands out from chance. More would kill
    # true components, and with much less the spare ones take hundreds of sweeps to die.
    weakest = xp.where(is_real[0], xp.min(sizes, where=is_real, initial=xp.inf), 1)
    noise = weakest / by_chance(xp, counts)
    # Past a gap, a flat rest is noise, or holds what only the search can tell from noise.
    rest = (variance - xp.cumsum(sizes) + sizes) / xp.maximum(d - place, 1)
    is_flat = sizes < _GAP * by_chance(xp, counts) * rest
    is_gap = (xp.roll(sizes, 1) > _GAP * sizes) & is_flat
    is_real &= (xp.cumsum(is_gap) == 0) | keeps_all
    signal = is_real * xp.maximum(sizes - noise, weakest / 2)
    model = blank._replace(
        mu=gj.DiagonalGaussian._of(blank.mu.mean, xp.full_like(counts, noise / counts.max())),
        tau=gj.Gamma._of(blank.tau.concentration, blank.tau.concentration * noise),
    )
    return with_more(model, loadings_along(xp, directions, signal, residual))
