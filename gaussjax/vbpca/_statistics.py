"""The sums over rows through which the data reach every kind of fit."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from gaussjax.vbpca._algebra import diagonals, matmul, pack, packed_outer, times, unpack
from gaussjax.vbpca._latents import centred_rows, infer
from gaussjax.vbpca._posterior import Posterior
from gaussjax.vbpca._rows import Rows, Table
from gaussjax.vbpca.model import Prior

# Every cell is taken to be uncertain by this many rounding errors, so noise never reaches zero.
_ROUNDING_ERRORS = 4


class Statistics(NamedTuple):
    """Sums over the rows that observe each feature, then sums over all rows.

    m and Σ are a row's latent mean and covariance. The data enter through the residual
    r = t − ⟨w⟩ᵀm − ⟨μ⟩, because raw moments would cancel when the noise is small. A leading
    axis of length one is shared by all features.
    """

    count: Array  # (d,) observed cells
    weight: Array  # (d,) the same, less any discount
    m: Array  # (d, q)
    packed_mm: Array  # (d, q(q + 1)/2)
    packed_cov: Array  # (d, q(q + 1)/2)
    r: Array  # (d,)
    rm: Array  # (d, q)
    rr: Array  # (d,)

    n_rows: Array
    latent_sum: Array  # (q,) Σ m
    latent_gram: Array  # (q, q) ⟨XᵀX⟩
    latent_cost: Array  # KL(q(X) ‖ p(X)), and what discounts take from the likelihood

    @property
    def gram(self) -> Array:
        """⟨XᵀX⟩ over the rows that observe each feature."""
        return unpack(self.packed_mm + self.packed_cov)


def statistics(table: Table, posterior: Posterior, prior: Prior) -> Statistics:
    """One pass over the table, with each row's latents at their optimum."""
    return table.total(_chunk_statistics, posterior, prior, row_size=posterior.w.dim**2)


def _chunk_statistics(rows: Rows, posterior: Posterior, prior: Prior) -> Statistics:
    centred, ones = centred_rows(rows, posterior, prior)
    m, cov, logdet_precision, weights = infer(posterior, centred, rows.observed)
    r = centred - matmul(m, posterior.w.mean.T)
    weighted_r = weights * r
    if rows.observed is None:
        # One covariance and one row of weights stand for all the rows.
        multiplicity = jnp.sum(ones**2)[None]
        by_row = (ones[:, None] * m).sum(axis=0, keepdims=True), pack(matmul(m.T, m)[None])
    else:
        multiplicity, by_row = ones, (m, packed_outer(m))

    trace = diagonals(cov).sum(axis=1)
    discount = jnp.log(jnp.where(weights > 0, weights, 1)).sum(axis=1)
    cost = matmul(multiplicity, trace - m.shape[1] + logdet_precision - discount) + jnp.sum(m**2)
    counted_cov = multiplicity[:, None] * pack(cov)
    per_feature = centred.shape[1:]
    return Statistics(
        count=jnp.broadcast_to(matmul(multiplicity, jnp.ceil(weights)), per_feature),
        weight=jnp.broadcast_to(matmul(multiplicity, weights), per_feature),
        m=matmul(weights.T, by_row[0]),
        packed_mm=matmul(weights.T, by_row[1]),
        packed_cov=matmul(weights.T, counted_cov),
        r=matmul(ones, weighted_r),
        rm=matmul(weighted_r.T, m),
        rr=jnp.sum(weighted_r * r, axis=0),
        n_rows=multiplicity.sum(),
        latent_sum=matmul(ones, m),
        latent_gram=matmul(m.T, m) + unpack(counted_cov.sum(axis=0, keepdims=True))[0],
        latent_cost=cost / 2,
    )


def squared_error(stats: Statistics, measured_at: Posterior, posterior: Posterior) -> Array:
    """Σₙ ⟨(t − wᵀx − μ)²⟩ for each feature, under a posterior that may have moved since."""
    w, mu = posterior.w, posterior.mu
    moved_w, moved_mu = w.mean - measured_at.w.mean, mu.mean - measured_at.mu.mean
    along_w = times(unpack(stats.packed_mm), moved_w) + 2 * (moved_mu[:, None] * stats.m - stats.rm)
    misfit = stats.rr + jnp.sum(moved_w * along_w, axis=1)
    misfit += moved_mu * (stats.weight * moved_mu - 2 * stats.r)
    from_latents = jnp.sum(w.mean * times(unpack(stats.packed_cov), w.mean), axis=1)
    from_parameters = jnp.sum(w.cov * stats.gram, axis=(1, 2)) + stats.weight * mu.variance
    rounding = stats.weight * (_ROUNDING_ERRORS * jnp.finfo(w.dtype).eps) ** 2
    return jnp.maximum(misfit + from_latents, 0) + from_parameters + rounding
