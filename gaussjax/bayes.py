"""Bayes' rule for a Gaussian prior and a linear-Gaussian model."""

import jax.numpy as jnp
from jax import Array

from gaussjax._arguments import ArrayLike
from gaussjax._backward import backward_model
from gaussjax._correction import corrected, inverted
from gaussjax._operands import mask_operand, operand
from gaussjax._operation import checked, nan_unless, run
from gaussjax.forms import (
    AnyGaussian,
    CholeskyGaussian,
    DiagonalGaussian,
    Gaussian,
    LowRankGaussian,
    PrecisionGaussian,
)
from gaussjax.forms.base import require_same_dim
from gaussjax.linalg import _semidefinite
from gaussjax.linalg._basic import dot, gram, identity_like, inner, mask_rows, symmetric
from gaussjax.linalg._triangular import triangularise
from gaussjax.linear import predicted, require_model
from gaussjax.linear_gaussian import LinearGaussian


def update(
    prior: AnyGaussian, model: LinearGaussian, y: ArrayLike, observed: ArrayLike | None = None
) -> tuple[AnyGaussian, Array]:
    """The posterior of x given `y`, or its `observed` coordinates, and the log evidence log p(y).

    The Cholesky and precision forms are kept; the others give a `Gaussian`. A precision may be
    singular; the evidence is then the diffuse likelihood of Durbin and Koopman.
    """
    require_model(prior, model)
    dim = model.noise.dim
    seen = operand("y", y, prior, dim, why="to match the model")
    return run(_update, prior=prior, model=model, y=seen, observed=mask_operand(observed, dim))


@checked(masked=("model",))
def _update(
    prior: AnyGaussian, model: LinearGaussian, y: Array, observed: Array | None
) -> tuple[AnyGaussian, Array]:
    if observed is not None:
        noise = model.noise._restrict(observed)._replace(mean=mask_rows(observed, model.noise.mean))
        model, y = model._of(mask_rows(observed, model.matrix), noise), mask_rows(observed, y)
    residual = y - model._mean_at(prior.mean)
    if isinstance(prior, PrecisionGaussian):
        return _update_precision(prior, model, residual, observed)
    correction: Array | int = 0
    if isinstance(model.noise, PrecisionGaussian):  # whitened, as it may have no covariance
        root = _semidefinite.square_root(model.noise._precision())
        correction = 0.5 * _semidefinite.log_pseudo_determinant(model.noise._precision())
        unit = Gaussian._of(jnp.zeros_like(y), identity_like(y))
        model, residual = model._of(inner(root, model.matrix), unit), inner(root, residual)
    if isinstance(model.noise, DiagonalGaussian | LowRankGaussian) and len(y) > prior.dim:
        posterior, evidence = _update_through_latents(prior, model, residual)
    else:
        posterior, evidence, _ = inverted(prior, model, residual)
    return posterior, evidence._log_density(residual, observed) + correction


def reverse(prior: AnyGaussian, model: LinearGaussian) -> tuple[AnyGaussian, LinearGaussian]:
    """p(y) and the model from y back to x: the backward step of a smoother.

    p(y) may be singular, and the model then holds on its support.
    """
    require_model(prior, model)
    return run(_reverse, prior=prior, model=model)


def _reverse(prior: AnyGaussian, model: LinearGaussian) -> tuple[AnyGaussian, LinearGaussian]:
    return predicted(prior, model), backward_model(prior, model)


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
    if isinstance(p, CholeskyGaussian | PrecisionGaussian) or isinstance(q, PrecisionGaussian):
        return _update(
            p, LinearGaussian._of(identity_like(p.mean), q._without_data()), q.mean, None
        )
    evidence, residual = Gaussian._of(p.mean, p._covariance() + q._covariance()), q.mean - p.mean
    posterior = corrected(p, None, q, evidence, p._covariance(), residual).posterior
    return posterior, evidence._log_density(residual)


def _update_through_latents(
    prior: AnyGaussian, model: LinearGaussian, residual: Array
) -> tuple[AnyGaussian, AnyGaussian]:
    """Many outputs with structured noise: y is low-rank plus diagonal, and costs O(m d²)."""
    root = prior._lower() if isinstance(prior, LowRankGaussian) else prior._root()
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
    shift = _semidefinite.solve(precision, inner(weighted, residual))
    posterior = PrecisionGaussian._of(prior.mean + shift, precision)
    # p(y) = p(y | x) p(x) / p(x | y) at the posterior mean, where no term is large.
    likelihood = model.noise._diffuse_log_density(residual - dot(model.matrix, shift), observed)
    occam = prior._diffuse_log_density(shift) - posterior._diffuse_log_density(0 * shift)
    is_valid = _semidefinite.is_usable(prior._precision()) & _semidefinite.is_usable(precision)
    return nan_unless(is_valid, (posterior, likelihood + occam))
