"""One sweep: a pass over the table gives the bound of a model, and a better model."""

from typing import NamedTuple

import jax
from jax import Array

import gaussjax as gj
from gaussjax._arguments import is_traced
from gaussjax.vbpca._narrowing import components_to_visit, widened, with_only
from gaussjax.vbpca._bound import bound
from gaussjax.vbpca._host import to_host
from gaussjax.vbpca._residual import Residual, residual_of
from gaussjax.vbpca._rotation import realigned
from gaussjax.vbpca._rows import Table
from gaussjax.vbpca._statistics import Statistics, statistics
from gaussjax.vbpca._updates import updated
from gaussjax.vbpca.model import Model, relevance


class Sweep(NamedTuple):
    model: Model
    bound: Array  # of `model`
    residual: Residual  # what `model` leaves unexplained
    next: Model


def sweep(table: Table, model: Model, probes: Array, slack: float = 0.0) -> Sweep:
    """For the update alone, `slack` is added to the prior variance of live loadings."""
    if is_traced(model) or table.is_complete or len(kept := components_to_visit(model)) == model.w.dim:
        stats = statistics(table, model, probes)
    else:
        stats = widened(to_host(statistics(table, with_only(model, kept), probes)), kept, model.w.dim)
    value, better = to_host(bound_and_next(model, stats, relevance(model) > 1, slack))
    return Sweep(model, value, residual_of(model, stats, probes), better)


@jax.jit
def bound_and_next(model: Model, stats: Statistics, is_live: Array, slack: float = 0.0) -> tuple[Array, Model]:
    alpha = gj.Gamma(model.alpha.concentration, model.alpha.rate + is_live * (slack * model.alpha.concentration))
    return bound(model, stats), realigned(updated(model._replace(alpha=alpha), stats), stats, is_live)
