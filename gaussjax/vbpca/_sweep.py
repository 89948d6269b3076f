"""One sweep: a pass over the table gives the bound of a model, and a better model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import gaussjax as gj
from gaussjax._arguments import ArrayLike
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


def sweep(table: Table, model: Model, probes: Array, is_bold: ArrayLike = False) -> Sweep:
    """A bold sweep gets further from a poor model, but may lower the bound of a good one."""
    stats = narrow_statistics(table, model, probes)
    value, better = to_host(bound_and_next(model, stats, relevance(model) > 1, is_bold))
    return Sweep(model, value, residual_of(model, stats, probes), better)


@jax.jit
def bound_and_next(
    model: Model, stats: Statistics, is_live: Array, is_bold: ArrayLike = False
) -> tuple[Array, Model]:
    better = realigned(updated(_loosened(model, is_live & is_bold), stats), stats, is_live)
    return bound(model, stats), _with_settled_noise(better, model, is_bold * stats.blur)


def _loosened(model: Model, which: Array) -> Model:
    """These loadings may be as large as a column's whole deviation.

    With a noise of its own, a column whose loadings are unusually large may otherwise settle for
    calling them noise.
    """
    shape, rate = model.alpha.concentration, model.alpha.rate
    return model._replace(alpha=gj.Gamma(shape, rate + (model.noise == "diagonal") * which * shape))


def _with_settled_noise(new: Model, old: Model, blur: Array) -> Model:
    """MacKay's update: this part of the error follows the noise, and so only slows its fall."""
    shape, rate = new.tau.concentration, new.tau.rate
    blur = (blur if rate.ndim else blur.sum()) / 2
    own_share = jnp.maximum(1 - blur / rate, 0.25) / jnp.maximum(
        1 - old.tau.mean * blur / shape, 0.25
    )
    return new._replace(tau=gj.Gamma(shape, rate * own_share))
