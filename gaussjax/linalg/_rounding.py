"""What rounding can do to one example's covariance, and how that is undone.

Each coordinate's rounding is judged on its own scale: ε times the variances of the terms that
made it. A matrix is semidefinite if it factorises once that much is added to its diagonal.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from gaussjax._fusion import rarely
from gaussjax._operation import nan_unless
from gaussjax.linalg import _definite
from gaussjax.linalg._basic import (
    are_variances,
    diagonal,
    diagonal_matrix,
    dot,
    epsilon,
    mask_rows,
    mask_square,
    tiny,
    with_value,
)
from gaussjax.linalg._triangular import solve_lower

# With more coordinates than this to each term, factorising a result would outweigh making it.
FEW_TERMS = 16


def is_semidefinite(cov: Array) -> Array:
    """The verdict on an argument, which may have lost half of its digits on its way here."""
    variance = diagonal(cov)
    return are_variances(variance) & _factorises(cov, math.sqrt(epsilon(cov)) * variance)


def jitter(cov: Array) -> Array:
    """What to add to the diagonal for a Cholesky factor that rounding does not decide.

    It is zero while the plain factor has two correct digits, and NaN unless `is_semidefinite`.
    """
    cov = lax.stop_gradient(cov)
    variance, partners = diagonal(cov), jnp.sum((cov != 0).astype(cov.dtype), axis=0)
    underflow = mask_rows(variance > 0, jnp.full_like(variance, 4 * tiny(cov)))
    floor = 8 * epsilon(cov) * jnp.sqrt(partners) * variance + underflow
    doubt = jnp.max(shares_of(floor, _lifted_factor(cov, 0 * floor)), initial=0)

    def lift() -> Array:
        most = math.sqrt(epsilon(cov)) * variance + underflow / 4
        lifts = [jnp.minimum(times * floor, most) for times in (0.25, 2, 64)]
        # It sets in gradually, so that the factor never jumps.
        return 4 * jnp.where(doubt < 0.5, 4 * doubt - 1, 1) * _least_lift(cov, [*lifts, most])

    return rarely(~(doubt <= 0.25), lift, jnp.zeros_like(variance))


def made_definite(cov: Array, lift: Array) -> Array:
    """With `lift` on its diagonal, and one for each variance that is zero."""
    return cov + diagonal_matrix(lift + (diagonal(cov) == 0).astype(cov.dtype))


def shares_of(floor: Array, lower: Array) -> Array:
    """How much of each squared pivot of a factor these variances, on the diagonal, account for."""
    return jnp.sum(jnp.square(solve_lower(lower, diagonal_matrix(jnp.sqrt(floor)))), axis=1)


def has_digits(cov: Array, scale: Array) -> Array:
    """Whether each variance, made from terms of this `scale`, has kept half of its digits."""
    return jnp.all(diagonal(cov) >= 4 * math.sqrt(epsilon(cov)) * scale)


def mended(
    cov: Array,
    is_accurate: Array,
    terms: int,
    again: Callable[..., tuple[Array, Array]],
    *operands: Any,
) -> Array:
    """A computed covariance as a valid one, or NaN if rounding cannot explain its faults.

    If it is in doubt, `again(*operands)` gives it with the scale of each variance's terms.
    `terms` is the length of the sums that were subtracted; after only a few, coordinates are
    checked in pairs. The derivative stays that of `cov`.
    """
    fixed, operands = lax.stop_gradient((cov, operands))
    variance = diagonal(fixed)
    if len(cov) <= FEW_TERMS * terms:
        is_valid = _factorises(fixed, _slack(fixed))
    else:
        root = jnp.sqrt(variance + _slack(fixed))
        is_valid = jnp.all(jnp.abs(fixed) <= root[:, None] * root[None])
    value = rarely(~(is_accurate & is_valid), lambda: _repaired(*again(*operands)), fixed)
    return with_value(cov, value)


def mended_congruence(cov: Array, scale: Array) -> Array:
    """A Σ Aᵀ, which is as valid as Σ unless its variances fall well short of their `scale`."""
    return mended(cov, jnp.all(256 * diagonal(cov) >= scale), 0, lambda *same: same, cov, scale)


def mended_schur(block: Array, cross: Array, corner: Array) -> Array:
    """`_definite.schur`, of a semidefinite whole."""

    def again(cov: Array, block: Array, cross: Array, variance: Array) -> tuple[Array, Array]:
        return cov, variance + dot(diagonal(block), jnp.square(_definite.solve(block, cross)))

    cov, variance = _definite.schur(block, cross, corner), diagonal(corner)
    return mended(cov, has_digits(cov, variance), len(block), again, cov, block, cross, variance)


def _repaired(cov: Array, scale: Array) -> Array:
    """A row that is all rounding is zero. The others get the least lift that makes them valid."""
    eps = epsilon(cov)
    rounding = eps * scale + tiny(cov)
    error = jnp.sqrt(rounding)
    is_kept = ~jnp.all(jnp.abs(cov) <= 4 * error[:, None] * error[None], axis=0)
    cov, rounding = mask_square(is_kept, cov), mask_rows(is_kept, rounding)
    lifts = [times * rounding for times in (0, 1.5, 8, 128, 4 / math.sqrt(eps))]
    lift = _least_lift(cov + diagonal_matrix(_slack(cov)), lifts)
    return nan_unless(are_variances(scale), cov + diagonal_matrix(lift))


def _slack(cov: Array) -> Array:
    """What factorising a singular matrix may itself cost."""
    return 2 * max(len(cov), 4) * epsilon(cov) * jnp.maximum(diagonal(cov), 0)


def _least_lift(cov: Array, lifts: Sequence[Array]) -> Array:
    """The first of these with which `cov` factorises, or NaN."""

    def attempt(lift: Array) -> Array:
        return nan_unless(_factorises(cov, lift), lift)

    found = attempt(lifts[0])
    for lift in lifts[1:]:
        found = rarely(jnp.any(jnp.isnan(found)), functools.partial(attempt, lift), found)
    return found


def _factorises(cov: Array, lift: Array) -> Array:
    return jnp.all(diagonal(_lifted_factor(cov, lift)) > 0)


def _lifted_factor(cov: Array, lift: Array) -> Array:
    """A zero variance passes as the smallest number, which then allows it no covariance."""
    return _definite.factor(cov + diagonal_matrix(lift + tiny(cov)))
