"""The pieces of a fit, as pure functions for a loop of one's own."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from gaussjax._arguments import ArrayLike, is_traced
from gaussjax.vbpca._ascent import sweep
from gaussjax.vbpca._bound import change_of_units, standard_bound
from gaussjax.vbpca._inputs import require_within, rows_for
from gaussjax.vbpca._posterior import in_data_units, presented, standardised
from gaussjax.vbpca._problem import Options, from_array
from gaussjax.vbpca._pruning import is_fading, retired
from gaussjax.vbpca._rotation import realigned
from gaussjax.vbpca._rows import Rows
from gaussjax.vbpca._statistics import statistics
from gaussjax.vbpca._updates import updated
from gaussjax.vbpca.model import Model, Prior


def init(
    x: ArrayLike,
    n_components: int,
    *,
    observed: ArrayLike | None = None,
    noise: str = "isotropic",
    prior: Prior | None = None,
) -> Model:
    """The model from which `fit` starts: rough principal components, and little noise."""
    _, problem = from_array(x, observed, Options(n_components, noise, prior))
    return _presented(problem.start, problem.prior)


_presented = jax.jit(presented)


def step(
    model: Model, x: ArrayLike, observed: ArrayLike | None = None, rotate: bool = True
) -> Model:
    """One sweep: Bishop's updates of X, μ, W, α and τ, in that order. The bound never falls.

    With `rotate`, the latents are then centred, whitened and rotated, which saves most sweeps.
    """
    return _step(model, rows_for(model, x, observed), rotate)


@functools.partial(jax.jit, static_argnums=2)
def _step(model: Model, rows: Rows, rotate: bool) -> Model:
    posterior, prior = standardised(model), model.prior
    stats = statistics(rows, posterior, prior)
    if rotate:
        return presented(sweep(posterior, stats, prior), prior)
    return in_data_units(updated(posterior, stats, prior), prior)


def elbo(model: Model, x: ArrayLike, observed: ArrayLike | None = None) -> Array:
    """The evidence lower bound in nats, constants included, with the latents at their optimum."""
    return _elbo(model, rows_for(model, x, observed))


@jax.jit
def _elbo(model: Model, rows: Rows) -> Array:
    posterior, prior = standardised(model), model.prior
    stats = statistics(rows, posterior, prior)
    return standard_bound(posterior, stats, prior) + change_of_units(stats.counts, prior)


def stochastic_step(
    model: Model,
    x: ArrayLike,
    observed: ArrayLike | None = None,
    *,
    n_total: ArrayLike,
    step_size: ArrayLike,
    rotate: bool = True,
) -> Model:
    """A natural-gradient step on the bound of `n_total` rows, of which `x` is a random sample.

    With all the rows and a `step_size` of one it is `step`. With `rotate`, the latents are
    realigned as far as `step_size` allows, and a partial step retires components that have become
    too weak for `n_total` rows to support.
    """
    rows = rows_for(model, x, observed)
    if not len(rows.values):
        raise ValueError(f"x has shape {rows.values.shape}, expected at least one row")
    require_within("n_total", n_total, len(rows.values))
    require_within("step_size", step_size, 0, 1)
    n_total = n_total if is_traced(n_total) else float(n_total)  # it may exceed 32 bits
    return _stochastic_step(model, rows, n_total, step_size, rotate)


@functools.partial(jax.jit, static_argnums=4)
def _stochastic_step(
    model: Model, rows: Rows, n_total: Array, step_size: Array, rotate: bool
) -> Model:
    posterior, prior = standardised(model), model.prior
    n_total, step_size = (jnp.asarray(x, model.w.dtype) for x in (n_total, step_size))
    stats = statistics(rows, posterior, prior)
    stats = jax.tree.map(lambda sum_: sum_ * (n_total / len(rows.values)), stats)
    posterior = updated(posterior, stats, prior, step_size)
    if not rotate:
        return in_data_units(posterior, prior)
    posterior = realigned(posterior, stats, prior, step_size)
    return presented(retired(posterior, is_fading(posterior) & (step_size < 1), prior), prior)
