"""Small-matrix arithmetic as elementwise operations, shared by every fused back end.

Matrices lie on the leading axes. Any trailing axes are lanes: one example each.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gaussjax._fusion.program import Step, shape_of

_PANEL = 8
_MOST_PANELS = 4  # each is a loop to compile


class Style(NamedTuple):
    """How a back end wants the arithmetic laid out."""

    keep: Callable[[Array], Array]  # marks a value to store and not recompute
    most_unrolled: float = math.inf  # with more pivots than this, loop over them to compile sooner


def _panels(pivots: int, style: Style) -> list[slice]:
    """Rows are finished a panel at a time, by a loop if the panel has several."""
    looped = min(math.ceil(pivots / _PANEL), _MOST_PANELS)
    count = pivots if pivots <= style.most_unrolled else looped
    cuts = [pivots * i // count for i in range(count + 1)]
    return list(map(slice, cuts, cuts[1:]))


def _cholesky(step: Step, style: Style, a: Array) -> list[Array]:
    """Left-looking, on the rows of U = Lᵀ; each panel holds its columns from the diagonal on."""
    size = len(a)
    done: list[Array] = []
    for rows in _panels(size, style):
        start, width = rows.start, rows.stop - rows.start
        above = [panel[:, start - size :] for panel in done]
        remainder = _less_products(a[rows, start:], [(u[:, :width], u) for u in above])
        done.append(_finish(remainder, None, style))
    padded = [jnp.pad(u, [(0, 0), (size - u.shape[1], 0)] + [(0, 0)] * (u.ndim - 2)) for u in done]
    return [style.keep(jnp.concatenate(padded)).swapaxes(0, 1)]


def _triangular_solve(step: Step, style: Style, triangle: Array, b: Array) -> list[Array]:
    """Every variant, turned and flipped into forward substitution with Uᵀ."""
    left_side = step.params["left_side"]
    transposed = step.params["transpose_a"] == left_side
    upper = triangle if transposed else triangle.swapaxes(0, 1)
    b = b if left_side else b.swapaxes(0, 1)
    backward = step.params["lower"] == transposed
    if backward:
        upper, b = jnp.flip(upper, (0, 1)), jnp.flip(b, 0)
    panels = _panels(len(b), style)
    done: list[Array] = []
    for rows in panels:
        pairs = [(upper[above, rows], x) for above, x in zip(panels, done, strict=False)]
        done.append(_finish(_less_products(b[rows], pairs), upper[rows, rows], style))
    solution = style.keep(jnp.concatenate(done))
    solution = jnp.flip(solution, 0) if backward else solution
    return [solution if left_side else solution.swapaxes(0, 1)]


def _finish(remainder: Array, upper: Array | None, style: Style) -> Array:
    """Solve Uᵀ X = `remainder`; without `upper`, X itself is U, which is a factorisation."""

    def divided(row: Array, j: int | Array) -> Array:
        pivot = jnp.sqrt(_at(row, j)) if upper is None else _at(_at(upper, j), j)
        return style.keep(row / pivot)

    if len(remainder) == 1:
        return divided(remainder[0], 0)[None]

    def solve_row(j: Array, x: Array) -> Array:
        # Rows from j on are still zero, so the whole panel can be subtracted.
        weights = _at(x if upper is None else upper, j, axis=1)[:-1, None]
        row = _less_products(_at(remainder, j)[None], [(weights, x[:-1])])[0]
        row = divided(style.keep(row) if upper is None else row, j)
        return lax.dynamic_update_index_in_dim(x, row, j, 0, allow_negative_indices=False)

    remainder = style.keep(remainder)
    if upper is not None:  # NaN below the diagonal would survive those zeros
        upper = style.keep(_upper_triangle(upper))
    return lax.fori_loop(0, len(remainder), solve_row, jnp.zeros_like(remainder))


def _qr(step: Step, style: Style, a: Array) -> list[Array]:
    """Modified Gram-Schmidt. A column that is lost in rounding gives a zero row of R."""
    keep, count = style.keep, a.shape[1]
    lost = keep(4 * len(a) * jnp.finfo(a.dtype).eps ** 2 * _fold(lax.add, a * a))

    def project_out(a: Array, j: Any, first: int = 0) -> Any:
        column = _at(a, j, axis=1)
        overlaps = keep(functools.reduce(lax.add, _products(column[:, None], a))[0])
        square = _at(overlaps, j)
        inverse_norm = keep(jnp.where(square <= _at(lost, first + j), 0, 1 / jnp.sqrt(square)))
        direction, row = keep(column * inverse_norm), overlaps * inverse_norm
        return keep(a - direction[:, None] * row[None]), (direction, row)

    if count > style.most_unrolled:
        factors: tuple[Array, Array] = lax.scan(project_out, a, jnp.arange(count))[1]
        return [factors[0].swapaxes(0, 1), _upper_triangle(factors[1])]
    directions, rows = [], []
    for j in range(count):
        a, (direction, row) = project_out(a, 0, first=j)
        a = a[:, 1:]
        directions.append(direction)
        rows.append(jnp.pad(row, [(j, 0)] + [(0, 0)] * (row.ndim - 1)))
    return [keep(jnp.stack(directions)).swapaxes(0, 1), keep(jnp.stack(rows))]


def _dot_general(step: Step, style: Style, left: Array, right: Array) -> list[Array]:
    """A sum of outer products. It moves no summed axis, as XLA would copy the factor to do so."""
    summed, shared = step.params["dimension_numbers"]
    event = shape_of(step.outvars[0])
    shape = (*event, *left.shape[len(shape_of(step.invars[0])) :])
    first_own, first_right = len(shared[0]), len(shape_of(step.invars[0])) - len(summed[0])

    def slices(x: Array, side: int, own: range) -> list[Array]:
        parts, axes = [x], list(range(x.ndim))
        for axis in summed[side]:
            parts = [row for part in parts for row in _rows(part, axes.index(axis))]
            axes.remove(axis)
        sources = list(map(axes.index, shared[side]))
        placed = (*range(first_own), *own, *range(len(event), len(shape)))
        if sources:
            parts = [jnp.moveaxis(part, sources, range(first_own)) for part in parts]
        return [lax.broadcast_in_dim(part, shape, placed) for part in parts]

    columns = slices(left, 0, range(first_own, first_right))
    rows = slices(right, 1, range(first_right, len(event)))
    return [functools.reduce(lax.add, map(lax.mul, columns, rows))]


def _reduction(combine: Callable[..., Array], step: Step, style: Style, x: Array) -> list[Array]:
    for done, axis in enumerate(sorted(step.params["axes"])):
        x = style.keep(_fold(combine, x, axis - done))
    return [x]


def _at(x: Array, j: int | Array, axis: int = 0) -> Array:
    """Unlike `x[j]`, this compiles to no checks of a loop's counter."""
    if isinstance(j, int):
        return lax.index_in_dim(x, j, axis, keepdims=False)
    return lax.dynamic_index_in_dim(x, j, axis, keepdims=False, allow_negative_indices=False)


def _upper_triangle(a: Array) -> Array:
    return jnp.where(lax.expand_dims(jnp.tri(len(a), dtype=bool).T, range(2, a.ndim)), a, 0)


def _fold(combine: Callable[..., Array], x: Array, axis: int = 0) -> Array:
    return functools.reduce(combine, _rows(x, axis))


def _products(left: Array, right: Array) -> list[Array]:
    """The terms of leftᵀ right."""
    shape = (left.shape[1], *right.shape[1:])
    lanes = range(2, len(shape))
    return [
        lax.broadcast_in_dim(column, shape, (0, *lanes))
        * lax.broadcast_in_dim(row, shape, (1, *lanes))
        for column, row in zip(_rows(left), _rows(right), strict=True)
    ]


def _rows(x: Array, axis: int = 0) -> list[Array]:
    return list(lax.unstack(x, axis))


def _less_products(x: Array, pairs: Sequence[tuple[Array, Array]]) -> Array:
    return functools.reduce(lax.sub, (term for pair in pairs for term in _products(*pair)), x)


EXPANSIONS: dict[str, Callable[..., list[Array]]] = {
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
