"""Bayes' rule for a Gaussian prior and a linear-Gaussian model."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from gaussjax._arguments import ArrayLike
from gaussjax._operands import mask_operand, operand
from gaussjax._operation import nan_unless, run
from gaussjax.forms import (
    AnyGaussian,
    CholeskyGaussian,
    DiagonalGaussian,
    Gaussian,
    LowRankGaussian,
    PrecisionGaussian,
)
from gaussjax.forms.base import require_same_dim
from gaussjax.forms.cholesky import given_leading, without_noise_pivots
from gaussjax.linalg import _definite
from gaussjax.linalg._basic import dot, gram, identity_like, inner, mask_rows, settle, symmetric
from gaussjax.linalg._triangular import solve_lower, triangularise, triangularise_joint
from gaussjax.linear import output_rows, predicted, require_model
from gaussjax.linear_gaussian import LinearGaussian

# From this many states to an output, rotating a factor beats triangularising it again.
_STATES_PER_OUTPUT = 16


def update(
    prior: AnyGaussian, model: LinearGaussian, y: ArrayLike, observed: ArrayLike | None = None
) -> tuple[AnyGaussian, Array]:
    """The posterior of x given `y`, or its `observed` coordinates, and the log evidence log p(y).

    The Cholesky and precision forms are kept; the others give a `Gaussian`.
    """
    require_model(prior, model)
    dim = model.noise.dim
    seen = operand("y", y, prior, dim, why="to match the model")
    return run(_update, prior=prior, model=model, y=seen, observed=mask_operand(observed, dim))


def _update(
    prior: AnyGaussian, model: LinearGaussian, y: Array, observed: Array | None
) -> tuple[AnyGaussian, Array]:
    residual = y - model._mean_at(prior.mean)
    if observed is not None:
        residual = mask_rows(observed, residual)
        model = model._of(mask_rows(observed, model.matrix), model.noise._restrict(observed))
    if isinstance(prior, PrecisionGaussian):
        return _update_precision(prior, model, residual, observed)
    if isinstance(model.noise, DiagonalGaussian | LowRankGaussian) and len(y) > prior.dim:
        posterior, evidence = _update_through_latents(prior, model, residual)
    else:
        posterior, evidence, _ = _invert(prior, model, residual)
    return posterior, evidence._log_density(residual, observed)


def reverse(prior: AnyGaussian, model: LinearGaussian) -> tuple[AnyGaussian, LinearGaussian]:
    """p(y) and the model from y back to x: the backward step of a smoother."""
    require_model(prior, model)
    return run(_reverse, prior=prior, model=model)


def _reverse(prior: AnyGaussian, model: LinearGaussian) -> tuple[AnyGaussian, LinearGaussian]:
    at_zero, evidence, gain = _invert(prior, model, -model._mean_at(prior.mean))
    return evidence, LinearGaussian._of(gain, at_zero)


def product(p: AnyGaussian, q: AnyGaussian) -> tuple[AnyGaussian, Array]:
    """p(x) q(x), normalised, and the log of its integral.

    The Cholesky or precision form of `p` is kept, and two diagonals give a diagonal.
    """
    require_same_dim(p, q)
    return run(_product, p=p, q=q)


def _product(p: AnyGaussian, q: AnyGaussian) -> tuple[AnyGaussian, Array]:
    if isinstance(p, DiagonalGaussian) and isinstance(q, DiagonalGaussian):
        total = DiagonalGaussian._of(p.mean, p.variance + q.variance)
        gain = total._if_invertible(p.variance / total.variance)
        result = DiagonalGaussian._of(p.mean + gain * (q.mean - p.mean), gain * q.variance)
        is_valid = p._has_valid_spread() & q._has_valid_spread()
        return nan_unless(is_valid, (result, total._log_prob(q.mean)))
    if isinstance(p, CholeskyGaussian | PrecisionGaussian):
        return _update(
            p, LinearGaussian._of(identity_like(p.mean), q._without_data()), q.mean, None
        )
    evidence, residual = Gaussian._of(p.mean, p._covariance() + q._covariance()), q.mean - p.mean
    posterior = _correct(p, q, evidence, p._covariance(), residual, lambda a: a).posterior
    return posterior, evidence._log_density(residual)


class _Inverted(NamedTuple):
    posterior: AnyGaussian
    evidence: AnyGaussian
    gain: Array


def _invert(prior: AnyGaussian, model: LinearGaussian, residual: Array) -> _Inverted:
    if isinstance(prior, CholeskyGaussian):
        return _invert_square_root(prior, model, residual)
    cross = prior._times(model.matrix.T)
    evidence = predicted(prior, model, cross)
    return _correct(prior, model.noise, evidence, cross, residual, lambda a: dot(a, model.matrix.T))


def _correct(
    prior: AnyGaussian,
    noise: AnyGaussian,
    evidence: AnyGaussian,
    cross: Array,
    residual: Array,
    to_outputs: Callable[[Array], Array],
) -> _Inverted:
    """`to_outputs` multiplies by Hᵀ from the right, and `cross` is what it makes of P."""
    gain = evidence._solve(cross.T).T
    # Joseph's form, (I − KH) P (I − KH)ᵀ + K R Kᵀ, in which the errors of P − KHP cancel.
    reduced = prior._covariance() - dot(gain, cross.T)
    excess = to_outputs(reduced) - noise._times(gain.T).T
    cov = symmetric(reduced - dot(excess, gain.T))
    cov = settle(cov, _definite.schur_rounding(evidence._covariance(), prior._covariance()))
    return _Inverted(Gaussian._of(prior.mean + dot(gain, residual), cov), evidence, gain)


def _invert_square_root(
    prior: CholeskyGaussian, model: LinearGaussian, residual: Array
) -> _Inverted:
    root, count = prior._root(), len(residual)
    if 0 < _STATES_PER_OUTPUT * count <= prior.dim:
        joint = triangularise_joint(model.noise._lower(), dot(model.matrix, root), root)
    else:
        top = output_rows(prior, model)
        bottom = jnp.pad(root, ((0, 0), (0, top.shape[1] - prior.dim)))
        joint = triangularise(jnp.concatenate([top, bottom]))
    lower = without_noise_pivots(joint)
    evidence = CholeskyGaussian._of(model._mean_at(prior.mean), lower[:count, :count])
    gain = solve_lower(evidence.scale_tril, lower[count:, :count].T, transpose=True).T
    return _Inverted(given_leading(lower, prior.mean, residual), evidence, gain)


def _update_through_latents(
    prior: AnyGaussian, model: LinearGaussian, residual: Array
) -> tuple[AnyGaussian, AnyGaussian]:
    """Many outputs with structured noise: y is low-rank plus diagonal, and costs O(m d²)."""
    root = prior._lower()
    noise_factor, noise_diag = model.noise._factor_and_diagonal()
    factor = jnp.concatenate([dot(model.matrix, root), noise_factor], axis=1)
    evidence = LowRankGaussian._of(residual, factor, noise_diag)
    loadings = jnp.pad(root, ((0, 0), (0, noise_factor.shape[1])))
    shift, rows = evidence._through_latents(loadings, residual)
    if isinstance(prior, CholeskyGaussian):
        return CholeskyGaussian._of(prior.mean + shift, triangularise(rows)), evidence
    return Gaussian._of(prior.mean + shift, gram(rows)), evidence


def _update_precision(
    prior: PrecisionGaussian, model: LinearGaussian, residual: Array, observed: Array | None
) -> tuple[PrecisionGaussian, Array]:
    weighted = model.noise._solve(model.matrix)
    precision = symmetric(prior.precision + inner(model.matrix, weighted))
    shift = _definite.solve(precision, inner(weighted, residual))
    # p(y) = p(y | x) p(x) / p(x | y) at the posterior mean, where no term is large.
    likelihood = model.noise._log_density(residual - dot(model.matrix, shift), observed)
    occam = prior._quadratic(shift) + prior._logdet() + _definite.logdet(precision)
    posterior = PrecisionGaussian._of(prior.mean + shift, precision)
    return nan_unless(_definite.is_definite(precision), (posterior, likelihood - 0.5 * occam))
