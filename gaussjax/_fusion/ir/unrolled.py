"""Small-matrix arithmetic as elementwise operations, with every loop unrolled.

Matrices lie on the leading axes. Any trailing axes are lanes: one example each.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from gaussjax._fusion.ir.program import Step, shape_of

Keep: TypeAlias = Callable[[Array], Array]
"""Marks a value to store and not recompute."""


def forward_form(step: Step, triangle: Any, b: Any) -> tuple[Any, Any, Callable[[Any], Any]]:
    """Any triangular solve, turned and flipped into L X = B: L, B, and the way back from X."""
    left_side = step.params["left_side"]
    transposed = step.params["transpose_a"] == left_side
    order = slice(None, None, -1 if step.params["lower"] == transposed else 1)

    def turned(x: Any, unless: bool) -> Any:
        return x if unless else x.swapaxes(0, 1)

    lower = turned(triangle, not transposed)[order, order]
    return lower, turned(b, left_side)[order], lambda x: turned(x[order], left_side)


def _cholesky(step: Step, keep: Keep, a: Array) -> list[Array]:
    """By rows of U = Lᵀ, each from the diagonal on."""
    rows = []
    for _ in range(len(a)):
        row = _at(a, 0)
        rows.append(keep(row / lax.sqrt(row[:1])))
        a = _tail(_tail(a), 1) - _outer(*[_tail(rows[-1])] * 2)
    return [keep(_upper_triangle(rows)).swapaxes(0, 1)]


def _triangular_solve(step: Step, keep: Keep, triangle: Array, b: Array) -> list[Array]:
    lower, b, restore = forward_form(step, triangle, b)
    rows = []
    for j, column in enumerate(_rows(lower, 1)):
        rows.append(keep(_at(b, 0) / column[j : j + 1]))
        b = _tail(b) - _outer(column[j + 1 :], rows[-1])
    return [restore(keep(jnp.stack(rows)))]


def _qr(step: Step, keep: Keep, a: Array) -> list[Array]:
    """Modified Gram-Schmidt. A column of which nothing is left gives a zero row of R."""
    directions, rows = [], []
    for _ in range(a.shape[1]):
        column = _at(a, 0, axis=1)
        overlaps = keep(_fold(lax.add, column[:, None] * a))
        square = _at(overlaps, 0)
        inverse_norm = keep(jnp.where(square <= 0, 0, 1 / lax.sqrt(square)))
        directions.append(keep(column * inverse_norm[None]))
        rows.append(overlaps * inverse_norm[None])
        a = keep(_tail(a, 1) - _outer(directions[-1], _tail(rows[-1])))
    return [keep(jnp.stack(directions)).swapaxes(0, 1), keep(_upper_triangle(rows))]


def _dot_general(step: Step, keep: Keep, left: Array, right: Array) -> list[Array]:
    """A sum of outer products. It moves no summed axis, as XLA would copy the factor to do so."""
    summed = step.params["dimension_numbers"][0]
    event = shape_of(step.outvars[0])
    shape = (*event, *left.shape[len(shape_of(step.invars[0])) :])
    first_right = len(shape_of(step.invars[0])) - len(summed[0])

    def slices(x: Array, side: int, own: range) -> list[Array]:
        parts, axes = [x], list(range(x.ndim))
        for axis in summed[side]:
            parts = [row for part in parts for row in _rows(part, axes.index(axis))]
            axes.remove(axis)
        placed = (*own, *range(len(event), len(shape)))
        return [lax.broadcast_in_dim(part, shape, placed) for part in parts]

    columns = slices(left, 0, range(first_right))
    rows = slices(right, 1, range(first_right, len(event)))
    return [functools.reduce(lax.add, map(lax.mul, columns, rows))]


def _reduction(combine: Callable[..., Array], step: Step, keep: Keep, x: Array) -> list[Array]:
    for done, axis in enumerate(sorted(step.params["axes"])):
        x = keep(_fold(combine, x, axis - done))
    return [x]


def _at(x: Array, j: int, axis: int = 0) -> Array:
    return lax.index_in_dim(x, j, axis, keepdims=False)


def _tail(x: Array, axis: int = 0) -> Array:
    return lax.slice_in_dim(x, 1, None, axis=axis)


def _outer(column: Array, row: Array) -> Array:
    return lax.mul(lax.expand_dims(column, [1]), lax.expand_dims(row, [0]))


def _upper_triangle(rows: list[Array]) -> Array:
    """From rows that start at the diagonal."""
    zero, lanes = rows[0].dtype.type(0), [(0, 0, 0)] * (rows[0].ndim - 1)
    return jnp.stack([lax.pad(row, zero, [(j, 0, 0), *lanes]) for j, row in enumerate(rows)])


def _fold(combine: Callable[..., Array], x: Array, axis: int = 0) -> Array:
    return functools.reduce(combine, _rows(x, axis))


def _rows(x: Array, axis: int = 0) -> list[Array]:
    return list(lax.unstack(x, axis))


EXPANSIONS: dict[str, Callable[..., list[Array]]] = {
    "cholesky": _cholesky,
    "triangular_solve": _triangular_solve,
    "qr": _qr,
    "gaussjax_gram_schmidt": _qr,
    "dot_general": _dot_general,
    "reduce_sum": functools.partial(_reduction, lax.add),
    "reduce_max": functools.partial(_reduction, lax.max),
    "reduce_min": functools.partial(_reduction, lax.min),
    "reduce_and": functools.partial(_reduction, lax.bitwise_and),
    "reduce_or": functools.partial(_reduction, lax.bitwise_or),
}
