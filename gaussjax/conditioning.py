"""Conditionals and marginals of a partitioned Gaussian."""

from typing import Any, Literal, TypeVar, overload

import jax
import jax.numpy as jnp
from jax import Array

from gaussjax._arguments import ArrayLike, as_mask
from gaussjax._indices import IndexLike, Split, split, take
from gaussjax._operands import mask_operand, operand, tolerance_operand
from gaussjax._operation import checked, nan_unless, run
from gaussjax.density import ALLOW_SINGULAR, singular_log_prob
from gaussjax.forms.base import AnyGaussian, require_gaussian
from gaussjax.forms.precision import PrecisionGaussian
from gaussjax.linalg._basic import all_finite
from gaussjax.linalg._support import Tolerance
from gaussjax.linear_gaussian import LinearGaussian

G = TypeVar("G", bound=AnyGaussian)


@overload
def condition(
    g: G,
    indices: IndexLike,
    values: ArrayLike,
    *,
    return_log_prob: Literal[False] = ...,
    allow_singular: bool = ...,
    rtol: ArrayLike | None = ...,
) -> G: ...
@overload
def condition(
    g: G,
    indices: IndexLike,
    values: ArrayLike,
    *,
    return_log_prob: Literal[True],
    allow_singular: bool = ...,
    rtol: ArrayLike | None = ...,
) -> tuple[G, Array]: ...
def condition(
    g: AnyGaussian,
    indices: IndexLike,
    values: ArrayLike,
    *,
    return_log_prob: bool = False,
    allow_singular: bool = False,
    rtol: ArrayLike | None = None,
) -> Any:
    """The other coordinates, in ascending order, given x[`indices`] = `values`.

    With a the others and b the given, the mean is μa + Σab Σbb⁻¹ (xb − μb) and the covariance
    Σaa − Σab Σbb⁻¹ Σba. `return_log_prob` adds the log density of `values`. Σbb must be positive
    definite unless `allow_singular`, for which see `log_prob`.
    """
    require_gaussian("g", g)
    by = split("indices", indices, g.dim)
    given = operand("values", values, g, len(by.chosen), why="for one value per index")
    if allow_singular and not isinstance(g, PrecisionGaussian):
        tolerance = tolerance_operand(rtol, g)
        return run(_condition_singular, return_log_prob, rtol=tolerance, g=g, by=by, values=given)
    return run(_condition, return_log_prob, g=g, by=by, values=given)


@checked(remedy=ALLOW_SINGULAR)
def _condition(with_log_prob: bool, g: AnyGaussian, by: Split, values: Array) -> Any:
    posterior = g._condition(by, values - take(g.mean, by.chosen))
    return (
        (posterior, g._marginal(by.chosen, by.rest)._log_prob(values))
        if with_log_prob
        else posterior
    )


def _condition_singular(
    with_log_prob: bool, rtol: Tolerance, g: AnyGaussian, by: Split, values: Array
) -> Any:
    """Condition on a largest independent subset of the given coordinates; it fixes the others."""
    given, chosen = g._marginal(by.chosen, by.rest), jnp.asarray(by.chosen, int)
    support = given._support(rtol)
    observed = jnp.zeros(g.dim, bool).at[chosen].set(support.is_free)
    posterior = _condition_masked(False, g, g.mean.at[chosen].set(values), observed)
    posterior = nan_unless(all_finite(support.spread), posterior._marginal(by.rest, by.chosen))
    return (posterior, singular_log_prob(rtol, given, values)) if with_log_prob else posterior


@overload
def condition_masked(
    g: AnyGaussian, x: ArrayLike, observed: ArrayLike, *, return_log_prob: Literal[False] = ...
) -> AnyGaussian: ...
@overload
def condition_masked(
    g: AnyGaussian, x: ArrayLike, observed: ArrayLike, *, return_log_prob: Literal[True]
) -> tuple[AnyGaussian, Array]: ...
def condition_masked(
    g: AnyGaussian, x: ArrayLike, observed: ArrayLike, *, return_log_prob: bool = False
) -> Any:
    """All coordinates given the `observed` ones, which keep their values with zero variance.

    Each batch element has its own pattern, and the other entries of `x` may hold anything.
    The form is kept, except that a precision form gives a `Gaussian`.
    """
    require_gaussian("g", g)
    point, mask = operand("x", x, g, g.dim), mask_operand(as_mask(observed), g.dim)
    return run(_condition_masked, return_log_prob, g=g, x=point, observed=mask)


def _condition_masked(with_log_prob: bool, g: AnyGaussian, x: Array, observed: Array) -> Any:
    posterior = g._condition_masked(observed, g._residual(x, observed))
    posterior = posterior._replace(mean=jnp.where(observed, x, posterior.mean))
    return (posterior, g._log_prob(x, observed)) if with_log_prob else posterior


def conditional(
    g: AnyGaussian,
    indices: IndexLike,
    *,
    allow_singular: bool = False,
    rtol: ArrayLike | None = None,
) -> LinearGaussian:
    """The model from x[`indices`] to the other coordinates: factorise once, apply to many.

    With `allow_singular` and `rtol` it reads a largest independent subset, as `condition` does.
    """
    require_gaussian("g", g)
    is_singular = allow_singular and not isinstance(g, PrecisionGaussian)
    by, tolerance = split("indices", indices, g.dim), tolerance_operand(rtol, g)
    return run(_conditional, is_singular, rtol=tolerance, g=g, by=by)


@checked(remedy=ALLOW_SINGULAR)
def _conditional(is_singular: bool, rtol: Tolerance, g: AnyGaussian, by: Split) -> LinearGaussian:
    def given(g: AnyGaussian, values: Array) -> AnyGaussian:
        if is_singular:
            return _condition_singular(False, rtol, g, by, values)
        return _condition(False, g, by, values)

    centred, origin = g._without_data(), jnp.zeros(len(by.chosen), g.dtype)
    # The conditional mean is linear in the given values; sweep along its shorter side.
    jacobian = jax.jacfwd if len(by.chosen) <= len(by.rest) else jax.jacrev
    matrix = jacobian(lambda values: given(centred, values).mean)(origin)
    return LinearGaussian._of(matrix, given(g, origin))


def marginal(g: G, keep: IndexLike) -> G:
    """The coordinates `keep`, in the order given."""
    require_gaussian("g", g)
    return run(_marginal, g=g, by=split("keep", keep, g.dim))


def _marginal(g: AnyGaussian, by: Split) -> AnyGaussian:
    return g._marginal(by.chosen, by.rest)._tidied()
