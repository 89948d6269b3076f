"""Fits to convergence, of a table in memory or of one that arrives in batches."""

import functools
import os
from collections.abc import Callable

import jax
from jax import Array, lax

from gaussjax._arguments import ArrayLike, is_traced
from gaussjax.vbpca._ascent import Ascent, advance, begin, outcome
from gaussjax.vbpca._implicit import as_function_of
from gaussjax.vbpca._inputs import require_count, require_within
from gaussjax.vbpca._problem import Options, Problem, from_array, from_batches
from gaussjax.vbpca._rows import Rows
from gaussjax.vbpca._stream import Batches
from gaussjax.vbpca.model import Fit, Model, Prior
from gaussjax.vbpca.storage import save

MAX_ITER = 1000
TOL = 1e-6

Callback = Callable[[Fit], object]


def fit(
    x: ArrayLike,
    n_components: int,
    *,
    observed: ArrayLike | None = None,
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
        noise: "isotropic" for one noise variance, "diagonal" for one per feature.
        prior: By default, a broad one in the data's own centre and scale.
        max_iter: The most sweeps.
        tol: Stop when a sweep gains no more than this many nats per observed cell.
        start: A model to continue from, whose prior is then the default.
        callback: Called after each sweep with the fit so far.
        checkpoint: A file to which the model is saved as the fit goes on.
    """
    _check_limits(max_iter, tol)
    rows, problem = from_array(x, observed, Options(n_components, noise, prior, start))
    if callback is not None or checkpoint is not None:
        return _fit_in_python(problem, max_iter, tol, callback, checkpoint)
    return _fit_compiled(problem, max_iter, tol, rows if is_traced(problem) else None)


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
    _check_limits(max_iter, tol)
    problem = from_batches(batches, Options(n_components, noise, prior, start))
    if isinstance(problem.table, Rows) and callback is None and checkpoint is None:
        return _fit_compiled(problem, max_iter, tol, None)
    return _fit_in_python(problem, max_iter, tol, callback, checkpoint)


def _check_limits(max_iter: int, tol: float) -> None:
    require_count("max_iter", max_iter)
    require_within("tol", tol, 0)


@functools.partial(jax.jit, static_argnums=1)
def _fit_compiled(problem: Problem, max_iter: int, tol: Array, rows: Rows | None) -> Fit:
    """Derivatives are taken on `rows`, the data as given."""
    (table, prior, start), tol = lax.stop_gradient((problem, tol))
    state = lax.while_loop(
        lambda state: state.is_running,
        lambda state: advance(state, table, prior, tol),
        begin(start, max_iter),
    )
    if rows is not None:
        solution = state.best, state.bound
        best, bound = as_function_of(rows, problem.prior, solution, state.converged)
        state = state._replace(best=best, bound=bound)
    return outcome(state, problem.prior)


_advance_compiled = jax.jit(advance)


def _fit_in_python(
    problem: Problem,
    max_iter: int,
    tol: float,
    callback: Callback | None,
    checkpoint: str | os.PathLike[str] | None,
) -> Fit:
    table, prior, start = problem
    if is_traced((problem, tol)):
        raise TypeError(
            "callback, checkpoint and fit_stream cannot be used under jit, vmap or grad"
        )
    step: Callable[..., Ascent] = _advance_compiled if isinstance(table, Rows) else advance
    state = step(begin(start, max_iter), table, prior, tol)
    while state.is_running:
        state = step(state, table, prior, tol)
        so_far = outcome(state, prior)
        # A model does not record a trial in progress, so a fit resumed in one would differ.
        is_resumable = not (state.is_stalled and state.is_running)
        if checkpoint is not None and is_resumable and jax.process_index() == 0:
            save(checkpoint, so_far.model)
        if callback is not None:
            callback(so_far)
    return outcome(state, prior)
