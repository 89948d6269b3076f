"""Moves a tile of examples between row-major arrays and scratch memory, touching nothing else."""

from collections.abc import Iterator

import numpy as np

from gaussjax._fusion.llvm.builder import Function
from gaussjax._fusion.llvm.memory import CACHE_LINE, Slot, ceiling
from gaussjax._fusion.llvm.shuffles import joined, transposed
from gaussjax._fusion.llvm.values import BOOL, BYTE, INDEX, Index, Value

_MOST_INTERLEAVED = 4  # rows up to this long are moved by one shuffle of the whole tile


class Tile:
    """`lanes` examples of one array, `stride` bytes apart, and their slot."""

    def __init__(self, slot: Slot, scratch: Value, lanes: int, rows: Value, stride: Index) -> None:
        self._code: Function = scratch.code
        self._slot, self._near, self._far = slot, scratch.offset(slot.offset), rows
        self._lanes, self._stride = lanes, stride
        self._dtype = BYTE if slot.dtype == BOOL else slot.dtype
        self._size, self._bytes = len(slot.is_used), slot.dtype.itemsize
        self._is_dense = not isinstance(stride, Value)
        self._is_interleaved = lanes > 1 and self._is_dense and self._size <= _MOST_INTERLEAVED

    def lines_ahead(self, tiles: int) -> list[tuple[Value, int]]:
        """Where a later tile starts and its cache lines, if it is all in one place and of use."""
        size = self._lanes * self._size * self._bytes
        is_worthwhile = tiles and self._is_dense and self._slot.is_used.mean() > 0.4
        return (
            [(self._far.offset(tiles * size), ceiling(size, CACHE_LINE))] if is_worthwhile else []
        )

    def load(self) -> None:
        lanes, size = self._lanes, self._size
        if not self._slot.is_used.any():
            return
        if self._is_interleaved:
            whole = self._far.load(self._dtype, lanes * size)
            for i, position in enumerate(self._slot.grid.positions().flat):
                entry = self._code.shuffle(whole, whole, range(i, lanes * size, size))
                self._entry(self._near, int(position)).store(entry)
            return
        for far, near, length in self._blocks():
            if lanes == 1:
                near.store(far.load(self._dtype, length))
                continue
            rows = [
                far.offset(lane * self._stride).load(self._dtype, length) for lane in range(lanes)
            ]
            for i, entry in enumerate(transposed([joined(rows[i::length]) for i in range(length)])):
                self._entry(near, i).store(entry)

    def store(self) -> None:
        code, lanes, size = self._code, self._lanes, self._size
        if self._is_interleaved:
            positions = self._slot.grid.positions().flat
            whole = joined(
                [self._entry(self._near, int(p)).load(self._dtype, lanes) for p in positions]
            )
            order = np.arange(size * lanes).reshape(size, lanes).T.ravel().tolist()
            self._far.store(code.shuffle(whole, whole, order))
            return
        for far, near, length in self._blocks():
            if lanes == 1:
                far.store(near.load(self._dtype, length))
                continue
            rows = transposed(
                [self._entry(near, i).load(self._dtype, lanes) for i in range(length)]
            )
            for lane in range(lanes):
                group, i = divmod(lane, length)
                piece = code.shuffle(rows[i], rows[i], range(group * length, (group + 1) * length))
                far.offset(lane * self._stride).store(piece)

    def store_sum(self) -> None:
        """Store one example: the sum of the lanes."""
        code, grid = self._code, self._slot.grid
        for row in code.range(0, grid.rows):
            for column in code.range(0, grid.columns):
                entry = self._entry(self._near, row * grid.pitch + column)
                total = entry.load(self._dtype, self._lanes)
                while (half := total.width // 2) > 0:
                    low, high = (code.shuffle(total, total, range(i, i + half)) for i in (0, half))
                    total = low + high
                self._far.offset((row * grid.columns + column) * self._bytes).store(total)

    def _entry(self, near: Value, position: Index) -> Value:
        return near.offset(position * (self._lanes * self._bytes))

    def _blocks(self) -> Iterator[tuple[Value, Value, int]]:
        """Where each used block of entries starts in the array and in the slot, and its length."""
        code, (rows, columns, pitch) = self._code, self._slot.grid
        if pitch == columns:
            rows, columns = 1, self._size
        longest = self._lanes if self._lanes > 1 else CACHE_LINE // self._bytes
        length = min(longest, 1 << (columns.bit_length() - 1))
        starts = np.minimum(np.arange(0, columns, length), columns - length)
        row = np.arange(rows)[:, None]
        pairs = np.stack([row * columns + starts, row * pitch + starts], -1).reshape(-1, 2)
        pairs = pairs[self._slot.is_used[pairs[:, :1] + np.arange(length)].any(axis=1)]
        offsets = pairs * [self._bytes, self._lanes * self._bytes]
        for block in code.range(0, len(pairs)):
            if isinstance(block, Value):
                pair = code.table(offsets.astype(INDEX)).offset(16 * block)
                far, near = pair.load(INDEX), pair.offset(8).load(INDEX)
            else:
                far, near = offsets[block].tolist()
            yield self._far.offset(far), self._near.offset(near), length
