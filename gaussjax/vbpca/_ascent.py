"""The climb to convergence, as a state that either a compiled or a Python loop can advance.

Each round measures a candidate in one pass over the data, and keeps it unless the bound fell. The
candidate is the sweep from the round before, less any components on trial. Fading components are
tried as they appear. A spare one can also sit in a local optimum, so when the climb stalls the
weakest is tried, and the fit has converged once such a trial fails.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gaussjax.vbpca._algebra import select
from gaussjax.vbpca._bound import change_of_units, standard_bound
from gaussjax.vbpca._posterior import Posterior, presented
from gaussjax.vbpca._pruning import is_baseless, is_fading, is_weakest, required_gain, retired
from gaussjax.vbpca._rotation import realigned
from gaussjax.vbpca._rows import Table
from gaussjax.vbpca._statistics import Statistics, statistics
from gaussjax.vbpca._updates import updated
from gaussjax.vbpca.model import Fit, Prior

# A noise per feature can take over from a component, but needs some sweeps to do so.
_PATIENCE = 20
_SETTLED_WITHIN = 0.02


class Ascent(NamedTuple):
    best: Posterior
    bound: Array  # of `best`, in the prior's units
    proposal: Posterior  # one sweep past the latest candidate
    latest: Array  # that candidate's bound
    on_trial: Array  # the components that the next candidate goes without
    trial_rounds: Array  # how many rounds the trial has already had
    may_drop_early: Array  # until dropping fading components has once lowered the bound
    is_stalled: Array
    n_iter: Array  # −1 until the starting point has been measured
    trace: Array

    @property
    def converged(self) -> Array:
        return self.is_stalled & ~self.on_trial.any()

    @property
    def is_running(self) -> Array:
        return ~self.converged & ~jnp.isnan(self.bound) & (self.n_iter < len(self.trace))


def sweep(posterior: Posterior, stats: Statistics, prior: Prior) -> Posterior:
    return realigned(updated(posterior, stats, prior), stats, prior)


def begin(start: Posterior, max_iter: int) -> Ascent:
    lowest, zero = jnp.array(-jnp.inf, start.w.dtype), jnp.array(0, jnp.int32)
    return Ascent(
        best=start,
        bound=lowest,
        proposal=start,
        latest=lowest,
        on_trial=jnp.zeros(start.w.dim, bool),
        trial_rounds=zero,
        may_drop_early=jnp.array(True),
        is_stalled=jnp.array(False),
        n_iter=zero - 1,
        trace=jnp.full(max_iter, lowest),
    )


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
    bound, target = standard_bound(candidate, stats, prior), state.bound
    may_go_on: Array | bool = False
    if candidate.tau.batch_shape:
        target += state.is_stalled * required_gain(state.best, state.on_trial)
        is_catching_up = target - bound < _PATIENCE * (bound - state.latest)
        may_go_on = state.is_stalled & ((state.trial_rounds == 0) | is_catching_up)
        may_go_on &= state.trial_rounds < _PATIENCE
    is_kept = (bound >= target) | (state.n_iter < 0)
    is_behind = state.on_trial.any() & ~is_kept
    goes_on, is_refused = is_behind & may_go_on, is_behind & jnp.logical_not(may_go_on)

    proposal = select(is_refused, state.proposal, sweep(candidate, stats, prior))
    gains_little = bound - state.bound <= tol * stats.counts.sum()
    is_stalled = jnp.where(is_behind, state.is_stalled, gains_little)
    may_drop_early = state.may_drop_early & ~is_refused
    # While the noise is still falling, weak true components look like chance.
    is_noise_settled = jnp.mean(proposal.tau.mean / candidate.tau.mean) < 1 + _SETTLED_WITHIN
    is_doomed = is_fading(proposal) | (is_baseless(candidate, stats) & is_noise_settled)
    next_trial = (may_drop_early & is_doomed) | (is_stalled & is_weakest(proposal))
    best, best_bound = select(is_kept, (candidate, bound), (state.best, state.bound))
    return Ascent(
        best=best,
        bound=best_bound,
        proposal=proposal,
        latest=bound,
        on_trial=jnp.where(is_behind, state.on_trial & goes_on, next_trial),
        trial_rounds=goes_on * (state.trial_rounds + 1),
        may_drop_early=may_drop_early,
        is_stalled=is_stalled,
        n_iter=state.n_iter + 1,
        trace=jnp.where(jnp.arange(len(state.trace)) >= state.n_iter, best_bound, state.trace),
    )


@jax.jit
def outcome(state: Ascent, prior: Prior) -> Fit:
    offset = change_of_units(state.best.counts, prior)
    # Written again from `bound`, which alone carries derivatives.
    is_final = jnp.arange(len(state.trace)) >= state.n_iter - 1
    trace = jnp.where(is_final, state.bound, state.trace) + offset
    model = presented(state.best, prior)
    return Fit(model, state.bound + offset, trace, state.n_iter, state.converged)
