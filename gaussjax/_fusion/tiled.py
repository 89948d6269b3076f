"""The CPU back end: a loop over tiles of the batch that fit in cache, one example to a lane."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from gaussjax._fusion import slabs
from gaussjax._fusion.program import Program, shape_of
from gaussjax._fusion.slabs import keep

# Longer rows are copied, then transposed by XLA's vectorised kernel; shorter ones in one step.
_SHORT_ROW = 15
_MOST_UNROLLED = 8


def run(program: Program, arguments: Sequence[Array], batch: int) -> list[Array]:
    """Results start with an axis of `batch`, as does each argument that is not shared."""
    lanes = min(batch, _lanes(program))
    events = [shape_of(atom) for atom in program.inputs]
    flat = [_flat(x) if x.ndim > len(e) else None for x, e in zip(arguments, events, strict=True)]

    def run_tile(tile: Array, outputs: list[Array]) -> list[Array]:
        # The last tile overlaps its neighbour, which saves padding the batch.
        start = jnp.minimum(tile * lanes, batch - lanes)
        loaded, stored = list(arguments), []
        for i, source in enumerate(flat):
            if source is not None:
                loaded[i] = _load(source, len(source) // batch, start, (lanes, *events[i]))
                start = _after(loaded[i], start)
        results = slabs.evaluate(program, loaded, lanes, _MOST_UNROLLED)
        for output, result in zip(outputs, results, strict=True):
            stored.append(_store(output, len(output) // batch, start, result))
            start = _after(stored[-1], start)
        return stored

    shapes = [(batch, *shape_of(atom)) for atom in program.outputs]
    outputs = [
        _flat(jnp.zeros(shape, atom.aval.dtype))
        for shape, atom in zip(shapes, program.outputs, strict=True)
    ]
    outputs = lax.fori_loop(0, -(-batch // lanes), run_tile, outputs)
    return list(map(jnp.reshape, outputs, shapes))


def _lanes(program: Program) -> int:
    """An odd multiple of the vector width: at a power of two, rows collide in the cache."""
    if jax.__version_info__ < (0, 12) and program.largest_argument <= 8:
        return 504  # these releases pay to dispatch each step of the loop
    return 120  # LLVM unrolls shorter loops completely, which doubles the time to compile


def _flat(x: Array) -> Array:
    """Only slices of one axis are copied by vector instructions, but its index has 32 bits."""
    return x.reshape(-1) if x.size < 2**31 else x.reshape(len(x), -1)


def _load(source: Array, stride: int, start: Array, shape: tuple[int, ...]) -> Array:
    tile = lax.dynamic_slice_in_dim(
        source, start * stride, shape[0] * stride, allow_negative_indices=False
    )
    if math.prod(shape[1:]) > _SHORT_ROW:
        tile = keep(keep(tile).reshape(shape[0], -1))
    return slabs.to_batch_last(tile.reshape(shape))


def _store(output: Array, stride: int, start: Array, result: Array) -> Array:
    rows = slabs.to_batch_first(result)
    if math.prod(rows.shape[1:]) > _SHORT_ROW:
        rows = keep(rows.reshape(len(rows), -1))
    update = rows.reshape(-1, *output.shape[1:])
    return lax.dynamic_update_slice_in_dim(
        output, update, start * stride, 0, allow_negative_indices=False
    )


def _after(earlier: Array, start: Array) -> Array:
    """`start`, made to wait for `earlier`.

    XLA compiles a loop to one native function only if it sees no copies to run side by side.
    """
    return jnp.minimum(start, start + (earlier[(0,) * earlier.ndim] != 0).astype(start.dtype))
