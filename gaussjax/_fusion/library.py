"""The back end for everything else: plain JAX, a step at a time, by LAPACK, cuSOLVER or XLA."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax import Array, lax

from gaussjax._fusion._jax import LAPACK_BATCHES_CAN_HANG
from gaussjax._fusion.blocked import Blocked
from gaussjax._fusion.ir import sums
from gaussjax._fusion.ir.program import Shape, Step, bind, flatten, is_factorisation, trace
from gaussjax._fusion.ir.stages import Stage
from gaussjax._fusion.ir.table import branches


def run(stage: Stage, arguments: Sequence[Array], platform: str, blocked: Blocked) -> list[Array]:
    def rule(step: Step, operands: list[Array]) -> Sequence[Array]:
        if step.primitive.name == "cond" and not step.params.get("branches_platforms"):
            runs = [functools.partial(branch.run, operands[1:], rule) for branch in branches(step)]
            return lax.switch(operands[0], runs)
        if not is_factorisation(step):
            return bind(step, operands)
        batch_shape = operands[0].shape[:-2]
        batch = math.prod(batch_shape)
        if batch != 1 and all(x.size != 0 for x in operands):
            if blocked.takes(step, operands):
                return [blocked.run(step, *operands)]
            if platform == "cpu" and LAPACK_BATCHES_CAN_HANG:
                flat = [x.reshape(batch, *x.shape[-2:]) for x in operands]
                results = lax.map(lambda matrices: _column_major(step, matrices), flat)
                return [x.reshape(batch_shape + x.shape[1:]) for x in results]
        return _column_major(step, operands)

    return flatten(trace(functools.partial(_batched, stage), arguments)).run(arguments, rule)


def _batched(stage: Stage, *arguments: Array) -> list[Array]:
    program, outputs = stage.program, list(zip(stage.program.outputs, stage.sums, strict=True))
    needed = [
        v for result, axes in outputs for v in (sums.factors(program, result) if axes else [result])
    ]
    part = program.slice(program.inputs, needed)
    mapped = _vectorised(lambda *example: part.run(example), stage.input_shapes, part.sources)
    read = dict(zip(needed, mapped(*arguments), strict=True)).__getitem__
    return [
        sums.total(program, result, axes, stage.batch_shape, read) if axes else read(result)
        for result, axes in outputs
    ]


def _vectorised(
    function: Callable[..., Any], shapes: Sequence[Shape], sources: Sequence[Iterable[int]]
) -> Callable[..., Any]:
    """Map over the batch axes, expanding neither shared arguments nor results of those alone.

    `sources` lists, for each result, the arguments that it depends on.
    """

    def mapped(*arguments: Array, depth: int = 0) -> list[Array]:
        if depth == len(shapes[0]):
            return function(*arguments)
        in_axes = [None if shape[depth] == 1 else 0 for shape in shapes]
        out_axes = [0 if any(in_axes[i] == 0 for i in source) else None for source in sources]
        inner = functools.partial(mapped, depth=depth + 1)
        if 0 in in_axes:
            inner = jax.vmap(inner, in_axes, out_axes)
        results = inner(*(x if i == 0 else x[0] for x, i in zip(arguments, in_axes, strict=True)))
        return [x if i == 0 else x[None] for x, i in zip(results, out_axes, strict=True)]

    return mapped


def _column_major(step: Step, operands: Sequence[Array]) -> Sequence[Array]:
    """The same step on transposes, which LAPACK reads from row-major arrays without a copy."""
    if step.primitive.name == "cholesky":
        return bind(step, [operands[0].mT])
    if step.primitive.name == "triangular_solve" and math.prod(operands[1].shape[:-2]) != 1:
        flipped = {name: not step.params[name] for name in ("left_side", "transpose_a")}
        mirrored = step.replace(params={**step.params, **flipped})
        return [bind(mirrored, [operands[0], operands[1].mT])[0].mT]
    return bind(step, operands)
