"""Wraps a stage's arithmetic in loops over its batch, and calls the result from JAX."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from gaussjax._fusion.ir.kernel import summed
from gaussjax._fusion.ir.program import shape_of, size_of
from gaussjax._fusion.ir.stages import Stage
from gaussjax._fusion.llvm.builder import Function, Module
from gaussjax._fusion.llvm.cpu import jit, prefetch, runtime
from gaussjax._fusion.llvm.cpu.tiles import Tile
from gaussjax._fusion.llvm.cpu.walk import Axis, Walk, lane_axis, merged_axes
from gaussjax._fusion.llvm.looped import Looped
from gaussjax._fusion.llvm.memory import Arithmetic, Slot, Vectors, ceiling, in_lines
from gaussjax._fusion.llvm.straight import StraightLine
from gaussjax._fusion.llvm.values import INDEX, POINTER, Value


class Tiling(NamedTuple):
    """How the planner wants a stage compiled."""

    vectors: Vectors
    is_looped: bool
    tiles_per_task: int
    tiles_ahead: int  # how far to prefetch


def axes_of(stage: Stage) -> list[Axis]:
    results = [summed(stage.batch_shape, axes) for axes in stage.sums]
    return merged_axes([*stage.input_shapes, *results], stage.summed_axes)


def run(stage: Stage, tiling: Tiling, arguments: Sequence[Array]) -> list[Array]:
    kernel = NativeKernel(stage, tiling)
    call = jax.ffi.ffi_call(jit.host.load(kernel.text), kernel.result_types)
    results = call(*arguments, numbers=kernel.numbers)
    return [x.sum(0) if axes else x for x, axes in zip(results, stage.sums, strict=True)]


class NativeKernel:
    """`text` is LLVM IR that suits any lengths of the batch axes, which `numbers` tells it.

    A summed result has a first axis for the pieces of its sum.
    """

    def __init__(self, stage: Stage, tiling: Tiling) -> None:
        program, vectors, axes = stage.program, tiling.vectors, axes_of(stage)
        along = lane_axis(axes, vectors.lanes)
        self._walk = walk = Walk(axes, along, vectors.lanes, tiling.tiles_per_task)
        self._atoms, self._vectors = [*program.inputs, *program.outputs], vectors
        self._first_output, self._tiles_ahead = len(program.inputs), tiling.tiles_ahead
        are_shared = [stride == 0 for stride in axes[along].strides[: self._first_output]]
        kind = Looped if tiling.is_looped else StraightLine
        self._arithmetic: Arithmetic = kind(program, are_shared, vectors)
        self.result_types = []
        self._totals: dict[int, Slot] = {}
        scratch_bytes = self._arithmetic.scratch_bytes
        for i, (slot, sums) in enumerate(zip(self._arithmetic.outputs, stage.sums, strict=True)):
            shape = summed(stage.batch_shape, sums) + shape_of(program.outputs[i])
            if sums:
                shape = (walk.pieces, *shape)
                self._totals[self._first_output + i] = slot._replace(offset=scratch_bytes)
                scratch_bytes += in_lines(slot.grid.size * walk.lanes * slot.dtype.itemsize)
            self.result_types.append(jax.ShapeDtypeStruct(shape, slot.dtype))

        self._numbers: list[int] = []
        module = Module()
        self._code = module.function("task", POINTER, INDEX, POINTER)
        self._emit_task(self._code)
        runtime.define_handler(module, self._code)
        self.text = str(module)
        sizes = [result.size * result.dtype.itemsize for result in self.result_types]
        self.numbers = np.array([walk.tasks, scratch_bytes, *sizes, *self._numbers], np.int64)

    def _number(self, value: int) -> Value:
        """A number that the kernel reads when it runs."""
        self._numbers.append(value)
        return self._word(len(self._atoms) + len(self._numbers) - 1, INDEX)

    def _word(self, position: int, dtype: np.dtype) -> Value:
        return self._code.parameters[0].offset(8 * position).load(dtype)

    def _emit_task(self, code: Function) -> None:
        walk, task = self._walk, code.parameters[1]
        per_task = self._number(walk.units_per_task)
        first = task * per_task
        for unit in code.range(first, code.smaller(first + per_task, self._number(walk.units))):
            if not walk.axes[-1].is_summed:
                self._emit_tile(*self._place(unit, 0))
                continue
            pieces, per_piece = self._number(walk.pieces), self._number(walk.terms_per_piece)
            group, piece = unit // pieces, unit % pieces  # type: ignore[operator]
            for total, _, dtype in self._vectors_of_totals():
                total.store(code.constant(0, dtype, self._vectors.width))
            stop = code.smaller((piece + 1) * per_piece, self._number(walk.tiles(summed=True)))
            for term in code.range(piece * per_piece, stop):
                self._emit_tile(*self._place(group, term))
            rows, _ = self._place(group, 0)
            for i, slot in self._totals.items():
                result = self.result_types[i - self._first_output]
                piece_bytes = self._number(math.prod(result.shape[1:]) * slot.dtype.itemsize)
                tile = self._tile(i, slot, rows[i].offset(piece * piece_bytes))
                (tile.store_sum if walk.axes[walk.along].is_summed else tile.store)()

    def _place(self, kept: Any, term: Any) -> tuple[list[Value], Value]:
        """Each array's address at a tile, and how many of its lanes the tile before has covered."""
        code, walk = self._code, self._walk
        rows = [self._word(i, POINTER) for i in range(len(self._atoms))]
        remaining = {False: kept, True: code.widened(term, INDEX, 1)}
        for i, (axis, steps) in reversed(list(enumerate(zip(walk.axes, walk.steps, strict=True)))):
            position = remaining[axis.is_summed]
            if i > 0 and walk.axes[i - 1].is_summed == axis.is_summed:
                count = self._number(steps)
                remaining[axis.is_summed], position = position // count, position % count
            if i == walk.along:
                wanted = position * walk.lanes
                position = code.smaller(wanted, self._number(axis.length - walk.lanes))
                overlap = wanted - position
            for k, stride in enumerate(axis.strides):
                if stride:
                    rows[k] = rows[k].offset(position * self._stride(k, stride))
        return rows, overlap

    def _stride(self, array: int, examples: int) -> Any:
        """In bytes; a Python integer if examples follow each other without a gap."""
        size = size_of(self._atoms[array]) * self._atoms[array].aval.dtype.itemsize
        return size if examples == 1 else self._number(examples * size)

    def _tile(self, array: int, slot: Slot, rows: Value) -> Tile:
        stride = self._stride(array, self._walk.axes[self._walk.along].strides[array] or 1)
        return Tile(slot, self._code.parameters[2], self._walk.lanes, rows, stride)

    def _emit_tile(self, rows: list[Value], overlap: Value) -> None:
        code, walk, arithmetic = self._code, self._walk, self._arithmetic
        slots = enumerate([*arithmetic.inputs, *arithmetic.outputs])
        tiles = {i: self._tile(i, s, rows[i]) for i, s in slots if s and i not in self._totals}
        ahead = [lines for tile in tiles.values() for lines in tile.lines_ahead(self._tiles_ahead)]
        with prefetch.meanwhile(code, ahead):
            for i in filter(lambda i: i < self._first_output, tiles):
                tiles[i].load()
            arithmetic.emit(code, code.parameters[2], rows)
            for i in filter(lambda i: i >= self._first_output, tiles):
                tiles[i].store()
        if self._totals:
            counted_from = overlap if walk.axes[walk.along].is_summed else 0
            is_new = code.constant(range(walk.lanes), INDEX, walk.lanes) >= counted_from
            for total, term, dtype in self._vectors_of_totals():
                new = code.select(is_new, term.load(dtype, self._vectors.width), 0)
                total.store(total.load(dtype, self._vectors.width) + new)

    def _vectors_of_totals(self) -> Iterator[tuple[Value, Value, np.dtype]]:
        """A loop over the running sums: each vector, and the same vector of a tile's results."""
        code, vectors, scratch = self._code, self._vectors, self._code.parameters[2]
        for i, total in self._totals.items():
            term = self._arithmetic.outputs[i - self._first_output]
            for vector in code.range(0, ceiling(total.grid.size, vectors.span)):
                address = scratch.offset(vector * (vectors.width * total.dtype.itemsize))
                yield address.offset(total.offset), address.offset(term.offset), total.dtype
