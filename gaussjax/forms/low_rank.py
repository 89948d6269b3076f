"""The Gaussian whose covariance is a low-rank matrix plus a diagonal."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from gaussjax._arguments import ArrayLike, require_shape
from gaussjax._fusion import rarely
from gaussjax._indices import Coordinates, Split, take
from gaussjax._operation import nan_unless
from gaussjax.forms.base import AnyGaussian
from gaussjax.linalg._basic import (
    all_finite,
    are_variances,
    deviations,
    diagonal_matrix,
    dot,
    epsilon,
    gram,
    identity_like,
    inner,
    mask_rows,
    symmetric,
)
from gaussjax.linalg._semidefinite import Support, factor_support
from gaussjax.linalg._triangular import log_abs_det, lq, solve_lower, triangularise


class LowRankGaussian(AnyGaussian):
    """N(`mean`, F Fᵀ + diag(`diag`)), with F = `factor` (..., d, r) and `diag` (..., d).

    That is x = mean + F z + noise, for r standard normal latents z. Operations work through the
    posterior of z, in O(d r²), and avoid the subtraction that ruins Woodbury's formula.
    """

    _fields = {"mean": 1, "factor": 2, "diag": 1}
    factor: Array
    diag: Array

    def __init__(self, mean: ArrayLike, factor: ArrayLike, diag: ArrayLike) -> None:
        self._set_fields(mean, factor, diag)

    def _check_event_shapes(self, *arrays: Array) -> None:
        mean, factor, diag = arrays
        require_shape("mean", mean, "d")
        require_shape("factor", factor, mean.shape[-1], "r", why="to match mean")
        require_shape("diag", diag, mean.shape[-1], why="to match mean")

    def _has_valid_spread(self) -> Array:
        return all_finite(self.factor) & are_variances(self.diag)

    def _noise(self) -> Array:
        """`diag`, raised where it is lost in rounding beside a coordinate's conditional variance.

        Dividing by such an entry, or by zero, would wreck a problem that is well conditioned.
        """
        fixed = lax.stop_gradient(self)
        floor = epsilon(self.diag) * fixed._variance()

        def lift() -> Array:
            q = _stacked_lq(fixed.factor, jnp.maximum(fixed.diag, floor))[1]
            # One minus leverage is the share of its conditional variance that is the floor's.
            share = 1 - jnp.sum(jnp.square(q[:, : self.dim]), axis=0)
            harmless = floor / jnp.maximum(share / (100 * epsilon(share)), 1)
            return jnp.where(share < 0.1, jnp.maximum(harmless - fixed.diag, 0), 0)

        return self.diag + rarely(jnp.any(fixed.diag < floor), lift, jnp.zeros_like(floor))

    def _stacked(self) -> tuple[Array, Array]:
        lower, q = _stacked_lq(self.factor, self._noise())
        return nan_unless(self._has_valid_spread() & jnp.all(self._noise() > 0), lower), q

    def _latent_mean(self, b: Array) -> Array:
        """The posterior mean of z given x = mean + b, for a vector or for columns."""
        lower, q = self._stacked()
        on_data, on_prior = q[:, : self.dim] / jnp.sqrt(self._noise())[None], q[:, self.dim :]
        z = solve_lower(lower, dot(on_data, b), transpose=True)
        # One step of refinement wins back the digits that a tiny `diag` costs.
        misfit = dot(on_data, b - dot(self.factor, z)) - dot(on_prior, z)
        return z + solve_lower(lower, misfit, transpose=True)

    def _through_latents(self, loadings: Array, residual: Array) -> tuple[Array, Array]:
        """The mean and a square root of the covariance of `loadings` z, given x."""
        lower, q = self._stacked()

        def without_the_lift() -> Array:
            """Joseph's form: the gain of the raised `diag`, applied to the true one."""
            on_data = q[:, : self.dim] * deviations(self.diag / self._noise())[None]
            return triangularise(jnp.concatenate([on_data, q[:, self.dim :]], axis=1))

        spread = rarely(jnp.any(self._noise() > self.diag), without_the_lift, identity_like(lower))
        root = dot(loadings, solve_lower(lower, spread, transpose=True))
        return dot(loadings, self._latent_mean(residual)), root

    def _variance(self) -> Array:
        return jnp.sum(jnp.square(self.factor), axis=1) + self.diag

    def _covariance(self) -> Array:
        return gram(self.factor) + diagonal_matrix(self.diag)

    def _precision(self) -> Array:
        return symmetric(self._solve(identity_like(self.diag)))

    def _precision_diagonal(self) -> Array:
        lower, q = self._stacked()
        leverage = jnp.sum(jnp.square(q[:, : self.dim]), axis=0)
        entries = nan_unless(all_finite(lower), (1 - leverage) / self._noise())

        def without_cancelling() -> Array:
            """Leverages sum to less than the rank, so only that many come near one."""
            largest = lax.top_k(lax.stop_gradient(leverage), min(self.factor.shape))[1]
            units = jax.nn.one_hot(largest, self.dim, dtype=self.dtype)
            return entries.at[largest].set(jax.vmap(self._quadratic)(units))

        return rarely(jnp.any(leverage > 0.99), without_cancelling, entries)

    def _logdet(self) -> Array:
        logdet = jnp.sum(jnp.log(self._noise())) + 2 * log_abs_det(self._stacked()[0])
        return nan_unless(jnp.isfinite(logdet), logdet)

    def _solve(self, columns: Array) -> Array:
        (lower, q), z = self._stacked(), self._latent_mean(columns)
        x = (columns - dot(self.factor, z)) / self._noise()[:, None]
        # Fᵀx equals z, which restores what a tiny `diag` loses in that subtraction.
        correction = inner(q[:, : self.dim], solve_lower(lower, z - inner(self.factor, x)))
        return x + correction / jnp.sqrt(self._noise())[:, None]

    def _quadratic(self, b: Array) -> Array:
        z = self._latent_mean(b)
        misfit = (b - dot(self.factor, z)).T
        scale = lax.expand_dims(jnp.sqrt(self._noise()), range(b.ndim - 1))
        return jnp.sum(jnp.square(z)) + jnp.sum(jnp.square(misfit / scale))

    def _times(self, columns: Array) -> Array:
        return dot(self.factor, inner(self.factor, columns)) + self.diag[:, None] * columns

    @property
    def _noise_dim(self) -> int:
        return self.factor.shape[-1] + self.dim

    def _colour(self, noise: Array) -> Array:
        rank = self.factor.shape[-1]
        draw = dot(self.factor, noise[:rank]) + deviations(self.diag) * noise[rank:]
        return nan_unless(self._has_valid_spread(), draw)

    def _root(self) -> Array:
        root = jnp.concatenate([self.factor, diagonal_matrix(deviations(self.diag))], axis=1)
        return nan_unless(self._has_valid_spread(), root)

    def _factor_and_diagonal(self) -> tuple[Array, Array]:
        return self.factor, self.diag

    def _marginal(self, keep: Coordinates, dropped: Coordinates) -> Self:
        return self._of(take(self.mean, keep), take(self.factor, keep), take(self.diag, keep))

    def _restrict(self, observed: Array) -> Self:
        factor = mask_rows(observed, self.factor)
        return self._replace(factor=factor, diag=jnp.where(observed, self.diag, 1))

    def _condition(self, by: Split, residual: Array) -> Self:
        rest = self._marginal(by.rest, by.chosen)
        shift, root = self._marginal(by.chosen, by.rest)._through_latents(rest.factor, residual)
        return self._of(rest.mean + shift, root, rest.diag)

    def _condition_masked(self, observed: Array, residual: Array) -> Self:
        loadings = mask_rows(~observed, self.factor)
        shift, root = self._restrict(observed)._through_latents(loadings, residual)
        return self._of(self.mean + shift, root, mask_rows(~observed, self.diag))

    def _support(self, rtol: float | None) -> Support:
        support = factor_support(mask_rows(self.diag == 0, self.factor), rtol)
        return support._replace(is_free=support.is_free | (self.diag != 0))


def _stacked_lq(factor: Array, noise: Array) -> tuple[Array, Array]:
    """T and Q with T Q = [Fᵀ D^(−1/2), I], so that T Tᵀ is the posterior precision of z."""
    whitened = factor.T / jnp.sqrt(noise)[None]
    return lq(jnp.concatenate([whitened, identity_like(whitened)], axis=1))
