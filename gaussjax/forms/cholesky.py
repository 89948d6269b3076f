"""The Gaussian held as a mean and a triangular square root of its covariance."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gaussjax._arguments import ArrayLike, as_floats, float_dtype, is_traced, require_shape
from gaussjax._errors import NotPositiveDefiniteError
from gaussjax._fusion import rarely
from gaussjax._indices import Coordinates, Split, chosen_then_rest, take
from gaussjax._operands import Vector
from gaussjax._operation import nan_unless, run_unchecked
from gaussjax.forms.base import AnyGaussian
from gaussjax.linalg._basic import (
    all_finite,
    diagonal,
    diagonal_matrix,
    dot,
    gram,
    identity_like,
    inner,
    mask_rows,
    mask_square,
)
from gaussjax.linalg._support import Support, Tolerance, factor_support
from gaussjax.linalg._triangular import log_abs_det, solve_lower, triangularise


class CholeskyGaussian(AnyGaussian):
    """N(`mean`, L Lᵀ), where L is the lower triangle of `scale_tril` (..., d, d).

    It keeps twice the digits of a covariance, and any lower triangle is valid: the form to train.
    """

    _fields = {"mean": 1, "scale_tril": 2}

    def __init__(self, mean: ArrayLike, scale_tril: ArrayLike) -> None:
        self._set_fields(mean, scale_tril)

    @classmethod
    def from_unconstrained(cls, mean: ArrayLike, raw: ArrayLike) -> Self:
        """Map any d(d + 1)/2 numbers, in the order of `tril_indices(d)`, to a valid factor.

        Row i is sᵢ·(rᵢ₀/√i, rᵢ₁/√i, ..., 1) with sᵢ = exp(asinh(rᵢᵢ/2)); zeros give the identity.
        """
        raw = as_floats("raw", raw, float_dtype(mean))
        mean = as_floats("mean", mean, raw.dtype)
        require_shape("mean", mean, "d")
        dim = mean.shape[-1]
        require_shape("raw", raw, dim * (dim + 1) // 2, why=f"to fill a triangle of side {dim}")
        return cls(mean, run_unchecked(_fill_triangle, dim, raw=Vector._of(raw)))

    def _check_event_shapes(self, *arrays: Array) -> None:
        mean, lower = arrays
        require_shape("mean", mean, "d")
        require_shape("scale_tril", lower, mean.shape[-1], mean.shape[-1], why="to match mean")
        if is_traced(lower):
            return
        with jax.ensure_compile_time_eval():
            is_upper = jax.jit(_is_upper_triangular)(lower)
            if is_upper.any():
                index = np.argwhere(is_upper)[0].tolist()
                raise NotPositiveDefiniteError(
                    f"scale_tril{index or ''} is upper triangular. Pass its transpose, or ask "
                    "scipy.linalg.cholesky for lower=True."
                )

    def _is_well_formed(self) -> Array:
        return self._has_valid_spread() & self._is_lower()

    def _is_lower(self) -> Array:
        factor = jax.lax.stop_gradient(self.scale_tril)
        might_be_upper = jnp.all(diagonal(factor[1:, :-1]) == 0)
        return rarely(might_be_upper, lambda: ~_is_upper_triangular(factor), jnp.array(True))

    def _unmasked(self, observed: Array) -> Self:
        hidden = jnp.tril(jnp.where(jnp.isfinite(self.scale_tril), self.scale_tril, 1))
        return self._replace(scale_tril=jnp.where(observed[:, None], self.scale_tril, hidden))

    def _has_valid_spread(self) -> Array:
        return all_finite(self._root())

    def _root(self) -> Array:
        return jnp.tril(self.scale_tril)

    def _lower(self) -> Array:
        return self._root()

    def _tidied(self) -> Self:
        return self._replace(scale_tril=self._root())

    def _colour(self, noise: Array) -> Array:
        return nan_unless(self._has_valid_spread(), super()._colour(noise))

    def _if_invertible(self, result: Array) -> Array:
        return nan_unless(
            self._has_valid_spread() & jnp.all(diagonal(self.scale_tril) != 0), result
        )

    def _covariance(self) -> Array:
        return nan_unless(self._is_lower(), gram(self._root()))

    def _variance(self) -> Array:
        return nan_unless(self._is_lower(), jnp.sum(jnp.square(self._root()), axis=1))

    def _times(self, columns: Array) -> Array:
        return dot(self._root(), inner(self._root(), columns))

    def _whiten(self, b: Array) -> Array:
        return self._if_invertible(solve_lower(self.scale_tril, b))

    def _precision(self) -> Array:
        return gram(self._whiten(identity_like(self.scale_tril)).T)

    def _logdet(self) -> Array:
        return self._if_invertible(2 * log_abs_det(self.scale_tril))

    def _solve(self, columns: Array) -> Array:
        return solve_lower(self.scale_tril, self._whiten(columns), transpose=True)

    def _quadratic(self, b: Array) -> Array:
        return jnp.sum(jnp.square(self._whiten(b)))

    def _marginal(self, keep: Coordinates, dropped: Coordinates) -> Self:
        return self._of(take(self.mean, keep), self._reordered(keep))

    def _reordered(self, order: Coordinates) -> Array:
        if isinstance(order, tuple) and order == tuple(range(len(order))):
            return take(self._root(), order, order)
        return triangularise(take(self._root(), order))

    def _restricted_rows(self, observed: Array) -> Array:
        padding = diagonal_matrix((~observed).astype(self.dtype))
        return jnp.concatenate([mask_rows(observed, self._root()), padding], axis=1)

    def _restrict(self, observed: Array) -> Self:
        return self._replace(scale_tril=triangularise(self._restricted_rows(observed)))

    def _condition(self, by: Split, residual: Array) -> "CholeskyGaussian":
        order = chosen_then_rest(by)
        return given_leading(self._reordered(order), take(self.mean, by.rest), residual)

    def _condition_masked(self, observed: Array, residual: Array) -> Self:
        rows = jnp.concatenate([self._restricted_rows(observed), self._restricted_rows(~observed)])
        posterior = given_leading(triangularise(rows), self.mean, residual)
        lower = nan_unless(
            posterior._has_valid_spread(), mask_square(~observed, posterior.scale_tril)
        )
        return self._of(posterior.mean, lower)

    def _support(self, rtol: Tolerance) -> Support:
        return factor_support(self._root(), rtol)


def given_leading(joint_lower: Array, mean: Array, residual: Array) -> CholeskyGaussian:
    """The trailing coordinates of a triangular joint, given the residual of the leading ones."""
    count = len(residual)
    leading = CholeskyGaussian._of(residual, joint_lower[:count, :count])
    shift = dot(joint_lower[count:, :count], leading._whiten(residual))
    return CholeskyGaussian._of(mean + shift, leading._if_invertible(joint_lower[count:, count:]))


def _is_upper_triangular(a: Array) -> Array:
    """Small entries pass, so that finite differences may step from a diagonal factor."""
    above = jnp.abs(jnp.triu(a, 1)) > 1e-3 * jnp.abs(a).max(axis=-2, keepdims=True, initial=0)
    return above.any(axis=(-2, -1)) & (jnp.tril(a, -1) == 0).all(axis=(-2, -1))


def _fill_triangle(dim: int, raw: Array) -> Array:
    rows, columns = np.indices((dim, dim))
    source = rows * (rows + 1) // 2 + np.minimum(rows, columns)
    # Each gather has one reader, so that XLA fuses it.
    scale = jnp.exp(jnp.arcsinh(raw[np.diag(source)] / 2))
    damping = np.maximum(np.arange(dim), 1).astype(raw.dtype)[:, None] ** -0.5
    return scale[:, None] * (jnp.tril(raw[source], -1) * damping + identity_like(scale))
