"""How a kernel lays arrays out in its scratch memory: the contract of arithmetic and loading."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from gaussjax._fusion.ir.program import Shape
from gaussjax._fusion.llvm.builder import Function
from gaussjax._fusion.llvm.values import Value

CACHE_LINE = 64


class Vectors(NamedTuple):
    """What a vector holds: one entry of `lanes` examples, or `span` neighbours in a row of one."""

    lanes: int
    span: int = 1
    registers: int = 32

    @property
    def width(self) -> int:
        return self.lanes * self.span


class Grid(NamedTuple):
    """An array as rows that start `pitch` entries apart. An entry holds a number for each lane."""

    rows: int
    columns: int
    pitch: int

    @staticmethod
    def of(shape: Shape, span: int = 1) -> "Grid":
        """Rows are whole vectors, and not so many that a column would collide in the cache."""
        columns = next((n for n in reversed(shape) if n > 1), 1)
        rows, vectors = math.prod(shape) // columns, ceiling(columns, span)
        return Grid(rows, columns, span * (vectors + (rows > 1 and vectors % 16 == 0)))

    @property
    def size(self) -> int:
        return self.rows * self.pitch

    def positions(self) -> np.ndarray:
        """Of each entry, by row and column."""
        return np.arange(self.size).reshape(self.rows, self.pitch)[:, : self.columns]


class Slot(NamedTuple):
    """Where an argument or a result lies in scratch memory."""

    offset: int
    dtype: np.dtype
    grid: Grid
    is_used: np.ndarray  # for each entry in row-major order


class Arithmetic(Protocol):
    """A program on one tile of examples. Arguments that its lanes share are read where they lie."""

    inputs: list[Slot | None]
    outputs: list[Slot]
    scratch_bytes: int

    def emit(self, code: Function, scratch: Value, arguments: Sequence[Value]) -> None: ...


def ceiling(count: int, divisor: int) -> int:
    return -(-count // divisor)


def in_lines(size: int) -> int:
    """`size` bytes, rounded up to whole cache lines."""
    return CACHE_LINE * ceiling(size, CACHE_LINE)
