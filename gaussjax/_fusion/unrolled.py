"""Small-matrix arithmetic as elementwise operations, shared by every fused back end.

Matrices lie on the leading axes. Any trailing axes are lanes: one example each.
`keep` marks a value that should be stored and not recomputed.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gaussjax._fusion.program import Step, shape_of

Keep: TypeAlias = Callable[[Array], Array]


def _cholesky(step: Step, keep: Keep, a: Array) -> list[Array]:
    rows = []
    for j in range(len(a)):
        row = keep(a[0] / jnp.sqrt(a[0, 0]))
        rows.append(_after_zeros(j, row))
        a = a[1:, 1:] - _outer(row[1:], row[1:])
    return [jnp.stack(rows).swapaxes(0, 1)]


def _triangular_solve(step: Step, keep: Keep, triangle: Array, b: Array) -> list[Array]:
    left_side = step.params["left_side"]
    transposed = step.params["transpose_a"] == left_side
    triangle = triangle.swapaxes(0, 1) if transposed else triangle
    b = b if left_side else b.swapaxes(0, 1)
    forward = step.params["lower"] != transposed
    size, rows = len(b), []
    for j in range(size) if forward else reversed(range(size)):
        first, others = (b[0], b[1:]) if forward else (b[-1], b[:-1])
        rows.append(keep(first / triangle[j, j]))
        b = others - _outer(triangle[j + 1 :, j] if forward else triangle[:j, j], rows[-1])
    solution = jnp.stack(rows if forward else rows[::-1])
    return [solution if left_side else solution.swapaxes(0, 1)]


def _qr(step: Step, keep: Keep, a: Array) -> list[Array]:
    """Modified Gram-Schmidt. A column that is lost in rounding gives a zero row of R."""
    rounding = 4 * len(a) * jnp.finfo(a.dtype).eps ** 2
    lost = keep(rounding * _fold(lax.add, a * a))
    directions, rows = [], []
    for j in range(a.shape[1]):
        column = keep(a[:, 0])
        overlaps = keep(_fold(lax.add, column[:, None] * a))
        inverse_norm = jnp.where(overlaps[0] <= lost[j], 0, 1 / jnp.sqrt(overlaps[0]))
        direction, row = keep(column * inverse_norm), keep(overlaps * inverse_norm)
        directions.append(direction)
        rows.append(_after_zeros(j, row))
        a = keep(a[:, 1:] - _outer(direction, row[1:]))
    return [jnp.stack(directions).swapaxes(0, 1), jnp.stack(rows)]


def _dot_general(step: Step, keep: Keep, *factors: Array) -> list[Array]:
    summed_axes, shared_axes = step.params["dimension_numbers"]
    arranged = []
    for factor, atom, summed, shared in zip(
        factors, step.invars, summed_axes, shared_axes, strict=True
    ):
        shape = shape_of(atom)
        lanes = factor.shape[len(shape) :]
        lengths = [math.prod(shape[axis] for axis in axes) for axes in (summed, shared)]
        moved = jnp.moveaxis(factor, (*summed, *shared), range(len(summed) + len(shared)))
        arranged.append(moved.reshape(*lengths, -1, *lanes))
    left, right = arranged
    terms = (left[i][:, :, None] * right[i][:, None] for i in range(len(left)))
    return [functools.reduce(lax.add, terms).reshape((*shape_of(step.outvars[0]), *lanes))]


def _reduction(combine: Callable[..., Array], step: Step, keep: Keep, x: Array) -> list[Array]:
    for done, axis in enumerate(sorted(step.params["axes"])):
        x = keep(_fold(combine, x, axis - done))
    return [x]


def _fold(combine: Callable[..., Array], x: Array, axis: int = 0) -> Array:
    terms = (lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis]))
    return functools.reduce(combine, terms)


def _outer(column: Array, row: Array) -> Array:
    return column[:, None] * row[None]


def _after_zeros(count: int, row: Array) -> Array:
    widths = [(count, 0, 0)] + [(0, 0, 0)] * (row.ndim - 1)
    return lax.pad(row, np.zeros((), row.dtype), widths)


EXPANSIONS: dict[str, Callable[..., Sequence[Any]]] = {
    "cholesky": _cholesky,
    "triangular_solve": _triangular_solve,
    "qr": _qr,
    "dot_general": _dot_general,
    "reduce_sum": functools.partial(_reduction, lax.add),
    "reduce_max": functools.partial(_reduction, lax.max),
    "reduce_min": functools.partial(_reduction, lax.min),
    "reduce_and": functools.partial(_reduction, lax.bitwise_and),
    "reduce_or": functools.partial(_reduction, lax.bitwise_or),
}
