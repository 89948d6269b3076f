"""Expectations of products of a Gaussian's coordinates."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from gaussjax._arguments import ArrayLike, as_floats, broadcast_batches, require_shape
from gaussjax._operation import nan_unless, operand, run
from gaussjax.forms import AnyGaussian, DiagonalGaussian, LowRankGaussian
from gaussjax.forms.base import require_gaussian
from gaussjax.linalg._basic import HIGHEST, dot, symmetric

# `expected_gram` holds at most this many entries of outer products at a time.
_CHUNK_ENTRIES = 2**20


def second_moment(g: AnyGaussian) -> Array:
    """⟨wwᵀ⟩ = mmᵀ + Σ for each batch element."""
    require_gaussian("g", g)
    return run(_second_moment, g=g)


def _second_moment(g: AnyGaussian) -> Array:
    return nan_unless(g._has_valid_spread(), g.mean[:, None] * g.mean[None] + g._covariance())


def expected_quadratic(g: AnyGaussian, a: ArrayLike) -> Array:
    """⟨xᵀAx⟩ = tr(AΣ) + mᵀAm."""
    require_gaussian("g", g)
    return run(_expected_quadratic, g=g, a=operand("a", a, g, g.dim, g.dim))


def _expected_quadratic(g: AnyGaussian, a: Array) -> Array:
    total = jnp.sum(a * g._covariance()) + jnp.sum(g.mean * dot(a, g.mean))
    return nan_unless(g._has_valid_spread(), total)


def expected_quartic(g: AnyGaussian, a: ArrayLike, b: ArrayLike) -> Array:
    """⟨(xᵀAx)(xᵀBx)⟩ = ⟨xᵀAx⟩⟨xᵀBx⟩ + 2 tr(AΣBΣ) + 4 mᵀAΣBm, for the symmetric parts."""
    require_gaussian("g", g)
    first, second = operand("a", a, g, g.dim, g.dim), operand("b", b, g, g.dim, g.dim)
    return run(_expected_quartic, g=g, a=first, b=second)


def _expected_quartic(g: AnyGaussian, a: Array, b: Array) -> Array:
    a, b = symmetric(a), symmetric(b)
    cov_a, cov_b = g._times(a), g._times(b)
    covariance = 2 * jnp.sum(cov_a * cov_b.T) + 4 * jnp.sum(dot(a, g.mean) * dot(cov_b, g.mean))
    return _expected_quadratic(g, a) * _expected_quadratic(g, b) + covariance


def expected_gram(g: AnyGaussian, weights: ArrayLike | None = None) -> Array:
    """Σᵢ ⟨wᵢwᵢᵀ⟩ over the last batch axis: ⟨WᵀW⟩ for a matrix with independent Gaussian rows.

    `weights` of shape (..., n) gives one weighted sum for each leading index.
    """
    require_gaussian("g", g)
    if not g.batch_shape:
        raise ValueError("g has batch shape (), expected (..., n): the sum runs over its last axis")
    if weights is not None:
        weights = as_floats("weights", weights, g.dtype)
        require_shape("weights", weights, g.batch_shape[-1], why="for the last batch axis of g")
        broadcast_batches({"g": g.batch_shape, "weights": weights.shape})
    return _expected_gram(g, weights)


@jax.jit
def _expected_gram(g: AnyGaussian, weights: Array | None) -> Array:
    if weights is None:
        weights = jnp.ones_like(g.mean, shape=g.batch_shape[-1:])
    rank = max(weights.ndim, len(g.batch_shape))
    weights = lax.expand_dims(weights, range(rank - weights.ndim))
    g = g[(None,) * (rank - len(g.batch_shape))]
    total = _sum_of_outer_products(weights, g.mean[..., None])
    if isinstance(g, LowRankGaussian):
        total += _sum_of_outer_products(weights, g.factor)
    if isinstance(g, LowRankGaussian | DiagonalGaussian):
        diag = _weighted_sum(weights, (g.diag if isinstance(g, LowRankGaussian) else g.variance))
        return symmetric(total + jnp.vectorize(jnp.diag, signature="(d)->(d,d)")(diag))
    return symmetric(total + _weighted_sum(weights, g.cov, "ij"))


def _weighted_sum(weights: Array, terms: Array, event: str = "i") -> Array:
    weights = _merged_if_shared(weights, terms.shape[-1 - len(event)])
    return jnp.einsum(f"...n,...n{event}->...{event}", weights, terms, precision=HIGHEST)


def _merged_if_shared(weights: Array, count: int) -> Array:
    return weights.sum(axis=-1, keepdims=True) if count == 1 else weights


def _sum_of_outer_products(weights: Array, columns: Array) -> Array:
    """Σₙ weightₙ Cₙ Cₙᵀ for `columns` (..., n, q, r), never holding all n products."""
    count, dim = columns.shape[-3:-1]
    weights = _merged_if_shared(weights, count)
    sums_per_matrix = math.prod(weights.shape[:-1]) // max(math.prod(columns.shape[:-3]), 1)
    if sums_per_matrix <= 1:
        weighted = weights[..., None, None] * columns
        return jnp.einsum("...nir,...njr->...ij", weighted, columns, precision=HIGHEST)

    def chunk(start: Array | int, length: int) -> Array:
        part = lax.dynamic_slice_in_dim(columns, start, length, axis=-3)
        if part.shape[-1] == 1:
            products = part * part.mT
        else:
            products = jnp.matmul(part, part.mT, precision=HIGHEST)
        return _weighted_sum(lax.dynamic_slice_in_dim(weights, start, length, -1), products, "ij")

    length = max(_CHUNK_ENTRIES // max(dim, 1) ** 2, 1)
    whole, left_over = divmod(count, length)
    total = chunk(whole * length, left_over)
    add_chunk = jax.checkpoint(lambda i, total: total + chunk(i * length, length))
    return lax.fori_loop(0, whole, add_chunk, total) if whole else total
