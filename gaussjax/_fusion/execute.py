"""Runs a kernel by its plan: hands each stage its arguments, and gathers the results."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from gaussjax._fusion import blocked, library, pallas, portable
from gaussjax._fusion.ir.kernel import Kernel
from gaussjax._fusion.ir.program import broadcast, shape_of
from gaussjax._fusion.ir.stages import Stage
from gaussjax._fusion.llvm.cpu import native
from gaussjax._fusion.llvm.cpu.jit import NativeCodeError
from gaussjax._fusion.plan import PALLAS_BLOCK, Plan, Route, Target, plan


def execute(kernel: Kernel, target: Target, *arguments: Array) -> list[Array]:
    chosen = plan(kernel, kernel.batch_shapes(arguments), target)
    if chosen.chunk:
        return _in_chunks(kernel, target, arguments, chosen.chunk)
    try:
        return _stage_by_stage(chosen, target.platform, arguments)
    except NativeCodeError:  # native code is now switched off, so the next plan does without
        return execute(kernel, target, *arguments)


def _in_chunks(
    kernel: Kernel, target: Target, arguments: Sequence[Array], chunk: int
) -> list[Array]:
    """Along the longest batch axis."""
    shapes = kernel.batch_shapes(arguments)
    batch = broadcast(shapes)
    axis = batch.index(max(batch))
    count, left_over = divmod(batch[axis], chunk)

    def add_chunk(start: Any, length: int, results: list[Array]) -> list[Array]:
        def taken(x: Array) -> Array:
            return x if x.shape[axis] == 1 else lax.dynamic_slice_in_dim(x, start, length, axis)

        def merged(x: Array, part: Array, term: tuple[int, ...]) -> Array:
            if x.shape[axis] > 1:
                return lax.dynamic_update_slice_in_dim(x, part, start, axis)
            return x + part if term[axis] > 1 else part

        parts = execute(kernel, target, *map(taken, arguments))
        return list(map(merged, results, parts, kernel.term_shapes(shapes)))

    pairs = zip(kernel.result_shapes(shapes), kernel.traced.out_avals, strict=True)
    results = [jnp.zeros(shape + aval.shape, aval.dtype) for shape, aval in pairs]
    results = lax.fori_loop(0, count, lambda i, xs: add_chunk(i * chunk, chunk, xs), results)
    return add_chunk(count * chunk, left_over, results) if left_over else results


def _stage_by_stage(plan: Plan, platform: str, arguments: Sequence[Array]) -> list[Array]:
    program = plan.program
    values: dict[Any, Array] = {(v, ()): x for v, x in zip(program.inputs, arguments, strict=True)}
    for route in plan.routes:
        stage = route.stage
        results = _run(route, platform, [values[v, ()] for v in stage.program.inputs])
        values.update(
            zip(zip(stage.program.outputs, stage.sums, strict=True), results, strict=True)
        )

    rank = arguments[0].ndim - len(shape_of(program.inputs[0]))

    def result(v: Any, axes: tuple[int, ...]) -> Array:
        if (v, axes) in values:
            return values[v, axes]
        if (v, ()) in values:  # an argument itself
            return values[v, ()].sum([rank + axis for axis in axes], keepdims=True)
        (constant,) = program.slice([], [v]).run([])
        return lax.expand_dims(constant, range(rank))

    return list(map(result, program.outputs, plan.sums))


def _run(route: Route, platform: str, arguments: list[Array]) -> list[Array]:
    if route.tiling is not None:
        return native.run(route.stage, route.tiling, arguments)
    on_gpu = functools.partial(pallas.run, platform=platform)
    if route.backend == "pallas":
        return _on_one_axis(on_gpu, route.stage, arguments)
    if route.backend == "portable":
        run = functools.partial(portable.run, is_entrywise=route.is_entrywise)
        return _on_one_axis(run, route.stage, arguments)
    in_blocks = blocked.Blocked(on_gpu, PALLAS_BLOCK, route.in_blocks)
    return library.run(route.stage, arguments, platform, in_blocks)


def _on_one_axis(
    run: Callable[..., list[Array]], stage: Stage, arguments: list[Array]
) -> list[Array]:
    """`run` takes arguments that have one batch axis, or none if they are shared."""
    full = stage.batch_shape
    batch = math.prod(full)
    rows = [
        x.reshape(event)
        if math.prod(shape) == 1 < batch
        else jnp.broadcast_to(x, full + event).reshape(batch, *event)
        for x, shape, event in zip(
            arguments, stage.input_shapes, map(shape_of, stage.program.inputs), strict=True
        )
    ]
    results = [x.reshape(full + x.shape[1:]) for x in run(stage.program, rows, batch)]
    return [
        x.sum([len(full) + axis for axis in axes], keepdims=True) if axes else x
        for x, axes in zip(results, stage.sums, strict=True)
    ]
