"""Evaluates a program on batch-last arrays, a whole row or matrix of lanes at a time."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from gaussjax._fusion.program import Program, Step, bind, shape_of, variables
from gaussjax._fusion.rarely import any_example_p
from gaussjax._fusion.scalars import ELEMENTWISE
from gaussjax._fusion.unrolled import EXPANSIONS

_VIEWS = {"transpose", "slice", "squeeze", "reshape", "broadcast_in_dim"}
_REREADING = {"triangular_solve", "dot_general"}


def keep(x: Array) -> Array:
    """Store `x` in row-major order; left alone, XLA recomputes it and undoes our transposes."""
    if x.size == 0:
        return x
    return lax.optimization_barrier(with_layout_constraint(x, Layout(tuple(range(x.ndim)))))


def evaluate(program: Program, arguments: Sequence[Array], lanes: int) -> list[Array]:
    """Arguments and results end in an axis of `lanes`; an argument without one is shared."""
    worth_keeping = _worth_keeping(program)

    def with_lanes(value: Any, atom: Any) -> Array:
        shape = shape_of(atom)
        if jnp.ndim(value) > len(shape):
            return value
        return lax.broadcast_in_dim(value, (*shape, lanes), range(len(shape)))

    def rule(step: Step, operands: list[Any]) -> Sequence[Any]:
        pairs = list(zip(operands, step.invars, strict=True))
        axes = [-1 if jnp.ndim(value) > len(shape_of(atom)) else None for value, atom in pairs]
        if not any(axes):
            return bind(step, operands)
        if step.primitive is any_example_p:
            return [jnp.any(operands[0])]
        if expansion := EXPANSIONS.get(step.primitive.name):
            results = expansion(step, keep, *(with_lanes(*pair) for pair in pairs))
        elif step.primitive.name in ELEMENTWISE:
            (result,) = step.outvars
            shape = (*shape_of(result), lanes)
            results = bind(step, [jnp.broadcast_to(with_lanes(*pair), shape) for pair in pairs])
        else:
            results = jax.vmap(lambda *xs: bind(step, xs), axes, -1)(*operands)
        return [
            keep(value) if atom in worth_keeping else value
            for value, atom in zip(results, step.outvars, strict=True)
        ]

    results = program.run(arguments, rule)
    return [with_lanes(*pair) for pair in zip(results, program.outputs, strict=True)]


def _worth_keeping(program: Program) -> set[Any]:
    """The values whose entries are read many times and are not just a view of stored ones."""
    source: dict[Any, Any] = {}
    costly, kept = set(), set()
    readers: Counter[Any] = Counter()
    for step in program.steps:
        name = step.primitive.name
        operands = [source.get(v, v) for v in variables(step.invars)]
        if name in _VIEWS and operands:
            source[step.outvars[0]] = operands[0]
            if name == "broadcast_in_dim" and step.outvars[0].aval.size > step.invars[0].aval.size:
                kept.update(operands)
            continue
        readers.update(operands)
        if name in _REREADING:
            kept.update(operands)
        if name in EXPANSIONS or costly.intersection(operands) - kept:
            costly.update(step.outvars)
    return kept | {v for v in costly if readers[v] > 1}
