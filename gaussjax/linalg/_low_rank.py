"""Functions of one example's Σ = F Fᵀ + D, in O(d r²), with closed-form derivatives.

They pose x = F z + noise as least squares in the whitened noise and z, and project where
Woodbury's formula subtracts. Differentiating that would divide by D, which may be zero.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from gaussjax._fusion import rarely
from gaussjax._operation import nan_unless
from gaussjax.linalg._basic import (
    all_finite,
    are_variances,
    dot,
    epsilon,
    identity_like,
    inner,
    lower_half,
    tiny,
    with_value,
)
from gaussjax.linalg._triangular import log_abs_det, lq, solve_lower

Arrays = tuple[Array, ...]
Pair = tuple[Array, Array]

_NEARLY_ALL = 0.99  # of a leverage, past which one minus it has lost digits


class _Stacked:
    """T Q = [Fᵀ D^(−1/2), I], so that T Tᵀ is the posterior precision of z."""

    def __init__(self, factor: Array, diag: Array) -> None:
        eps, variance = epsilon(diag), lax.stop_gradient(jnp.sum(factor * factor, axis=1) + diag)
        is_lost = diag <= eps**2.5 * variance
        self.noise = diag + jnp.where(is_lost, jnp.maximum(eps**2 * variance, tiny(diag)), 0)
        self.is_graded = jnp.any(diag < math.sqrt(eps) * variance)
        whitened = factor.T / jnp.sqrt(self.noise)[None]
        self.lower, self.q = lq(jnp.concatenate([whitened, identity_like(whitened)], axis=1))
        self.leverage = jnp.sum(jnp.square(self.q[:, : len(diag)]), axis=0)
        # If a stand-in for zero is any real part of what the others leave unknown, Σ is singular.
        is_determined = (variance == 0) | (is_lost & (self.leverage < _NEARLY_ALL))
        self.is_valid = are_variances(diag) & all_finite(factor) & ~jnp.any(is_determined)

    def misfit(self, columns: Array) -> Array:
        """The least (D^(−1/2)(b − F z), −z). Each projection wins back a factor of ε."""

        def projected_twice(x: Array) -> Array:
            x -= inner(self.q, dot(self.q, x))
            return x - inner(self.q, dot(self.q, x))

        whitened = columns / jnp.sqrt(self.noise)[:, None]
        x = projected_twice(jnp.pad(whitened, ((0, len(self.q)), (0, 0))))
        return nan_unless(self.is_valid, rarely(self.is_graded, lambda: projected_twice(x), x))

    def posterior(self, columns: Array) -> Pair:
        misfit, dim = self.misfit(columns), len(columns)
        return misfit[:dim] / jnp.sqrt(self.noise)[:, None], -misfit[dim:]


@jax.custom_jvp
def posterior(factor: Array, diag: Array, columns: Array) -> Pair:
    """Σ⁻¹b, and the mean of z given x = b, for each column b."""
    return _Stacked(factor, diag).posterior(columns)


@posterior.defjvp
def _posterior_jvp(primals: Arrays, tangents: Arrays) -> tuple[Pair, Pair]:
    (factor, diag, _), (d_factor, d_diag, d_columns) = primals, tangents
    x, z = posterior(*primals)
    pull = inner(d_factor, x)
    change = d_columns - d_diag[:, None] * x - dot(d_factor, z) - dot(factor, pull)
    d_x, d_z = _Stacked(factor, diag).posterior(change)
    return (x, z), (d_x, d_z + pull)


@jax.custom_jvp
def quadratic(factor: Array, diag: Array, columns: Array) -> Array:
    """bᵀΣ⁻¹b, summed over the columns."""
    return jnp.sum(jnp.square(_Stacked(factor, diag).misfit(columns)))


@quadratic.defjvp
def _quadratic_jvp(primals: Arrays, tangents: Arrays) -> Pair:
    (x, z), (d_factor, d_diag, d_columns) = posterior(*primals), tangents
    change = 2 * (d_columns - dot(d_factor, z)) - d_diag[:, None] * x
    return quadratic(*primals), jnp.sum(x * change)


@jax.custom_jvp
def logdet(factor: Array, diag: Array) -> Array:
    stacked = _Stacked(factor, diag)
    total = jnp.sum(jnp.log(stacked.noise)) + 2 * log_abs_det(stacked.lower)
    return nan_unless(stacked.is_valid, total)


@logdet.defjvp
def _logdet_jvp(primals: Pair, tangents: Pair) -> Pair:
    by_factor = 2 * jnp.sum(posterior(*primals, primals[0])[0] * tangents[0])
    return logdet(*primals), by_factor + jnp.sum(precision_diagonal(*primals) * tangents[1])


@jax.custom_jvp
def latent_root(factor: Array, diag: Array) -> Array:
    """T⁻ᵀ, a square root of the covariance of z given x."""
    stacked = _Stacked(factor, diag)
    root = solve_lower(stacked.lower, identity_like(stacked.lower), transpose=True)
    return nan_unless(stacked.is_valid, root)


@latent_root.defjvp
def _latent_root_jvp(primals: Pair, tangents: Pair) -> Pair:
    root, (d_factor, d_diag) = latent_root(*primals), tangents
    gain = dot(posterior(*primals, primals[0])[0], _Stacked(*primals).lower)
    by_factor = dot(inner(gain, d_factor), root)
    whitened = inner(gain, d_diag[:, None] * gain) - by_factor - by_factor.T
    return root, dot(root, lower_half(whitened).T)


def precision_diagonal(factor: Array, diag: Array) -> Array:
    """The diagonal of Σ⁻¹."""

    def by_leverage(stacked: _Stacked) -> Array:
        return nan_unless(stacked.is_valid, (1 - stacked.leverage) / stacked.noise)

    fixed = _Stacked(*lax.stop_gradient((factor, diag)))
    is_tight, plain = fixed.leverage > _NEARLY_ALL, by_leverage(fixed)
    # Leverages sum to less than the rank, so only so many come near one.
    places = jnp.arange(1, int(min(factor.shape) / _NEARLY_ALL) + 1, dtype=diag.dtype)
    ranks = jnp.cumsum(is_tight.astype(diag.dtype))
    units = (is_tight[:, None] & (ranks[:, None] == places[None])).astype(diag.dtype)

    def one_by_one() -> Array:
        return jnp.sum(units * posterior(factor, diag, units)[0], axis=1)

    tight = rarely(jnp.any(is_tight), one_by_one, jnp.ones_like(diag))
    # The others take their derivative from a Σ within √ε of this one, whose D is not tiny.
    lift = jnp.where(is_tight, math.sqrt(epsilon(diag)) / lax.stop_gradient(tight) - diag, 0)
    nearby = _Stacked(factor, diag + lax.stop_gradient(jnp.maximum(lift, 0)))
    return jnp.where(is_tight, tight, with_value(by_leverage(nearby), plain))
