"""A Gaussian carried forward through a linear map."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from gaussjax._arguments import ArrayLike, require_type
from gaussjax._operands import operand
from gaussjax._operation import run
from gaussjax.forms import AnyGaussian, CholeskyGaussian, Gaussian
from gaussjax.forms.base import require_gaussian
from gaussjax.linalg._basic import dot, gram, symmetric
from gaussjax.linalg._rounding import mended_congruence
from gaussjax.linalg._triangular import triangularise, with_vanishing_term
from gaussjax.linear_gaussian import LinearGaussian


def require_model(prior: Any, model: Any) -> None:
    require_gaussian("prior", prior)
    require_type("model", model, LinearGaussian, "a LinearGaussian")
    if model.matrix.shape[-1] != prior.dim:
        raise ValueError(
            f"model.matrix has shape {model.matrix.shape}, expected (..., m, {prior.dim}) "
            "to match prior"
        )


def affine(g: AnyGaussian, matrix: ArrayLike, offset: ArrayLike | None = None) -> AnyGaussian:
    """The Gaussian of `matrix` x + `offset`, in Cholesky form if `g` is, else a `Gaussian`."""
    require_gaussian("g", g)
    a = operand("matrix", matrix, g, "m", g.dim, why="to match g")
    rows = a.array.shape[-2]
    b = None if offset is None else operand("offset", offset, g, rows, why="to match matrix")
    return run(_affine, g=g, matrix=a, offset=b)


def _affine(g: AnyGaussian, matrix: Array, offset: Array | None) -> AnyGaussian:
    mean = dot(matrix, g.mean) if offset is None else dot(matrix, g.mean) + offset
    if isinstance(g, CholeskyGaussian):
        return g._of(mean, triangularise(dot(matrix, g._root()), (matrix, g._root())))
    return Gaussian._of(mean, _projected(g, matrix))


def predict(prior: AnyGaussian, model: LinearGaussian) -> AnyGaussian:
    """p(y) = ∫ model(y | x) prior(x) dx, in Cholesky form if `prior` is, else a `Gaussian`."""
    require_model(prior, model)
    return run(predicted, prior=prior, model=model)


def predicted(prior: AnyGaussian, model: LinearGaussian, cross: Array | None = None) -> AnyGaussian:
    mean = model._mean_at(prior.mean)
    if isinstance(prior, CholeskyGaussian):
        lower = triangularise(output_rows(prior, model), (model.matrix, prior._root()))
        return prior._of(mean, with_zero_noise_moving(lower, model.noise))
    return Gaussian._of(mean, _projected(prior, model.matrix, model.noise, cross))


def joint(prior: AnyGaussian, model: LinearGaussian) -> AnyGaussian:
    """p(x, y), with x first, in Cholesky form if `prior` is, else a `Gaussian`."""
    require_model(prior, model)
    return run(_joint, prior=prior, model=model)


def _joint(prior: AnyGaussian, model: LinearGaussian) -> AnyGaussian:
    mean = jnp.concatenate([prior.mean, model._mean_at(prior.mean)])
    if isinstance(prior, CholeskyGaussian):
        top = jnp.pad(prior._root(), ((0, 0), (0, model.noise.dim)))
        bottom = jnp.concatenate([dot(model.matrix, prior._root()), model.noise._lower()], axis=1)
        return CholeskyGaussian._of(mean, jnp.concatenate([top, bottom]))
    cross = prior._times(model.matrix.T)
    corner = symmetric(dot(model.matrix, cross) + model.noise._covariance())
    cov = jnp.block([[prior._covariance(), cross], [cross.T, corner]])
    scale = jnp.concatenate([prior._variance(), output_scale(prior, model.matrix, model.noise)])
    return Gaussian._of(mean, mended_congruence(cov, scale))


def output_rows(prior: AnyGaussian, model: LinearGaussian) -> Array:
    """A square root of the covariance of y, whose first columns drive x."""
    return jnp.concatenate([dot(model.matrix, prior._root()), model.noise._root()], axis=1)


def with_zero_noise_moving(lower: Array, noise: AnyGaussian) -> Array:
    """A factor made from a square root of `noise`, which has no derivative at zero variance."""
    if isinstance(noise, CholeskyGaussian):
        return lower
    return with_vanishing_term(lower, noise._covariance() - gram(noise._root()))


def output_scale(g: AnyGaussian, matrix: Array, noise: AnyGaussian | None) -> Array:
    """The variance that each output would have if no term cancelled another."""
    scale = dot(jnp.square(matrix), g._variance())
    return scale if noise is None else scale + noise._variance()


def _projected(
    g: AnyGaussian, matrix: Array, noise: AnyGaussian | None = None, cross: Array | None = None
) -> Array:
    """A Σ Aᵀ, plus the covariance of `noise`; `cross` is Σ Aᵀ, if the caller has it."""
    cov = g._sandwich(matrix) if cross is None else dot(matrix, cross)
    cov = symmetric(cov if noise is None else cov + noise._covariance())
    return mended_congruence(cov, output_scale(g, matrix, noise))
