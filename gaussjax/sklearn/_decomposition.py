"""Dimension reduction."""

from typing import Any

import jax
import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin
from sklearn.utils.validation import check_array, check_is_fitted

from gaussjax import vbpca
from gaussjax._arguments import ArrayLike
from gaussjax.sklearn._base import Estimator, Schedule, result_dtype
from gaussjax.sklearn._tables import Units
from gaussjax.vbpca.fitting import MAX_ITER, TOL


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
        total_samples: For `partial_fit`: the number of rows that minibatches are drawn from.
        verbose: Show a progress bar.

    Attributes:
        components_: The mean loadings of the live components, strongest first, of shape
            (n_components_, n_features). As in factor analysis, they are not of unit length.
        n_components_: The number of live components; one, of zeros, if none lives.
        explained_variance_ratio_: Each component's share of the variance, noise included.
        noise_variance_: A number, or one per feature.
        mean_: The learned mean.
        model_: The `vbpca.Model` of (X − `center_`) / `scale_`.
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
        total_samples: float = 1e6,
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
        x = self._validated(X)

        def latents(values: np.ndarray, observed: Any) -> jax.Array:
            return _latent_means(self.model_, values, None if observed.all() else observed)

        found = [means @ self._arrangement for _, means in self._units.map(latents, x)]
        return np.concatenate(found, dtype=result_dtype(x))

    def inverse_transform(self, X: ArrayLike) -> np.ndarray:
        """The rows that these latents stand for."""
        check_is_fitted(self, "model_")
        latents = check_array(X)
        if latents.shape[1] != self.n_components_:
            raise ValueError(f"X has {latents.shape[1]} columns, expected {self.n_components_}")
        return latents @ self.components_ + self.mean_

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def _adopt(self, model: vbpca.Model, units: Units) -> None:
        super()._adopt(model, units)
        loadings = units.scale[:, None] * np.asarray(model.w.mean)
        live, variances = loadings[:, : self.n_components_], np.sum(loadings**2, axis=0)
        # Columns have their own units again, which may change the order and signs.
        order = np.argsort(-variances[: self.n_components_], kind="stable")
        signs = np.where(-live.min(axis=0) > live.max(axis=0), -1, 1)
        self._arrangement = (np.eye(len(variances), self.n_components_) * signs)[:, order]
        self.components_ = (loadings @ self._arrangement).T
        noise = np.sum(self.noise_variance_ * (np.asarray(model.counts) > 0))
        self.explained_variance_ = variances[order]
        self.explained_variance_ratio_ = self.explained_variance_ / (variances.sum() + noise)


_latent_means = jax.jit(lambda *arguments: vbpca.transform(*arguments).mean)
