"""The search over components: a fit ends when neither adding one nor dropping one helps."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from gaussjax._arguments import ArrayLike
from gaussjax.vbpca._climb import PATIENCE, Attempt, Record, Report, climbed
from gaussjax.vbpca._host import on_host, select, switch, while_loop
from gaussjax.vbpca._moves import grown, is_retired, retired
from gaussjax.vbpca._residual import Residual, first_probes
from gaussjax.vbpca._rows import Table
from gaussjax.vbpca._sweep import Sweep
from gaussjax.vbpca.model import Model, relevance, signal_and_blur

# Nats per cell that a sweep gains when the fit is near enough to an optimum for early moves.
_COARSE = 1e-3
# A spare component fades as 1/sweeps from about this signal-to-noise ratio, for longer the more
# rows there are.
_FAINT = 0.5
# With about this relevance a component pays its way. Under one noise, that of a spare one is
# never far above.
_VIABLE, _BEYOND_DOUBT = 2.5, 100


def _onward(record: Record, tolerance: Array) -> Attempt:
    was_loose = record.best.next.noise == "diagonal"  # and so may have stalled short of its optimum
    return Attempt(
        record.best.next, tolerance, (record.gain > tolerance) | was_loose, 0 * tolerance
    )


def _add_all(record: Record, tolerance: Array) -> Attempt:
    return _adding(record.best, record.best.model.w.dim, tolerance)


def _add_one(record: Record, tolerance: Array) -> Attempt:
    return _adding(record.best, 1, tolerance)


def _adding(best: Sweep, most: int, tolerance: Array) -> Attempt:
    start = grown(best.next, best.residual, most, 1.0)
    return Attempt(start, tolerance, _size(start) > _size(best.next), 0 * tolerance)


def _drop_faint(record: Record, tolerance: Array) -> Attempt:
    model = record.best.next
    is_faint = (signal_and_blur(model)[0] < _FAINT) | (relevance(model) < _VIABLE)
    return _dropping(record.best, is_faint, tolerance)


def _drop_weakest(record: Record, tolerance: Array) -> Attempt:
    model = record.best.next
    weakness = ~is_retired(model) / (1 + relevance(model))
    is_in_doubt = (model.noise == "diagonal") | (relevance(model) < _BEYOND_DOUBT)
    return _dropping(record.best, (weakness == weakness.max()) & is_in_doubt, tolerance)


def _dropping(best: Sweep, which: Array, tolerance: Array) -> Attempt:
    which &= ~is_retired(best.next)
    return Attempt(
        retired(best.next, which), tolerance, which.any(), _worth_in_prediction(best.next, which)
    )


@on_host
def _worth_in_prediction(xp: Any, model: Model, which: Array) -> Array:
    """Under a noise per feature, half of what the bound charges for fixing these loadings.

    The highest bound has too few components to impute real tables well. One that explains only
    chance refunds nearly all its charge.
    """
    has_data, w = (model.counts > 0)[:, None], model.w
    ratio = (has_data * w.mean**2).sum(axis=0) / (has_data * xp.linalg.diagonal(w.cov)).sum(axis=0)
    return model.tau.rate.ndim * (has_data * which * xp.log(xp.maximum(ratio, 1))).sum() / 4


def _size(model: Model) -> Array:
    return (~is_retired(model)).sum()


_EARLY = _onward, _drop_faint, _add_all
_LATE = _onward, _drop_faint, _add_one, _drop_weakest
_MOVES = _EARLY + _LATE


class Search(NamedTuple):
    record: Record
    move: ArrayLike  # the next to try

    @property
    def converged(self) -> Array:
        return (self.move == len(_MOVES)) & self.record.may_go_on


def searched(table: Table, start: Model, max_iter: int, tol: ArrayLike, report: Report) -> Search:
    """Try each early move, and then each late one, going back to the first after any that helps.

    Early sweeps are bold.
    """
    cells = start.counts.sum()
    early = np.int32(0), select(tol < _COARSE, _COARSE, tol) * cells
    late = np.int32(len(_EARLY)), tol * cells

    def advance(search: Search) -> Search:
        before, move = search
        is_early = move < len(_EARLY)
        first, tolerance = select(is_early, early, late)
        after = climbed(table, before, switch(move, _MOVES, before, tolerance), is_early, report)
        return Search(after, select(_has_helped(before, after, tolerance), first, move + 1))

    search = Search(_unmeasured(start, max_iter), np.int32(0))
    return while_loop(lambda s: (s.move < len(_MOVES)) & s.record.may_go_on, advance, search)


def _has_helped(before: Record, after: Record, tolerance: Array) -> Array:
    """Any sweeps gain a little, so that alone says nothing for a move."""
    gain = after.best.bound - before.best.bound
    is_cut_short = (gain > 0) & (after.gain > tolerance)
    is_resized = _size(after.best.model) != _size(before.best.model)
    return is_resized | is_cut_short | (gain > PATIENCE * tolerance)


def _unmeasured(start: Model, max_iter: int) -> Record:
    probes, lowest = first_probes(start), start.w.dtype.type(-np.inf)
    residual = Residual(probes, probes, np.ones_like(probes[:, :1]), start.counts)
    return Record(
        Sweep(start, lowest, residual, start), -lowest, np.int32(-1), np.full(max_iter, lowest)
    )
