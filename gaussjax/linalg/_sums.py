"""Weighted sums over the last batch axis, n. All arrays have the same number of batch axes."""

import math
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax

from gaussjax.linalg._basic import dot, einsum

# At most this many entries of outer products exist at a time.
_CHUNK_ENTRIES = 2**20
_MOST_ADDED_ONE_BY_ONE = 8  # XLA's reduction is several times slower on so few terms


def weighted_sum(weights: Array | None, terms: Array, event: str = "i") -> Array:
    """Σₙ weightₙ termₙ, where a term has one axis for each letter of `event`."""
    axis = -1 - len(event)
    if weights is None:
        if terms.shape[axis] > _MOST_ADDED_ONE_BY_ONE or _is_sharded(terms):
            return terms.sum(axis)
        return reduce(jnp.add, jnp.unstack(terms, axis=axis))
    weights = _merged_if_shared(weights, terms.shape[axis])
    return _contract(f"...n,...n{event}->...{event}", weights, terms, weights.ndim)


def sum_of_outer_products(weights: Array | None, columns: Array) -> Array:
    """Σₙ weightₙ Cₙ Cₙᵀ for `columns` (..., n, q, r), never holding all n products."""
    if weights is None:
        return _cross_products(columns, columns)
    count, dim = columns.shape[-3:-1]
    weights = _merged_if_shared(weights, count)
    has_one_sum_each = math.prod(weights.shape[:-1]) <= math.prod(columns.shape[:-3])
    if has_one_sum_each or _is_sharded(weights, columns):
        return _cross_products(weights[..., None, None] * columns, columns)

    def chunk(start: Array | int, length: int) -> Array:
        part = lax.dynamic_slice_in_dim(columns, start, length, axis=-3)
        is_one_column = part.shape[-1] == 1
        products = part * part.mT if is_one_column else dot(part, part.mT)
        return weighted_sum(lax.dynamic_slice_in_dim(weights, start, length, -1), products, "ij")

    length = max(_CHUNK_ENTRIES // max(dim, 1) ** 2, 1)
    whole, left_over = divmod(count, length)
    total = chunk(whole * length, left_over)
    add_chunk = jax.checkpoint(lambda i, total: total + chunk(i * length, length))
    return lax.fori_loop(0, whole, add_chunk, total) if whole else total


def _cross_products(a: Array, b: Array) -> Array:
    if a.shape[-1] == 1:  # spares XLA a transpose
        return _contract("...ni,...nj->...ij", a[..., 0], b[..., 0], a.ndim - 2)
    return _contract("...nir,...njr->...ij", a, b, a.ndim - 2)


def _merged_if_shared(weights: Array, count: int) -> Array:
    return weights.sum(axis=-1, keepdims=True) if count == 1 else weights


def _is_sharded(*arrays: Array) -> bool:
    return any(any(jax.typeof(x).sharding.spec) for x in arrays)


def _contract(formula: str, a: Array, b: Array, batch_axes: int) -> Array:
    """`einsum`, told that a sum over a sharded n is to be replicated."""
    sharding = None
    if _is_sharded(a, b):
        first, second = (x.sum(range(batch_axes - 1, x.ndim)) for x in (a, b))
        sharding = jax.typeof(first * second).sharding
    return einsum(formula, a, b, out_sharding=sharding)
