"""The Gaussian whose covariance is a low-rank matrix plus a diagonal."""

from typing import Self

import jax.numpy as jnp
from jax import Array

from gaussjax._arguments import ArrayLike, require_shape
from gaussjax._indices import Coordinates, Split, take
from gaussjax._operation import nan_unless
from gaussjax.forms.base import AnyGaussian
from gaussjax.linalg import _low_rank
from gaussjax.linalg._basic import (
    all_finite,
    are_variances,
    deviations,
    diagonal_matrix,
    dot,
    gram,
    identity_like,
    inner,
    mask_rows,
    symmetric,
)
from gaussjax.linalg._support import Support, Tolerance, factor_support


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

    def _through_latents(self, loadings: Array, residual: Array) -> tuple[Array, Array]:
        """The mean and a square root of the covariance of `loadings` z, given x."""
        latents = _low_rank.posterior(self.factor, self.diag, residual[:, None])[1][:, 0]
        return dot(loadings, latents), dot(loadings, _low_rank.latent_root(self.factor, self.diag))

    def _variance(self) -> Array:
        return jnp.sum(jnp.square(self.factor), axis=1) + self.diag

    def _covariance(self) -> Array:
        return gram(self.factor) + diagonal_matrix(self.diag)

    def _precision(self) -> Array:
        return symmetric(self._solve(identity_like(self.diag)))

    def _precision_diagonal(self) -> Array:
        return _low_rank.precision_diagonal(self.factor, self.diag)

    def _logdet(self) -> Array:
        return _low_rank.logdet(self.factor, self.diag)

    def _solve(self, columns: Array) -> Array:
        return _low_rank.posterior(self.factor, self.diag, columns)[0]

    def _quadratic(self, b: Array) -> Array:
        return _low_rank.quadratic(self.factor, self.diag, b[:, None] if b.ndim == 1 else b)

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

    def _support(self, rtol: Tolerance) -> Support:
        support = factor_support(mask_rows(self.diag == 0, self.factor), rtol)
        return support._replace(is_free=support.is_free | (self.diag != 0))
