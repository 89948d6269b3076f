"""The back end for large matrices: a step at a time, by LAPACK, cuSOLVER or a smaller kernel."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
from jax import Array, lax

from gaussjax._fusion import blocked, chunks
from gaussjax._fusion.choice import LARGEST_REQUESTED, Target
from gaussjax._fusion.program import (
    Program,
    Shape,
    Step,
    bind,
    flatten,
    shape_of,
    size_of,
    trace,
    variables,
)
from gaussjax._fusion.unrolled import EXPANSIONS, Style

Relaunch: TypeAlias = Callable[..., Any]

# Older releases wait inside LAPACK calls on the pool that runs them, and several can deadlock.
_LAPACK_BATCHES_CAN_HANG = jax.__version_info__ < (0, 11, 2)
_LARGEST_WORTH_TRANSPOSING = 32  # for a single step
_CHUNK_BYTES = 5 * 2**20


def vectorise(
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


def run(
    program: Program,
    arguments: Sequence[Array],
    shapes: Sequence[Shape],
    target: Target,
    relaunch: Relaunch,
) -> list[Array]:
    """Every result has the broadcast of `shapes` as its batch shape."""
    in_blocks = blocked.Blocked(jax.jit(relaunch, static_argnums=0), LARGEST_REQUESTED["pallas"])

    def rule(step: Step, operands: list[Array]) -> Sequence[Array]:
        if step.primitive.name == "cond" and not step.params.get("branches_platforms"):
            branches = [flatten(branch) for branch in step.params["branches"]]
            runs = [functools.partial(branch.run, operands[1:], rule) for branch in branches]
            return lax.switch(operands[0], runs)
        if step.primitive is lax.reduce_and_p and _is_short(step):
            return EXPANSIONS["reduce_and"](step, Style(keep=lambda x: x), *operands)
        if step.primitive.name not in ("cholesky", "triangular_solve", "qr"):
            return bind(step, operands)
        batch_shape = operands[0].shape[:-2]
        batch = math.prod(batch_shape)
        if batch < 2 or any(x.size == 0 for x in operands):
            return _column_major(step, operands)
        size = max(n for x in operands for n in x.shape[-2:])
        backend = target.choose(size, size, operands[0].dtype, batch)
        if backend != "library" and size <= _LARGEST_WORTH_TRANSPOSING:
            return relaunch(lambda *matrices: bind(step, matrices), *operands)
        if target.requested == "pallas" and step.primitive.name != "qr" and size <= blocked.LARGEST:
            return [in_blocks.run(step, *operands)]
        if target.platform == "cpu" and _LAPACK_BATCHES_CAN_HANG:
            flat = [x.reshape(batch, *x.shape[-2:]) for x in operands]
            results = lax.map(lambda matrices: _column_major(step, matrices), flat)
            return [x.reshape(batch_shape + x.shape[1:]) for x in results]
        return _column_major(step, operands)

    sources = [range(len(arguments))] * len(program.outputs)
    batched = vectorise(lambda *example: program.run(example), shapes, sources)
    return flatten(trace(batched, arguments)).run(arguments, rule)


def suits_chunks(program: Program, batch: int, target: Target) -> bool:
    """Whether a CPU would spend longer on fresh memory for temporaries than on copying chunks.

    Never on request: users ask for this back end to export, which chunks' pinned layouts prevent.
    """
    is_full = all(map(size_of, (*program.inputs, *program.outputs)))
    return target == Target("cpu", None) and is_full and batch >= 8 * _chunk_length(program)


def run_in_chunks(
    program: Program, arguments: Sequence[Array], batch: int, target: Target, relaunch: Relaunch
) -> list[Array]:
    """Results start with an axis of `batch`, as does each argument that is not shared."""
    length = int(_chunk_length(program))

    def evaluate(pieces: list[Array]) -> list[Array]:
        pairs = zip(pieces, program.inputs, strict=True)
        leading = [x.reshape(-1, *shape_of(atom)) for x, atom in pairs]
        return run(program, leading, [x.shape[:1] for x in leading], target, relaunch)

    return chunks.loop(evaluate, program, arguments, batch, length, lambda piece: piece)


def _chunk_length(program: Program) -> float:
    touched = {v for step in program.matrix_steps for v in variables([*step.invars, *step.outvars])}
    size = program.dtype.itemsize * sum(map(size_of, touched.difference(program.inputs)))
    return max(_CHUNK_BYTES // size, 16) if size else math.inf


def _is_short(reduction: Step) -> bool:
    """Spelled out, such a reduction fuses with its reader and saves a pass over memory."""
    return 0 < size_of(reduction.invars[0]) <= 32 * size_of(reduction.outvars[0])


def _column_major(step: Step, operands: Sequence[Array]) -> Sequence[Array]:
    """The same step on transposes, which LAPACK reads from row-major arrays without a copy."""
    if step.primitive.name == "cholesky":
        return bind(step, [operands[0].mT])
    if step.primitive.name == "triangular_solve" and math.prod(operands[1].shape[:-2]) > 1:
        flipped = {name: not step.params[name] for name in ("left_side", "transpose_a")}
        mirrored = step.replace(params={**step.params, **flipped})
        return [bind(mirrored, [operands[0], operands[1].mT])[0].mT]
    return bind(step, operands)
