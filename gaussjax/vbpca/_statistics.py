"""The sums over rows through which the data reach every kind of fit."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from gaussjax.linalg._basic import dot
from gaussjax.vbpca._algebra import pack, packed_outer, times, unpack
from gaussjax.vbpca._latents import centred_rows, infer
from gaussjax.vbpca._posterior import Posterior
from gaussjax.vbpca._rows import Rows, Table
from gaussjax.vbpca.model import Prior

# Every cell is taken to be uncertain by this many rounding errors, so noise never reaches zero.
_ROUNDING_ERRORS = 4


class LatentSums(NamedTuple):
    """Sums of 1, m, mmᵀ and Σ over some rows, where m and Σ are a row's latent mean and covariance.

    They lie side by side, the matrices packed, so that one product with a mask makes them all.
    """

    array: Array

    @property
    def n(self) -> Array:
        return self._part(0)[:, 0]

    @property
    def m(self) -> Array:
        return self._part(1)

    @property
    def mm(self) -> Array:
        return unpack(self._part(2))

    @property
    def cov(self) -> Array:
        return unpack(self._part(3))

    @property
    def gram(self) -> Array:
        """⟨XᵀX⟩."""
        return unpack(self._part(2) + self._part(3))

    def _part(self, index: int) -> Array:
        q = math.isqrt(self.array.shape[1]) - 1  # the length is 1 + q + q(q + 1)
        return jnp.split(self.array, [1, 1 + q, 1 + q + q * (q + 1) // 2], axis=1)[index]


class Statistics(NamedTuple):
    """The data enter through r = t − ⟨w⟩ᵀm − ⟨μ⟩, as raw moments cancel when noise is small."""

    by_feature: LatentSums  # over the rows that observe each, or once if all see the same
    overall: LatentSums  # over all rows, with a leading axis of one
    counts: Array  # (d,) observed cells, which `by_feature.n` may discount
    r: Array  # (d,)
    rm: Array  # (d, q)
    rr: Array  # (d,)
    latent_cost: Array  # KL(q(X) ‖ p(X)), and what discounts take from the likelihood

    def pull(self, w: Array) -> Array:
        """Σₙ ⟨(t − wᵀx − μ) x⟩ at the w that these were measured at: the likelihood's slope / τ."""
        return self.rm - times(self.by_feature.cov, w)


def statistics(table: Table, posterior: Posterior, prior: Prior) -> Statistics:
    """One pass over the table, with each row's latents at their optimum."""
    return table.total(_chunk_statistics, posterior, prior, row_size=posterior.w.dim**2)


def _chunk_statistics(rows: Rows, posterior: Posterior, prior: Prior) -> Statistics:
    centred, ones = centred_rows(rows, posterior, prior)
    m, cov, logdet_precision, weights = infer(posterior, centred, rows.observed)
    r = centred - dot(m, posterior.w.mean.T)
    weighted_r = weights * r
    if rows.is_complete:
        # One covariance and one row of weights stand for all the rows.
        n, means, outer = (
            dot(ones, ones)[None],
            dot(ones, m)[None],
            pack(dot(m.T, m)[None]),
        )
    else:
        n, means, outer = ones, m, packed_outer(m)
    terms = jnp.column_stack([n, means, outer, n[:, None] * pack(cov)])
    overall = LatentSums(dot(jnp.ones_like(n), terms)[None])

    discount = jnp.log(jnp.where(weights > 0, weights, 1)).sum(axis=1)
    cost = jnp.trace(overall.gram[0]) + dot(n, logdet_precision - discount - m.shape[1])
    return Statistics(
        by_feature=LatentSums(dot(weights.T, terms)),
        overall=overall,
        counts=jnp.broadcast_to(dot(n, jnp.ceil(weights)), centred.shape[1:]),
        r=dot(ones, weighted_r),
        rm=dot(weighted_r.T, m),
        rr=jnp.sum(weighted_r * r, axis=0),
        latent_cost=cost / 2,
    )


def squared_error(
    stats: Statistics, posterior: Posterior, measured_at: Posterior | None = None
) -> Array:
    """Σₙ ⟨(t − wᵀx − μ)²⟩ for each feature; the posterior may have moved since `measured_at`."""
    w, mu, sums = posterior.w, posterior.mu, stats.by_feature
    misfit = stats.rr + jnp.sum(w.mean * times(sums.cov, w.mean), axis=1)
    if measured_at is not None:
        moved_w, moved_mu = w.mean - measured_at.w.mean, mu.mean - measured_at.mu.mean
        along_w = times(sums.mm, moved_w) + 2 * (moved_mu[:, None] * sums.m - stats.rm)
        misfit += jnp.sum(moved_w * along_w, axis=1) + moved_mu * (sums.n * moved_mu - 2 * stats.r)
    per_cell = mu.variance + (_ROUNDING_ERRORS * jnp.finfo(w.dtype).eps) ** 2
    return jnp.maximum(misfit, 0) + jnp.sum(w.cov * sums.gram, axis=(1, 2)) + sums.n * per_cell
