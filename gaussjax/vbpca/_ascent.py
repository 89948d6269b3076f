"""The climb to convergence, as a state that either a compiled or a Python loop can advance.

Each round measures a candidate in one pass over the data. The candidate is the sweep from the
round before, less any components on trial for removal, and is kept unless the bound fell.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gaussjax.vbpca._algebra import select
from gaussjax.vbpca._bound import change_of_units, standard_bound
from gaussjax.vbpca._posterior import Posterior, presented
from gaussjax.vbpca._pruning import is_fading, is_weakest, retired
from gaussjax.vbpca._rotation import realigned
from gaussjax.vbpca._rows import Table
from gaussjax.vbpca._statistics import Statistics, statistics
from gaussjax.vbpca._updates import updated
from gaussjax.vbpca.model import Fit, Prior


class Ascent(NamedTuple):
    best: Posterior
    bound: Array  # of `best`, in the prior's units
    proposal: Posterior  # one sweep further
    on_trial: Array  # the components that the next candidate goes without
    may_drop_early: Array  # until dropping fading components has once lowered the bound
    is_stalled: Array
    converged: Array
    n_iter: Array  # −1 until the starting point has been measured
    trace: Array

    @property
    def is_running(self) -> Array:
        return ~self.converged & ~jnp.isnan(self.bound) & (self.n_iter < len(self.trace))


def sweep(posterior: Posterior, stats: Statistics, prior: Prior) -> Posterior:
    return realigned(updated(posterior, stats, prior), stats, prior)


def begin(start: Posterior, max_iter: int) -> Ascent:
    lowest, no = jnp.array(-jnp.inf, start.w.dtype), jnp.array(False)
    none, trace = jnp.zeros(start.w.dim, bool), jnp.full(max_iter, lowest)
    return Ascent(start, lowest, start, none, ~no, no, no, jnp.array(-1, jnp.int32), trace)


def advance(state: Ascent, table: Table, prior: Prior, tol: Array) -> Ascent:
    candidate = _candidate(state, prior)
    return _judged(state, candidate, statistics(table, candidate, prior), prior, tol)


@jax.jit
def _candidate(state: Ascent, prior: Prior) -> Posterior:
    return retired(state.proposal, state.on_trial, prior)


@jax.jit
def _judged(
    state: Ascent, candidate: Posterior, stats: Statistics, prior: Prior, tol: Array
) -> Ascent:
    bound = standard_bound(candidate, stats, prior)
    is_kept = (bound >= state.bound) | (state.n_iter < 0)
    is_refused = state.on_trial.any() & ~is_kept
    gains_little = bound - state.bound <= tol * stats.count.sum()
    is_stalled = jnp.where(is_refused, state.is_stalled, gains_little)
    proposal = select(is_refused, state.proposal, sweep(candidate, stats, prior))

    # At a standstill the weakest component goes on trial too: a spare one can sit in a local optimum.
    may_drop_early = state.may_drop_early & ~is_refused
    on_trial = (may_drop_early & is_fading(proposal)) | (is_stalled & is_weakest(proposal))
    on_trial &= ~is_refused
    best, bound = select(is_kept, (candidate, bound), (state.best, state.bound))
    is_later = jnp.arange(len(state.trace)) >= state.n_iter
    return Ascent(
        best=best,
        bound=bound,
        proposal=proposal,
        on_trial=on_trial,
        may_drop_early=may_drop_early,
        is_stalled=is_stalled,
        converged=is_stalled & ~on_trial.any(),
        n_iter=state.n_iter + 1,
        trace=jnp.where(is_later, bound, state.trace),
    )


@jax.jit
def outcome(state: Ascent, prior: Prior) -> Fit:
    offset = change_of_units(state.best.counts, prior)
    is_final = jnp.arange(len(state.trace)) >= state.n_iter - 1
    trace = jnp.where(is_final, state.bound, state.trace) + offset
    model = presented(state.best, prior)
    return Fit(model, state.bound + offset, trace, state.n_iter, state.converged)
