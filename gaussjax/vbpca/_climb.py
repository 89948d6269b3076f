"""Sweeps from one starting point until the bound stops rising, or cannot beat the record."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from gaussjax._arguments import ArrayLike
from gaussjax.vbpca._host import on_host, select, while_loop
from gaussjax.vbpca._moves import retired
from gaussjax.vbpca._residual import next_probes
from gaussjax.vbpca._rows import Table
from gaussjax.vbpca._sweep import Sweep, sweep
from gaussjax.vbpca.model import Model, relevance

# Sweeps in which a trial may catch up, as when a feature's noise takes over from a component.
PATIENCE = 20


class Record(NamedTuple):
    """The best that a fit has found, and its history."""

    best: Sweep
    gain: ArrayLike  # of the latest sweep on the way from it or to it
    n_iter: ArrayLike  # the starting point does not count
    trace: ArrayLike

    @property
    def may_go_on(self) -> Array:
        return (self.n_iter < len(self.trace)) & (self.best.bound < np.inf)  # not NaN


Report = Callable[[Record], object]


class Attempt(NamedTuple):
    start: Model
    tolerance: Array  # the gain of a sweep at which to stop
    is_worthwhile: Array
    required_gain: ArrayLike


class _State(NamedTuple):
    record: Record
    model: Model
    probes: Array
    bound: Array
    sweeps: Array
    is_rising: Array


def climbed(
    table: Table, record: Record, attempt: Attempt, is_bold: bool, report: Report
) -> Record:
    """Components that stop being live are retired on the way."""
    target = record.best.bound + attempt.required_gain

    def advance(state: _State) -> _State:
        found = sweep(table, state.model, state.probes, is_bold)
        gain, gap = found.bound - state.bound, target - found.bound
        is_best = (gap <= 0) & (found.bound >= state.record.best.bound)
        is_best |= state.record.n_iter < 0
        record = _recorded(state.record, found, is_best)
        record = record._replace(gain=select(gap <= 0, abs(gain), record.gain))
        report(record)
        model = retired(found.next, relevance(found.next) <= 1)
        is_in_reach = (gap < PATIENCE * gain) & (state.sweeps < PATIENCE)
        is_rising = (gain > attempt.tolerance) & (is_best | is_in_reach)
        is_rising |= (state.sweeps == 0) & (gap > attempt.tolerance)  # one sweep shows no pace
        probes = next_probes(found.residual)
        return _State(record, model, probes, found.bound, state.sweeps + 1, is_rising)

    probes, zero = next_probes(record.best.residual), 0 * record.n_iter
    state = _State(record, attempt.start, probes, record.best.bound, zero, attempt.is_worthwhile)
    return while_loop(lambda state: state.is_rising & state.record.may_go_on, advance, state).record


def _recorded(record: Record, found: Sweep, is_best: Array) -> Record:
    best = select(is_best, found, record.best)
    trace = filled_from(record.trace, record.n_iter, best.bound)
    return record._replace(best=best, n_iter=record.n_iter + 1, trace=trace)


@on_host
def filled_from(xp: Any, trace: Array, index: Array, value: Array) -> Array:
    return xp.where(xp.arange(len(trace)) >= index, value, trace)
