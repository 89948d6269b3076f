"""The transpose of a linear kernel, as one kernel for each batch shape that its tangents have.

What examples share is thus pulled back once, from the sum of their cotangents.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from gaussjax._fusion.ir.kernel import Axes, Kernel, Positions, place, repeats, zeros
from gaussjax._fusion.ir.program import (
    DERIVATIVE_RULES,
    Program,
    Shape,
    broadcast,
    flatten,
    pick,
    trace,
)
from gaussjax._fusion.ir.stages import by_sharing

Launch: TypeAlias = Callable[[Sequence[Array], Kernel], list[Array]]


def pull_back(
    launch: Launch,
    kernel: Kernel,
    shapes: Sequence[Shape],
    fixed: dict[int, Array],
    cotangents: dict[int, Array],
) -> dict[int, Array]:
    """Cotangents of the arguments that are not `fixed`, by position; missing ones are zero.

    A cotangent may have length one on a batch axis along which it repeats.
    """
    avals, outputs = kernel.traced.in_avals, tuple(cotangents)
    linear = tuple(i for i in range(len(avals)) if i not in fixed)

    def chosen(*arguments: Array) -> list[Array]:
        return pick(kernel(*arguments), outputs)

    if set(pick(shapes, linear)) == {broadcast(shapes)}:
        transposed = _transposed(chosen, avals, linear, pick(kernel.traced.out_avals, outputs))
        results = launch([*fixed.values(), *cotangents.values()], transposed)
        return dict(zip(linear, results, strict=True))

    program = _linearised(chosen, avals, linear)
    own, terms = program.batch_shapes(shapes), kernel.term_shapes(shapes)
    tangents = _dependents(program, pick(program.inputs, linear))
    pending: dict[Any, Array] = {}

    def collect(variable: Any, cotangent: Array) -> None:
        pending[variable] = pending[variable] + cotangent if variable in pending else cotangent

    for variable, (i, cotangent) in zip(program.outputs, cotangents.items(), strict=True):
        if variable in tangents:  # seen from outside a derivative rule, it may look less shared
            count = repeats(terms[i], own[variable], range(len(terms[i])))
            collect(variable, cotangent if count == 1 else cotangent / _as(count, cotangent))

    held = pick(program.inputs, fixed)
    for shape in reversed(by_sharing(own[v] for v in tangents)):
        made = {v for v in tangents if own[v] == shape and v in program.producers}
        if not (ends := [v for v in pending if v in made]):
            continue
        others = [v for v in tangents if v not in made]
        used = program.slice(others, ends).used
        starts = [v for v in others if v in used]
        part = program.slice([*held, *starts], ends)
        sums = [tuple(a for a in range(-len(shape), 0) if own[v][a] != shape[a]) for v in starts]
        transposed = _transposed(
            lambda *arguments, part=part: part.run(arguments),
            [v.aval for v in part.inputs],
            tuple(range(len(held), len(part.inputs))),
            [v.aval for v in ends],
            sums,
        )
        operands = [*fixed.values(), *map(pending.pop, ends)]
        counted = transposed.term_shapes(transposed.batch_shapes(operands))
        for variable, total, term, axes in zip(
            starts, launch(operands, transposed), counted, sums, strict=True
        ):
            collect(variable, times(repeats(term, shape, axes), total))
    return {i: pending[program.inputs[i]] for i in linear if program.inputs[i] in pending}


def times(count: Any, x: Array) -> Array:
    return x if count == 1 else _as(count, x) * x


def _as(count: Any, like: Array) -> Array:
    """A length, which may be symbolic, in the dtype of `like`."""
    return jnp.asarray(count, like.dtype)


def _transposed(
    function: Callable[..., Sequence[Array]],
    avals: Sequence[Any],
    linear: Positions,
    results: Sequence[Any],
    sums: Sequence[Axes] = (),
) -> Kernel:
    """Maps (*other arguments, *cotangents of the results) to cotangents of `linear`."""
    fixed = tuple(i for i in range(len(avals)) if i not in linear)

    def transposed(*operands: Array) -> Sequence[Array]:
        arguments = place(zeros(avals), fixed, operands[: len(fixed)])
        _, backward = jax.vjp(
            lambda *varied: function(*place(arguments, linear, varied)), *pick(arguments, linear)
        )
        return backward(list(operands[len(fixed) :]))

    return Kernel.of(transposed, [*pick(avals, fixed), *results], sums)


def _linearised(function: Callable[..., Any], avals: Sequence[Any], linear: Positions) -> Program:
    """The same function, in steps that never mix tangents and other values among their results."""

    def unzipped(*arguments: Array) -> Any:
        _, forward = jax.linearize(
            lambda *varied: function(*place(arguments, linear, varied)), *zeros(pick(avals, linear))
        )
        return forward(*pick(arguments, linear))

    return flatten(trace(unzipped, avals), DERIVATIVE_RULES)


def _dependents(program: Program, inputs: Sequence[Any]) -> dict[Any, None]:
    """These inputs and all that depends on them, as an ordered set."""
    found = dict.fromkeys(inputs)
    for step in program.steps:
        if any(operand in found for operand in step.invars):
            found.update(dict.fromkeys(step.outvars))
    return found
