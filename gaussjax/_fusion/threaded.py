"""The CPU kernel for one number per example: a single pass, on all cores, in registers.

XLA spreads only a fusion over threads, and a fusion has one result. It would also cut a long
formula into many fusions, but it never cuts the body of a `map`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from gaussjax._fusion import scalars
from gaussjax._fusion.program import Program, shape_of, size_of
from gaussjax._fusion.scalars import Load, ScalarProgram
from gaussjax._fusion.slabs import keep

_LANES = 128
_SMALLEST_BATCH = 8192  # below this, waking the threads costs more than it saves
_MOST_ENTRIES = 180  # a fusion takes 96 operands, and entries go in two to a complex number
# XLA cuts a body of 2,000 operations into functions that recompute each other, exponentially.
_MOST_NODES = 1500


def plan(program: Program, batch: int) -> list[ScalarProgram] | None:
    """The arithmetic of each result, which may read those before it; None if it does not suit."""
    if (
        batch < _SMALLEST_BATCH
        or any(size_of(atom) != 1 for atom in program.outputs)
        or sum(map(size_of, program.inputs)) > _MOST_ENTRIES
        or not scalars.supports(program)
    ):
        return None
    passes = [
        ScalarProgram(program.slice([*program.inputs, *program.outputs[:i]], [atom]))
        for i, atom in enumerate(program.outputs)
    ]
    return passes if all(len(p.needed()) <= _MOST_NODES for p in passes) else None


def run(
    program: Program, passes: Sequence[ScalarProgram], arguments: Sequence[Array], batch: int
) -> list[Array]:
    """Results start with an axis of `batch`, as does each argument that is not shared."""
    results: list[Array] = []
    for arithmetic, atom in zip(passes, program.outputs, strict=True):
        # Tiles differ between results, or XLA would store those that they have in common.
        lanes = _LANES + 8 * len(results)
        entries = _in_one_pass(arithmetic, [*arguments, *results], batch, lanes, program.dtype)
        results.append(entries.astype(atom.aval.dtype).reshape(batch, *shape_of(atom)))
    return results


def _in_one_pass(
    arithmetic: ScalarProgram, arguments: Sequence[Array], batch: int, lanes: int, dtype: Any
) -> Array:
    """In whole tiles, the last overlapping: LLVM will not vectorise a thread's uneven share."""
    starts = jnp.minimum(jnp.arange(0, batch, lanes), batch - lanes)
    loads = [node for i in arithmetic.needed() if isinstance(node := arithmetic.nodes[i], Load)]
    pairs = list(zip(loads[::2], loads[1::2] + loads[:1], strict=False))

    def in_tiles(load: Load) -> Array:
        column = arguments[load.argument][..., *load.position].astype(dtype)
        if not column.ndim:
            return jnp.broadcast_to(column, (len(starts), lanes))
        tile = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
        return jax.vmap(lambda start: tile(column, start, lanes))(starts)

    def one_example(_: Array, *packed: Array) -> Array:
        entries = {}
        for (first, second), both in zip(pairs, packed, strict=True):
            entries[first], entries[second] = lax.real(both), lax.imag(both)
        ((result,),) = arithmetic.evaluate(
            lambda i, position: entries[Load(i, position)].astype(arguments[i].dtype)
        )
        return jnp.asarray(result, dtype)

    operands = [lax.complex(*map(in_tiles, pair)) for pair in pairs]
    tiles = keep(_map_p.bind(jnp.zeros((len(starts), lanes), dtype), *operands, body=one_example))
    return jnp.concatenate([tiles.reshape(-1)[: batch - lanes], tiles[-1]])


def _lower_map(ctx: Any, *operands: Any, body: Callable[..., Array]) -> Any:
    def as_type(aval: Any) -> Any:
        return ir.RankedTensorType.get(aval.shape, mlir.dtype_to_ir_type(aval.dtype))

    (result,) = ctx.avals_out
    entries = [aval.update(shape=()) for aval in ctx.avals_in]
    inner = ctx.replace(avals_in=entries, avals_out=[result.update(shape=())])
    op = stablehlo.MapOp(as_type(result), operands, mlir.dense_int_array(range(result.ndim)))
    block = op.computation.blocks.append(*map(as_type, entries))
    with ir.InsertionPoint(block):
        stablehlo.return_(mlir.lower_fun(body, multiple_results=False)(inner, *block.arguments))
    return op.results


# `body` on each position of the operands; the result has the type of the first.
_map_p = core.Primitive("gaussjax_map")
_map_p.def_abstract_eval(lambda like, *operands, body: like)
mlir.register_lowering(_map_p, _lower_map)
