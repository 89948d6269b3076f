"""Turns a caller's data and options into what a fit starts from."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gaussjax._arguments import ArrayLike, is_traced
from gaussjax.vbpca._columns import review_columns
from gaussjax.vbpca._inputs import as_prior, as_rows, is_diagonal, require_count, require_model
from gaussjax.vbpca._posterior import Posterior
from gaussjax.vbpca._rows import Rows, Table
from gaussjax.vbpca._start import Moments, column_moments, completed_prior, initial, resumed
from gaussjax.vbpca._stream import Batches, Stream
from gaussjax.vbpca._summary import summarised
from gaussjax.vbpca.model import Model, Prior


class Options(NamedTuple):
    n_components: int
    noise: str
    prior: Prior | None
    start: Model | None = None


class Problem(NamedTuple):
    """Only `prior` carries derivatives, and `table` may be a summary of the data."""

    table: Table
    prior: Prior
    start: Posterior


def from_array(x: ArrayLike, observed: ArrayLike | None, options: Options) -> tuple[Rows, Problem]:
    """The rows as given, and the problem."""
    rows = as_rows(x, observed)
    _check(options, rows.values.shape[1])
    if not len(rows.values):
        raise ValueError(f"x has shape {rows.values.shape}, expected at least one row")
    table = rows = jax.tree.map(jnp.asarray, rows)
    if is_traced(rows):
        table = lax.stop_gradient(rows)
    if rows.is_complete:
        table = summarised(table)
    moments = _moments_of_rows(rows if is_traced(rows) else table)
    review_columns(x, rows.observed, moments, is_diagonal(options.noise))
    return rows, _problem(table, moments, options)


def from_batches(batches: Batches, options: Options) -> Problem:
    stream = Stream(batches)
    _check(options, stream.extremes.shape[1])
    if stream.summary is None:
        moments = column_moments(stream, jnp.zeros(stream.extremes.shape[1], stream.dtype))
    else:
        moments = _moments_of_rows(stream.summary)
    review_columns(stream.extremes, None, moments, is_diagonal(options.noise))
    return _problem(stream if stream.summary is None else stream.summary, moments, options)


def _check(options: Options, n_features: int) -> None:
    n_components, start = require_count("n_components", options.n_components), options.start
    as_prior(options.prior, n_features, options.noise)
    if start is not None:
        require_model("start", start)
        found = (*start.w.mean.shape, "diagonal" if start.tau.batch_shape else "isotropic")
        wanted = n_features, n_components, options.noise
        if found != wanted:
            raise ValueError(f"start has (features, components, noise) {found}, expected {wanted}")


def _problem(table: Table, moments: Moments, options: Options) -> Problem:
    n_components, noise, prior, start = options
    if start is not None and prior is None:
        prior = start.prior
    prior = completed_prior(as_prior(prior, len(moments.mean), noise), moments, is_diagonal(noise))
    fixed_prior, moments, start = _without_derivatives((prior, moments, start))
    if start is not None:
        return Problem(table, prior, resumed(table, fixed_prior, start))
    begin = _initial_of_rows if isinstance(table, Rows) else initial
    return Problem(table, prior, begin(table, fixed_prior, moments, int(n_components)))


def _without_derivatives(tree: tuple) -> tuple:
    return lax.stop_gradient(tree) if is_traced(tree) else tree


@jax.jit
def _moments_of_rows(rows: Rows) -> Moments:
    return column_moments(rows, jnp.zeros(rows.values.shape[1], rows.values.dtype))


_initial_of_rows = jax.jit(initial, static_argnums=3)
