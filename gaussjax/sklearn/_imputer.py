"""Filling holes, with error bars."""

from typing import Any

import jax
import numpy as np
from sklearn.base import OneToOneFeatureMixin
from sklearn.utils import check_random_state

from gaussjax import vbpca
from gaussjax._arguments import ArrayLike
from gaussjax.sklearn._base import Estimator, Schedule, result_dtype
from gaussjax.sklearn._tables import Units
from gaussjax.vbpca._columns import warn_of_empty_columns
from gaussjax.vbpca._draws import completed_table, drawn_parameters
from gaussjax.vbpca.fitting import MAX_ITER, TOL


class VBPCAImputer(OneToOneFeatureMixin, Estimator):
    """Fills the NaN cells of a table, and returns the others bit for bit.

    It takes the arguments of `VBPCA`, but with a noise per feature by default, which is what
    makes its intervals right.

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
        total_samples: float = 1e6,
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
        return self._filled(x, self._sampler() if self.sample_posterior else self._moments)

    def impute(self, X: ArrayLike) -> tuple[Any, Any]:
        """The table filled with means, and each cell's standard deviation, zero where observed.

        Both are DataFrames if `X` is a pandas one.
        """
        x = self._validated(X)
        deviations = np.empty(x.shape, result_dtype(x))
        results = self._filled(x, self._moments, deviations), deviations
        if hasattr(X, "iloc"):
            return type(X)(results[0], X.index, X.columns), type(X)(results[1], X.index, X.columns)
        return results

    def _adopt(self, model: vbpca.Model, units: Units) -> None:
        super()._adopt(model, units)
        self.random_state_ = check_random_state(self.random_state)

    def _filled(
        self, x: np.ndarray, guess: Any, deviations: np.ndarray | None = None
    ) -> np.ndarray:
        warn_of_empty_columns(self._names, self.model_.counts)
        filled = np.empty(x.shape, result_dtype(x))
        for rows, (mean, variance) in self._units.map(guess, x):
            filled[rows] = np.where(np.isnan(x[rows]), self.center_ + self.scale_ * mean, x[rows])
            if deviations is not None:
                deviations[rows] = self.scale_ * np.sqrt(variance)
        return filled

    def _moments(self, values: np.ndarray, observed: np.ndarray) -> tuple[Any, Any]:
        found = _impute(self.model_, values, observed)
        return found.mean, found.variance

    def _sampler(self) -> Any:
        """Draws each block of one table, under one draw of the parameters."""
        parameters = drawn_parameters(self._next_key(), self.model_)
        prior = self.model_.prior
        return lambda *block: (completed_table(self._next_key(), parameters, prior, *block), None)

    def _next_key(self) -> jax.Array:
        return jax.random.key(self.random_state_.randint(2**31))


# Under `jit` it leaves warning of empty columns to the imputer, which knows their names.
_impute = jax.jit(vbpca.impute)
