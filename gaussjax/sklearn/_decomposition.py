"""Dimension reduction."""

from typing import Any

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin
from sklearn.utils.validation import check_array, check_is_fitted

from gaussjax import Gaussian, vbpca
from gaussjax._arguments import ArrayLike
from gaussjax.sklearn._base import Estimator, Schedule
from gaussjax.sklearn._tables import batches, result_dtype
from gaussjax.vbpca.fitting import MAX_ITER, TOL
from gaussjax.vbpca.prediction import latent_means, mapped


class VBPCA(ClassNamePrefixFeaturesOutMixin, Estimator):
    """Principal components of a table with holes, their number chosen by the data.

    Args:
        n_components: The most components to use. By default, as many as the table can hold, up
            to 32.
        noise: "isotropic" for one noise variance, "diagonal" for one per feature.
        max_iter: The most sweeps in `fit`.
        tol: `fit` stops when a sweep gains no more than this many nats per observed cell.
        step_size: For `partial_fit`: a number, or an optax schedule of the count of steps. By
            default it falls in inverse proportion to the rows seen.
        total_samples: The number of rows that minibatches are drawn from; `partial_fit` needs it.
        verbose: Show a progress bar.

    Attributes:
        components_: The mean loadings of the live components, strongest first, of shape
            (n_components_, n_features). As in factor analysis, they are not of unit length.
        n_components_: The number of live components; one, of zeros, if none lives.
        explained_variance_ratio_: Each component's share of the variance, noise included.
            Under diagonal noise, shares and strengths are in column deviations.
        noise_variance_: A number, or one per feature.
        mean_: The learned mean.
        model_: The `vbpca.Model` of X. Only if JAX's float type would erase a column is it that
            of (X − `center_`) / `scale_`; otherwise those are zero and one.
        elbo_trace_: The bound after each of the `n_iter_` sweeps of `fit`.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        noise: str = "isotropic",
        max_iter: int = MAX_ITER,
        tol: float = TOL,
        step_size: Schedule | float | None = None,
        total_samples: float | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_components = n_components
        self.noise = noise
        self.max_iter = max_iter
        self.tol = tol
        self.step_size = step_size
        self.total_samples = total_samples
        self.verbose = verbose

    def transform(self, X: ArrayLike) -> np.ndarray:
        """The posterior mean of each row's latents."""
        x, model, found = self._validated(X), self._model, []
        for rows in batches(x):
            rows = rows._replace(observed=None) if rows.observed.all() else rows
            found.append(mapped(latent_means, rows, model)[:, : self.n_components_])
        return np.concatenate(found, dtype=result_dtype(x))

    def inverse_transform(self, X: ArrayLike) -> np.ndarray:
        """The rows that these latents stand for."""
        check_is_fitted(self, "model_")
        latents = check_array(X)
        if latents.shape[1] != self.n_components_:
            raise ValueError(f"X has {latents.shape[1]} columns, expected {self.n_components_}")
        return latents @ self.components_ + self.mean_

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 pickled the order and signs of `components_` apart from `model_`."""
        if (live := state.pop("_arrangement", None)) is not None:
            turn, model = np.eye(len(live)), state["model_"]
            turn[:, : live.shape[1]] = live
            w = Gaussian(np.asarray(model.w.mean) @ turn, turn.T @ np.asarray(model.w.cov) @ turn)
            state["model_"] = model._replace(w=w, alpha=model.alpha[np.abs(turn).argmax(axis=0)])
        super().__setstate__(state)

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def _adopt(self, model: vbpca.Model, dtype: np.dtype) -> None:
        super()._adopt(model, dtype)
        live, scale = slice(self.n_components_), model.prior.scale
        self.components_ = model.w.mean[:, live].T.astype(dtype)
        self.explained_variance_ = np.sum(model.w.mean[:, live] ** 2, axis=0)
        shares = np.sum((model.w.mean / scale.reshape(-1, 1)) ** 2, axis=0)
        noise = np.sum(self.noise_variance_ / scale**2 * (model.counts > 0))
        self.explained_variance_ratio_ = shares[live] / (shares.sum() + noise)
