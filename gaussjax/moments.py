"""Expectations of products of a Gaussian's coordinates."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gaussjax._arguments import ArrayLike, as_floats, broadcast_batches, is_traced, require_shape
from gaussjax._errors import bad_matrix_error, first_bad_example
from gaussjax._operands import operand
from gaussjax._operation import nan_unless, run, run_unchecked
from gaussjax.forms import AnyGaussian, DiagonalGaussian, Gaussian, LowRankGaussian
from gaussjax.forms.base import require_gaussian
from gaussjax.linalg._basic import diagonal_matrix, dot, symmetric
from gaussjax.linalg._sums import shares_terms, sum_of_outer_products, sums_of_moments, weighted_sum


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
    return _against_second_moment(g, symmetric(a))


def _against_second_moment(g: AnyGaussian, symmetric_matrix: Array) -> Array:
    moment = g.mean[:, None] * g.mean[None] + g._untidy_covariance()
    return nan_unless(g._has_valid_spread(), jnp.sum(symmetric_matrix * moment))


def expected_quartic(g: AnyGaussian, a: ArrayLike, b: ArrayLike) -> Array:
    """⟨(xᵀAx)(xᵀBx)⟩ = ⟨xᵀAx⟩⟨xᵀBx⟩ + 2 tr(AΣBΣ) + 4 mᵀAΣBm, for the symmetric parts."""
    require_gaussian("g", g)
    first, second = operand("a", a, g, g.dim, g.dim), operand("b", b, g, g.dim, g.dim)
    return run(_expected_quartic, g=g, a=first, b=second)


def _expected_quartic(g: AnyGaussian, a: Array, b: Array) -> Array:
    a, b = symmetric(a), symmetric(b)
    cov_a, cov_b = g._times(a), g._times(b)
    covariance = 2 * jnp.sum(cov_a * cov_b.T) + 4 * jnp.sum(dot(a, g.mean) * dot(cov_b, g.mean))
    return _against_second_moment(g, a) * _against_second_moment(g, b) + covariance


def expected_gram(g: AnyGaussian, weights: ArrayLike | None = None) -> Array:
    """Σᵢ ⟨wᵢwᵢᵀ⟩ over the last batch axis: ⟨WᵀW⟩ for a matrix with independent Gaussian rows.

    `weights` of shape (..., n) gives one weighted sum for each leading index. A row of weight zero
    may hold anything.
    """
    require_gaussian("g", g)
    if not g.batch_shape:
        raise ValueError("g has batch shape (), expected (..., n): the sum runs over its last axis")
    if weights is not None:
        weights = as_floats("weights", weights, g.dtype)
        require_shape("weights", weights, g.batch_shape[-1], why="for the last batch axis of g")
        broadcast_batches({"g": g.batch_shape, "weights": weights.shape})
    total, is_bad = _checked_gram(g, weights)
    if not is_traced(is_bad) and (is_bad := np.asarray(is_bad)).any():
        rows = is_bad.reshape(-1, *is_bad.shape[is_bad.ndim - len(g.batch_shape) :]).any(axis=0)
        raise bad_matrix_error(*first_bad_example(rows, {"g": g._without_data()}))
    return total


@jax.jit
def _checked_gram(g: AnyGaussian, weights: Array | None) -> tuple[Array, Array]:
    """The sums, and which of their terms are bad."""
    weights = jnp.ones(g.batch_shape[-1:], g.dtype) if weights is None else weights
    rank = max(weights.ndim, len(g.batch_shape))
    weights = lax.expand_dims(weights, range(rank - weights.ndim))
    g = g[(None,) * (rank - len(g.batch_shape))]
    if isinstance(g, Gaussian) and g.cov.shape[-3] != 1 and shares_terms(weights, g.mean, g.cov):
        total, is_valid = sums_of_moments(weights, g.mean, g.cov)
        return total, (weights != 0) & ~is_valid
    is_bad = (weights != 0) & ~jnp.asarray(run_unchecked(_has_valid_spread, g=lax.stop_gradient(g)))
    return nan_unless(~is_bad.any(axis=-1)[..., None, None], _expected_gram(g, weights)), is_bad


def _has_valid_spread(g: AnyGaussian) -> Array | bool:
    return g._has_valid_spread()


def _expected_gram(g: AnyGaussian, weights: Array) -> Array:
    total = sum_of_outer_products(weights, g.mean[..., None])
    if isinstance(g, LowRankGaussian):
        total += sum_of_outer_products(weights, g.factor)
    if isinstance(g, LowRankGaussian | DiagonalGaussian):
        diag = weighted_sum(weights, (g.diag if isinstance(g, LowRankGaussian) else g.variance))
        return symmetric(total + diagonal_matrix(diag))
    return symmetric(total + weighted_sum(weights, g.cov))
