"""The sums over rows through which the data reach every kind of fit."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

import gaussjax as gj
from gaussjax.forms.base import LOG_TWO_PI
from gaussjax.linalg._basic import diagonal, dot, einsum
from gaussjax.vbpca._latents import Care, Latents, care_for, latents, times
from gaussjax.vbpca._rows import Rows, Table
from gaussjax.vbpca.model import Model

# Every cell is taken to be uncertain by this many rounding errors, so noise never reaches zero.
_ROUNDING_ERRORS = 4


class LatentSums(NamedTuple):
    """Sums of 1, ⟨x⟩ and ⟨xxᵀ⟩, for each of several sets of rows."""

    n: Array
    x: Array
    gram: Array


class Statistics(NamedTuple):
    """The data enter through e = t − ⟨w⟩ᵀx − ⟨μ⟩, as raw moments cancel when noise is small."""

    overall: LatentSums  # of one set, all rows
    by_feature: LatentSums  # of the rows that observe each feature, or of one set if all do
    counts: Array  # (d,) observed cells, which `by_feature.n` may discount
    e: Array  # (d,) Σ⟨e⟩
    ex: Array  # (d, q) Σ⟨e x⟩
    ee: Array  # (d,) Σ⟨e²⟩
    blur: Array  # (d,) the part of that from the variance of x
    sketch: Array  # (d, k) Σ⟨e⟩⟨e⟩ᵀ times the probes
    latent_cost: Array


def statistics(table: Table, model: Model, probes: Array) -> Statistics:
    """One pass over the table, with each row's latents at their optimum."""
    return table.total(_statistics, model, care_for(model), probes)


def _statistics(rows: Rows, model: Model, care: Care | None, probes: Array) -> Statistics:
    found = latents(rows, model, care)
    (x, _, trust, centred, _), w = found, model.w.mean
    weights = jnp.where(jnp.any(trust > 0, axis=1), rows.weights, 0)
    cells = weights[:, None] * trust
    if len(trust) == 1:  # all features meet the same rows
        overall = _latent_sums(x, weights[None])
        by_feature = LatentSums(*(einsum("sd,s...->d...", trust, part) for part in overall))
        spread = by_feature.n[:, None, None] * x.cov
    else:
        both = _latent_sums(x, jnp.column_stack([weights, cells]).T)
        overall, by_feature = (LatentSums(*(part[i] for part in both)) for i in _FIRST_AND_REST)
        spread = gj.expected_gram(gj.Gaussian(jnp.zeros_like(w[:1]), x.cov), cells.T)
    e = jnp.where(trust > 0, centred - dot(x.mean, w.T), 0)
    weighted, spread_w = cells * e, times(spread, w)
    blur = jnp.sum(w * spread_w, axis=1)
    return Statistics(
        overall,
        by_feature,
        counts=jnp.broadcast_to(jnp.sum(weights[:, None] * jnp.ceil(trust), axis=0), blur.shape),
        e=weighted.sum(axis=0),
        ex=dot(weighted.T, x.mean) - spread_w,
        ee=jnp.sum(weighted * e, axis=0) + blur,
        blur=blur,
        sketch=dot(weighted.T, dot(trust * e, probes)),
        latent_cost=jnp.sum(weights * latent_costs(found)),
    )


_FIRST_AND_REST = slice(1), slice(1, None)


def _latent_sums(x: gj.Gaussian, sets: Array) -> LatentSums:
    return LatentSums(sets.sum(axis=1), dot(sets, x.mean), gj.expected_gram(x, sets))


def latent_costs(found: Latents) -> Array:
    """KL(q(x) ‖ p(x)) for each row, and what discounts take from its likelihood."""
    x, entropy, *_, forgone = found
    squares = jnp.sum(x.mean**2, axis=1) + diagonal(x.cov).sum(axis=1)
    return (squares + x.dim * LOG_TWO_PI) / 2 - entropy + forgone


def squared_error(stats: Statistics, model: Model, measured_at: Model | None = None) -> Array:
    """Σₙ ⟨(t − wᵀx − μ)²⟩ for each feature; the model may have moved since `measured_at`."""
    w, mu, sums, misfit = model.w, model.mu, stats.by_feature, stats.ee
    if measured_at is not None:
        moved_w, moved_mu = w.mean - measured_at.w.mean, mu.mean - measured_at.mu.mean
        along_w = times(sums.gram, moved_w) + 2 * (moved_mu[:, None] * sums.x - stats.ex)
        misfit += jnp.sum(moved_w * along_w, axis=1) + moved_mu * (sums.n * moved_mu - 2 * stats.e)
    per_cell = mu.variance + (_ROUNDING_ERRORS * jnp.finfo(w.dtype).eps) ** 2
    return jnp.maximum(misfit, 0) + jnp.sum(w.cov * sums.gram, axis=(1, 2)) + sums.n * per_cell
