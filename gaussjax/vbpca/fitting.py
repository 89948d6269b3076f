"""Fits to convergence, of a table in memory or of one that arrives in batches."""

import functools
import os
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from gaussjax._arguments import ArrayLike, is_plain_call
from gaussjax.vbpca._batches import Batches, Stream
from gaussjax.vbpca._checkpoint import Checkpoint
from gaussjax.vbpca._climb import Record, filled_from
from gaussjax.vbpca._implicit import as_function_of
from gaussjax.vbpca._inputs import require_count, require_within
from gaussjax.vbpca._problem import Options, Problem, from_array, from_host
from gaussjax.vbpca._search import searched
from gaussjax.vbpca._survey import Survey
from gaussjax.vbpca._units import arranged, change_of_units, in_data_units, standard_prior
from gaussjax.vbpca.model import Fit, Model, Prior

MAX_ITER = 1000
TOL = 1e-6

Callback = Callable[[Fit], object]


def fit(
    x: ArrayLike,
    n_components: int,
    *,
    observed: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    noise: str = "isotropic",
    prior: Prior | None = None,
    max_iter: int = MAX_ITER,
    tol: float = TOL,
    start: Model | None = None,
    callback: Callback | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Fit:
    """Fit variational Bayesian PCA to the rows of `x`.

    It works under `jit` and `vmap` and on rows sharded over devices. Derivatives with respect to
    `x` and `prior` are those of the fixed point with dead components held as they are, and NaN if
    the fit has not converged.

    Args:
        x: The table, of shape (rows, features).
        n_components: The most components to use; those that the data do not support die.
        observed: True for the cells that count; the others may hold anything.
        weights: How many times each row counts.
        noise: "isotropic" for one noise variance, "diagonal" for one per feature.
        prior: By default, a broad one in the data's own centre and scale.
        max_iter: The most sweeps.
        tol: Stop when a sweep gains no more than this many nats per observed cell.
        start: A model to continue from, whose prior is then the default.
        callback: Called after each sweep with the fit so far.
        checkpoint: A file to which the model is saved as the fit goes on. A model that is already
            there stays until this fit beats it or converges.
    """
    check_limits(max_iter, tol)
    problem = from_array(x, observed, weights, Options(n_components, noise, prior, start))
    return jax.device_put(solved(problem, max_iter, tol, callback, checkpoint))


def fit_stream(
    batches: Batches,
    n_components: int,
    *,
    noise: str = "isotropic",
    prior: Prior | None = None,
    max_iter: int = MAX_ITER,
    tol: float = TOL,
    start: Model | None = None,
    callback: Callback | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Fit:
    """The same fit as `fit`, holding one batch of rows at a time.

    `batches()` returns a fresh iterator of `(x, observed)` pairs of any lengths, where `observed`
    may be None. Complete data are read once, and others once for each sweep.
    """
    check_limits(max_iter, tol)
    if not is_plain_call((prior, start, tol)):
        raise TypeError("fit_stream cannot be used under jit, vmap or grad")
    stream = Stream(batches)
    survey = Survey(stream())
    options = Options(n_components, noise, prior, start).checked(len(stream.names), survey.n_rows)
    problem = from_host(stream, survey, stream.names, options, is_held=False)
    return jax.device_put(solved(problem, max_iter, tol, callback, checkpoint))


def check_limits(max_iter: int, tol: float) -> None:
    require_count("max_iter", max_iter)
    require_within("tol", tol, 0)


def solved(
    problem: Problem,
    max_iter: int,
    tol: float,
    callback: Callback | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Fit:
    table, prior, start, _ = problem
    is_watched = callback is not None or checkpoint is not None
    if not is_plain_call((problem, tol)):
        if is_watched:
            raise TypeError("callback and checkpoint cannot be used under jit, vmap or grad")
        return _solved_in_place(problem, int(max_iter), tol)
    file = None if checkpoint is None else Checkpoint(checkpoint, problem)

    def report(record: Record) -> None:
        if is_watched and record.n_iter > 0:
            so_far = _outcome(record, record.best[:2], prior, np.False_)
            if file:
                file.offer(so_far, is_final=False)
            if callback is not None:
                callback(so_far)

    search = searched(table, start, max_iter, tol, report)
    result = _outcome(search.record, search.record.best[:2], prior, search.converged)
    if file:
        file.offer(result, is_final=True)
    return result


@functools.partial(jax.jit, static_argnums=1)
def _solved_in_place(problem: Problem, max_iter: int, tol: Array) -> Fit:
    table, prior, start, data = problem
    search = searched(table, start, max_iter, jax.lax.stop_gradient(tol), lambda _: None)
    solution = as_function_of(data, standard_prior(prior), search.record.best[:2], search.converged)
    return _outcome(search.record, solution, prior, search.converged)


def _outcome(
    record: Record, solution: tuple[Model, Array], prior: Prior, converged: ArrayLike
) -> Fit:
    model, bound = solution
    offset = change_of_units(model.counts, prior)
    trace = filled_from(record.trace, record.n_iter - 1, bound)  # which alone carries derivatives
    model = in_data_units(arranged(model), prior)
    return Fit(model, bound + offset, trace + offset, record.n_iter, converged)
