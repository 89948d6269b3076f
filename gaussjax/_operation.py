"""Runs a formula for one example as a public operation: batched, compiled and checked."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gaussjax._arguments import broadcast_batches, float_dtype, is_traced
from gaussjax._errors import bad_matrix_error
from gaussjax._fusion import fuse
from gaussjax._indices import Split
from gaussjax._operands import Operand
from gaussjax._pytree import Batched


def nan_unless(is_valid: Array | bool, tree: Any) -> Any:
    """Multiply by one or NaN, which unlike `where` also shows in the gradient."""
    if is_valid is True:
        return tree
    return jax.tree.map(lambda x: x * jnp.where(is_valid, 1, x.dtype.type(np.nan)), tree)


def run(formula: Callable[..., Any], /, *options: Any, **operands: Any) -> Any:
    """Batch `formula(*options, **operands)`; a plain call raises where a traced one gives NaN."""
    if is_traced(operands):
        return run_unchecked(formula, *options, **operands)
    result, is_suspect = _run_and_screen(formula, options, operands)
    if not is_traced(is_suspect) and np.asarray(is_suspect):
        _raise_if_a_matrix_is_bad(formula, options, operands)
    return result


def run_unchecked(formula: Callable[..., Any], /, *options: Any, **operands: Any) -> Any:
    """Like `run`, but it never raises over values."""
    return _run(formula, options, operands)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(formula: Callable[..., Any], options: tuple[Any, ...], operands: dict[str, Any]) -> Any:
    return _batch(formula, options, operands, lambda result, example: None)[0]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_and_screen(
    formula: Callable[..., Any], options: tuple[Any, ...], operands: dict[str, Any]
) -> tuple[Any, Array]:
    result, flags = _batch(formula, options, operands, _warning_signs)
    return result, flags.any()


def _batch(
    formula: Callable[..., Any],
    options: tuple[Any, ...],
    operands: dict[str, Any],
    inspect: Callable[[Any, dict[str, Any]], Array | None],
) -> tuple[Any, Any]:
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
        if verdicts := [verdict for verdict in verdicts if verdict is not True]:
            result = nan_unless(functools.reduce(jnp.logical_and, verdicts), result)
        return result, inspect(result, example)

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


def _warning_signs(result: Any, example: dict[str, Any]) -> Array:
    """A flag for a NaN in the result or a malformed argument. A failure spoils a whole leaf."""
    verdicts = [x._is_well_formed() for x in example.values() if isinstance(x, Batched)]
    firsts = [jnp.isnan(x.reshape(-1)[0]) for x in jax.tree.leaves(result) if x.size]
    return functools.reduce(jnp.logical_or, [*firsts, *map(jnp.logical_not, verdicts)])


def _raise_if_a_matrix_is_bad(
    formula: Callable[..., Any], options: tuple[Any, ...], operands: dict[str, Any]
) -> None:
    """NaN that remains once means and data are zero comes from a matrix."""
    batched = {name: x._without_data() for name, x in operands.items() if isinstance(x, Batched)}
    is_bad = np.asarray(_bad_examples(formula, options, operands | batched))
    if is_bad.any():
        raise bad_matrix_error(is_bad, batched)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _bad_examples(
    formula: Callable[..., Any], options: tuple[Any, ...], operands: dict[str, Any]
) -> Array:
    return _batch(formula, options, operands, _warning_signs)[1]
