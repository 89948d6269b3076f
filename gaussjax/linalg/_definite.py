"""Functions of one symmetric positive definite matrix, with closed-form derivatives.

Each one factorises for itself; a fused kernel merges the repeats into one elimination.
"""

import jax
import jax.numpy as jnp
from jax import Array

from gaussjax._fusion import if_shared
from gaussjax._fusion._jax import cholesky_p
from gaussjax._operation import nan_unless
from gaussjax.linalg._basic import diagonal, dot, epsilon, identity_like, inner, symmetric
from gaussjax.linalg._triangular import log_abs_det, solve_lower

Arrays = tuple[Array, ...]

_SMALLEST_IN_HALVES = 8


def factor(a: Array) -> Array:
    """The Cholesky factor, with anything above its diagonal."""
    return cholesky_p.bind(a)


def is_definite(a: Array) -> Array:
    """Whether every pivot is finite and stands clear of its own rounding error."""
    return jnp.all(diagonal(a) / jnp.square(diagonal(factor(a))) < 0.25 / epsilon(a))


def unchecked_cholesky(a: Array) -> Array:
    return jnp.tril(factor(a))


def cholesky(a: Array) -> Array:
    return nan_unless(is_definite(a), unchecked_cholesky(a))


def _whiten(a: Array, b: Array) -> Array:
    return solve_lower(factor(a), b)


def _solve(a: Array, b: Array) -> Array:
    return nan_unless(is_definite(a), solve_lower(factor(a), _whiten(a, b), transpose=True))


@jax.custom_jvp
def solve(a: Array, b: Array) -> Array:
    """a⁻¹b."""
    return _solve(a, b)


@solve.defjvp
def _solve_jvp(primals: Arrays, tangents: Arrays) -> tuple[Array, Array]:
    (a, b), (d_a, d_b) = primals, tangents
    x = solve(a, b)
    return x, _solve(a, d_b - dot(d_a, x))


@jax.custom_jvp
def inverse(a: Array) -> Array:
    return nan_unless(is_definite(a), _inverse_from_factor(factor(a)))


def _inverse_from_factor(lower: Array) -> Array:
    """L⁻ᵀL⁻¹; in halves, it passes over the quarter of L⁻¹ that is zero."""
    identity, half = identity_like(lower), len(lower) // 2
    if len(lower) < _SMALLEST_IN_HALVES:
        root = solve_lower(lower, identity)
        return symmetric(inner(root, root))
    left = solve_lower(lower, identity[:, :half])
    right = solve_lower(lower[half:, half:], identity[half:, half:])
    side = inner(right, left[half:])
    top, bottom = symmetric(inner(left, left)), symmetric(inner(right, right))
    return jnp.block([[top, side.T], [side, bottom]])


@inverse.defjvp
def _inverse_jvp(primals: Arrays, tangents: Arrays) -> tuple[Array, Array]:
    result = inverse(*primals)
    return result, -symmetric(dot(result, dot(tangents[0], result)))


@jax.custom_jvp
def logdet(a: Array) -> Array:
    return nan_unless(is_definite(a), 2 * log_abs_det(factor(a)))


@logdet.defjvp
def _logdet_jvp(primals: Arrays, tangents: Arrays) -> tuple[Array, Array]:
    return logdet(*primals), jnp.sum(inverse(*primals) * tangents[0])


@jax.custom_jvp
def quadratic(a: Array, b: Array) -> Array:
    """bᵀa⁻¹b for a vector; for a matrix, its sum over the columns."""
    return nan_unless(is_definite(a), jnp.sum(jnp.square(_whiten(a, b))))


@quadratic.defjvp
def _quadratic_jvp(primals: Arrays, tangents: Arrays) -> tuple[Array, Array]:
    d_a, d_b = tangents
    x = solve(*primals)
    return quadratic(*primals), jnp.sum(x * (2 * d_b - dot(d_a, x)))


@jax.custom_jvp
def regress(block: Array, cross: Array, residual: Array) -> Array:
    """crossᵀ block⁻¹ residual."""
    by_gain = inner(_solve(block, cross), residual)
    whitened = inner(_whiten(block, cross), _whiten(block, residual))
    return if_shared(block, by_gain, nan_unless(is_definite(block), whitened))


@regress.defjvp
def _regress_jvp(primals: Arrays, tangents: Arrays) -> tuple[Array, Array]:
    (block, cross, residual), (d_block, d_cross, d_residual) = primals, tangents
    gain, weights = solve(block, cross), solve(block, residual)
    tangent = inner(d_cross, weights) + inner(gain, d_residual - dot(d_block, weights))
    return regress(*primals), tangent


@jax.custom_jvp
def schur(block: Array, cross: Array, corner: Array) -> Array:
    """The symmetric part of corner − crossᵀ block⁻¹ cross."""
    whitened = _whiten(block, cross)
    return nan_unless(is_definite(block), symmetric(corner - inner(whitened, whitened)))


@schur.defjvp
def _schur_jvp(primals: Arrays, tangents: Arrays) -> tuple[Array, Array]:
    (block, cross, _), (d_block, d_cross, d_corner) = primals, tangents
    gain = solve(block, cross)
    return schur(*primals), symmetric(d_corner + inner(gain, dot(d_block, gain) - 2 * d_cross))
