"""Cuts a program where sharing ends, so that shared work is done once, and runs each stage."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from gaussjax._fusion import dispatch, library
from gaussjax._fusion.branches import if_shared_p
from gaussjax._fusion.choice import Target
from gaussjax._fusion.program import Program, Shape, Step, shape_of, variables


def run(
    program: Program,
    arguments: Sequence[Array],
    input_shapes: Sequence[Shape],
    target: Target,
    relaunch: library.Relaunch,
) -> list[Array]:
    """Evaluate `program`, one stage for each batch shape that its steps have."""
    program = _with_routes_chosen(program, input_shapes)
    shapes = program.batch_shapes(input_shapes)
    values = dict(zip(program.inputs, arguments, strict=True))
    handed_on = set(variables(program.outputs))
    for step in program.steps:
        stage_shape = shapes.get(step.outvars[0])
        handed_on.update(v for v in variables(step.invars) if shapes.get(v) != stage_shape)

    # A shape with fewer unshared axes cannot depend on one with more.
    for shape in sorted(set(shapes.values()), key=lambda s: (len(s) - s.count(1), s)):
        outputs = [v for v in shapes if shapes[v] == shape and v in handed_on and v not in values]
        if outputs:
            stage = program.slice(list(values), outputs)
            inputs = [v for v in values if v in stage.used]
            results = dispatch.run(
                stage.slice(inputs, outputs),
                [values[v] for v in inputs],
                [shapes[v] for v in inputs],
                target,
                relaunch,
            )
            values.update(zip(outputs, results, strict=True))

    results = program.slice(list(values), program.outputs).run(list(values.values()))
    shared = (1,) * len(input_shapes[0])
    return [
        result
        if variables([atom]) and atom in values
        else jnp.reshape(result, shared + shape_of(atom))
        for result, atom in zip(results, program.outputs, strict=True)
    ]


def _with_routes_chosen(program: Program, input_shapes: Sequence[Shape]) -> Program:
    shapes = program.batch_shapes(input_shapes)

    def chosen(step: Step) -> Step:
        if step.primitive is not if_shared_p:
            return step
        matrix, then, otherwise = step.invars
        route = otherwise if shapes.get(matrix) == shapes.get(otherwise) else then
        return step.replace(primitive=lax.copy_p, invars=[route])

    routed = dataclasses.replace(program, steps=list(map(chosen, program.steps)))
    return routed.slice(routed.inputs, routed.outputs)
