"""The mean and covariance of weighted rows, right even far from the origin."""

import functools
from collections.abc import Callable
from typing import Any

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
from gaussjax._fusion import fuse
from gaussjax.linalg._basic import diagonal, epsilon, inner, mask_rows, symmetric
from gaussjax.linalg._sums import in_blocks

# Up to this many rows are one example of a kernel. More are its batch, and are summed in pieces.
_MOST_ROWS_TOGETHER = 256


def sample_moments(x: ArrayLike, weights: ArrayLike | None) -> tuple[Array, Array]:
    dtype, x = float_dtype(x), as_array("x", x)
    require_shape("x", x, "n", "d")
    if x.shape[-2] == 0:
        raise ValueError("x needs a row, and has none")
    if weights is not None:
        weights = as_floats("weights", weights, dtype).astype(dtype)
        require_shape("weights", weights, x.shape[-2], why="for the rows of x")
        broadcast_batches({"x": x.shape[:-2], "weights": weights.shape[:-1]})
        if not is_traced(weights) and not _can_be_normalised(np.asarray(weights)):
            raise ValueError("x needs a row of positive weight, and no weight may be negative")
    origin = np.zeros(1)
    with np.errstate(over="ignore", invalid="ignore"):  # in rows that may have no weight
        if isinstance(x, np.ndarray) and x.dtype != dtype:  # narrowing could erase its spread
            origin = np.nan_to_num(_typical_row(x, weights).astype(float), posinf=0, neginf=0)
            x = x - origin[..., None, :]
        origin, x = origin.astype(dtype), x.astype(dtype)
    return _weighted_moments(origin, x, weights)


def _typical_row(x: np.ndarray, weights: Any) -> np.ndarray:
    """Near the mean of the rows that count."""
    if weights is None:
        return x.mean(axis=-2, dtype=float)
    if is_traced(weights):
        return np.median(np.where(np.isfinite(x), x, np.nan_to_num(x[..., :1, :])), axis=-2)
    shares = np.asarray(weights, float)[..., None, :]
    return (shares @ np.nan_to_num(x, posinf=0, neginf=0) / shares.sum(-1, keepdims=True))[
        ..., 0, :
    ]


def _can_be_normalised(weights: np.ndarray) -> bool:
    return bool((weights >= 0).all() and weights.any(axis=-1).all())


@jax.jit
def _weighted_moments(origin: Array, x: Array, weights: Array | None) -> tuple[Array, Array]:
    count = x.shape[-2]
    if jax.export.is_symbolic_dim(count) or count > _MOST_ROWS_TOGETHER:
        return _moments(_in_blocks, origin, x, weights)
    at_once = functools.partial(_moments, lambda sums, *arrays: sums(*arrays))
    return fuse(at_once, (origin, x, weights), [1, 2] if weights is None else [1, 2, 1])


def _moments(
    over_rows: Callable[..., Any], origin: Array, x: Array, weights: Array | None
) -> tuple[Array, Array]:
    total = jnp.asarray(x.shape[-2], x.dtype) if weights is None else weights.sum(-1)
    total = total[..., None]

    def average(centre: Array) -> tuple[Array, Array]:
        first, second = over_rows(_sums_about, centre, x, weights)
        share = jax.lax.expand_dims(total, range(first.ndim - total.ndim))
        return first / share, second / share[..., None]

    # The first mean's rounding error can rival the spread, so it is measured and taken out.
    rough_mean, _ = average(jnp.zeros(x.shape[-1], x.dtype))
    error, moment = average(rough_mean)
    cov = moment - error[..., None] * error[..., None, :]
    is_constant = (diagonal(cov) < 16 * epsilon(x) * error**2)[..., None]
    cov = jnp.where(is_constant | is_constant.mT, 0, symmetric(cov))
    return jax.lax.expand_dims(origin, range(error.ndim - origin.ndim)) + (rough_mean + error), cov


def _sums_about(centre: Array, rows: Array, weights: Array | None) -> tuple[Array, Array]:
    """Of the centred rows, and of their outer products."""
    centred = weighted = rows - centre[None]
    if weights is not None:
        centred = mask_rows(weights != 0, rows) - centre[None]
        weighted = weights[:, None] * centred
    return weighted.sum(0), inner(weighted, centred)


def _in_blocks(sums: Callable[..., Any], centre: Array, x: Array, weights: Array | None) -> Any:
    arguments = centre[..., None, :], *in_blocks(x, weights)
    return fuse(sums, arguments, [1, 2] if weights is None else [1, 2, 1], sums=True)
