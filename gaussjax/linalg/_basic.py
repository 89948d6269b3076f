"""Small helpers on one example; the products, `symmetric` and the diagonals take batches too."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

_HIGHEST = lax.Precision.HIGHEST  # the default is TF32 on recent GPUs and bfloat16 on TPUs


def dot(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=_HIGHEST)


def einsum(subscripts: str, *operands: Array, **options: Any) -> Array:
    return jnp.einsum(subscripts, *operands, precision=_HIGHEST, **options)


def inner(a: Array, b: Array) -> Array:
    """aᵀb."""
    return lax.dot_general(a, b, (((0,), (0,)), ((), ())), precision=_HIGHEST)


def symmetric(a: Array) -> Array:
    return 0.5 * (a + a.mT)


@jax.custom_jvp
def with_symmetric_tangent(a: Array) -> Array:
    """For a formula that drops the skew part of `a` anyway: exactly symmetric gradients."""
    return a


with_symmetric_tangent.defjvp(lambda a, d_a: (with_symmetric_tangent(*a), symmetric(*d_a)))


def gram(rows: Array) -> Array:
    """rows rowsᵀ, exactly symmetric."""
    return symmetric(dot(rows, rows.T))


def diagonal(a: Array) -> Array:
    """As a strided slice, which unlike a gather suits every back end."""
    dim = a.shape[-1]
    return lax.slice_in_dim(a.reshape(*a.shape[:-2], dim * dim), 0, None, dim + 1, axis=-1)


def diagonal_matrix(entries: Array) -> Array:
    on_diagonal = lax.expand_dims(jnp.eye(entries.shape[-1], dtype=bool), range(entries.ndim - 1))
    return jnp.where(on_diagonal, entries[..., None], 0)


def identity_like(a: Array) -> Array:
    return jnp.eye(len(a), dtype=a.dtype)


def mask_rows(keep: Array, x: Array) -> Array:
    """Zero the other rows, even if they hold NaN."""
    return jnp.where(lax.expand_dims(keep, range(1, x.ndim)), x, 0)


def mask_square(keep: Array, a: Array, elsewhere: Array | float = 0) -> Array:
    return jnp.where(keep[:, None] & keep[None], a, elsewhere)


def restrict(keep: Array, a: Array) -> Array:
    """The identity in the other rows and columns, which a factorisation then passes over."""
    return mask_square(keep, a, identity_like(a))


def epsilon(x: Array) -> float:
    return float(jnp.finfo(x.dtype).eps)


def all_finite(x: Array) -> Array:
    return jnp.all(jnp.isfinite(x))


def are_variances(x: Array) -> Array:
    return jnp.all((x >= 0) & (x < jnp.inf))


def deviations(variance: Array) -> Array:
    """The square root, with derivative zero at zero."""
    return jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))


def is_roughly_symmetric(a: Array) -> Array:
    """Finite, and symmetric to 0.1 on the correlation scale or to rounding in its largest entry."""
    scale = jnp.sqrt(jnp.abs(diagonal(a)))
    rounding = 16 * epsilon(a) * jnp.square(jnp.max(scale, initial=0))
    return jnp.all(jnp.abs(a - a.T) <= 0.1 * scale[:, None] * scale[None] + rounding)


def settle(cov: Array, rounding: Array) -> Array:
    """Zero each coordinate whose variance is negative by no more than `rounding`."""
    variance = diagonal(cov)
    return _zero_others(cov, ~((variance < 0) & (variance >= -rounding)))


@jax.custom_jvp
def _zero_others(cov: Array, keep: Array) -> Array:
    return mask_square(keep, cov)


# Mending a rounding error leaves the derivative as it was.
_zero_others.defjvp(lambda primals, tangents: (_zero_others(*primals), tangents[0]))
