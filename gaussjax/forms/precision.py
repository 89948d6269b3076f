"""The Gaussian held as a mean and the inverse of its covariance."""

from typing import Self

import jax.numpy as jnp
from jax import Array

from gaussjax._arguments import ArrayLike, require_shape
from gaussjax._indices import Coordinates, Split, blocks, take
from gaussjax._operands import Vector
from gaussjax._operation import checked, nan_unless, run
from gaussjax.forms.base import LOG_TWO_PI, AnyGaussian
from gaussjax.forms.covariance import Gaussian, natural_operands
from gaussjax.linalg import _definite, _semidefinite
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
from gaussjax.linalg._rounding import is_semidefinite, mended_schur
from gaussjax.linalg._support import Support, Tolerance, axis_aligned_support
from gaussjax.linalg._triangular import solve_lower


class PrecisionGaussian(AnyGaussian):
    """N(`mean`, `precision`⁻¹), with positive semidefinite `precision` (..., d, d).

    A singular precision is flat along its null space. It may be updated, multiplied, conditioned
    and marginalised, but has no covariance, density or draws.
    """

    _fields = {"mean": 1, "precision": 2}

    def __init__(self, mean: ArrayLike, precision: ArrayLike) -> None:
        self._set_fields(mean, precision)

    @classmethod
    def from_natural(cls, shift: ArrayLike, precision: ArrayLike) -> "PrecisionGaussian":
        """The Gaussian proportional to exp(−½ xᵀ `precision` x + xᵀ `shift`).

        If `precision` is singular, `shift` must lie in its range.
        """
        operands = natural_operands(shift, precision)
        return run(
            _complete_the_square, **operands | {"shift": _Shift._of(operands["shift"].array)}
        )

    def _check_event_shapes(self, *arrays: Array) -> None:
        mean, precision = arrays
        require_shape("mean", mean, "d")
        require_shape("precision", precision, mean.shape[-1], mean.shape[-1], why="to match mean")

    def _is_well_formed(self) -> Array:
        return is_roughly_symmetric(self.precision)

    def _has_valid_spread(self) -> Array:
        return are_variances(diagonal(self.precision))

    def _is_semidefinite(self) -> Array:
        return is_semidefinite(self._precision())

    def _unmasked(self, observed: Array) -> Self:
        return self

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

    def _diffuse_log_density(self, residual: Array, observed: Array | None = None) -> Array:
        distance = jnp.sum(residual * dot(self._precision(), residual))
        logdet = _semidefinite.log_pseudo_determinant(self._precision())
        return -0.5 * (distance - logdet + LOG_TWO_PI * self._count(observed))

    def _times(self, columns: Array) -> Array:
        return _definite.solve(self._precision(), columns)

    def _colour(self, noise: Array) -> Array:
        return solve_lower(_definite.cholesky(self._precision()), noise, transpose=True)

    def _root(self) -> Array:
        return self._colour(identity_like(self.precision))

    def _marginal(self, keep: Coordinates, dropped: Coordinates) -> Self:
        kept, cross, other = blocks(self.precision, keep, dropped)
        return self._of(take(self.mean, keep), _integrated(symmetric(other), cross.T, kept))

    def _condition(self, by: Split, residual: Array) -> Self:
        _, cross, rest = blocks(self.precision, by.chosen, by.rest)
        rest = symmetric(rest)
        mean = take(self.mean, by.rest) - _semidefinite.solve(rest, inner(cross, residual))
        return self._of(mean, nan_unless(_semidefinite.is_usable(rest), rest))

    def _masked_blocks(self, observed: Array) -> tuple[Array, Array]:
        cross = jnp.where(~observed[:, None] & observed[None], self._precision(), 0)
        return restrict(~observed, self._precision()), cross

    def _restrict(self, observed: Array) -> Self:
        corner = restrict(observed, self.precision)
        return self._replace(precision=_integrated(*self._masked_blocks(observed), corner))

    def _condition_masked(self, observed: Array, residual: Array) -> Gaussian:
        block, cross = self._masked_blocks(observed)
        cov = mask_square(~observed, _definite.inverse(block))
        return Gaussian._of(self.mean - _definite.solve(block, dot(cross, residual)), cov)

    def _support(self, rtol: Tolerance) -> Support:
        return axis_aligned_support(jnp.ones(self.dim, bool), self.dtype)


def _integrated(dropped: Array, cross: Array, kept: Array) -> Array:
    return mended_schur(_semidefinite.jittered(dropped), cross, kept)


class _Shift(Vector):
    """Unlike other data, it can be at fault."""

    def _without_data(self) -> Self:
        return self._replace(
            array=jnp.where(jnp.isfinite(self.array).all(-1, keepdims=True), self.array, 0)
        )


@checked(cause="is flat in a direction in which shift is not zero, so no Gaussian has this form.")
def _complete_the_square(shift: Array, precision: Array) -> PrecisionGaussian:
    precision = symmetric(precision)
    mean = _semidefinite.solve(precision, shift)
    terms = dot(jnp.abs(precision), jnp.abs(mean)) + jnp.abs(shift)
    is_tilted = jnp.any(jnp.abs(dot(precision, mean) - shift) > 0.01 * terms)
    g = PrecisionGaussian._of(nan_unless(~is_tilted, mean), precision)
    return nan_unless(_semidefinite.is_usable(precision), g)
