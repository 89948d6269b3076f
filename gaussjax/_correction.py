"""The Kalman correction of one example, on a covariance or on its triangular factor."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from gaussjax._operation import nan_unless
from gaussjax.forms import AnyGaussian, CholeskyGaussian, Gaussian
from gaussjax.forms.cholesky import given_leading
from gaussjax.linalg import _definite
from gaussjax.linalg._basic import diagonal, dot, epsilon, identity_like, symmetric, with_value
from gaussjax.linalg._rotations import triangularise_joint
from gaussjax.linalg._rounding import FEW_TERMS, has_digits, mended
from gaussjax.linalg._triangular import solve_lower, triangularise
from gaussjax.linear import output_rows, output_scale, predicted, with_zero_noise_moving
from gaussjax.linear_gaussian import LinearGaussian

_FEWEST_TO_SUBTRACT = 8  # states; for fewer, Joseph's form costs next to nothing
_MOST_SHRINKAGE = 64  # of a variance, that P − KHP is trusted with
LARGEST_ERROR = 0.02  # of a variance that rounding in the prior may account for
# An output without noise may repeat an earlier one, whose rounding had the size of an earlier
# prior. It counts as new only if it has this power of ε of the variance of its terms.
LEAST_NOISELESS_POWER = 4 / 3


class Inverted(NamedTuple):
    posterior: AnyGaussian
    evidence: AnyGaussian
    gain: Array


def inverted(
    prior: AnyGaussian, model: LinearGaussian, residual: Array, *, may_drown: bool = False
) -> Inverted:
    """Unless `may_drown`, it fails where rounding in the prior hides what the noise leaves."""
    if isinstance(prior, CholeskyGaussian):
        return _square_root(prior, model, residual)
    cross = prior._times(model.matrix.T)
    evidence = predicted(prior, model, cross)
    return corrected(prior, model.matrix, model.noise, evidence, cross, residual, may_drown)


def corrected(
    prior: AnyGaussian,
    matrix: Array | None,
    noise: AnyGaussian,
    evidence: AnyGaussian,
    cross: Array,
    residual: Array,
    may_drown: bool = False,
) -> Inverted:
    """`cross` is P Hᵀ, where H is `matrix` or else the identity."""
    before, innovation = prior._covariance(), evidence._covariance()
    gain = evidence._solve(cross.T).T
    # Joseph's form, (I − KH) P (I − KH)ᵀ + K R Kᵀ, in which the errors of P − KHP cancel.
    reduced = before - dot(gain, cross.T)
    excess = (reduced if matrix is None else dot(reduced, matrix.T)) - noise._times(gain.T).T
    cov = symmetric(reduced - dot(excess, gain.T))
    is_accurate = has_digits(cov, diagonal(before))
    if _FEWEST_TO_SUBTRACT <= prior.dim < FEW_TERMS * len(residual):
        cov = with_value(cov, subtracted := _definite.schur(innovation, cross.T, before))
        is_accurate = jnp.all(_MOST_SHRINKAGE * diagonal(subtracted) >= diagonal(before))
    matrix = identity_like(before) if matrix is None else matrix
    operands = before, matrix, noise._covariance(), innovation, cross
    cov = mended(cov, is_accurate, len(residual), partial(_sandwich, may_drown), *operands)
    shift = _definite.regress(innovation, cross.T, residual)
    return Inverted(Gaussian._of(prior.mean + shift, cov), evidence, gain)


def _sandwich(
    may_drown: bool, before: Array, matrix: Array, noise: Array, innovation: Array, cross: Array
) -> tuple[Array, Array]:
    """Joseph's form as two congruences, which subtract nothing of the prior's size."""
    identity, eps = identity_like(before), epsilon(before)
    gain = _definite.solve(innovation, cross.T).T
    excess = dot(identity - dot(gain, matrix), cross) - dot(gain, noise)
    gain += _definite.solve(innovation, excess.T).T
    kept, terms = identity - dot(gain, matrix), identity + dot(jnp.abs(gain), jnp.abs(matrix))
    kept = jnp.where(jnp.abs(kept) < 4 * eps * terms, 0, kept)
    from_noise = dot(dot(gain, noise), gain.T)
    cov = symmetric(dot(dot(kept, before), kept.T) + from_noise)
    scale = dot(jnp.square(kept), diagonal(before))
    is_drowned = (diagonal(from_noise) > 0) & (eps * scale > LARGEST_ERROR * diagonal(cov))
    cov = nan_unless(may_drown or ~jnp.any(is_drowned), cov)
    return cov, scale + dot(jnp.square(gain), diagonal(noise))


def _square_root(prior: CholeskyGaussian, model: LinearGaussian, residual: Array) -> Inverted:
    root, count = prior._root(), len(residual)
    if 0 < FEW_TERMS * count <= prior.dim:
        joint = triangularise_joint(model.noise._lower(), model.matrix, root)
    else:
        top = output_rows(prior, model)
        bottom = jnp.pad(root, ((0, 0), (0, top.shape[1] - prior.dim)))
        joint = triangularise(jnp.concatenate([top, bottom]), (model.matrix, root))
    least = epsilon(root) ** LEAST_NOISELESS_POWER * output_scale(prior, model.matrix, None)
    is_new = (model.noise._variance() > 0) | (jnp.square(diagonal(joint)[:count]) > least)
    lower = with_zero_noise_moving(joint, model.noise)
    evidence = CholeskyGaussian._of(model._mean_at(prior.mean), lower[:count, :count])
    gain = solve_lower(evidence.scale_tril, lower[count:, :count].T, transpose=True).T
    posterior = nan_unless(jnp.all(is_new), given_leading(lower, prior.mean, residual))
    return Inverted(posterior, evidence, gain)
