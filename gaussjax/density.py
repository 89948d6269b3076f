"""Densities, draws and information measures."""

import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from gaussjax._arguments import ArrayLike, broadcast_batches, require_type
from gaussjax._operands import Vector, mask_operand, operand, tolerance_operand
from gaussjax._operation import checked, run, run_unchecked
from gaussjax.forms.base import LOG_TWO_PI, AnyGaussian, require_gaussian, require_same_dim
from gaussjax.gamma import Gamma, gamma_kl
from gaussjax.linalg._basic import all_finite, dot, epsilon, with_value, zero_if_infinite
from gaussjax.linalg._support import Tolerance, log_volume

ALLOW_SINGULAR = "pass allow_singular=True"


def log_prob(
    g: AnyGaussian,
    x: ArrayLike,
    observed: ArrayLike | None = None,
    *,
    allow_singular: bool = False,
    rtol: ArrayLike | None = None,
) -> Array:
    """The log density at `x`, or that of its `observed` coordinates.

    With `allow_singular` it is the density on the support, by SciPy's pseudo-determinant
    convention, and −inf off it. A coordinate counts as determined by the others once they leave
    less than `rtol` of its variance.
    """
    require_gaussian("g", g)
    operands = {"g": g, "x": operand("x", x, g, g.dim), "observed": mask_operand(observed, g.dim)}
    if allow_singular:
        return run(singular_log_prob, rtol=tolerance_operand(rtol, g), **operands)
    return run(_log_prob, **operands)


@checked(masked=("g",), remedy=ALLOW_SINGULAR)
def _log_prob(g: AnyGaussian, x: Array, observed: Array | None) -> Array:
    return g._log_prob(x, observed)


@checked(masked=("g",))
def singular_log_prob(
    rtol: Tolerance, g: AnyGaussian, x: Array, observed: Array | None = None
) -> Array:
    seen, (residual, is_far) = g._seen(observed), zero_if_infinite(g._residual(x, observed))
    support = seen._support(rtol)
    basis = dot(support.pivots, residual)
    # A few deviations of the variance that was ignored, and the rounding of x itself.
    ignored = 16 * g.dim * epsilon(x) if rtol is None else rtol
    magnitude = jnp.abs(g._residual(jnp.zeros_like(x), observed)) + jnp.abs(residual)
    rounding = magnitude + dot(jnp.abs(support.spread), dot(support.pivots, magnitude))
    allowed = 4 * jnp.sqrt(ignored * seen._variance()) + 4 * epsilon(x) * rounding
    is_off = ~support.is_free & (jnp.abs(residual - dot(support.spread, basis)) > allowed)
    counted = support.is_free if observed is None else support.is_free & observed
    density = g._log_prob(x, counted) - log_volume(support) + 0 * jnp.sum(residual)
    return density + jnp.where(is_far | jnp.any(is_off), -math.inf, 0)


def mahalanobis_squared(g: AnyGaussian, x: ArrayLike, observed: ArrayLike | None = None) -> Array:
    """(x − μ)ᵀ Σ⁻¹ (x − μ), over all coordinates or the `observed` ones."""
    require_gaussian("g", g)
    point, mask = operand("x", x, g, g.dim), mask_operand(observed, g.dim)
    return run(_mahalanobis_squared, g=g, x=point, observed=mask)


@checked(masked=("g",))
def _mahalanobis_squared(g: AnyGaussian, x: Array, observed: Array | None) -> Array:
    return g._seen(observed)._distance(g._residual(x, observed))


def entropy(g: AnyGaussian, observed: ArrayLike | None = None) -> Array:
    """The differential entropy in nats, of all coordinates or the `observed` ones."""
    require_gaussian("g", g)
    return run(_entropy, g=g, observed=mask_operand(observed, g.dim))


@checked(masked=("g",))
def _entropy(g: AnyGaussian, observed: Array | None) -> Array:
    return 0.5 * (g._seen(observed)._logdet() + (1 + LOG_TWO_PI) * g._count(observed))


def kl(p: AnyGaussian | Gamma, q: AnyGaussian | Gamma, observed: ArrayLike | None = None) -> Array:
    """KL(p ‖ q) in nats, between Gaussians of any two forms or between two `Gamma`s."""
    if isinstance(p, Gamma):
        require_type("q", q, Gamma, "a Gamma, as p is")
        require_type("observed", observed, type(None), "None for Gamma distributions")
        broadcast_batches({"p": p.batch_shape, "q": q.batch_shape})
        return gamma_kl(p, q)
    return run(_kl, p=p, q=q, observed=mask_operand(observed, require_same_dim(p, q)))


@checked(masked=("p", "q"))
def _kl(p: AnyGaussian, q: AnyGaussian, observed: Array | None) -> Array:
    residual = q._residual(p.mean, observed)
    p, q = p._seen(observed), q._seen(observed)
    factor, diag = p._factor_and_diagonal()
    trace = q._quadratic(factor) if factor.size else 0
    if diag is not None:
        trace += jnp.sum(diag * q._precision_diagonal())
    spread = (trace - p.dim) + (q._logdet() - p._logdet())
    return 0.5 * (with_value(spread, jnp.maximum(spread, 0)) + q._distance(residual))


def sample(key: Array, g: AnyGaussian, shape: int | Sequence[int] = ()) -> Array:
    """Reparameterised draws of shape `shape + g.batch_shape + (g.dim,)`.

    The covariance may be singular; a coordinate of zero variance equals its mean exactly.
    """
    require_gaussian("g", g)
    lengths = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    noise = _standard_normal(key, (*lengths, *g.batch_shape, g._noise_dim), g.dtype)
    return run(_sample, g=g, noise=Vector._of(noise))


_standard_normal = jax.jit(jax.random.normal, static_argnums=(1, 2))


def _sample(g: AnyGaussian, noise: Array) -> Array:
    return g.mean + g._colour(noise)


def is_valid(g: AnyGaussian) -> Array:
    """For each batch element, whether it is finite, symmetric and positive semidefinite."""
    require_gaussian("g", g)
    return run_unchecked(_is_valid, g=g)


def _is_valid(g: AnyGaussian) -> Array:
    return all_finite(g.mean) & g._is_well_formed() & g._is_semidefinite()
