"""Evaluates a program on batch-last arrays, a whole row or matrix of lanes at a time."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gaussjax._fusion.ir.branches import any_example_p
from gaussjax._fusion.ir.program import Program, Step, bind, shape_of, size_of, variables
from gaussjax._fusion.ir.table import Kind, branches, kind_of
from gaussjax._fusion.ir.unrolled import EXPANSIONS

_VIEWS = {"transpose", "slice", "squeeze", "reshape", "broadcast_in_dim", "split", "unstack"}
_JOINS = {"concatenate", "stack", "pad"}
_REREADING = {"triangular_solve", "dot_general"}
_SAME_PARAMETERS = {"concatenate", "stack", "split", "unstack", "squeeze", "copy"}
_STORING = {"cholesky", "triangular_solve", "qr", "gaussjax_gram_schmidt", "cond"}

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


_keep = lax.optimization_barrier  # left alone, XLA would compute a value again for each reader


def evaluate(program: Program, arguments: Sequence[Array], lanes: int) -> list[Array]:
    """Arguments and results end in an axis of `lanes`; an argument without one is shared."""
    worth_keeping = _worth_keeping(program)

    def with_lanes(value: Any, atom: Any) -> Array:
        shape = shape_of(atom)
        if jnp.ndim(value) > len(shape):
            return value
        return lax.broadcast_in_dim(value, (*shape, lanes), range(len(shape)))

    def on_lanes(step: Step, operands: list[Any], axes: list[int | None]) -> Sequence[Array]:
        name, is_elementwise = step.primitive.name, kind_of(step) is Kind.ELEMENTWISE
        if name not in EXPANSIONS and not is_elementwise and name not in _MOVES:
            return jax.vmap(lambda *xs: bind(step, xs), axes, -1)(*operands)
        widened = list(map(with_lanes, operands, step.invars))
        if name in EXPANSIONS:
            return EXPANSIONS[name](step, _keep, *widened)
        if is_elementwise:
            shape = (*shape_of(step.outvars[0]), lanes)
            return bind(step, [jnp.broadcast_to(x, shape) for x in widened])
        step = step.replace(params={**step.params, **_MOVES[name](step.params, lanes)})
        return bind(step, [widened[0], operands[1]] if name == "pad" else widened)

    def rule(step: Step, operands: list[Any]) -> Sequence[Any]:
        pairs = zip(operands, step.invars, strict=True)
        axes = [-1 if jnp.ndim(value) > len(shape_of(atom)) else None for value, atom in pairs]
        if not any(axes):
            return bind(step, operands)
        if kind_of(step) is Kind.BRANCH and axes[0] is None:
            runs = [functools.partial(evaluate, b, operands[1:], lanes) for b in branches(step)]
            return lax.switch(operands[0], runs)
        if step.primitive is any_example_p:
            return [jnp.any(operands[0])]
        results = zip(on_lanes(step, operands, axes), step.outvars, strict=True)
        return [_keep(value) if atom in worth_keeping else value for value, atom in results]

    return list(map(with_lanes, program.run(arguments, rule), program.outputs))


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
