"""The pieces of a fit, as pure functions for a loop of one's own."""

import jax
import numpy as np
from jax import Array

from gaussjax._arguments import ArrayLike, is_traced
from gaussjax.vbpca._blocks import compiled, table_for
from gaussjax.vbpca._bound import bound, bounds_of_rows
from gaussjax.vbpca._host import compiled_unless_hosted, constant, select
from gaussjax.vbpca._inputs import prepared, require_a_row, require_within
from gaussjax.vbpca._latents import Care, latents
from gaussjax.vbpca._moves import grown, retired
from gaussjax.vbpca._problem import Options, from_array
from gaussjax.vbpca._residual import first_probes, residual_of
from gaussjax.vbpca._rotation import realigned
from gaussjax.vbpca._rows import Rows, Table
from gaussjax.vbpca._statistics import Statistics, statistics
from gaussjax.vbpca._sweep import sweep
from gaussjax.vbpca._units import arranged, change_of_units, in_data_units, standardised
from gaussjax.vbpca._updates import updated
from gaussjax.vbpca.model import Model, Prior, relevance
from gaussjax.vbpca.prediction import mapped

# No bound judges a component that a minibatch proposes, so it must be this far beyond chance.
_MARGIN = 1.5


def init(
    x: ArrayLike,
    n_components: int,
    *,
    observed: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    noise: str = "isotropic",
    prior: Prior | None = None,
) -> Model:
    """A model to take steps from: rough principal components, and little noise."""
    options = Options(n_components, noise, prior, is_for_steps=True)
    problem = from_array(x, observed, weights, options)
    return jax.device_put(in_data_units(arranged(problem.start), problem.prior))


def step(
    model: Model,
    x: ArrayLike,
    observed: ArrayLike | None = None,
    rotate: bool = True,
    *,
    weights: ArrayLike | None = None,
) -> Model:
    """One sweep: Bishop's updates of X, μ, W, α and τ, in that order. The bound never falls.

    With `rotate`, the latents are then centred, whitened and rotated, which saves most sweeps.
    """
    return jax.device_put(_step(*prepared(model, x, observed, weights), rotate=rotate))


@compiled_unless_hosted
def _step(rows: Rows, model: Model, *, rotate: bool) -> Model:
    table, standard, probes = _for_a_pass(rows, model)
    if rotate:
        return in_data_units(arranged(sweep(table, standard, probes).next), model.prior)
    stats = statistics(table, standard, probes)
    return in_data_units(compiled(updated)(standard, stats), model.prior)


def _for_a_pass(rows: Rows, model: Model) -> tuple[Table, Model, Array]:
    standard = standardised(model)
    return table_for(model, rows), standard, first_probes(standard)


def elbo(
    model: Model,
    x: ArrayLike,
    observed: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
) -> Array:
    """The evidence lower bound in nats, constants included, with the latents at their optimum."""
    return jax.device_put(_elbo(*prepared(model, x, observed, weights)))


@compiled_unless_hosted
def _elbo(rows: Rows, model: Model) -> Array:
    table, standard, probes = _for_a_pass(rows, model)
    stats = statistics(table, standard, probes)
    return compiled(bound)(standard, stats) + change_of_units(stats.counts, model.prior)


def row_bounds(model: Model, x: ArrayLike, observed: ArrayLike | None = None) -> Array:
    """Each row's term of `elbo`, a lower bound on its log density; zero for an empty row.

    `elbo` is their weighted sum, less a cost for the parameters that does not depend on `x`.
    """
    return jax.device_put(_row_bounds(*prepared(model, x, observed)))


@compiled_unless_hosted
def _row_bounds(rows: Rows, model: Model) -> Array:
    counts = np.ones(model.mu.dim, bool) if rows.observed is None else rows.observed
    return mapped(_bounds_of_rows, rows, model) + change_of_units(counts, model.prior)


def _bounds_of_rows(rows: Rows, model: Model, care: Care | None) -> Array:
    return bounds_of_rows(rows, latents(rows, model, care), model)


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
    too weak for `n_total` rows to support, and adds any that plainly show in the residual.
    """
    rows, model = prepared(model, x, observed)
    return jax.device_put(stepped(rows, model, n_total, step_size, rotate))


def stepped(
    rows: Rows, model: Model, n_total: ArrayLike, step_size: ArrayLike, rotate: bool
) -> Model:
    require_a_row(rows)
    require_within("n_total", n_total, len(rows.values))
    require_within("step_size", step_size, 0, 1)
    factor, size = (x if is_traced(x) else float(x) for x in (n_total, step_size))
    return _stochastic_step(rows, model, factor / len(rows.values), size, rotate=rotate)


@compiled_unless_hosted
def _stochastic_step(
    rows: Rows, model: Model, factor: Array, size: Array, *, rotate: bool
) -> Model:
    table, old, probes = _for_a_pass(rows, model)
    stats = statistics(table, old, probes)
    new = _partly_updated(old, stats, factor, size, relevance(old) > 1 if rotate else None)
    if rotate:
        pruned = retired(new, relevance(new) <= 1)
        searched = grown(pruned, constant(residual_of(old, stats, probes)), new.w.dim, _MARGIN)
        new = arranged(select(size < 1, searched, new))
    return in_data_units(new, model.prior)


@jax.jit
def _partly_updated(
    model: Model, stats: Statistics, factor: Array, size: Array, is_live: Array | None
) -> Model:
    factor, size = factor.astype(model.w.dtype), size.astype(model.w.dtype)
    stats = jax.tree.map(lambda total: total * factor, stats)
    model = updated(model, stats, size)
    return model if is_live is None else realigned(model, stats, is_live, size)
