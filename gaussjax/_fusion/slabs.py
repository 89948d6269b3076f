"""Evaluates a program on batch-last arrays, a whole row or matrix of lanes at a time."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from gaussjax._fusion.branches import any_example_p
from gaussjax._fusion.program import Program, Step, bind, shape_of, size_of, variables
from gaussjax._fusion.scalars import ELEMENTWISE
from gaussjax._fusion.unrolled import EXPANSIONS, Style

_VIEWS = {"transpose", "slice", "squeeze", "reshape", "broadcast_in_dim", "split", "unstack"}
_JOINS = {"concatenate", "stack", "pad"}
_REREADING = {"triangular_solve", "dot_general"}
_SAME_PARAMETERS = {"concatenate", "stack", "split", "unstack", "squeeze", "copy"}
_STORING = {"cholesky", "triangular_solve", "qr"}

# How the parameters of a data movement grow to carry a last axis of n lanes. `vmap` would move
# that axis to the front, and XLA would then lay some arrays out that way.
_MOVES: dict[str, Callable[[Any, int], dict[str, Any]]] = {
    **dict.fromkeys(_SAME_PARAMETERS, lambda p, n: {}),
    "transpose": lambda p, n: {"permutation": (*p["permutation"], len(p["permutation"]))},
    "reshape": lambda p, n: {"new_sizes": (*p["new_sizes"], n), "sharding": None},
    "pad": lambda p, n: {"padding_config": (*p["padding_config"], (0, 0, 0))},
    "slice": lambda p, n: {
        "start_indices": (*p["start_indices"], 0),
        "limit_indices": (*p["limit_indices"], n),
        "strides": p["strides"] and (*p["strides"], 1),
    },
    "broadcast_in_dim": lambda p, n: {
        "shape": (*p["shape"], n),
        "broadcast_dimensions": (*p["broadcast_dimensions"], len(p["shape"])),
        "sharding": None,
    },
}


def keep(x: Array) -> Array:
    """Store `x` in row-major order; left alone, XLA recomputes it and undoes our transposes."""
    return lax.optimization_barrier(with_layout_constraint(x, Layout(tuple(range(x.ndim)))))


def to_batch_last(x: Array) -> Array:
    """As a transpose of two axes, for which XLA has a vectorised kernel."""
    return keep(x.reshape(len(x), -1).T).reshape(*x.shape[1:], len(x))


def to_batch_first(x: Array) -> Array:
    lanes = x.shape[-1]
    return keep(x.reshape(-1, lanes)).T.reshape(lanes, *x.shape[:-1])


def evaluate(
    program: Program, arguments: Sequence[Array], lanes: int, most_unrolled: float = math.inf
) -> list[Array]:
    """Arguments and results end in an axis of `lanes`; an argument without one is shared."""
    worth_keeping = _worth_keeping(program)

    def with_lanes(value: Any, atom: Any) -> Array:
        shape = shape_of(atom)
        if jnp.ndim(value) > len(shape):
            return value
        return lax.broadcast_in_dim(value, (*shape, lanes), range(len(shape)))

    def on_lanes(step: Step, operands: list[Any], axes: list[int | None]) -> Sequence[Array]:
        name = step.primitive.name
        if _is_large_product(step):
            return [_batch_first_product(step, operands, axes)]
        if name not in EXPANSIONS and name not in ELEMENTWISE and name not in _MOVES:
            return jax.vmap(lambda *xs: bind(step, xs), axes, -1)(*operands)
        widened = list(map(with_lanes, operands, step.invars))
        if name in EXPANSIONS:
            return EXPANSIONS[name](step, Style(keep, most_unrolled), *widened)
        if name in ELEMENTWISE:
            shape = (*shape_of(step.outvars[0]), lanes)
            return bind(step, [jnp.broadcast_to(x, shape) for x in widened])
        step = step.replace(params={**step.params, **_MOVES[name](step.params, lanes)})
        return bind(step, [widened[0], operands[1]] if name == "pad" else widened)

    def rule(step: Step, operands: list[Any]) -> Sequence[Any]:
        pairs = zip(operands, step.invars, strict=True)
        axes = [-1 if jnp.ndim(value) > len(shape_of(atom)) else None for value, atom in pairs]
        if not any(axes):
            return bind(step, operands)
        if step.primitive is any_example_p:
            return [jnp.any(operands[0])]
        results = zip(on_lanes(step, operands, axes), step.outvars, strict=True)
        return [keep(value) if atom in worth_keeping else value for value, atom in results]

    return list(map(with_lanes, program.run(arguments, rule), program.outputs))


def _is_large_product(step: Step) -> bool:
    """Unrolled products run at the speed of the cache, so large ones repay their transposes."""
    sizes = [size_of(atom) for atom in (*step.invars, *step.outvars)]
    return step.primitive.name == "dot_general" and math.sqrt(math.prod(sizes)) > 8 * sum(sizes)


def _batch_first_product(step: Step, factors: list[Array], axes: list[int | None]) -> Array:
    first = [keep(to_batch_first(x)) if axis else x for x, axis in zip(factors, axes, strict=True)]
    (product,) = jax.vmap(lambda *xs: bind(step, xs), [axis and 0 for axis in axes])(*first)
    return to_batch_last(keep(product))


def _worth_keeping(program: Program) -> set[Any]:
    """The values that are slow to recompute or to index, judged by how often they are read."""
    source: dict[Any, Any] = {}
    entries_read: Counter[Any] = Counter()
    for step in program.steps:
        name = step.primitive.name
        for v in variables(step.invars):
            if name in _VIEWS:
                source.update(dict.fromkeys(step.outvars, source.get(v, v)))
            else:
                read = 4 * size_of(v) if name in _REREADING else size_of(step.outvars[0])
                entries_read[source.get(v, v)] += max(read, size_of(v))

    costly: set[Any] = set()
    kept: set[Any] = set()
    for step in program.steps:
        name, result = step.primitive.name, step.outvars[0]
        if name in _VIEWS or name in _STORING:
            continue
        operands = (source.get(v, v) for v in variables(step.invars))
        is_costly = name in EXPANSIONS or not costly.isdisjoint(operands)
        if name in _JOINS or entries_read[result] > (1.5 if is_costly else 3) * size_of(result):
            kept.add(result)
        elif is_costly:
            costly.add(result)
    return kept
