"""The default prior and the starting point, both from sums over rows."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gaussjax.forms import DiagonalGaussian, Gaussian
from gaussjax.gamma import Gamma
from gaussjax.linalg._basic import diagonal_matrix, dot
from gaussjax.vbpca._posterior import Posterior, standardised
from gaussjax.vbpca._rows import Rows, Table
from gaussjax.vbpca._updates import relevance_precision
from gaussjax.vbpca.model import Model, Prior

_POWER_ITERATIONS = 4


class Moments(NamedTuple):
    """Of each column's observed cells; zeros for an empty column."""

    cells: Array
    mean: Array
    variance: Array


def column_moments(table: Table, zeros: Array) -> Moments:
    """In two passes, the second about the mean from the first."""
    count, total, _ = table.total(_power_sums, zeros)
    divisor = jnp.maximum(count, 1)
    rough = lax.stop_gradient(total / divisor)
    _, total, squares = table.total(_power_sums, rough)
    correction = total / divisor
    variance = squares / divisor - correction**2
    is_constant = variance <= 1e-3 * correction**2
    return Moments(jnp.round(count), rough + correction, jnp.where(is_constant, 0, variance))


def _power_sums(rows: Rows, center: Array) -> tuple[Array, Array, Array]:
    values, ones = rows.measured(center)
    if rows.observed is None:
        count = jnp.full_like(center, jnp.sum(ones**2))
    else:
        count = dot(ones, rows.observed.astype(ones.dtype))
    return count, dot(ones, values), jnp.sum(values**2, axis=0)


def shares_covariance(table: Table, prior: Prior) -> bool:
    """Whether every row of W meets the same rows of data with the same noise."""
    return table.is_complete and prior.scale.ndim == 0


@functools.partial(jax.jit, static_argnames="is_diagonal")
def completed_prior(prior: Prior, moments: Moments, is_diagonal: bool) -> Prior:
    """With defaults for None, and every leaf in the shape and dtype that a `Model` holds."""
    count, mean, variance = moments
    if is_diagonal:
        smallest = jnp.min(variance, where=variance > 0, initial=jnp.inf)
        variance = jnp.where(variance > 0, variance, jnp.where(smallest < jnp.inf, smallest, 1))
    else:
        variance = jnp.sum(variance) / jnp.sum(count > 0)
        variance = jnp.where(variance == 0, 1, variance)
    # A rate is a floor under a variance, and must lie below any noise that float32 can show.
    default = Prior(mean, jnp.sqrt(variance), 1e-3, Gamma(1e-3, 1e-14), Gamma(1e-3, 1e-14))

    def like(given: Array, model: Array) -> Array:
        return jnp.broadcast_to(given, jnp.shape(model)).astype(mean.dtype)

    fields = zip(prior, default, strict=True)
    return Prior(*(jax.tree.map(like, b if a is None else a, b) for a, b in fields))


def initial(table: Table, prior: Prior, moments: Moments, n_components: int) -> Posterior:
    """The principal components of the table with its holes filled by column means."""
    count, mean, _ = moments
    # The noise does the work of a dth component. The guess is fixed, so that a fit is repeatable.
    width = min(n_components, max(len(count) - 1, 1))
    guess = np.random.default_rng(0).standard_normal((len(count), width))
    directions = jnp.asarray(guess, mean.dtype)
    for _ in range(_POWER_ITERATIONS):
        directions, sizes = _orthonormalised(table.total(_scatter_times, directions, mean, prior))
    is_shared = shares_covariance(table, prior)
    return _from_components(directions, sizes, prior, moments, n_components, is_shared)


def resumed(table: Table, prior: Prior, start: Model) -> Posterior:
    """`start` in the units of `prior`, with the covariances laid out as sweeps will give them."""
    start = jax.tree.map(lambda x: x.astype(prior.center.dtype), start)
    posterior = standardised(start._replace(prior=prior))
    w = posterior.w
    if shares_covariance(table, prior):
        return posterior._replace(w=Gaussian(w.mean, w.cov.mean(axis=0)))
    return posterior._replace(w=w.broadcast())


def _scatter_times(rows: Rows, directions: Array, mean: Array, prior: Prior) -> Array:
    values, _ = rows.measured(mean, prior.scale)
    return dot(values.T, dot(values, directions))


@jax.jit
def _orthonormalised(columns: Array) -> tuple[Array, Array]:
    q, r = jnp.linalg.qr(lax.stop_gradient(columns))
    return q, jnp.abs(jnp.diag(r))


@functools.partial(jax.jit, static_argnums=(4, 5))
def _from_components(
    directions: Array,
    sizes: Array,
    prior: Prior,
    moments: Moments,
    n_components: int,
    is_shared: bool,
) -> Posterior:
    count, mean, _ = moments
    n, has_data = count.max(), count > 0
    variances = sizes / n
    is_real = variances > (16 * jnp.finfo(mean.dtype).eps) ** 2 * variances.max()
    # With n − 1 components nothing would be left over, and the noise would take ages to find.
    is_real &= jnp.arange(len(sizes), dtype=n.dtype) < jnp.maximum(n - 2, 1)
    weakest = jnp.min(variances, where=is_real, initial=1)
    # The noise under which even the weakest component just stands out from chance. More would kill
    # true components for good, and with much less the spare ones take hundreds of sweeps to die.
    noise = weakest / (1 + jnp.sqrt(has_data.sum() / n)) ** 2
    signal = jnp.where(is_real, jnp.maximum(variances - noise, weakest / 2), 0)
    loadings = has_data[:, None] * directions * jnp.sqrt(signal)[None]
    loadings = jnp.pad(loadings, ((0, 0), (0, n_components - len(sizes))))

    spread = jnp.full((1 if is_shared else len(count), n_components), noise / n)
    squares = jnp.sum(loadings**2, axis=0) + has_data.sum() * noise / n
    concentration = prior.tau.concentration + (count if prior.scale.ndim else count.sum()) / 2
    return Posterior(
        Gaussian(loadings, diagonal_matrix(spread)),
        DiagonalGaussian(
            has_data * (mean - prior.center) / prior.scale, jnp.full_like(mean, noise / n)
        ),
        relevance_precision(squares, has_data.sum(dtype=mean.dtype), prior),
        Gamma(concentration, concentration * noise),
        count,
    )
