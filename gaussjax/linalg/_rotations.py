"""Triangularises a factor with a few rows added, in time quadratic in its size."""

import jax.numpy as jnp
from jax import Array, lax

from gaussjax.linalg._basic import deviations, diagonal, dot, epsilon, with_value
from gaussjax.linalg._triangular import squared_lengths

_MOST_UNROLLED = 8


def triangularise_joint(corner: Array, matrix: Array, lower: Array) -> Array:
    """`triangularise` of [[corner, matrix lower], [0, lower]], for triangular `corner` and `lower`.

    With m rows in `matrix` and d columns, rotations that keep the triangle take O(m d (m + d)).
    """
    count, dim = matrix.shape
    rows = jnp.concatenate([dot(matrix, lower), lower])
    columns = rows.T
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
    joint *= jnp.where(diagonal(joint) < 0, -1, joint.dtype.type(1))[:, None]
    # Rotations scale and do not cancel, so only an output without noise leaves rounding for zero.
    rounding = 8 * epsilon(lower) * jnp.sqrt(squared_lengths(rows, (matrix, lower)))
    limit = jnp.where(jnp.any(diagonal(corner) == 0), rounding, 0)
    return with_value(joint, jnp.where(jnp.abs(joint) < limit[None], 0, joint)).T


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
