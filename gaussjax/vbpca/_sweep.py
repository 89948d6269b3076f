"""One sweep: a pass over the table gives the bound of a model, and a better model."""

from typing import NamedTuple

import jax
from jax import Array

import gaussjax as gj
from gaussjax.vbpca._bound import bound
from gaussjax.vbpca._host import to_host
from gaussjax.vbpca._narrowing import narrow_statistics
from gaussjax.vbpca._residual import Residual, residual_of
from gaussjax.vbpca._rotation import realigned
from gaussjax.vbpca._rows import Table
from gaussjax.vbpca._statistics import Statistics
from gaussjax.vbpca._updates import updated
from gaussjax.vbpca.model import Model, relevance


class Sweep(NamedTuple):
    model: Model
    bound: Array  # of `model`
    residual: Residual  # what `model` leaves unexplained
    next: Model


def sweep(table: Table, model: Model, probes: Array, slack: float = 0.0) -> Sweep:
    """For the update alone, `slack` is added to the prior variance of live loadings."""
    stats = narrow_statistics(table, model, probes)
    value, better = to_host(bound_and_next(model, stats, relevance(model) > 1, slack))
    return Sweep(model, value, residual_of(model, stats, probes), better)


@jax.jit
def bound_and_next(
    model: Model, stats: Statistics, is_live: Array, slack: float = 0.0
) -> tuple[Array, Model]:
    shape, rate = model.alpha.concentration, model.alpha.rate
    loose = model._replace(alpha=gj.Gamma(shape, rate + is_live * (slack * shape)))
    return bound(model, stats), realigned(updated(loose, stats), stats, is_live)
