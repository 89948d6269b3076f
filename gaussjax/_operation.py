"""Runs a formula for one example as a public operation: batched, compiled and checked."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gaussjax._arguments import broadcast_batches, float_dtype, is_traced
from gaussjax._errors import bad_matrix_error, first_bad_example
from gaussjax._fusion import fuse
from gaussjax._indices import Split
from gaussjax._operands import Operand
from gaussjax._pytree import Batched

F = TypeVar("F", bound=Callable[..., Any])


class _Checks(NamedTuple):
    masked: tuple[str, ...] = ()
    cause: str | None = None
    remedy: str | None = None


_CHECKS: dict[Callable[..., Any], _Checks] = {}


def checked(**checks: Any) -> Callable[[F], F]:
    """Says how `run` judges the arguments of a formula.

    The operands named in `masked` count only where `observed`. If a call fails though each matrix
    is valid, `cause` says why, and `remedy` is what this call offers.
    """

    def register(formula: F) -> F:
        _CHECKS[formula] = _Checks(**checks)
        return formula

    return register


def nan_unless(is_valid: Array | bool, tree: Any) -> Any:
    """Multiply by one or NaN, which unlike `where` also shows in the gradient."""
    if is_valid is True:
        return tree
    return jax.tree.map(lambda x: x * jnp.where(is_valid, 1, x.dtype.type(np.nan)), tree)


def run(formula: Callable[..., Any], /, *options: Any, **operands: Any) -> Any:
    """Batch `formula(*options, **operands)`; a plain call raises where a traced one gives NaN."""
    if is_traced(operands):
        return _run(formula, options, True, operands)
    result, is_suspect = _run_and_screen(formula, options, operands)
    if not is_traced(is_suspect) and np.asarray(is_suspect):
        _raise_if_a_matrix_is_bad(formula, options, operands)
    return result


def run_unchecked(formula: Callable[..., Any], /, *options: Any, **operands: Any) -> Any:
    """Like `run`, but it judges no argument and never raises over values."""
    return _run(formula, options, False, operands)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(
    formula: Callable[..., Any],
    options: tuple[Any, ...],
    is_checked: bool,
    operands: dict[str, Any],
) -> Any:
    return _batch(formula, options, operands, is_checked=is_checked)[0]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_and_screen(
    formula: Callable[..., Any], options: tuple[Any, ...], operands: dict[str, Any]
) -> tuple[Any, Array]:
    result, flags = _batch(formula, options, operands, is_screened=True)
    return result, flags.any()


def _batch(
    formula: Callable[..., Any],
    options: tuple[Any, ...],
    operands: dict[str, Any],
    *,
    is_checked: bool = True,
    is_screened: bool = False,
) -> tuple[Any, Any]:
    """The result, and if `is_screened` a flag for each example in which it has a NaN."""
    batched = {name: x for name, x in operands.items() if isinstance(x, Batched)}
    batch_shape = broadcast_batches({name: x.batch_shape for name, x in batched.items()})
    dtype = float_dtype(*batched.values())
    operands |= jax.tree.map(lambda x: x if x.dtype == bool else x.astype(dtype), batched)
    event_ndims = [
        ndim
        for name, x in sorted(operands.items())
        for ndim in (x._event_ndims() if name in batched else map(jnp.ndim, jax.tree.leaves(x)))
    ]

    def one_example(example: dict[str, Any]) -> tuple[Any, Array | None]:
        plain = {name: x.array if isinstance(x, Operand) else x for name, x in example.items()}
        result = formula(*options, **plain)
        verdicts = [x.is_valid for x in example.values() if isinstance(x, Split)]
        verdicts += [x._has_valid_spread() for x in _parts(result) if isinstance(x, Batched)]
        if is_checked:
            judged = lax.stop_gradient(_judged(formula, example))
            verdicts += [x._is_well_formed() for x in judged.values()]
        if verdicts := [verdict for verdict in verdicts if verdict is not True]:
            result = nan_unless(functools.reduce(jnp.logical_and, verdicts), result)
        return result, _has_nan(result, verdicts) if is_screened else None

    result, flags = fuse(one_example, (operands,), event_ndims)
    return jax.tree.map(lambda x: _spanning(batch_shape, x), result, is_leaf=_is_batched), flags


def _is_batched(x: Any) -> bool:
    return isinstance(x, Batched)


def _parts(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, is_leaf=_is_batched)


def _spanning(batch_shape: tuple[int, ...], part: Any) -> Any:
    """Expand a result to the whole batch: of a type only the mean, of an operand nothing."""
    if isinstance(part, Operand):
        return part.array
    if not isinstance(part, Batched):
        return jnp.broadcast_to(part, batch_shape + part.shape[len(batch_shape) :])
    if part.batch_shape == batch_shape:
        return part
    leaves, structure = jax.tree.flatten(part)
    mean = part._event_ndims().index(1)
    leaves[mean] = _spanning(batch_shape, leaves[mean])
    return jax.tree.unflatten(structure, leaves)


def _judged(formula: Callable[..., Any], example: dict[str, Any]) -> dict[str, Batched]:
    observed, masked = example.get("observed"), _CHECKS.get(formula, _Checks()).masked
    return {
        name: x._unmasked(observed.array) if observed is not None and name in masked else x
        for name, x in example.items()
        if isinstance(x, Batched)
    }


def _has_nan(result: Any, verdicts: list[Any]) -> Array:
    """A failure spoils a whole leaf, so one entry tells. An empty result has only verdicts."""
    firsts = [jnp.isnan(x.reshape(-1)[0]) for x in jax.tree.leaves(result) if x.size]
    return functools.reduce(
        jnp.logical_or, [*firsts, *map(jnp.logical_not, verdicts)], jnp.array(False)
    )


def _raise_if_a_matrix_is_bad(
    formula: Callable[..., Any], options: tuple[Any, ...], operands: dict[str, Any]
) -> None:
    """NaN that remains once means and data are zero comes from a matrix."""
    batched = {name: x._without_data() for name, x in operands.items() if isinstance(x, Batched)}
    is_bad = np.asarray(_bad_examples(formula, options, operands | batched))
    if is_bad.any():
        index, example = first_bad_example(is_bad, batched)
        _, cause, remedy = _CHECKS.get(formula, _Checks())
        raise bad_matrix_error(index, _judged(formula, example), cause, remedy)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _bad_examples(
    formula: Callable[..., Any], options: tuple[Any, ...], operands: dict[str, Any]
) -> Array:
    return _batch(formula, options, operands, is_screened=True)[1]
