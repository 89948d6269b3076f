"""Saves a fit as it goes, without ever leaving the file worse than it was."""

import math
import os

import jax
from jax.experimental import multihost_utils

from gaussjax.vbpca._problem import Problem
from gaussjax.vbpca._residual import first_probes
from gaussjax.vbpca._start import resumed
from gaussjax.vbpca._sweep import sweep
from gaussjax.vbpca._units import change_of_units
from gaussjax.vbpca.model import Fit
from gaussjax.vbpca.storage import load, save


class Checkpoint:
    def __init__(self, path: str | os.PathLike[str], problem: Problem) -> None:
        self._path, self._to_beat = path, _bound_of_saved(path, problem)

    def offer(self, fit: Fit, *, is_final: bool) -> None:
        """A model that cannot be compared with this fit's is replaced only at the end."""
        may_replace = is_final and (fit.converged or math.isnan(self._to_beat))
        is_due = (may_replace or fit.elbo >= self._to_beat) and not math.isnan(fit.elbo)
        if is_due and jax.process_index() == 0:
            save(self._path, fit.model)


def _bound_of_saved(path: str | os.PathLike[str], problem: Problem) -> float:
    table, prior, start, _ = problem
    try:
        saved = load(path)
    except (FileNotFoundError, ValueError):
        saved = None
    is_comparable = saved is not None and (saved.mu.dim, saved.noise) == (start.mu.dim, start.noise)
    # Every process must make the same passes, and they may not all see the file.
    if not multihost_utils.process_allgather(is_comparable).all():
        return -math.inf if saved is None else math.nan
    model = resumed(saved, prior, start.counts, is_complete=table.is_complete)
    bound = sweep(table, model, first_probes(model)).bound
    return float(bound + change_of_units(start.counts, prior))
