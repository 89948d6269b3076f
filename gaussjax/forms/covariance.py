"""The Gaussian held as a mean and a covariance."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from gaussjax._arguments import ArrayLike, as_floats, float_dtype, require_shape
from gaussjax._indices import Coordinates, Split, blocks, separate, take
from gaussjax._operands import Operand, operand
from gaussjax._operation import run
from gaussjax.forms.base import LOG_TWO_PI, AnyGaussian
from gaussjax.linalg import _definite, _semidefinite
from gaussjax.linalg._basic import (
    are_variances,
    diagonal,
    dot,
    is_roughly_symmetric,
    mask_square,
    restrict,
    symmetric,
    with_symmetric_tangent,
)
from gaussjax.linalg._batched import symmetric_operand
from gaussjax.linalg._rounding import is_semidefinite, mended_schur
from gaussjax.linalg._samples import sample_moments
from gaussjax.linalg._support import Support, Tolerance, covariance_support


class Gaussian(AnyGaussian):
    """N(`mean`, `cov`), with `mean` (..., d) and positive semidefinite `cov` (..., d, d)."""

    _fields = {"mean": 1, "cov": 2}

    def __init__(self, mean: ArrayLike, cov: ArrayLike) -> None:
        self._set_fields(mean, cov)

    @classmethod
    def from_samples(cls, x: ArrayLike, weights: ArrayLike | None = None) -> Self:
        """The mean and covariance of the rows of `x` (..., n, d), dividing by the total weight."""
        return cls(*sample_moments(x, weights))

    @classmethod
    def from_natural(
        cls, shift: ArrayLike, precision: ArrayLike, *, return_entropy: bool = False
    ) -> Any:
        """The Gaussian proportional to exp(−½ xᵀ `precision` x + xᵀ `shift`).

        `precision` must be positive definite. With `return_entropy` the result is a pair, of the
        Gaussian and its entropy from the same factorisation, as a variational update needs.
        """
        return run(_from_natural, return_entropy, **natural_operands(shift, precision))

    def _check_event_shapes(self, *arrays: Array) -> None:
        mean, cov = arrays
        require_shape("mean", mean, "d")
        require_shape("cov", cov, mean.shape[-1], mean.shape[-1], why="to match mean")

    def _is_well_formed(self) -> Array:
        return is_roughly_symmetric(self.cov)

    def _has_valid_spread(self) -> Array:
        return are_variances(self._variance())

    def _is_semidefinite(self) -> Array:
        return is_semidefinite(self._covariance())

    def _covariance(self) -> Array:
        return symmetric(self.cov)

    def _variance(self) -> Array:
        return diagonal(self.cov)

    def _precision(self) -> Array:
        return _definite.inverse(self._covariance())

    def _logdet(self) -> Array:
        return _definite.logdet(self._covariance())

    def _solve(self, columns: Array) -> Array:
        return _definite.solve(self._covariance(), columns)

    def _quadratic(self, b: Array) -> Array:
        return _definite.quadratic(self._covariance(), b)

    def _root(self) -> Array:
        return _semidefinite.square_root(self._covariance())

    def _lower(self) -> Array:
        return _semidefinite.lower_root(self._covariance())

    def _sandwich(self, matrix: Array) -> Array:
        return dot(dot(matrix, with_symmetric_tangent(self.cov)), matrix.T)

    def _untidy_covariance(self) -> Array:
        return self.cov

    def _factor_and_diagonal(self) -> tuple[Array, None]:
        return _definite.cholesky(self._covariance()), None

    def _marginal(self, keep: Coordinates, dropped: Coordinates) -> Self:
        return self._of(take(self.mean, keep), take(self.cov, keep, keep))

    def _tidied(self) -> Self:
        return self._replace(cov=self._covariance())

    def _restrict(self, observed: Array) -> Self:
        return self._replace(cov=restrict(observed, self.cov))

    def _condition(self, by: Split, residual: Array) -> Self:
        block, cross, corner = blocks(self.cov, by.chosen, by.rest)
        mean = separate(self.mean, by.chosen, by.rest)[1]
        return self._eliminate(mean, symmetric(block), cross, corner, residual)

    def _condition_masked(self, observed: Array, residual: Array) -> Self:
        cross = jnp.where(observed[:, None] & ~observed[None], self._covariance(), 0)
        block, corner = self._restrict(observed)._covariance(), mask_square(~observed, self.cov)
        return self._eliminate(self.mean, block, cross, corner, residual)

    def _eliminate(
        self, mean: Array, block: Array, cross: Array, corner: Array, residual: Array
    ) -> Self:
        shift = _definite.regress(block, cross, residual)
        return self._of(mean + shift, mended_schur(block, cross, corner))

    def _support(self, rtol: Tolerance) -> Support:
        return covariance_support(self._covariance(), rtol)


def natural_operands(shift: ArrayLike, precision: ArrayLike) -> dict[str, Operand]:
    matrix = symmetric_operand("precision", as_floats("precision", precision, float_dtype(shift)))
    vector = operand("shift", shift, matrix, matrix.array.shape[-1], why="to match precision")
    return {"shift": vector, "precision": matrix}


def _from_natural(return_entropy: bool, shift: Array, precision: Array) -> Any:
    precision = symmetric(precision)
    g = Gaussian._of(_definite.solve(precision, shift), _definite.inverse(precision))
    entropy = 0.5 * ((1 + LOG_TWO_PI) * g.dim - _definite.logdet(precision))
    return (g, entropy) if return_entropy else g
