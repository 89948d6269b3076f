"""What the two estimators share: fitting, in one go or by minibatches, and scoring."""

import numbers
import warnings
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, validate_data
from tqdm.auto import tqdm

from gaussjax import log_prob, vbpca
from gaussjax._arguments import ArrayLike
from gaussjax.sklearn._tables import batches, require_no_infinity, result_dtype, rows_of
from gaussjax.vbpca._columns import narrowed, require_numbers
from gaussjax.vbpca._inputs import require_within
from gaussjax.vbpca._problem import Options, Problem, from_host
from gaussjax.vbpca._rows import Rows
from gaussjax.vbpca._survey import Survey
from gaussjax.vbpca._units import (
    arranged,
    cast,
    change_of_units,
    in_data_units,
    in_units,
    standard_prior,
)
from gaussjax.vbpca.fitting import check_limits, solved
from gaussjax.vbpca.prediction import mapped
from gaussjax.vbpca.steps import stepped

Schedule = Callable[[int], Any]

_MOST_COMPONENTS_BY_DEFAULT = 32


class ComponentLimitWarning(UserWarning):
    """Every component allowed is in use, so the data may hold more."""


class _RowCountMissingError(ValueError, AttributeError):
    """As an `AttributeError`, it tells scikit-learn that `partial_fit` is not on offer."""


class Estimator(TransformerMixin, BaseEstimator):
    n_components: int | None
    noise: str
    max_iter: int
    tol: float
    step_size: Schedule | float | None
    total_samples: float | None
    verbose: bool

    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        """Fit to convergence. An `np.memmap` is streamed and never held in memory."""
        x = self._validated(X, reset=True)
        check_limits(self.max_iter, self.tol)
        problem = self._problem(x, len(x), is_held=not isinstance(X, np.memmap))
        with tqdm(desc=type(self).__name__, unit=" sweeps", disable=not self.verbose) as bar:

            def report(fit: vbpca.Fit) -> None:
                bar.set_postfix(rank=int(fit.model.rank), refresh=False)
                bar.update()

            fit = solved(problem, self.max_iter, self.tol, report if self.verbose else None)
        _require_finite(fit.model)
        self._adopt(self._finished(x, fit.model), result_dtype(x))
        self.n_components_ = max(int(fit.model.rank), 1)
        self.n_iter_, self.n_steps_ = int(fit.n_iter), 0
        self.converged_, self.n_samples_seen_ = bool(fit.converged), len(x)
        self.elbo_trace_ = np.asarray(fit.elbo_trace[: self.n_iter_], float)
        self._warn_of_shortcomings(fit.model, min(x.shape) - 1)
        return self

    @property
    def partial_fit(self) -> Callable[..., Self]:
        """`partial_fit(X)` takes one step on a random minibatch of `total_samples` rows in all."""
        if self.total_samples is None:
            raise _RowCountMissingError(
                "partial_fit needs total_samples, the number of rows that the minibatches are "
                "drawn from, to tell a weak component from chance"
            )
        return self._partial_fit

    def _partial_fit(self, X: ArrayLike, y: Any = None) -> Self:
        is_first = not hasattr(self, "model_")
        x = self._validated(X, reset=is_first)
        require_within("total_samples", self.total_samples, 1)
        n_total = max(self.total_samples or 0, len(x))
        if is_first:
            self.n_steps_ = self.n_samples_seen_ = 0
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                _, prior, start, _ = self._problem(x, int(n_total), is_for_steps=True)
        model = in_data_units(arranged(start), prior) if is_first else self._model
        model = stepped(rows_of(x), model, n_total, self._next_step_size(len(x)), rotate=True)
        _require_finite(model)
        self._adopt(model, result_dtype(x))
        self.n_steps_ += 1
        self.n_samples_seen_ += len(x)
        return self

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """The log density of each row's observed cells."""
        x, model = self._validated(X), self._model

        def densities(rows: Rows) -> np.ndarray:
            offset = change_of_units(rows.observed & (model.counts > 0), model.prior)
            return mapped(_log_densities, rows, model) + offset

        return np.concatenate(list(map(densities, batches(x))))

    def score(self, X: ArrayLike, y: Any = None) -> float:
        """The mean of `score_samples`."""
        return float(self.score_samples(X).mean())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _model(self) -> vbpca.Model:
        """In the data's units, and in float64 on the host, where no digit is lost."""
        model = cast(self.model_, dtype=np.float64)
        scale = self.scale_ if model.noise == "diagonal" else self.scale_[0]
        return in_units(model, self.center_ + scale * model.prior.center, scale * model.prior.scale)

    @property
    def _names(self) -> list[Any]:
        return list(getattr(self, "feature_names_in_", range(self.n_features_in_)))

    def _validated(self, X: ArrayLike, *, reset: bool = False) -> np.ndarray:
        if not reset:
            check_is_fitted(self, "model_")
        require_numbers("X", X, ValueError)
        if isinstance(X, np.ma.MaskedArray):
            X = X.astype(float).filled(np.nan)
        # Converting a mapped file's integers would read it all into memory.
        dtype = "numeric" if isinstance(X, np.memmap) else [np.float64, np.float32]
        x = validate_data(self, X, reset=reset, dtype=dtype, ensure_all_finite=False)
        require_no_infinity(x, self._names)
        return x

    def _problem(
        self, x: np.ndarray, n_rows: int, *, is_held: bool = True, is_for_steps: bool = False
    ) -> Problem:
        """For a table of `n_rows`, of which `x` may be a sample."""
        limit, d = self.n_components, x.shape[1]
        if limit is None:
            limit = int(np.clip(min(n_rows, d) - 1, 1, _MOST_COMPONENTS_BY_DEFAULT))
        options = Options(limit, self.noise, is_for_steps=is_for_steps).checked(d, n_rows)
        survey = Survey(batches(x), float)
        return from_host(lambda: batches(x), survey, self._names, options, is_held=is_held)

    def _finished(self, x: np.ndarray, model: vbpca.Model) -> vbpca.Model:
        return model

    def _next_step_size(self, n_rows: int) -> Any:
        if self.step_size is None:
            # The model then remembers about the latest tenth of the rows.
            return n_rows / (n_rows + self.n_samples_seen_ / 20)
        if isinstance(self.step_size, numbers.Real):
            return self.step_size
        return self.step_size(self.n_steps_)  # type: ignore[operator]

    def _adopt(self, model: vbpca.Model, dtype: np.dtype) -> None:
        """Publish `model`; in standard units only if JAX's float type could not hold it."""
        self.model_, d = model, model.mu.dim
        self.center_, self.scale_ = np.zeros(d), np.ones(d)
        try:
            narrowed(model)
        except ValueError:
            self.center_, self.scale_ = model.prior.center, model.prior.scale * self.scale_
            self.model_ = in_units(model, *standard_prior(model.prior)[:2])
        self.mean_, noise = model.mu.mean.astype(dtype), 1 / model.tau.mean
        self.noise_variance_ = noise if noise.ndim else float(noise)
        self.n_components_ = max(int(model.rank), 1)

    def _warn_of_shortcomings(self, model: vbpca.Model, most_in_data: int) -> None:
        if not self.converged_:
            message = f"the bound was still rising after {self.n_iter_} sweeps; raise max_iter"
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        if (allowed := model.w.dim) == int(model.rank) < most_in_data:
            message = f"all {allowed} components allowed are in use; raise n_components for more"
            warnings.warn(message, ComponentLimitWarning, stacklevel=3)


def _require_finite(model: vbpca.Model) -> None:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(model)):
        raise FloatingPointError("the fit broke down; enable float64 in JAX for these data")


def _log_densities(rows: Rows, model: vbpca.Model, _: Any) -> jax.Array:
    return log_prob(vbpca.predictive(model), rows.values, rows.observed & (model.counts > 0)[None])
