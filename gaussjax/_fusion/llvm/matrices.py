"""Products, solves and factorisations, as loops that hold a block of the result in registers.

A block has a few rows and a few vectors. The last block along an axis overlaps its neighbour,
whose entries it computes again, so no loop has a remainder.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from gaussjax._fusion.llvm.builder import Function
from gaussjax._fusion.llvm.elementwise import multiply_add, sqrt
from gaussjax._fusion.llvm.memory import Vectors, ceiling
from gaussjax._fusion.llvm.shuffles import transposed
from gaussjax._fusion.llvm.values import INDEX, INT32, Index, Value

Block: TypeAlias = dict[tuple[int, int], Value]


@dataclass(frozen=True)
class Matrix:
    """A matrix in memory, with strides in bytes. `lanes` is one if examples share it."""

    start: Value
    shape: tuple[int, ...]
    down: int
    across: int
    dtype: np.dtype
    lanes: int

    def at(self, row: Index, column: Index) -> "Matrix":
        """The matrix that starts at this entry."""
        return replace(self, start=self.start.offset(row * self.down + column * self.across))

    @property
    def T(self) -> "Matrix":
        return replace(self, shape=self.shape[::-1], down=self.across, across=self.down)

    def load(self, row: Index, column: Index, span: int = 1) -> Value:
        return self.at(row, column).start.load(self.dtype, self.lanes * span)

    def store(self, row: Index, column: Index, value: Value, span: int = 1) -> None:
        self.at(row, column).start.store(value.code.widened(value, self.dtype, self.lanes * span))


class Routines:
    """Emits each routine for the given shapes and strides."""

    def __init__(self, code: Function, vectors: Vectors) -> None:
        self._code, self._vectors = code, vectors

    def product(self, left: Matrix, right: Matrix, out: Matrix, is_live: np.ndarray) -> None:
        """Only the blocks with a live entry."""
        span, count, height, length = self._blocks(out)
        corners = [
            (i, j)
            for j in span * _starts(count, length)
            for i in _starts(out.shape[0], height)
            if is_live[i : i + height, j : j + span * length].any()
        ]
        for i, j in self._visit(corners):
            zero = self._code.constant(0, out.dtype, self._vectors.lanes * span)
            sums = dict.fromkeys(_block(height, length, span), zero)
            sums = self._accumulate(sums, left.at(i, 0), right.at(0, j), left.shape[1], span, 1)
            self._store(out.at(i, j), sums, span)

    def solve(self, lower: Matrix, b: Matrix, out: Matrix) -> None:
        span, count, height, length = self._blocks(out)
        height = min(height, 6)  # its triangle is straight-line code
        for i in self._steps(0, out.shape[0], height):
            corner = lower.at(i, i)
            triangle = {(r, c): corner.load(r, c) for r in range(height) for c in range(r + 1)}
            inverses = [1 / triangle[r, r] for r in range(height)]
            for vector in self._steps(0, count, length):
                self._substitute(
                    lower, b, out, (i, span * vector), triangle, inverses, length, span
                )

    def cholesky(self, a: Matrix, out: Matrix) -> None:
        """Rows of the upper factor: a block on the diagonal, then substitution to its right."""
        span, count, height, length = self._blocks(out, longest=4 if self._vectors.span == 1 else 2)
        height = min(height, 4)
        for i in self._steps(0, out.shape[0], height):
            corner, above = a.at(i, i), out.at(0, i)
            upper = {
                (r, c): self._wide(corner.load(r, c)) for c in range(height) for r in range(c + 1)
            }
            upper = self._accumulate(upper, above.T, above, i, 1, -1)
            inverses = []
            for r in range(height):
                upper[r, r] = sqrt(upper[r, r])
                inverses.append(1 / upper[r, r])
                for c in range(r + 1, height):
                    upper[r, c] *= inverses[r]
                for c, k in itertools.combinations_with_replacement(range(r + 1, height), 2):
                    upper[c, k] = multiply_add(-upper[r, c], upper[r, k], upper[c, k])
            triangle = {(c, r): value for (r, c), value in upper.items()}
            for vector in self._steps((i + height) // span, count, length):
                self._substitute(
                    out.T, a, out, (i, span * vector), triangle, inverses, length, span
                )
            self._store(out.at(i, i), upper, 1)

    def orthogonalise(self, columns: Matrix) -> None:
        """Modified Gram-Schmidt in place, on a few columns at a time. See `nodes.Orthogonalise`."""
        code, span, (height, count) = self._code, self._vectors.span, columns.shape
        scale, r = columns.at(height, 0), columns.at(height + 1, 0)
        width = span * _columns_at_once(count, self._vectors)
        places = range(0, width, span)
        for panel in code.range(0, ceiling(count, width)):
            first = panel * width
            own = columns.at(0, first)
            for j in code.range(0, code.smaller(first + width, count)):
                j, pivot = code.widened(j, INDEX, 1), columns.at(0, j)
                zero = code.constant(0, columns.dtype, self._vectors.width)
                sums = {(0, c): zero for c in places}
                overlaps = self._accumulate(sums, pivot.T, own, height, span, 1)
                row = r.at(j, first)
                self._store(row, overlaps, span)
                with code.when(j >= first):
                    square = r.load(j, j)
                    scale.store(0, j, code.select(square <= 0, 0, 1 / sqrt(square)))
                inverse, ahead, shares = scale.load(0, j), (j - first).cast("trunc", INT32), {}
                for c in places:
                    row.store(0, c, overlap := overlaps[0, c] * inverse, span)
                    is_later = code.constant(range(c, c + span), INT32, span) > ahead
                    shares[c] = code.select(is_later, -overlap * inverse, 0)
                for i in code.range(0, height):
                    entry, target = self._wide(pivot.load(i, 0), span), own.at(i, 0)
                    for c, share in shares.items():
                        target.store(
                            0, c, multiply_add(entry, share, target.load(0, c, span)), span
                        )

    def transpose(self, source: Matrix, out: Matrix) -> None:
        span, (rows, columns) = self._vectors.span, source.shape
        starts = (_starts(max(length, span), span) for length in (rows, columns))
        for i, j in self._visit(list(itertools.product(*starts))):
            corner, target = source.at(i, j), out.at(j, i)
            block = [corner.load(min(k, rows - 1), 0, span) for k in range(span)]
            for k, vector in enumerate(transposed(block)[:columns]):
                target.store(k, 0, vector, span)

    def _visit(self, corners: list[tuple[int, int]]) -> Iterator[list[Value]]:
        """One loop over them all, whose trips are short enough to prefetch between."""
        table = self._code.table(np.array(corners, INDEX))
        for block in self._code.range(0, len(corners)):
            yield [table.offset(16 * block + 8 * axis).load(INDEX) for axis in (0, 1)]

    def _blocks(self, out: Matrix, longest: int = 4) -> tuple[int, int, int, int]:
        """The span of a vector, the vectors in a row, and the rows and vectors in a block."""
        span = self._vectors.span if out.shape[1] > 1 else 1
        count, has_room = ceiling(out.shape[1], span), self._vectors.registers >= 32
        length = _even_share(count, longest if has_room else min(longest, 3))
        height = _even_share(out.shape[0], min((16 if has_room else 12) // length, 8))
        return span, count, height, length

    def _steps(self, start: Index, stop: int, size: int) -> Iterator[Index]:
        """The starts of blocks that cover from `start` to `stop`."""
        for step in self._code.range(0, (stop + size - 1 - start) // size):
            yield self._code.smaller(start + step * size, max(stop - size, 0))

    def _wide(self, x: Value, span: int = 1) -> Value:
        return self._code.widened(x, x.dtype, self._vectors.lanes * span)

    def _store(self, corner: Matrix, block: Block, span: int) -> None:
        for (row, column), value in block.items():
            corner.store(row, column, value, span)

    def _accumulate(
        self, block: Block, left: Matrix, right: Matrix, depth: Index, span: int, sign: int
    ) -> Block:
        """`block` ± the product of the first `depth` columns of `left` and rows of `right`."""
        sums = list(block.values())
        for k in self._code.range(0, depth, sums):
            column, row = left.at(0, k), right.at(k, 0)
            factors: list[dict[int, Any]] = [{}, {}]
            for n, (i, j) in enumerate(block):
                if i not in factors[0]:
                    entry = self._wide(column.load(i, 0), span)
                    factors[0][i] = entry if sign > 0 else -entry
                if j not in factors[1]:
                    factors[1][j] = self._wide(row.load(0, j, span), span)
                sums[n] = multiply_add(factors[0][i], factors[1][j], sums[n])
        return dict(zip(block, sums, strict=True))

    def _substitute(
        self,
        lower: Matrix,
        b: Matrix,
        out: Matrix,
        corner: tuple[Index, Index],
        triangle: Block,
        inverses: list[Value],
        length: int,
        span: int,
    ) -> None:
        """One block of L⁻¹b, from the rows above it, L's diagonal block and its inverse pivots."""
        (i, j), given = corner, b.at(*corner)
        places = _block(len(inverses), length, span)
        x = {(r, c): self._wide(given.load(r, c, span), span) for r, c in places}
        x = self._accumulate(x, lower.at(i, 0), out.at(0, j), i, span, -1)
        for r, inverse in enumerate(inverses):
            weights = [self._wide(-triangle[r, k], span) for k in range(r)]
            inverse = self._wide(inverse, span)
            for c in range(0, span * length, span):
                for k, weight in enumerate(weights):
                    x[r, c] = multiply_add(weight, x[k, c], x[r, c])
                x[r, c] *= inverse
        self._store(out.at(i, j), x, span)


def orthogonalised_columns(count: int, vectors: Vectors) -> int:
    """The room that `Routines.orthogonalise` needs in each row."""
    width = vectors.span * _columns_at_once(count, vectors)
    return width * ceiling(count, width)


def _columns_at_once(count: int, vectors: Vectors) -> int:
    """Fewer in a larger matrix, so that they stay in the first cache."""
    return _even_share(ceiling(count, vectors.span), min(max(512 // count, 3), 6))


def _even_share(count: int, most: int) -> int:
    """The smallest size that covers `count` in as few blocks as `most` does."""
    return ceiling(count, ceiling(count, most))


def _starts(count: int, size: int) -> np.ndarray:
    return np.minimum(np.arange(0, count, size), count - size)


def _block(height: int, length: int, span: int) -> list[tuple[int, int]]:
    return list(itertools.product(range(height), range(0, span * length, span)))
