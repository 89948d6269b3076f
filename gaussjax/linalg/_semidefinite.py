"""Square roots, solves and determinants of one example's matrix, which may be singular.

Each factorises it with `jitter`, which is zero for most matrices, and then takes that back out.
"""

import jax.numpy as jnp
from jax import Array, lax

from gaussjax._fusion import rarely
from gaussjax._operation import nan_unless
from gaussjax.linalg import _definite
from gaussjax.linalg._basic import (
    diagonal,
    diagonal_matrix,
    dot,
    gram,
    identity_like,
    lower_half,
    mask_rows,
    restrict,
    tiny,
    with_value,
)
from gaussjax.linalg._rounding import jitter, made_definite, shares_of
from gaussjax.linalg._support import covariance_support, log_volume
from gaussjax.linalg._triangular import solve_lower


def square_root(cov: Array) -> Array:
    """A d × d matrix F with F Fᵀ = cov, smooth in cov, whose columns lie on its support.

    With L Lᵀ = cov + J and N = L⁻¹ J L⁻ᵀ, it is L √(I − N), by a cubic that is flat where N = 1.
    """
    lift, lower = _jittered_factor(cov)

    def without_jitter() -> Array:
        share = gram(solve_lower(lower, diagonal_matrix(jnp.sqrt(lift))))
        identity = identity_like(cov)
        return dot(lower, identity - 0.5 * share + dot(gram(share), 1.5 * share - 2 * identity))

    return _tidied(cov, lift, lower, rarely(jnp.any(lift > 0), without_jitter, lower))


def lower_root(cov: Array) -> Array:
    """A triangular one, as smooth, in which some of the jitter may remain."""
    lift, lower = _jittered_factor(cov)
    return _tidied(cov, lift, lower, lower)


def _jittered_factor(cov: Array) -> tuple[Array, Array]:
    lift = jitter(cov)
    return lift, _definite.unchecked_cholesky(made_definite(cov, lift))


def _tidied(cov: Array, lift: Array, lower: Array, root: Array) -> Array:
    """Without rows of zero variance, or columns of jitter if no row misses those much."""
    lower, variance = lax.stop_gradient((lower, jnp.maximum(diagonal(cov), tiny(cov))))

    def worth_keeping() -> Array:
        is_jitter = jnp.clip(8 * shares_of(lift, lower) - 6, 0, 1)
        loss = jnp.max(dot(jnp.square(lower), is_jitter) / variance) / jnp.max(lift / variance)
        return 1 - is_jitter * jnp.clip(2 - loss / 16, 0, 1)

    kept = rarely(jnp.any(lift > 0), worth_keeping, jnp.ones_like(lift)) if len(cov) else lift
    tidy = mask_rows(diagonal(cov) != 0, root * kept[None])

    def with_their_derivative() -> Array:
        """A change that keeps the rank may still move a dropped pivot along a later column."""
        missing = solve_lower(lower, solve_lower(lower, cov - gram(tidy)).T)
        halves = (1 - kept)[:, None] * missing + kept[:, None] * lower_half(missing)
        return with_value(tidy + dot(lower, halves * kept[None]), tidy)

    return nan_unless(is_usable(cov), rarely(jnp.any(kept < 1), with_their_derivative, tidy))


def is_usable(a: Array) -> Array:
    """`is_semidefinite`, for a formula that factorises `a` here anyway."""
    return jnp.all(jitter(a) < jnp.inf)


def jittered(a: Array) -> Array:
    return made_definite(a, jitter(a))


def solve(a: Array, b: Array) -> Array:
    """An x with a x = b, for a vector b in the range of `a`."""
    lift = jitter(a)
    definite = made_definite(a, lift)
    x = _definite.solve(definite, b)

    def without_jitter() -> Array:
        """With M = (a + J)⁻¹J, this is (1 + M + M² − 3M³) x, which is zero where M = 1."""
        total = -3 * x
        for _ in range(3):
            total = x + _definite.solve(definite, lift * total)
        return total

    return rarely(jnp.any(lift > 0), without_jitter, x)


def log_pseudo_determinant(a: Array) -> Array:
    """The sum of the logarithms of the eigenvalues that are not zero."""

    def on_the_support() -> Array:
        support = covariance_support(a, None)
        return _definite.logdet(restrict(support.is_free, a)) + 2 * log_volume(support)

    return rarely(jnp.any(jitter(a) > 0), on_the_support, _definite.logdet(jittered(a)))
