"""Square roots and supports of one example's possibly singular covariance."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gaussjax._fusion import in_any_example, rarely
from gaussjax._operation import nan_unless
from gaussjax.linalg import _definite
from gaussjax.linalg._basic import (
    deviations,
    diagonal,
    diagonal_matrix,
    dot,
    epsilon,
    identity_like,
    mask_rows,
    restrict,
)
from gaussjax.linalg._triangular import log_abs_det, solve_lower, triangularise

Arrays = tuple[Array, ...]
Pair = tuple[Array, Array]


def default_rtol(cov: Array) -> float:
    """The share of a coordinate's variance that rounding can leave unexplained."""
    return 8 * max(len(cov), 4) * epsilon(cov)


def is_semidefinite(cov: Array) -> Array:
    """Judged on the correlation scale, where zero variance allows no covariance."""
    variance = diagonal(cov)
    varies = variance > 0
    padded = cov + diagonal_matrix(math.sqrt(epsilon(cov)) * variance)
    return _definite.is_definite(restrict(varies, padded)) & jnp.all(varies[:, None] | (cov == 0))


def square_root(cov: Array) -> Array:
    """A d × d matrix F with F Fᵀ = cov: the Cholesky factor unless that needs pivoting."""
    return _root_and_pivots(cov)[0]


def lower_root(cov: Array) -> Array:
    root = square_root(cov)
    return rarely(jnp.any(jnp.triu(root, 1) != 0), lambda: triangularise(root), root)


@jax.custom_jvp
def _root_and_pivots(cov: Array) -> tuple[Array, Array]:
    """F, and the matrix of zeros and ones that picks its pivot rows in order."""
    varies = diagonal(cov) > 0
    varying = restrict(varies, cov)
    is_clear = jnp.all(_definite.cancellation(varying) < 0.125 / default_rtol(cov))
    is_clear &= jnp.all(varies[:, None] | (cov == 0))
    usual = (
        mask_rows(varies, _definite.unchecked_cholesky(varying)),
        mask_rows(varies, identity_like(cov)),
    )
    return rarely(~is_clear, lambda: _pivoted_root(cov), usual)


@_root_and_pivots.defjvp
def _root_and_pivots_jvp(primals: Arrays, tangents: Arrays) -> tuple[Pair, Pair]:
    """The pivots stay put, so this holds along perturbations that keep the rank."""
    root, pivots = _root_and_pivots(*primals)
    triangle = _pivot_triangle(root, pivots)
    half = solve_lower(triangle, dot(pivots, tangents[0]))
    whitened = solve_lower(triangle, dot(pivots, half.T))
    upper_half = jnp.triu(whitened) - 0.5 * diagonal_matrix(diagonal(whitened))
    return (root, pivots), (half.T - dot(root, upper_half), jnp.zeros_like(pivots))


def _pivot_triangle(root: Array, pivots: Array) -> Array:
    return dot(pivots, root) + diagonal_matrix(1 - pivots.sum(axis=1))


def _pivoted_root(cov: Array) -> tuple[Array, Array]:
    """Pivot on the correlation scale, or failing that on the scale of the largest variance.

    The second suits a posterior, whose rounding errors have the size of a prior we never see.
    """
    variance = jnp.maximum(diagonal(cov), 0)

    def attempt(scale: Array, slack: float) -> tuple[Array, Array, Array]:
        root, pivots = _pivoted_cholesky(cov, scale, default_rtol(cov) / 8)
        allowed = slack * math.sqrt(epsilon(cov)) * jnp.outer(scale, scale)
        return root, pivots, jnp.all(jnp.abs(cov - dot(root, root.T)) <= allowed)

    first, largest = attempt(deviations(variance), 1), jnp.sqrt(variance.max())
    root, pivots, fits = rarely(
        ~first[2], lambda: attempt(jnp.full_like(variance, largest), 8), first
    )
    return nan_unless(fits, root), pivots


def _pivoted_cholesky(cov: Array, scale: Array, rtol: float) -> tuple[Array, Array]:
    """Take the largest unexplained variance, relative to `scale`², until all are under `rtol`."""
    scale = jnp.where(scale > 0, scale, 1)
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
    _, columns, pivots, _ = lax.while_loop(
        lambda state: in_any_example(state[-1].max() > rtol), eliminate, start
    )
    return scale[:, None] * columns.T, jax.nn.one_hot(pivots, len(cov), dtype=cov.dtype)


def _first_largest(x: Array) -> Array:
    """Its index; near ties go to the first, so that rounding does not reorder the pivots."""
    return jnp.argmax(x >= 0.999 * x.max())


class Support(NamedTuple):
    """The subspace that a centred Gaussian lives on: x = spread @ pivots @ x, where not free."""

    is_free: Array
    pivots: Array
    spread: Array


def covariance_support(cov: Array, rtol: float | None) -> Support:
    fixed = lax.stop_gradient(cov)
    rtol = default_rtol(cov) if rtol is None else rtol
    root, pivots = _pivoted_cholesky(fixed, deviations(diagonal(fixed)), rtol)
    scale = deviations(diagonal(fixed))
    allowed = (rtol + math.sqrt(epsilon(cov))) * jnp.outer(scale, scale)
    is_valid = jnp.all(jnp.abs(fixed - dot(root, root.T)) <= allowed)
    rows = dot(pivots, cov)
    block = dot(rows, pivots.T) + diagonal_matrix(1 - pivots.sum(axis=1))
    spread = nan_unless(is_valid, _definite.solve(block, rows).T)
    return Support(pivots.sum(axis=0) > 0, pivots, spread)


def factor_support(rows: Array, rtol: float | None) -> Support:
    """The same for the covariance rows rowsᵀ, by pivoted Gram-Schmidt on the rows."""
    rtol = default_rtol(rows.T) ** 2 if rtol is None else rtol
    fixed = lax.stop_gradient(rows)
    length = jnp.linalg.norm(fixed, axis=1, keepdims=True)

    def project_out(remainder: Array, _: None) -> tuple[Array, Array]:
        unexplained = jnp.sum(remainder * remainder, axis=1)
        index = jnp.where(unexplained.max() > rtol, _first_largest(unexplained), -1)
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
