"""Cuts a program where sharing ends, so that shared work is done once, and runs each stage."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gaussjax._fusion import library, portable, scalars, tiled
from gaussjax._fusion.branches import if_shared_p
from gaussjax._fusion.choice import Target
from gaussjax._fusion.program import Program, Shape, Step, shape_of, size_of, variables

_SMALLEST_SHARED_FOR_BLAS = 24
_SMALLEST_FOR_BATCHED_PRODUCTS = 14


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
            results = _run_stage(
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


def is_cheap_to_expand(sizes: Sequence[int], shapes: Sequence[Shape], among: Iterable[int]) -> bool:
    """Whether no argument `among` these is larger, per example, than an unshared one."""
    full = np.broadcast_shapes(*shapes)
    largest = max((n for n, shape in zip(sizes, shapes, strict=True) if shape == full), default=0)
    return all(sizes[i] <= largest for i in among)


def _run_stage(
    program: Program,
    arguments: list[Array],
    shapes: list[Shape],
    target: Target,
    relaunch: library.Relaunch,
) -> list[Array]:
    full = np.broadcast_shapes(*shapes)
    batch = math.prod(full)
    backend = _backend(program, shapes, target)
    is_flat = all(math.prod(shape) in (1, batch) for shape in shapes)
    if backend == "library" and not (is_flat and library.suits_chunks(program, batch, target)):
        return library.run(program, arguments, shapes, target, relaunch)

    def flat(argument: Array, shape: Shape, event: Shape) -> Array:
        if math.prod(shape) == 1 < batch:
            return argument.reshape(event)
        return jnp.broadcast_to(argument, full + event).reshape(batch, *event)

    rows = list(map(flat, arguments, shapes, map(shape_of, program.inputs)))
    if backend == "pallas":
        from gaussjax._fusion import pallas  # noqa: PLC0415 - slow to import, and seldom needed

        results = pallas.run(program, rows, batch, target.platform)
    elif backend == "library":
        results = library.run_in_chunks(program, rows, batch, target, relaunch)
    else:
        results = {"tiled": tiled.run, "portable": portable.run}[backend](program, rows, batch)
    return [x.reshape(full + x.shape[1:]) for x in results]


def _backend(program: Program, shapes: list[Shape], target: Target) -> str:
    batch = math.prod(np.broadcast_shapes(*shapes))
    atoms: list[Any] = [*program.inputs, *(v for step in program.steps for v in step.outvars)]
    sizes = [size_of(atom) for atom in atoms]
    partly_shared = [i for i, shape in enumerate(shapes) if 1 < math.prod(shape) < batch]
    # Without linear algebra, transposing pays only where little has to be transposed back.
    shrinks = 2 * sum(map(size_of, program.outputs)) <= sum(sizes[: len(shapes)])
    if (
        not (program.matrix_steps or shrinks)
        or _factorises_a_stack(program)
        or _suits_one_large_product(program, shapes)
        or _suits_batched_products(program, target)
        or 0 in (batch, *sizes)
        or not is_cheap_to_expand(sizes[: len(shapes)], shapes, partly_shared)
    ):
        return "library"
    backend = target.choose(program.largest_matrix, program.largest_argument, program.dtype, batch)
    is_scalar = scalars.supports(program) and all(
        atom.aval.dtype in (bool, program.dtype) for atom in (*program.inputs, *program.outputs)
    )
    return "portable" if backend == "pallas" and not is_scalar else backend


def _factorises_a_stack(program: Program) -> bool:
    """As a whole batch taken for one example does; unrolled arithmetic takes single matrices."""
    return any(len(shape_of(step.invars[0])) > 2 for step in program.factorisations)


def _suits_batched_products(program: Program, target: Target) -> bool:
    """With nothing to factorise, XLA's threaded products soon beat a transpose and one core."""
    is_default_cpu = target == Target("cpu", None)
    is_large = program.largest_argument >= _SMALLEST_FOR_BATCHED_PRODUCTS
    return is_default_cpu and is_large and not program.factorisations


def _suits_one_large_product(program: Program, shapes: list[Shape]) -> bool:
    """Shared matrices applied to a batch of vectors are what BLAS does best."""
    own = program.batch_shapes(shapes)
    batch = math.prod(np.broadcast_shapes(*shapes))
    operands = variables(v for step in program.matrix_steps for v in step.invars)
    matrices = [v for v in operands if size_of(v) > max(shape_of(v), default=1)]
    are_shared = all(math.prod(own.get(v, ())) < batch for v in matrices)
    return are_shared and program.largest_matrix >= _SMALLEST_SHARED_FOR_BLAS
