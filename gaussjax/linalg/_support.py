"""The subspace that one example's singular Gaussian lives on, found by pivoting."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gaussjax._fusion import in_any_example
from gaussjax._operation import nan_unless
from gaussjax.linalg import _definite
from gaussjax.linalg._basic import deviations, diagonal, diagonal_matrix, dot, epsilon, mask_rows
from gaussjax.linalg._rounding import is_semidefinite
from gaussjax.linalg._triangular import log_abs_det, solve_lower, triangularise

Arrays = tuple[Array, ...]
Tolerance = Array | None


def _default_rtol(cov: Array) -> float:
    """The share of a coordinate's variance that rounding can leave unexplained."""
    return 8 * max(len(cov), 4) * epsilon(cov)


def _pivots(cov: Array, rtol: Array | float) -> Array:
    """Cholesky on the largest share of a variance left, until all are under `rtol`.

    It gives the matrix of zeros and ones that picks the pivot rows in order.
    """
    scale = jnp.where(diagonal(cov) > 0, deviations(diagonal(cov)), 1)
    scaled = cov / scale[:, None] / scale[None]

    def eliminate(state: Arrays) -> Arrays:
        count, columns, pivots, unexplained = state
        is_due, index = unexplained.max() > rtol, _first_largest(unexplained)
        column = (scaled[index] - dot(columns[:, index], columns)) / jnp.sqrt(unexplained[index])
        # By Cauchy-Schwarz no entry can exceed this, so noise cannot grow.
        limit = jnp.sqrt(jnp.maximum(unexplained + rtol, 0))
        column = mask_rows(is_due & (diagonal(cov) > 0), jnp.clip(column, -limit, limit))
        pivot = jnp.where(is_due, index, -1)
        unexplained = jnp.where(jnp.arange(len(cov)) == pivot, -jnp.inf, unexplained - column**2)
        return count + 1, columns.at[count].set(column), pivots.at[count].set(pivot), unexplained

    # The batch steps together, so that each step writes one row instead of selecting among all.
    start: Arrays = (jnp.array(0), jnp.zeros_like(cov), jnp.full(len(cov), -1), diagonal(scaled))
    _, _, pivots, _ = lax.while_loop(
        lambda state: in_any_example(state[-1].max() > rtol), eliminate, start
    )
    return jax.nn.one_hot(pivots, len(cov), dtype=cov.dtype)


def _first_largest(x: Array) -> Array:
    """Its index; near ties go to the first, so that rounding does not reorder the pivots."""
    return jnp.argmax(x >= 0.999 * x.max())


class Support(NamedTuple):
    """The subspace that a centred Gaussian lives on: x = spread @ pivots @ x, where not free."""

    is_free: Array
    pivots: Array
    spread: Array


def covariance_support(cov: Array, rtol: Tolerance) -> Support:
    if not len(cov):
        return axis_aligned_support(jnp.ones(0, bool), cov.dtype)
    fixed = lax.stop_gradient(cov)
    pivots = _pivots(fixed, _default_rtol(cov) if rtol is None else lax.stop_gradient(rtol))
    rows = dot(pivots, cov)
    block = dot(rows, pivots.T) + diagonal_matrix(1 - pivots.sum(axis=1))
    spread = nan_unless(is_semidefinite(fixed), _definite.solve(block, rows).T)
    return Support(pivots.sum(axis=0) > 0, pivots, spread)


def factor_support(rows: Array, rtol: Tolerance) -> Support:
    """The same for the covariance rows rowsᵀ, by pivoted Gram-Schmidt on the rows."""
    if not rows.size:
        return axis_aligned_support(jnp.zeros(len(rows), bool), rows.dtype)
    least = _default_rtol(rows.T) ** 2 if rtol is None else rtol
    fixed = lax.stop_gradient(rows)
    largest = jnp.abs(fixed).max(axis=1, keepdims=True)
    fixed /= jnp.where(largest > 0, largest, 1)  # or small units would vanish when squared
    length = jnp.linalg.norm(fixed, axis=1, keepdims=True)

    def project_out(remainder: Array, _: None) -> tuple[Array, Array]:
        unexplained = jnp.sum(remainder * remainder, axis=1)
        index = jnp.where(unexplained.max() > least, _first_largest(unexplained), -1)
        pivot = jax.nn.one_hot(index, len(rows), dtype=rows.dtype)
        direction = dot(pivot, remainder) / jnp.sqrt(jnp.maximum(dot(pivot, unexplained), 1e-36))
        remainder -= jnp.outer(dot(remainder, direction), direction)
        return mask_rows(pivot == 0, remainder), pivot

    unit_rows = fixed / jnp.where(length > 0, length, 1)
    _, pivots = lax.scan(project_out, unit_rows, length=min(rows.shape))
    basis = dot(pivots, rows)
    unused = diagonal_matrix(1 - pivots.sum(axis=1))
    lower = triangularise(jnp.concatenate([basis, unused], axis=1))
    coordinates = dot(solve_lower(lower, basis), rows.T)
    return Support(
        pivots.sum(axis=0) > 0, pivots, solve_lower(lower, coordinates, transpose=True).T
    )


def log_volume(support: Support) -> Array:
    """The log of the factor by which `spread` stretches volume."""
    unused = diagonal_matrix(1 - support.pivots.sum(axis=1))
    return log_abs_det(triangularise(jnp.concatenate([support.spread.T, unused], axis=1)))


def axis_aligned_support(is_free: Array, dtype: Any) -> Support:
    """Independent coordinates, each free or fixed at its mean."""
    return Support(
        is_free, jnp.zeros((0, len(is_free)), dtype), jnp.zeros((len(is_free), 0), dtype)
    )
