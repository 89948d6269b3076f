"""Weighted sums over the last batch axis, n. All arrays have the same number of batch axes."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gaussjax._fusion import fuse
from gaussjax.linalg._basic import (
    all_finite,
    are_variances,
    diagonal,
    dot,
    einsum,
    inner,
    mask_rows,
    symmetric,
)

# At most this many entries of outer products exist at a time.
_CHUNK_ENTRIES = 2**20
_NARROWEST_IN_BLOCKS, _LONGEST_BLOCK = 16, 128


def weighted_sum(weights: Array, terms: Array) -> Array:
    """Σₙ weightₙ termₙ, where a term has the axes that follow those of `weights`."""
    batch, event = terms.shape[: weights.ndim], terms.shape[weights.ndim :]
    weights, flat = _merged_if_shared(weights, batch[-1]), terms.reshape(*batch, math.prod(event))
    if _has_one_sum_each(weights, terms):
        total = fuse(lambda w, x: w * jnp.where(w != 0, x, 0), (weights, flat), (0, 1), sums=True)
    else:
        total = _product(*_finite_terms(weights, flat))
    return total.reshape(total.shape[:-1] + event)


def sum_of_outer_products(weights: Array, columns: Array) -> Array:
    """Σₙ weightₙ Cₙ Cₙᵀ for `columns` (..., n, q, r), never holding all n products."""
    count, dim = columns.shape[-3:-1]
    weights = _merged_if_shared(weights, count)
    can_be_cut = not _is_sharded(weights, columns) and not jax.export.is_symbolic_dim(count)
    if _has_one_sum_each(weights, columns) or not can_be_cut:
        rows, shares = columns.mT, weights[..., None]
        blocks = in_blocks(columns[..., 0], weights) if rows.shape[-2] == 1 else (rows, shares)
        return fuse(_outer_products, blocks, (2, 1), sums=True)
    weights, columns = _finite_terms(weights, columns)

    def chunk(start: Array | int, length: int) -> Array:
        part = lax.dynamic_slice_in_dim(columns, start, length, axis=-3)
        is_one_column = part.shape[-1] == 1
        products = part * part.mT if is_one_column else dot(part, part.mT)
        flat = products.reshape(*products.shape[:-2], dim * dim)
        total = _product(lax.dynamic_slice_in_dim(weights, start, length, -1), flat)
        return total.reshape(*total.shape[:-1], dim, dim)

    length = max(_CHUNK_ENTRIES // max(dim, 1) ** 2, 1)
    whole, left_over = divmod(count, length)
    total = chunk(whole * length, left_over)
    add_chunk = jax.checkpoint(lambda i, total: total + chunk(i * length, length))
    return lax.fori_loop(0, whole, add_chunk, total) if whole else total


def shares_terms(weights: Array, *terms: Array) -> bool:
    """Whether several sets of weights meet the same terms, which lie on one device."""
    is_shared = not any(_has_one_sum_each(weights, x) for x in terms)
    return is_shared and not _is_sharded(weights, *terms)


def sums_of_moments(weights: Array, mean: Array, cov: Array) -> tuple[Array, Array]:
    """Σₙ weightₙ (meanₙ meanₙᵀ + covₙ) as one product of triangles, and which covₙ are valid."""
    mean = jnp.broadcast_to(mean, jnp.broadcast_shapes(mean.shape, cov.shape[:-1]))
    terms, is_usable, is_valid = fuse(_triangle_of_moment, (mean, cov), (1, 2))
    total = _product(jnp.where(is_usable | (weights == 0), weights, jnp.nan), terms)
    low, high = np.sort(np.indices(cov.shape[-2:]), axis=0)
    return fuse(
        lambda x: jnp.take(x, high * (high + 1) // 2 + low, mode="clip"), (total,), (1,)
    ), is_valid


def _triangle_of_moment(mean: Array, cov: Array) -> tuple[Array, Array, Array]:
    """Zeros if it is not usable, so that it spoils only the sums that count it."""
    lower = np.flatnonzero(np.tri(len(mean)))
    spread = jnp.take(symmetric(cov).ravel(), lower, mode="clip")
    is_valid = are_variances(diagonal(cov))
    is_usable = is_valid & all_finite(jnp.sum(spread) + jnp.sum(mean * mean))
    mean = jnp.where(is_usable, mean, 0)
    outer = jnp.take((mean[:, None] * mean[None]).ravel(), lower, mode="clip")
    return jnp.where(is_usable, spread, 0) + outer, is_usable, is_valid


def _outer_products(rows: Array, weights: Array) -> Array:
    rows = mask_rows(weights != 0, rows)
    return inner(weights[:, None] * rows, rows)


def _finite_terms(weights: Array, terms: Array) -> tuple[Array, Array]:
    """A term that is not finite, or whose square is not, spoils only the sums that count it."""
    event = tuple(range(weights.ndim, terms.ndim))
    is_finite = jnp.isfinite(terms * terms if len(event) > 1 else terms).all(event, keepdims=True)
    weights = jnp.where(is_finite.squeeze(event) | (weights == 0), weights, jnp.nan)
    return weights, jnp.where(is_finite, terms, 0)


def in_blocks(rows: Array, weights: Array | None) -> tuple[Array, Array | None]:
    """Cut n into equal blocks, whose outer products a kernel can add up in registers."""
    (*batch, count, dim), length = rows.shape, 1
    is_whole = not jax.export.is_symbolic_dim(count) and not _is_sharded(rows, weights)
    if is_whole and dim >= _NARROWEST_IN_BLOCKS:
        on_a_device = count // math.gcd(count, jax.device_count())
        length = max(n for n in range(1, _LONGEST_BLOCK + 1) if on_a_device % n == 0)
    cut = count // length, length
    if weights is not None:
        weights = weights.reshape(*weights.shape[:-1], *cut)
    return rows.reshape(*batch, *cut, dim), weights


def _has_one_sum_each(weights: Array, terms: Array) -> bool:
    """Otherwise sets of weights share their terms, and a matrix product serves them all."""
    return all(
        n != 1 or sets == 1 for sets, n in zip(weights.shape[:-1], terms.shape, strict=False)
    )


def _merged_if_shared(weights: Array, count: int) -> Array:
    return weights.sum(axis=-1, keepdims=True) if count == 1 else weights


def _is_sharded(*arrays: Array | None) -> bool:
    return any(any(jax.typeof(x).sharding.spec) for x in arrays if x is not None)


def _product(weights: Array, terms: Array) -> Array:
    """It is told that a sum over a sharded n is to be replicated."""
    sharding = None
    if _is_sharded(weights, terms):
        sharding = jax.typeof(weights.sum(-1) * terms.sum((-2, -1))).sharding
    return einsum("...n,...ni->...i", weights, terms, out_sharding=sharding)
