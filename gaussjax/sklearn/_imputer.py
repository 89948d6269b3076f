"""Filling holes, with error bars."""

from typing import Any

import jax
import numpy as np
from sklearn.base import OneToOneFeatureMixin
from sklearn.utils import check_random_state

from gaussjax import vbpca
from gaussjax._arguments import ArrayLike
from gaussjax.sklearn._base import Estimator, Schedule
from gaussjax.sklearn._tables import batches, result_dtype, rows_of, slices
from gaussjax.vbpca._blocks import Blocks
from gaussjax.vbpca._columns import warn_of_empty_columns
from gaussjax.vbpca._rows import chunk_length
from gaussjax.vbpca.fitting import MAX_ITER, TOL
from gaussjax.vbpca.prediction import completed, imputed
from gaussjax.vbpca.refining import refined


class VBPCAImputer(OneToOneFeatureMixin, Estimator):
    """Fills the NaN cells of a table, and returns the others bit for bit.

    It takes the arguments of `VBPCA`, but with a noise per feature by default, which is what
    makes its intervals right. `fit` ends with `vbpca.refine`.

    Args:
        sample_posterior: Have `transform` draw a completed table, a new one at each call, in
            place of the mean.
        random_state: Seeds those draws when the imputer is fitted.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        noise: str = "diagonal",
        sample_posterior: bool = False,
        random_state: Any = None,
        max_iter: int = MAX_ITER,
        tol: float = TOL,
        step_size: Schedule | float | None = None,
        total_samples: float | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_components = n_components
        self.noise = noise
        self.sample_posterior = sample_posterior
        self.random_state = random_state
        self.max_iter = max_iter
        self.tol = tol
        self.step_size = step_size
        self.total_samples = total_samples
        self.verbose = verbose

    def transform(self, X: ArrayLike) -> np.ndarray:
        """The table with its holes filled."""
        x = self._validated(X)
        return self._drawn(x) if self.sample_posterior else self._filled(x)

    def impute(self, X: ArrayLike) -> tuple[Any, Any]:
        """The table filled with means, and each cell's standard deviation, zero where observed.

        Both are DataFrames if `X` is a pandas one.
        """
        x = self._validated(X)
        deviations = np.empty(x.shape, result_dtype(x))
        results = self._filled(x, deviations), deviations
        if hasattr(X, "iloc"):
            return type(X)(results[0], X.index, X.columns), type(X)(results[1], X.index, X.columns)
        return results

    def _finished(self, x: np.ndarray, model: vbpca.Model) -> vbpca.Model:
        # From the rows themselves: the summary of a complete table lacks their fourth moments.
        length = chunk_length(x.shape, model.w.dim, is_complete=False)
        return refined(Blocks.of(lambda: batches(x), model.prior, length, is_complete=False), model)

    def _adopt(self, model: vbpca.Model, dtype: np.dtype) -> None:
        super()._adopt(model, dtype)
        self.random_state_ = check_random_state(self.random_state)

    def _blank(self, x: np.ndarray) -> np.ndarray:
        warn_of_empty_columns(self._names, self.model_.counts)
        return np.empty(x.shape, result_dtype(x))

    def _filled(self, x: np.ndarray, deviations: np.ndarray | None = None) -> np.ndarray:
        filled, model = self._blank(x), self._model
        for part in slices(x):
            cells = imputed(rows_of(x[part]), model)
            filled[part] = cells.mean
            if deviations is not None:
                deviations[part] = np.sqrt(cells.variance)
        return filled

    def _drawn(self, x: np.ndarray) -> np.ndarray:
        filled, model = self._blank(x), self._model
        key = jax.random.key(self.random_state_.randint(2**31))
        for part in slices(x):
            filled[part] = completed(rows_of(x[part]), model, key, part.start)
        return filled
