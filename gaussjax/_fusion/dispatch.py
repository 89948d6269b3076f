"""Hands one stage of a program to the back end that suits its arithmetic and its sharing."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gaussjax._fusion import library, portable, scalars, tiled
from gaussjax._fusion.choice import Target
from gaussjax._fusion.program import Program, Shape, longest_axis, shape_of, size_of, variables

_SMALLEST_SHARED_FOR_BLAS = 24
_SMALLEST_FOR_BATCHED_PRODUCTS = 14
_LARGEST_TILED_QR = 32


def is_cheap_to_expand(sizes: Sequence[int], shapes: Sequence[Shape], among: Iterable[int]) -> bool:
    """Whether no argument `among` these is larger, per example, than an unshared one."""
    full = np.broadcast_shapes(*shapes)
    largest = max((n for n, shape in zip(sizes, shapes, strict=True) if shape == full), default=0)
    return all(sizes[i] <= largest for i in among)


def run(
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
        or (target == Target("cpu", None) and _suits_cpu_libraries(program))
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


def _suits_cpu_libraries(program: Program) -> bool:
    """Threaded products soon beat a transpose and one core, and a large QR outgrows the cache."""
    if not program.factorisations:
        return max(map(size_of, program.inputs)) >= _SMALLEST_FOR_BATCHED_PRODUCTS**2
    triangularised = (s.invars[0].aval for s in program.factorisations if s.primitive.name == "qr")
    return longest_axis(triangularised) > _LARGEST_TILED_QR


def _suits_one_large_product(program: Program, shapes: list[Shape]) -> bool:
    """Shared matrices applied to a batch of vectors are what BLAS does best."""
    own = program.batch_shapes(shapes)
    batch = math.prod(np.broadcast_shapes(*shapes))
    operands = variables(v for step in program.matrix_steps for v in step.invars)
    matrices = [v for v in operands if size_of(v) > max(shape_of(v), default=1)]
    are_shared = all(math.prod(own.get(v, ())) < batch for v in matrices)
    return are_shared and program.largest_matrix >= _SMALLEST_SHARED_FOR_BLAS
