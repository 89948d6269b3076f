"""Triangular factors of one example."""

import math
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from gaussjax._fusion import gram_schmidt, rarely
from gaussjax.linalg._basic import (
    diagonal,
    diagonal_matrix,
    dot,
    epsilon,
    lower_half,
    symmetric,
    tiny,
)

Pair: TypeAlias = tuple[Array, Array]


def solve_lower(lower: Array, b: Array, *, transpose: bool = False) -> Array:
    """L⁻¹b or L⁻ᵀb for a vector or matrix `b`, reading only the lower triangle."""
    columns = b[:, None] if b.ndim == 1 else b
    return lax.linalg.triangular_solve(
        lower, columns, left_side=True, lower=True, transpose_a=transpose
    ).reshape(b.shape)


def log_abs_det(lower: Array) -> Array:
    return jnp.sum(jnp.log(jnp.abs(diagonal(lower))))


def triangularise(rows: Array, product: Pair | None = None) -> Array:
    """The lower-triangular L, with no negative pivot, for which L Lᵀ = rows rowsᵀ. See `lq`."""
    missing = max(len(rows) - rows.shape[1], 0)
    return lq(jnp.pad(rows, ((0, 0), (0, missing))) if missing else rows, product)[0]


def lq(rows: Array, product: Pair | None = None) -> Pair:
    """rows = L Q, for a matrix at least as wide as it is tall.

    An entry of L that is smaller than its own rounding error is zero, so that solving by such a
    pivot fails. If the top left of `rows` is a `product` of two matrices, its rounding counts too.
    """
    if not len(rows):
        return rows[:, :0], rows
    fixed, product = lax.stop_gradient((rows, product))
    q, r = lax.linalg.qr(fixed.T, full_matrices=False)
    sign = jnp.where(diagonal(r) < 0, -1, r.dtype.type(1))[:, None]
    least = math.sqrt(epsilon(rows)) * squared_lengths(fixed, product) + tiny(rows) / epsilon(rows)
    has_cancelled = ~jnp.all(jnp.square(diagonal(r)) > least)
    found = rarely(has_cancelled, lambda: _careful_lq(fixed, product), ((sign * r).T, sign * q.T))
    return _with_lq_derivative(rows, *found)


def squared_lengths(rows: Array, product: Pair | None) -> Array:
    """Of the rows, with the terms of a `product` counted as if none had cancelled."""
    lengths = jnp.sum(rows * rows, axis=1)
    if product is None:
        return lengths
    terms = dot(jnp.square(product[0]), squared_lengths(product[1], None))
    return lengths + jnp.pad(terms, (0, len(rows) - len(terms)))


def _careful_lq(rows: Array, product: Pair | None) -> Pair:
    """Gram-Schmidt, twice, keeps a small column's digits beside one 1/ε times as large."""
    largest = jnp.max(jnp.abs(rows), axis=1, keepdims=True, initial=0)
    units = jnp.where(largest > 0, largest, 1)
    rough, first = gram_schmidt((rows / units).T)
    q, second = gram_schmidt(rough)
    lower = units * dot(second, first).T
    sizes = dot(jnp.abs(lower), jnp.abs(q).T)
    if product is not None:
        terms = dot(*map(jnp.abs, product))
        sizes += jnp.pad(terms, [(0, n - m) for n, m in zip(rows.shape, terms.shape, strict=True)])
    is_rounding = jnp.abs(lower) < 4 * epsilon(rows) * dot(sizes, jnp.abs(q))
    return jnp.where(is_rounding, 0, lower), q.T


def _invertible(lower: Array) -> tuple[Array, Array]:
    """Which pivots are not zero, and the factor with stand-ins for the others."""
    live, length = diagonal(lower) != 0, jnp.sum(jnp.abs(lower), axis=1)
    stand_in = jnp.where(live, 0, jnp.where(length > 0, length, 1))
    return live, lower + diagonal_matrix(lax.stop_gradient(stand_in))


@jax.custom_jvp
def _with_lq_derivative(rows: Array, lower: Array, q: Array) -> Pair:
    return lower, q


@_with_lq_derivative.defjvp
def _lq_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Pair, Pair]:
    """Unlike the derivative of `qr`, this is exact in float32 and finite at rank deficiency."""
    (lower, q), d_rows = _with_lq_derivative(*primals), tangents[0]
    live, invertible = _invertible(lower)
    along_q = dot(d_rows, q.T)
    # The rotation of Q that keeps L triangular.
    turn = jnp.where(live[:, None], jnp.triu(solve_lower(invertible, along_q), 1), 0)
    d_lower = jnp.tril(along_q - dot(lower, turn - turn.T))
    return (lower, q), (d_lower, solve_lower(invertible, d_rows - dot(d_lower, q)))


@jax.custom_jvp
def with_vanishing_term(lower: Array, term: Array) -> Array:
    """The factor of L Lᵀ + `term`, for a top left `term` that is zero but has a derivative."""
    return lower


@with_vanishing_term.defjvp
def _with_vanishing_term_jvp(primals: Pair, tangents: Pair) -> Pair:
    result, (d_lower, d_term) = with_vanishing_term(*primals), tangents
    live, invertible = _invertible(result)
    # Zero as well, but higher derivatives need it.
    left_out = 2 * symmetric(dot(d_lower, (primals[0] - result).T))
    change = jnp.pad(d_term, [(0, len(result) - len(d_term))] * 2) + left_out
    whitened = solve_lower(invertible, solve_lower(invertible, change).T)
    return result, d_lower + jnp.where(live[None], dot(invertible, lower_half(whitened)), 0)
