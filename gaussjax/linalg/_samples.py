"""The mean and covariance of weighted rows, right even far from the origin."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gaussjax._arguments import (
    ArrayLike,
    as_array,
    as_floats,
    broadcast_batches,
    float_dtype,
    is_traced,
    require_shape,
)
from gaussjax.linalg._basic import diagonal, epsilon, symmetric
from gaussjax.linalg._sums import sum_of_outer_products, weighted_sum


def sample_moments(x: ArrayLike, weights: ArrayLike | None) -> tuple[Array, Array]:
    dtype, x = float_dtype(x), as_array("x", x)
    require_shape("x", x, "n", "d")
    if x.shape[-2] == 0:
        raise ValueError("x needs a row, and has none")
    origin = np.zeros((1,) * x.ndim)
    if isinstance(x, np.ndarray):  # centred before narrowing, which could erase its spread
        origin = np.nan_to_num(x, posinf=0, neginf=0).mean(axis=-2, keepdims=True, dtype=float)
        x = x - origin
    origin, x = origin.astype(dtype), x.astype(dtype)
    if weights is not None:
        weights = as_floats("weights", weights, x.dtype)
        require_shape("weights", weights, x.shape[-2], why="for the rows of x")
        broadcast_batches({"x": x.shape[:-2], "weights": weights.shape[:-1]})
        if not is_traced(weights) and not _can_be_normalised(np.asarray(weights)):
            raise ValueError("x needs a row of positive weight, and no weight may be negative")
    return _weighted_moments(origin, x, weights)


def _can_be_normalised(weights: np.ndarray) -> bool:
    return bool((weights >= 0).all() and weights.any(axis=-1).all())


@jax.jit
def _weighted_moments(origin: Array, x: Array, weights: Array | None) -> tuple[Array, Array]:
    total: Array | int = x.shape[-2]
    if weights is not None:
        weights = jax.lax.expand_dims(weights, range(x.ndim - 1 - weights.ndim))
        x = jax.lax.expand_dims(x, range(weights.ndim + 1 - x.ndim))
        x, total = jnp.where(weights[..., None] != 0, x, 0), weights.sum(axis=-1)[..., None, None]

    def average(rows: Array) -> Array:
        return weighted_sum(weights, rows)[..., None, :] / total

    # The first mean's rounding error can rival the spread, so it is measured and taken out.
    rough_mean = average(x)
    centred = x - rough_mean
    error = average(centred)
    cov = sum_of_outer_products(weights, centred[..., None]) / total - error.mT * error
    is_constant = diagonal(cov)[..., None, :] < 16 * epsilon(x) * error**2
    cov = jnp.where(is_constant | is_constant.mT, 0, symmetric(cov))
    origin = jax.lax.expand_dims(origin, range(x.ndim - origin.ndim))
    return (origin + (rough_mean + error))[..., 0, :], cov
