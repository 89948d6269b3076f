"""The CPU back end: a loop over tiles of the batch that fit in cache, one example to a lane."""

import math
import os
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from gaussjax._fusion import scalars, slabs
from gaussjax._fusion.program import Program, shape_of
from gaussjax._fusion.slabs import keep


def K(n, d):
    return int(os.environ.get(n, d))


def run(program: Program, arguments: Sequence[Array], batch: int) -> list[Array]:
    """Results start with an axis of `batch`, as does each argument that is not shared."""
    size = program.size
    entrywise = size <= K("SC", 4) and scalars.supports(program)
    evaluate = scalars.evaluate if entrywise else slabs.evaluate
    lanes = min(batch, K("T", 0) or _lanes(size))

    flat = [x.reshape(-1) for x in arguments]
    if K("BAR", 0):
        flat = [keep(x) for x in flat]

    def run_tile(tile: Array | int, outputs: list[Array]) -> list[Array]:
        # The last tile overlaps its neighbour, which saves padding the batch.
        start = jnp.minimum(tile * lanes, batch - lanes)
        loaded = [
            _load(f, shape_of(atom), start, lanes)
            if argument.ndim > len(shape_of(atom))
            else argument
            for f, argument, atom in zip(flat, arguments, program.inputs, strict=True)
        ]
        return [
            _store(output, result, start)
            for output, result in zip(outputs, evaluate(program, loaded, lanes), strict=True)
        ]

    outputs = [lax.empty((batch * atom.aval.size,), atom.aval.dtype) for atom in program.outputs]
    outputs = lax.fori_loop(0, -(-batch // lanes), run_tile, outputs)
    return [x.reshape(batch, *shape_of(atom)) for x, atom in zip(outputs, program.outputs)]


def _lanes(size: int) -> int:
    # Odd multiples of eight: powers of two make rows collide in the cache.
    return 504 if size <= 4 else 248 if size <= 8 else 120 if size <= 20 else 24


def _load(x: Array, shape, start: Array, lanes: int) -> Array:
    entries = math.prod(shape)
    tile = lax.dynamic_slice_in_dim(
        x, start * entries, lanes * entries, allow_negative_indices=False
    )
    if entries >= K("CP", 16):  # a plain copy, then XLA's vectorised transpose, beats strided loads
        tile = keep(keep(tile).reshape(lanes, entries))
    return keep(tile.reshape(lanes, entries).T).reshape(*shape, lanes)


def _store(output: Array, result: Array, start: Array) -> Array:
    lanes = result.shape[-1]
    tile = keep(result.reshape(-1, lanes)).T
    entries = tile.shape[1]
    if entries >= K("SP", 16):
        tile = keep(tile)
    return lax.dynamic_update_slice_in_dim(
        output, tile.reshape(-1), start * entries, 0, allow_negative_indices=False
    )
