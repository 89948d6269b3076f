"""The Gaussian held as a mean and the inverse of its covariance."""

from typing import Self

import jax.numpy as jnp
from jax import Array

from gaussjax._arguments import ArrayLike, as_floats, float_dtype, require_shape
from gaussjax._indices import Coordinates, Split, blocks, take
from gaussjax._operands import operand
from gaussjax._operation import nan_unless, run
from gaussjax.forms.base import AnyGaussian
from gaussjax.forms.covariance import Gaussian
from gaussjax.linalg import _definite
from gaussjax.linalg._basic import (
    are_variances,
    diagonal,
    dot,
    identity_like,
    inner,
    is_roughly_symmetric,
    mask_square,
    restrict,
    symmetric,
)
from gaussjax.linalg._batched import symmetric_operand
from gaussjax.linalg._semidefinite import Support, axis_aligned_support
from gaussjax.linalg._triangular import solve_lower


class PrecisionGaussian(AnyGaussian):
    """N(`mean`, `precision`⁻¹), with positive definite `precision` (..., d, d)."""

    _fields = {"mean": 1, "precision": 2}

    def __init__(self, mean: ArrayLike, precision: ArrayLike) -> None:
        self._set_fields(mean, precision)

    @classmethod
    def from_natural(cls, shift: ArrayLike, precision: ArrayLike) -> "PrecisionGaussian":
        """The Gaussian proportional to exp(−½ xᵀ `precision` x + xᵀ `shift`)."""
        matrix = symmetric_operand(
            "precision", as_floats("precision", precision, float_dtype(shift))
        )
        vector = operand("shift", shift, matrix, matrix.array.shape[-1], why="to match precision")
        return run(_complete_the_square, shift=vector, precision=matrix)

    def _check_event_shapes(self, *arrays: Array) -> None:
        mean, precision = arrays
        require_shape("mean", mean, "d")
        require_shape("precision", precision, mean.shape[-1], mean.shape[-1], why="to match mean")

    def _is_well_formed(self) -> Array:
        return is_roughly_symmetric(self.precision)

    def _has_valid_spread(self) -> Array:
        entries = diagonal(self.precision)
        return are_variances(entries) & jnp.all(entries != 0)

    def _is_semidefinite(self) -> Array:
        return self._is_well_formed() & _definite.is_definite(self._precision())

    def _precision(self) -> Array:
        return symmetric(self.precision)

    def _covariance(self) -> Array:
        return _definite.inverse(self._precision())

    def _logdet(self) -> Array:
        return -_definite.logdet(self._precision())

    def _solve(self, columns: Array) -> Array:
        return dot(self._precision(), columns)

    def _quadratic(self, b: Array) -> Array:
        # Through the factor, as a sum of squares that cannot cancel.
        return jnp.sum(jnp.square(inner(_definite.cholesky(self._precision()), b)))

    def _times(self, columns: Array) -> Array:
        return _definite.solve(self._precision(), columns)

    def _colour(self, noise: Array) -> Array:
        return solve_lower(_definite.cholesky(self._precision()), noise, transpose=True)

    def _root(self) -> Array:
        return self._colour(identity_like(self.precision))

    def _marginal(self, keep: Coordinates, dropped: Coordinates) -> Self:
        kept, cross, other = blocks(self.precision, keep, dropped)
        return self._of(take(self.mean, keep), _definite.schur(symmetric(other), cross.T, kept))

    def _condition(self, by: Split, residual: Array) -> Self:
        _, cross, rest = blocks(self.precision, by.chosen, by.rest)
        rest = symmetric(rest)
        mean = take(self.mean, by.rest) - _definite.solve(rest, inner(cross, residual))
        return self._of(mean, nan_unless(_definite.is_definite(rest), rest))

    def _masked_blocks(self, observed: Array) -> tuple[Array, Array]:
        cross = jnp.where(~observed[:, None] & observed[None], self._precision(), 0)
        return restrict(~observed, self._precision()), cross

    def _restrict(self, observed: Array) -> Self:
        corner = restrict(observed, self.precision)
        return self._replace(precision=_definite.schur(*self._masked_blocks(observed), corner))

    def _condition_masked(self, observed: Array, residual: Array) -> Gaussian:
        block, cross = self._masked_blocks(observed)
        cov = mask_square(~observed, _definite.inverse(block))
        return Gaussian._of(self.mean - _definite.solve(block, dot(cross, residual)), cov)

    def _support(self, rtol: float | None) -> Support:
        return axis_aligned_support(jnp.ones(self.dim, bool), self.dtype)


def _complete_the_square(shift: Array, precision: Array) -> PrecisionGaussian:
    precision = symmetric(precision)
    g = PrecisionGaussian._of(_definite.solve(precision, shift), precision)
    return nan_unless(_definite.is_definite(precision), g)
