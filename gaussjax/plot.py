"""Pictures of Gaussians and of VBPCA fits. Each draws on `ax`, or a new figure, and returns it."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.patches import Ellipse
from matplotlib.ticker import MaxNLocator

from gaussjax._arguments import as_array, require_type
from gaussjax.conditioning import marginal
from gaussjax.forms import AnyGaussian
from gaussjax.vbpca import Fit, Model
from gaussjax.vbpca._inputs import require_model

_MOST_SQUARES = 100_000
_MOST_ELLIPSES = 10_000


def hinton(
    weights: Any,
    *,
    feature_names: Sequence[Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A matrix as squares: area for size, white if positive, else black.

    For a model or a fitted estimator it is ⟨W⟩ of the live components, in column deviations if
    each feature has its own noise.
    """
    if feature_names is None:
        feature_names = getattr(weights, "feature_names_in_", None)
    if isinstance(weights, Model) or hasattr(weights, "fit"):
        model = _model_of(weights)
        is_live = np.asarray(model.relevance) > 1
        weights = np.asarray(model.w.mean)[:, is_live if is_live.any() else [0]]
        weights = weights / np.reshape(model.prior.scale, (-1, 1))
    w = np.asarray(as_array("weights", weights))
    if w.ndim != 2 or not 0 < w.size <= _MOST_SQUARES or not np.isfinite(w).all():
        raise ValueError(
            f"weights must be a finite matrix of 1 to {_MOST_SQUARES} entries, got shape {w.shape}"
        )
    if feature_names is not None and len(feature_names) != len(w):
        raise ValueError(f"got {len(feature_names)} feature_names for {len(w)} features")
    ax = _axes(ax)
    half_sides = 0.45 * np.sqrt(np.abs(w) / (np.abs(w).max() or 1)).reshape(-1, 1, 1)
    centres = np.indices(w.shape)[::-1].reshape(2, -1).T[:, None]
    corners = centres + half_sides * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    colours = np.where(w.ravel() > 0, "white", "black")
    ax.add_collection(PolyCollection(list(corners), facecolors=colours, linewidths=0))
    ax.set(xlim=(-0.5, w.shape[1] - 0.5), ylim=(len(w) - 0.5, -0.5), aspect="equal")
    ax.set(facecolor="gray", xlabel="component", ylabel="feature")
    ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    if feature_names is not None:
        # A dollar sign in a name is not mathematics.
        ax.set_yticks(range(len(w)), list(map(str, feature_names)), parse_math=False, usetex=False)
    return ax


def relevance(model: Any, *, ax: Axes | None = None) -> Axes:
    """`Model.relevance` of the live components of a model or a fitted estimator."""
    values, ax = np.asarray(_model_of(model).relevance), _axes(ax)
    ax.bar(range(np.sum(values > 1)), values[values > 1])
    ax.axhline(1, color="black", linewidth=0.8)
    ax.set_yscale("symlog", linthresh=1)
    ax.set(xlabel="component", ylabel="relevance")
    return ax


def bound(fit: Any, *, ax: Axes | None = None) -> Axes:
    """The evidence lower bound after each sweep of a `vbpca.Fit` or a fitted estimator."""
    if hasattr(fit, "fit"):
        trace = _fitted(fit, "elbo_trace_")
    else:
        require_type("fit", fit, Fit, "a vbpca.Fit or a fitted estimator")
        trace = np.asarray(fit.elbo_trace)[: int(fit.n_iter)]
    ax = _axes(ax)
    ax.plot(range(1, len(trace) + 1), trace, marker=".")
    ax.set(xlabel="sweep", ylabel="evidence lower bound (nats)")
    return ax


def ellipses(
    g: AnyGaussian,
    coordinates: Sequence[int] = (0, 1),
    *,
    probability: float = 0.95,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """For each Gaussian in a batch, the ellipse that holds `probability` of two coordinates.

    `style` goes to `matplotlib.patches.Ellipse`.
    """
    if len(coordinates) != 2:
        raise ValueError(f"coordinates must name two, got {len(coordinates)}")
    if not 0 < probability < 1:
        raise ValueError(f"probability must lie between 0 and 1, got {probability}")
    pair = marginal(g, coordinates).broadcast()
    means, covs = np.reshape(pair.mean, (-1, 2)), np.asarray(pair.cov, float).reshape(-1, 2, 2)
    if len(means) > _MOST_ELLIPSES:
        raise ValueError(f"g holds {len(means)} Gaussians, and at most {_MOST_ELLIPSES} are drawn")
    variances, directions = np.linalg.eigh(covs)
    diameters = 2 * np.sqrt(-2 * np.log1p(-probability) * np.maximum(variances, 0))
    angles = np.degrees(np.arctan2(directions[:, 1, 0], directions[:, 0, 0]))
    ax = ax or plt.subplots()[1]
    for (x, y), (width, height), angle in zip(np.asarray(means), diameters, angles, strict=True):
        ax.add_patch(Ellipse((x, y), width, height, angle=angle, **{"fill": False} | style))
        style.pop("label", None)  # one legend entry for the batch
    ax.autoscale_view()
    return ax


def _model_of(source: Any) -> Model:
    model = _fitted(source, "model_") if hasattr(source, "fit") else source
    require_model("model", model)
    return model


def _fitted(estimator: Any, attribute: str) -> Any:
    if not hasattr(estimator, attribute):
        raise ValueError(f"this {type(estimator).__name__} has no {attribute}; call its fit first")
    return getattr(estimator, attribute)


def _axes(ax: Axes | None) -> Axes:
    """With whole numbers along the bottom."""
    ax = ax or plt.subplots()[1]
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax
