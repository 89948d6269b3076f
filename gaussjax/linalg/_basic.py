"""Small helpers on one example; the products, `symmetric` and the diagonals take batches too."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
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


def tiny(x: Array) -> float:
    return float(jnp.finfo(x.dtype).tiny)


def all_finite(x: Array) -> Array:
    return jnp.all(jnp.isfinite(x))


def zero_if_infinite(x: Array) -> tuple[Array, Array]:
    """`x`, or zeros if its length is infinite, and whether it is."""
    is_far = jnp.sum(jnp.abs(x)) == jnp.inf
    return jnp.where(is_far, 0, x), is_far


def are_variances(x: Array) -> Array:
    return jnp.all((x >= 0) & (x < jnp.inf))


def deviations(variance: Array) -> Array:
    """The square root, with derivative zero at zero."""
    return jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))


@jax.custom_jvp
def with_value(x: Array, value: Array) -> Array:
    """A better `value` for `x`, whose derivative stays that of `x`."""
    return value


with_value.defjvp(lambda primals, tangents: (with_value(*primals), tangents[0]))


def lower_half(a: Array) -> Array:
    """The lower-triangular X with X + Xᵀ = `a`."""
    return a * (np.tri(len(a)) - 0.5 * np.eye(len(a))).astype(a.dtype)


def is_roughly_symmetric(a: Array) -> Array:
    """Finite, with each row within a hundredth of its column on the correlation scale."""
    variance, skew = jnp.abs(diagonal(a)), a - a.T
    weights = 1 / jnp.maximum(variance, tiny(a))
    return jnp.all(jnp.sum(skew * (skew * weights[:, None]), axis=0) <= 1e-4 * variance)
