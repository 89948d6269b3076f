"""Triangular factors of one example."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from gaussjax.linalg._basic import deviations, diagonal, diagonal_matrix, dot, epsilon

_MOST_UNROLLED = 8


def solve_lower(lower: Array, b: Array, *, transpose: bool = False) -> Array:
    """L⁻¹b or L⁻ᵀb for a vector or matrix `b`, reading only the lower triangle."""
    columns = b[:, None] if b.ndim == 1 else b
    return lax.linalg.triangular_solve(
        lower, columns, left_side=True, lower=True, transpose_a=transpose
    ).reshape(b.shape)


def log_abs_det(lower: Array) -> Array:
    return jnp.sum(jnp.log(jnp.abs(diagonal(lower))))


def live_pivots(lower: Array) -> Array:
    """Which rows of a triangularised factor reach, beyond rounding, outside those above them."""
    rounding = 2 * math.sqrt(len(lower)) * epsilon(lower)
    return jnp.square(diagonal(lower)) > rounding**2 * jnp.sum(lower * lower, axis=1)


def triangularise(rows: Array) -> Array:
    """The lower-triangular L, with no negative pivot, for which L Lᵀ = rows rowsᵀ."""
    missing = max(len(rows) - rows.shape[1], 0)
    return lq(jnp.pad(rows, ((0, 0), (0, missing))) if missing else rows)[0]


def triangularise_joint(corner: Array, top: Array, lower: Array) -> Array:
    """`triangularise` of [[corner, top], [0, lower]], for triangular `corner` and `lower`.

    With m rows in `top` and d columns, rotations that keep the triangle take O(m d (m + d)).
    """
    count, dim = top.shape
    columns = jnp.concatenate([top, lower]).T
    pivots = jnp.pad(corner.T, ((0, 0), (0, dim)))
    if count > _MOST_UNROLLED:
        columns, pivots = lax.scan(
            lambda c, x: _rotate(c, *x), columns, (pivots, jnp.arange(count))
        )
    else:
        rotated = []
        for row, pivot in enumerate(pivots):
            columns, pivot = _rotate(columns, pivot, row)
            rotated.append(pivot)
        pivots = jnp.stack(rotated)
    joint = jnp.triu(jnp.concatenate([pivots, columns]))
    return (jnp.where(diagonal(joint) < 0, -1, joint.dtype.type(1))[:, None] * joint).T


def _rotate(columns: Array, pivot: Array, row: int | Array) -> tuple[Array, Array]:
    """Givens rotations of `pivot` with each column, last to first, that zero `row` of the columns.

    They have a closed form: the pivot so far is a sum of the columns so far, weighted by `row`.
    """
    both = jnp.concatenate([columns, pivot[None]])
    weights = both[:, row]
    lengths = deviations(lax.cumsum(jnp.square(weights), reverse=True))
    is_zero = lengths == 0
    inverses = 1 / jnp.where(is_zero, 1, lengths)
    sums = lax.cumsum(weights[:, None] * both, reverse=True)
    pivots = jnp.where(is_zero[:, None], pivot[None], inverses[:, None] * sums)
    cosines, sines = (
        jnp.where(is_zero[:-1], 1, lengths[1:] * inverses[:-1]),
        (weights * inverses)[:-1],
    )
    return cosines[:, None] * columns - sines[:, None] * pivots[1:], pivots[0]


@jax.custom_jvp
def lq(rows: Array) -> tuple[Array, Array]:
    """rows = L Q, for a matrix at least as wide as it is tall."""
    q, r = lax.linalg.qr(rows.T, full_matrices=False)
    sign = jnp.where(diagonal(r) < 0, -1, r.dtype.type(1))[:, None]
    return (sign * r).T, sign * q.T


@lq.defjvp
def _lq_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Unlike the derivative of `qr`, this is exact in float32 and finite at rank deficiency."""
    lower, q = lq(*primals)
    (d_rows,) = tangents
    live = live_pivots(lower)
    stand_in = jnp.where(live, 0, 1 + jnp.sum(jnp.abs(lower), axis=1))
    invertible = lower + diagonal_matrix(lax.stop_gradient(stand_in))
    along_q = dot(d_rows, q.T)
    # The rotation of Q that keeps L triangular.
    turn = jnp.where(live[:, None], jnp.triu(solve_lower(invertible, along_q), 1), 0)
    d_lower = jnp.tril(along_q - dot(lower, turn - turn.T))
    return (lower, q), (d_lower, solve_lower(invertible, d_rows - dot(d_lower, q)))
