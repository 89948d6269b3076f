"""The Gaussian whose coordinates are independent."""

from typing import Self

import jax.numpy as jnp
from jax import Array

from gaussjax._arguments import ArrayLike, require_shape
from gaussjax._indices import Coordinates, Split, take
from gaussjax._operation import nan_unless
from gaussjax.forms.base import AnyGaussian
from gaussjax.linalg._basic import are_variances, deviations, diagonal_matrix, mask_rows
from gaussjax.linalg._support import Support, Tolerance, axis_aligned_support


class DiagonalGaussian(AnyGaussian):
    """N(`mean`, diag(`variance`)), both of shape (..., d)."""

    _fields = {"mean": 1, "variance": 1}

    def __init__(self, mean: ArrayLike, variance: ArrayLike) -> None:
        self._set_fields(mean, variance)

    def _check_event_shapes(self, *arrays: Array) -> None:
        mean, variance = arrays
        require_shape("mean", mean, "d")
        require_shape("variance", variance, mean.shape[-1], why="to match mean")

    def _has_valid_spread(self) -> Array:
        return are_variances(self.variance)

    def _if_invertible(self, result: Array) -> Array:
        return nan_unless(jnp.all((self.variance > 0) & (self.variance < jnp.inf)), result)

    def _variance(self) -> Array:
        return self.variance

    def _covariance(self) -> Array:
        return diagonal_matrix(self.variance)

    def _precision_diagonal(self) -> Array:
        return self._if_invertible(1 / self.variance)

    def _precision(self) -> Array:
        return self._if_invertible(diagonal_matrix(1 / self.variance))

    def _logdet(self) -> Array:
        return self._if_invertible(jnp.sum(jnp.log(self.variance)))

    def _solve(self, columns: Array) -> Array:
        return self._precision_diagonal()[:, None] * columns

    def _quadratic(self, b: Array) -> Array:
        columns = b[:, None] if b.ndim == 1 else b
        return self._if_invertible(jnp.sum(columns * (columns / self.variance[:, None])))

    def _times(self, columns: Array) -> Array:
        return self.variance[:, None] * columns

    def _colour(self, noise: Array) -> Array:
        return nan_unless(self._has_valid_spread(), deviations(self.variance) * noise)

    def _root(self) -> Array:
        return nan_unless(self._has_valid_spread(), diagonal_matrix(deviations(self.variance)))

    def _lower(self) -> Array:
        return self._root()

    def _factor_and_diagonal(self) -> tuple[Array, Array]:
        return jnp.zeros((self.dim, 0), self.dtype), self.variance

    def _marginal(self, keep: Coordinates, dropped: Coordinates) -> Self:
        return self._of(take(self.mean, keep), take(self.variance, keep))

    def _restrict(self, observed: Array) -> Self:
        return self._replace(variance=jnp.where(observed, self.variance, 1))

    def _condition(self, by: Split, residual: Array) -> Self:
        rest = self._marginal(by.rest, by.chosen)
        return self._of(
            _unless_nan(residual, rest.mean),
            self._marginal(by.chosen, by.rest)._if_invertible(rest.variance),
        )

    def _condition_masked(self, observed: Array, residual: Array) -> Self:
        variance = self._restrict(observed)._if_invertible(mask_rows(~observed, self.variance))
        return self._of(_unless_nan(residual, self.mean), variance)

    def _support(self, rtol: Tolerance) -> Support:
        return axis_aligned_support(self.variance != 0, self.dtype)


def _unless_nan(residual: Array, mean: Array) -> Array:
    """The given values do not move the mean, but NaN among them must show as in other forms."""
    return nan_unless(~jnp.any(jnp.isnan(residual)), mean)
