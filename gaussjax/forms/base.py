"""What every covariance form answers, and the primitives that operations are written against."""

import math
from abc import ABC, abstractmethod
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from gaussjax._arguments import require_type
from gaussjax._indices import Coordinates, Split
from gaussjax._operands import Matrix, Vector
from gaussjax._operation import run, run_unchecked
from gaussjax._pytree import Batched
from gaussjax.linalg._basic import diagonal, dot, mask_rows, zero_if_infinite
from gaussjax.linalg._support import Support, Tolerance
from gaussjax.linalg._triangular import triangularise

LOG_TWO_PI = math.log(2 * math.pi)


class _View:
    """A property that a form's own field of the same name overrides."""

    def __init__(self, primitive: str, wrapper: type[Batched], *, checked: bool) -> None:
        self._options, self._run = (primitive, wrapper), run if checked else run_unchecked

    def __get__(self, g: "AnyGaussian | None", owner: type) -> Array:
        return self if g is None else self._run(_view, *self._options, g=g)  # type: ignore[return-value]


def _view(primitive: str, wrapper: type[Batched], g: "AnyGaussian") -> Batched:
    return wrapper._of(getattr(g, primitive)())


class AnyGaussian(Batched, ABC):
    """A batch of Gaussians in any form.

    `cov`, `variance`, `precision` and `scale_tril` have length one on shared batch axes.
    The private methods all act on one example, without batch axes.
    """

    mean: Array
    cov = _View("_covariance", Matrix, checked=False)
    variance = _View("_variance", Vector, checked=False)
    precision = _View("_precision", Matrix, checked=True)
    scale_tril = _View("_lower", Matrix, checked=True)

    @property
    def dim(self) -> int:
        """The number of coordinates."""
        return self.mean.shape[-1]

    @abstractmethod
    def _covariance(self) -> Array: ...

    @abstractmethod
    def _precision(self) -> Array: ...

    @abstractmethod
    def _logdet(self) -> Array:
        """log det Σ."""

    @abstractmethod
    def _solve(self, columns: Array) -> Array:
        """Σ⁻¹ columns."""

    @abstractmethod
    def _quadratic(self, b: Array) -> Array:
        """bᵀΣ⁻¹b for a vector; for a matrix, its sum over the columns."""

    @abstractmethod
    def _root(self) -> Array:
        """Some F with F Fᵀ = Σ, which may be singular."""

    @abstractmethod
    def _marginal(self, keep: Coordinates, dropped: Coordinates) -> Self: ...

    @abstractmethod
    def _restrict(self, observed: Array) -> Self:
        """The marginal of the observed coordinates, padded with independent unit variances."""

    @abstractmethod
    def _condition(self, by: Split, residual: Array) -> "AnyGaussian":
        """The rest, given that the chosen coordinates exceed their mean by `residual`."""

    @abstractmethod
    def _condition_masked(self, observed: Array, residual: Array) -> "AnyGaussian":
        """Likewise for a mask; `residual` is zero elsewhere, and observed means may be anything."""

    @abstractmethod
    def _support(self, rtol: Tolerance) -> Support: ...

    def _tidied(self) -> Self:
        """With exactly the structure that results promise."""
        return self

    def _unmasked(self, observed: Array) -> Self:
        return self._restrict(observed)

    def _variance(self) -> Array:
        return diagonal(self._covariance())

    def _precision_diagonal(self) -> Array:
        return diagonal(self._precision())

    def _lower(self) -> Array:
        return triangularise(self._root())

    def _times(self, columns: Array) -> Array:
        """Σ columns."""
        return dot(self._covariance(), columns)

    def _sandwich(self, matrix: Array) -> Array:
        """Some matrix whose symmetric part is `matrix` Σ `matrix`ᵀ."""
        return dot(matrix, self._times(matrix.T))

    def _untidy_covariance(self) -> Array:
        """Some matrix whose symmetric part is Σ."""
        return self._covariance()

    def _factor_and_diagonal(self) -> tuple[Array, Array | None]:
        """F and D with Σ = F Fᵀ + diag(D), for positive definite Σ, in the least room."""
        return self._root(), None

    @property
    def _noise_dim(self) -> int:
        return self.dim

    def _colour(self, noise: Array) -> Array:
        """Turn `_noise_dim` standard normals into a centred draw."""
        return dot(self._root(), noise)

    def _residual(self, x: Array, observed: Array | None) -> Array:
        return x - self.mean if observed is None else mask_rows(observed, x - self.mean)

    def _seen(self, observed: Array | None) -> Self:
        return self if observed is None else self._restrict(observed)

    def _count(self, observed: Array | None) -> Array | int:
        return self.dim if observed is None else jnp.sum(observed.astype(self.dtype))

    def _log_density(self, residual: Array, observed: Array | None = None) -> Array:
        """The log density at mean + `residual`, of a Gaussian that is already restricted."""
        return -0.5 * (
            self._distance(residual) + self._logdet() + LOG_TWO_PI * self._count(observed)
        )

    def _diffuse_log_density(self, residual: Array, observed: Array | None = None) -> Array:
        """The same, where a flat direction counts as having unit variance in the normaliser."""
        return self._log_density(residual, observed)

    def _distance(self, residual: Array) -> Array:
        """`_quadratic`, which for an infinite point would subtract infinities."""
        near, is_far = zero_if_infinite(residual)
        return self._quadratic(near) + jnp.where(is_far, jnp.inf, 0)

    def _log_prob(self, x: Array, observed: Array | None = None) -> Array:
        return self._seen(observed)._log_density(self._residual(x, observed), observed)

    def _without_data(self) -> Self:
        return self._replace(mean=jnp.zeros_like(self.mean))


def require_gaussian(name: str, g: Any) -> None:
    require_type(name, g, AnyGaussian, "a Gaussian of any form")


def require_same_dim(p: Any, q: Any) -> int:
    require_gaussian("p", p)
    require_gaussian("q", q)
    if p.dim != q.dim:
        raise ValueError(f"p has {p.dim} coordinates and q has {q.dim}, expected the same")
    return p.dim
