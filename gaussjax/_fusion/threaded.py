"""The CPU kernel for a few numbers per example: one pass for each result, on all cores.

XLA spreads only a fusion over threads, and a fusion has one result. It would also cut a long
formula into many fusions, but it never cuts the body of a `map`. Each entry of a result maps the
whole formula and picks its own value; LLVM then works the formula out once for them all.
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
from gaussjax._fusion.chunks import IS_OLD_XLA
from gaussjax._fusion.program import Program, shape_of, size_of
from gaussjax._fusion.scalars import Load, ScalarProgram
from gaussjax._fusion.slabs import keep

_LANES = 128
_SMALLEST_BATCH = 8192  # below this, waking the threads costs more than it saves
_MOST_ENTRIES = 180  # a fusion takes 96 operands, and entries go in two to a complex number
_WIDEST_RESULT = 4  # as far as LLVM vectorises across examples, and only in float32 on new XLA
# XLA cuts a body of 2,000 operations into functions that recompute each other, exponentially.
_MOST_NODES = 1500


def plan(program: Program, batch: int) -> list[ScalarProgram] | None:
    """The arithmetic of each result, which may read those before it; None if it does not suit."""
    read, written = sum(map(size_of, program.inputs)), list(map(size_of, program.outputs))
    widest = 1 if IS_OLD_XLA or program.dtype != jnp.float32 else _WIDEST_RESULT
    if (
        batch < _SMALLEST_BATCH * max(written)
        or max(written) > widest
        or not 2 * sum(written) <= read <= _MOST_ENTRIES  # results are copied once more
        or not scalars.supports(program)
    ):
        return None
    passes = [
        ScalarProgram(program.slice([*program.inputs, *program.outputs[:i]], [atom]))
        for i, atom in enumerate(program.outputs)
    ]
    longest = max(len(arithmetic.needed()) for arithmetic in passes)
    return passes if longest * max(written) <= _MOST_NODES else None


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
    width = arithmetic.outputs[0].size
    shape = (len(starts), lanes, width)

    def in_tiles(load: Load) -> Array:
        column = arguments[load.argument][..., *load.position].astype(dtype)
        if not column.ndim:
            return jnp.broadcast_to(column, shape)
        # Widened first, since XLA fuses no gather whose result is read several times.
        wide = jnp.broadcast_to(column[:, None], (batch, width))
        tile = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
        return jax.vmap(lambda start: tile(wide, start, lanes))(starts)

    def one_entry(position: Array, *packed: Array) -> Array:
        loaded = {}
        for (first, second), both in zip(pairs, packed, strict=True):
            loaded[first], loaded[second] = lax.real(both), lax.imag(both)
        (entries,) = arithmetic.evaluate(
            lambda i, index: loaded[Load(i, index)].astype(arguments[i].dtype)
        )
        result = jnp.asarray(entries[0], dtype)
        for i, entry in enumerate(entries[1:], 1):
            result = lax.select(position == i, jnp.asarray(entry, dtype), result)
        return result

    operands = [lax.complex(*map(in_tiles, pair)) for pair in pairs]
    positions = lax.broadcasted_iota(jnp.int32, shape, 2)
    flat = keep(_map_p.bind(positions, *operands, body=one_entry, dtype=dtype)).reshape(-1)
    return jnp.concatenate([flat[: (batch - lanes) * width], flat[-lanes * width :]])


def _lower_map(ctx: Any, *operands: Any, body: Callable[..., Array], dtype: Any) -> Any:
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


# `body` on each position of the operands.
_map_p = core.Primitive("gaussjax_map")
_map_p.def_abstract_eval(lambda first, *rest, body, dtype: first.update(dtype=dtype))
mlir.register_lowering(_map_p, _lower_map)
