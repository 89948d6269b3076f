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
from gaussjax.sklearn._tables import Units, require_no_infinity, row_blocks
from gaussjax.vbpca._columns import EmptyColumnWarning, warn_of_empty_columns

Schedule = Callable[[int], Any]

_MOST_COMPONENTS_BY_DEFAULT = 32


class ComponentLimitWarning(UserWarning):
    """Every component allowed is in use, so the data may hold more."""


class Estimator(TransformerMixin, BaseEstimator):
    n_components: int | None
    noise: str
    max_iter: int
    tol: float
    step_size: Schedule | float | None
    total_samples: float
    verbose: bool

    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        """Fit to convergence. An `np.memmap` is streamed and never held in memory."""
        x = self._validated(X, reset=True)
        units, n_components = Units.of(x, self.noise == "diagonal"), self._limit(x)
        with tqdm(desc=type(self).__name__, unit=" sweeps", disable=not self.verbose) as bar:

            def report(fit: vbpca.Fit) -> None:
                bar.set_postfix(rank=int(fit.model.rank), refresh=False)
                bar.update()

            options: dict[str, Any] = {"noise": self.noise, "max_iter": self.max_iter}
            options |= {"tol": self.tol, "callback": report if self.verbose else None}
            with warnings.catch_warnings(action="ignore", category=EmptyColumnWarning):
                if isinstance(X, np.memmap):
                    batches = lambda: (units.standardised(x[rows]) for rows in row_blocks(x))  # noqa: E731
                    fit = vbpca.fit_stream(batches, n_components, **options)
                else:
                    values, observed = units.standardised(x)
                    fit = vbpca.fit(values, n_components, observed=observed, **options)
        self._adopt(fit.model, units)
        self.n_iter_, self.n_steps_ = int(fit.n_iter), 0
        self.converged_, self.n_samples_seen_ = bool(fit.converged), len(x)
        change_of_units = np.asarray(fit.model.counts) @ np.log(units.scale)
        self.elbo_trace_ = np.asarray(fit.elbo_trace, float)[: self.n_iter_] - change_of_units
        self._warn_of_shortcomings(min(len(x), x.shape[1]) - 1)
        return self

    def partial_fit(self, X: ArrayLike, y: Any = None) -> Self:
        """One natural-gradient step on a random minibatch of `total_samples` rows in all."""
        is_first = not hasattr(self, "model_")
        x = self._validated(X, reset=is_first)
        units = Units.of(x, self.noise == "diagonal") if is_first else self._units
        values, observed = units.standardised(x)
        if is_first:
            self.n_steps_ = self.n_samples_seen_ = 0
            with warnings.catch_warnings(action="ignore", category=EmptyColumnWarning):
                model = vbpca.init(values, self._limit(x), observed=observed, noise=self.noise)
        else:
            model = self.model_
        n_total, size = max(self.total_samples, len(x)), self._next_step_size(len(x))
        model = vbpca.stochastic_step(model, values, observed, n_total=n_total, step_size=size)
        self._adopt(model, units)
        self.n_steps_ += 1
        self.n_samples_seen_ += len(x)
        return self

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """The log density of each row's observed cells."""
        x = self._validated(X)
        blocks = self._units.map(lambda *block: _log_densities(self.model_, *block), x)
        log_scale = np.log(self.scale_) * (np.asarray(self.model_.counts) > 0)
        return np.concatenate([found - ~np.isnan(x[rows]) @ log_scale for rows, found in blocks])

    def score(self, X: ArrayLike, y: Any = None) -> float:
        """The mean of `score_samples`."""
        return float(self.score_samples(X).mean())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _units(self) -> Units:
        return Units(self.center_, self.scale_)

    @property
    def _names(self) -> list[Any]:
        return list(getattr(self, "feature_names_in_", range(self.n_features_in_)))

    def _validated(self, X: ArrayLike, *, reset: bool = False) -> np.ndarray:
        if not reset:
            check_is_fitted(self, "model_")
        if isinstance(X, np.ma.MaskedArray):
            X = X.astype(float).filled(np.nan)
        # Converting a mapped file's integers would read it all into memory.
        dtype = "numeric" if isinstance(X, np.memmap) else [np.float64, np.float32]
        x = validate_data(self, X, reset=reset, dtype=dtype, ensure_all_finite=False)
        require_no_infinity(x, self._names)
        return x

    def _limit(self, x: np.ndarray) -> int:
        if self.n_components is not None:
            return self.n_components
        return int(np.clip(min(x.shape) - 1, 1, _MOST_COMPONENTS_BY_DEFAULT))

    def _next_step_size(self, n_rows: int) -> Any:
        if self.step_size is None:
            # The model then remembers about the latest tenth of the rows.
            return n_rows / (n_rows + self.n_samples_seen_ / 20)
        if isinstance(self.step_size, numbers.Real):
            return self.step_size
        return self.step_size(self.n_steps_)  # type: ignore[operator]

    def _adopt(self, model: vbpca.Model, units: Units) -> None:
        """Publish `model`, which is of (X − `center_`) / `scale_`, in the data's own units."""
        host = jax.device_get(model)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(host)):
            raise FloatingPointError("the fit broke down; enable float64 in JAX for these data")
        self.model_, (self.center_, self.scale_) = model, units
        self.mean_ = units.center + units.scale * host.mu.mean
        noise = units.scale**2 * host.tau.rate / host.tau.concentration
        self.noise_variance_ = noise if host.tau.rate.ndim else float(noise[0])
        self.n_components_ = max(int(_rank(model)), 1)

    def _warn_of_shortcomings(self, most_in_data: int) -> None:
        warn_of_empty_columns(self._names, self.model_.counts)
        if not self.converged_:
            message = f"the bound was still rising after {self.n_iter_} sweeps; raise max_iter"
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        if (allowed := self.model_.w.dim) == _rank(self.model_) < most_in_data:
            message = f"all {allowed} components allowed are in use; raise n_components for more"
            warnings.warn(message, ComponentLimitWarning, stacklevel=3)


def result_dtype(x: np.ndarray) -> np.dtype:
    return np.dtype(np.float32 if x.dtype == np.float32 else np.float64)


_rank = jax.jit(lambda model: model.rank)


@jax.jit
def _log_densities(model: vbpca.Model, values: jax.Array, observed: jax.Array) -> jax.Array:
    def one_row(row: tuple[jax.Array, jax.Array]) -> jax.Array:
        return log_prob(vbpca.predictive(model), row[0], row[1] & (model.counts > 0))

    return jax.lax.map(one_row, (values, observed), batch_size=32)
