"""A loop over a batch in pieces that fit in a CPU's cache."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gaussjax._fusion.program import Program, Shape, shape_of
from gaussjax._fusion.slabs import keep

IS_OLD_XLA = jax.__version_info__ < (0, 12)
# From this length rows are copied first, so that XLA can transpose them by a vectorised kernel.
_LONG_ROW = 16 if IS_OLD_XLA else 8
_FORWARD: dict[str, Any] = {"allow_negative_indices": False}


def loop(
    evaluate: Callable[[list[Array]], Sequence[Array]],
    program: Program,
    arguments: Sequence[Array],
    batch: int,
    length: int,
    arrange: Callable[[Array], Array],
) -> list[Array]:
    """Run `evaluate` on `length` examples at a time, each piece of an argument first `arrange`d.

    Results start with an axis of `batch`, as does each argument that is not shared.
    """
    events = [shape_of(atom) for atom in program.inputs]
    flat = [_flat(x) if x.ndim > len(e) else None for x, e in zip(arguments, events, strict=True)]

    def run_piece(piece: Array, outputs: list[Array]) -> list[Array]:
        # The last piece overlaps its neighbour, which saves padding the batch.
        start = jnp.minimum(piece * length, batch - length)
        loaded, stored = list(arguments), []
        for i, source in enumerate(flat):
            if source is not None:
                stride = len(source) // batch
                rows = lax.dynamic_slice_in_dim(source, start * stride, length * stride, **_FORWARD)
                rows = _kept_if_long(events[i], _kept_if_long(events[i], rows).reshape(length, -1))
                loaded[i] = arrange(rows.reshape(length, *events[i]))
                start = _after(loaded[i], start)
        for output, result in zip(outputs, evaluate(loaded), strict=True):
            rows = _kept_if_long(result.shape[1:], result.reshape(length, -1))
            update, stride = rows.reshape(-1, *output.shape[1:]), len(output) // batch
            stored.append(
                lax.dynamic_update_slice_in_dim(output, update, start * stride, 0, **_FORWARD)
            )
            start = _after(stored[-1], start)
        return stored

    shapes = [(batch, *shape_of(atom)) for atom in program.outputs]
    filler = len(program.steps)  # XLA would merge the zeros of two kernels, and then copy them
    outputs = [
        _flat(jnp.full(shape, filler, atom.aval.dtype))
        for shape, atom in zip(shapes, program.outputs, strict=True)
    ]
    outputs = lax.fori_loop(0, -(-batch // length), run_piece, outputs)
    return list(map(jnp.reshape, outputs, shapes))


def _flat(x: Array) -> Array:
    """Only slices of one axis are copied by vector instructions, but its index has 32 bits.

    A short row stays a row if finding its entries on one axis would take a division.
    """
    row = math.prod(x.shape[1:])
    suits_one_axis = x.size < 2**31 and (row >= _LONG_ROW or row.bit_count() == 1)
    return x.reshape(-1) if suits_one_axis else x.reshape(len(x), row)


def _kept_if_long(event: Shape, rows: Array) -> Array:
    return keep(rows) if math.prod(event) >= _LONG_ROW else rows


def _after(earlier: Array, start: Array) -> Array:
    """`start`, made to wait for `earlier`.

    XLA compiles a loop to one native function only if it sees no copies to run side by side.
    """
    return jnp.minimum(start, start + (earlier[(0,) * earlier.ndim] != 0).astype(start.dtype))
