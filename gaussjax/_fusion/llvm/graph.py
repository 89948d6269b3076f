"""Turns a program on larger matrices into a list of nodes, each filled by loops."""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np

from gaussjax._fusion.ir.entries import COMMUTATIVE, Entries, Interpreter
from gaussjax._fusion.ir.program import Program, Shape, Step, shape_of
from gaussjax._fusion.ir.table import TABLE, branches, indexed_axis
from gaussjax._fusion.ir.unrolled import forward_form
from gaussjax._fusion.llvm import nodes
from gaussjax._fusion.llvm.matrices import orthogonalised_columns
from gaussjax._fusion.llvm.memory import Grid, Vectors
from gaussjax._fusion.llvm.nodes import COPY, Map, Node, Recipe, Strided
from gaussjax._fusion.llvm.values import BOOL

_PARTIAL_SUMS = 16  # of a long sum, to keep its rounding error small


class Graph(Interpreter):
    """`nodes` are in the order of their making; `inputs` and `outputs` are among them."""

    def __init__(self, program: Program, are_shared: Sequence[bool], vectors: Vectors) -> None:
        self.vectors, self._span = vectors, vectors.span
        self.nodes: list[Node] = []
        self.size = 0
        self._firsts: list[int] = []
        self._guard: nodes.Guard = ()
        self._copies: dict[Any, Entries] = {}
        arguments = []
        for i, (atom, is_shared) in enumerate(zip(program.inputs, are_shared, strict=True)):
            recipe, grid = nodes.Argument(i, is_shared and self._span == 1), Grid.of(shape_of(atom))
            own = grid._replace(pitch=grid.columns) if recipe.is_shared else None
            arguments.append(self._add(shape_of(atom), atom.aval.dtype, recipe, own))
        self.inputs = list(self.nodes)
        self.outputs = list(map(self._whole, self.interpret(program, arguments)))

    def node_at(self, entry: Any) -> Node:
        return self.nodes[bisect.bisect(self._firsts, entry) - 1]

    def owners(self, entries: Entries) -> list[Node]:
        if (node := self.node_at(entries.min())) is self.node_at(entries.max()):
            return [node]
        return [
            self.nodes[i - 1] for i in np.unique(np.searchsorted(self._firsts, entries, "right"))
        ]

    def constant(self, values: Any) -> Entries:
        values = np.asarray(values)
        bits = values.view(f"u{values.itemsize}")
        if self._span == 1 or (bits == bits.flat[0]).all():  # equal numbers are one entry
            distinct, which = np.unique(bits, return_inverse=True)
            recipe = nodes.Constant(distinct.view(values.dtype))
            return np.asarray(
                self._add(distinct.shape, values.dtype, recipe)[which.reshape(bits.shape)]
            )
        grid = Grid.of(values.shape, self._span)
        padded = np.zeros(grid.size, values.dtype)
        padded[grid.positions().reshape(values.shape)] = values
        return self._add(values.shape, values.dtype, nodes.Constant(padded))

    def apply(self, name: str, dtype: np.dtype, *operands: Entries) -> Entries:
        arrays = np.broadcast_arrays(*operands)
        shape = arrays[0].shape
        # Along an axis where every operand repeats, so does the result.
        once = tuple(
            slice(None if any(x.strides[i] for x in arrays) else 1) for i in range(len(shape))
        )
        arrays = tuple(x[(*once, ...)] for x in arrays)
        known = list(map(self._known, arrays))
        if all(values is not None for values in known):
            with np.errstate(all="ignore"):
                result = self.constant(np.asarray(TABLE[name].meaning(*known), dtype))
        elif self._suits_transposing(arrays):
            result = self._map(name, dtype, [x.T for x in arrays]).T
        else:
            result = self._map(name, dtype, arrays)
            result = self._mirrored(result) if _is_symmetric(name, arrays) else result
        return np.broadcast_to(result, shape)

    def fold(self, name: str, dtype: np.dtype, terms: Entries, *, running: bool) -> Entries:
        if name == "add" and not running and terms.ndim == 1 and len(terms) >= 2 * _PARTIAL_SUMS:
            whole = len(terms) - len(terms) % _PARTIAL_SUMS
            groups = terms[:whole].reshape(-1, _PARTIAL_SUMS)
            partial = self._fold(name, dtype, groups, running=False)
            left_over = [self.joinable(terms[whole:])] if whole < len(terms) else []
            terms = np.concatenate([partial, *left_over])
        return self._fold(name, dtype, terms, running=running)

    def _fold(self, name: str, dtype: np.dtype, terms: Entries, *, running: bool) -> Entries:
        grid = Grid.of(terms.shape[1:], self._span)
        rows = terms.reshape(-1, grid.columns)
        span = self._span if grid.columns > 1 else 1
        operand = (self._along_rows(rows) if span > 1 else rows).reshape(len(terms), grid.rows, -1)
        recipe = Map(COPY, (operand,), span, name, running)
        if running:
            return self._add(terms.shape, dtype, recipe, grid._replace(rows=len(rows)))
        return self._add(terms.shape[1:], dtype, recipe)

    def product(self, dtype: np.dtype, left: Entries, right: Entries) -> Entries:
        if len(right) == 1:
            return self.apply("mul", dtype, left, right)
        is_awkward = self._span > 1 and len(left) > 1 and not _has_whole_rows(right)
        if is_awkward and (right.shape[1] == 1 or _has_whole_rows(left.T)):
            return self._product(dtype, right.T, left.T).T
        result = self._product(dtype, left, right)
        return self._mirrored(result) if np.array_equal(left, right.T) else result

    def joinable(self, entries: Entries) -> Entries:
        if self.node_at(entries.flat[0]).in_scratch:
            return entries
        if (entries == entries.flat[0]).all():
            return np.broadcast_to(self._copy(np.asarray(entries.flat[0])), entries.shape)
        return self._copy(entries)

    def other(self, step: Step, dtype: np.dtype, operands: list[Entries]) -> Sequence[Entries]:
        match step.primitive.name:
            case "cholesky":
                a = self._strided(operands[0], in_rows=True, only=np.triu_indices)
                return [self._add(a.entries.shape, dtype, nodes.Cholesky(a)).T]
            case "triangular_solve":
                lower, b, restore = forward_form(step, *operands)
                triangle = self._strided(lower, only=np.tril_indices)
                recipe = nodes.Solve(triangle, self._strided(b, in_rows=True))
                return [restore(self._add(b.shape, dtype, recipe))]
            case "qr" | "gaussjax_gram_schmidt":
                return self._qr(dtype, *operands)
            case "cond":
                return self._either(step, operands[0], operands[1:])
        return [self._indexed(step, dtype, *operands)]

    def _add(self, shape: Shape, dtype: Any, recipe: Recipe, grid: Grid | None = None) -> Entries:
        node = Node(self.size, grid or Grid.of(shape, self._span), dtype, recipe, self._guard)
        self.nodes.append(node)
        self._firsts.append(node.first)
        self.size += node.grid.size + 1  # the gap keeps a run of numbers within one node
        return node.entries.reshape(shape)

    def _known(self, entries: Entries) -> np.ndarray | None:
        node = self.node_at(entries.flat[0])
        is_known = isinstance(node.recipe, nodes.Constant)
        return node.recipe.values[entries - node.first] if is_known else None  # type: ignore[union-attr]

    def _map(self, name: str, dtype: np.dtype, operands: Sequence[Entries]) -> Entries:
        grid = Grid.of(operands[0].shape)
        span = self._span if grid.columns > 1 else 1
        rows = [x.reshape(grid.rows, grid.columns) for x in operands]
        readable = tuple((self._along_rows(x) if span > 1 else x)[None] for x in rows)
        return self._add(operands[0].shape, dtype, Map(name, readable, span))

    def _mirrored(self, square: Entries) -> Entries:
        """The upper triangle in both halves, unless that would break up the vectors."""
        return np.minimum(square, square.T) if self._span == 1 else square

    def _suits_transposing(self, operands: Sequence[Entries]) -> bool:
        if self._span == 1 or operands[0].ndim != 2 or 1 in operands[0].shape:
            return False
        awkward = [sum(not _is_readable(x.T if turn else x) for x in operands) for turn in (0, 1)]
        return awkward[1] < awkward[0]

    def _along_rows(self, rows: Entries) -> Entries:
        """The same matrix, with each row either one run of entries or one entry repeated."""
        return rows if _is_readable(rows) else self._copy(rows)

    def _copy(self, entries: Entries) -> Entries:
        """The same values in a node of their own, in order."""
        key = self._guard, entries.shape, entries.tobytes()
        if key not in self._copies:
            grid, dtype = Grid.of(entries.shape), self.node_at(entries.flat[0]).dtype
            rows = entries.reshape(grid.rows, grid.columns)
            recipe: Recipe = Map(COPY, (rows[None],), 1)
            if self._span > 1 and grid.columns > 1:
                if _is_readable(rows):
                    recipe = Map(COPY, (rows[None],), self._span)
                elif (known := self._known(entries)) is not None:
                    recipe = Map(COPY, (self.constant(known.reshape(1, *rows.shape)),), self._span)
                elif (source := self._fitted(rows.T)) and grid.rows > 1 and source.across == 1:
                    recipe = nodes.Transpose(source)
            self._copies[key] = self._add(entries.shape, dtype, recipe)
        return self._copies[key]

    def _whole(self, entries: Entries) -> Node:
        node = self.node_at(entries.flat[0])
        if not node.in_scratch or not np.array_equal(node.entries.ravel(), entries.ravel()):
            return self.node_at(self._copy(entries).flat[0])
        return node

    def _fitted(self, entries: Entries, only: Any = None) -> Strided | None:
        """`only` gives the indices of the triangle that counts, if not all do."""
        rows, columns = entries.shape
        first = entries[0, 0]
        if only is None:
            down = entries[min(1, rows - 1), 0] - first
            across = entries[0, min(1, columns - 1)] - first
        else:
            is_lower = only is np.tril_indices
            corner = entries[-1, 0] if is_lower else entries[0, -1]
            near, far = np.array([corner - first, entries[-1, -1] - corner]) // max(rows - 1, 1)
            down, across = (near, far) if is_lower else (far, near)
        even = first + down * np.arange(rows)[:, None] + across * np.arange(columns)
        counted = only(rows) if only else ...
        if np.array_equal(even[counted], entries[counted]) and len(self.owners(even)) == 1:
            return Strided(even, int(down), int(across)) if even.min() >= 0 else None
        return None

    def _strided(self, entries: Entries, *, in_rows: bool = False, only: Any = None) -> Strided:
        """If `in_rows`, vectors can be read along its rows."""
        fitted = self._fitted(entries, only)
        needs_runs = in_rows and self._span > 1 and entries.shape[1] > 1
        if fitted is None or (needs_runs and fitted.across != 1):
            fitted = self._fitted(self._copy(entries))
        assert fitted is not None
        return fitted

    def _product(self, dtype: np.dtype, left: Entries, right: Entries) -> Entries:
        recipe = nodes.Product(self._strided(left), self._strided(right, in_rows=True))
        return self._add((len(left), right.shape[1]), dtype, recipe)

    def _qr(self, dtype: np.dtype, a: Entries) -> list[Entries]:
        height, count = a.shape
        a = self._along_rows(a) if self._span > 1 else a
        padded = orthogonalised_columns(count, self.vectors)
        grid = Grid(height + 1 + count, count, Grid.of((2, max(padded, 2)), self._span).pitch)
        all_three = self._add((grid.rows, count), dtype, nodes.Orthogonalise(a), grid)
        columns, scale, r = np.split(all_three, [height, height + 1])
        is_upper, zero = self.constant(np.tri(count, dtype=bool).T), self.constant(dtype.type(0))
        return [
            self.apply("mul", dtype, columns, scale),
            self.apply("select_n", dtype, is_upper, zero, r),
        ]

    def _either(self, step: Step, index: Entries, operands: list[Entries]) -> list[Entries]:
        """Each lane picks its branch; one that no lane picks is skipped."""
        zero = self.constant(np.zeros((), self.node_at(index).dtype))
        flag, outer = self.joinable(self.apply("gt", BOOL, index, zero)), self._guard
        results = []
        for case, branch in enumerate(branches(step)):
            self._guard = (*outer, (int(flag), bool(case)))
            results.append(self.interpret(branch, operands))
        self._guard = outer
        return [
            self.apply("select_n", atom.aval.dtype, flag, *pair)
            for atom, *pair in zip(step.outvars, *results, strict=True)
        ]

    def _indexed(
        self, step: Step, dtype: np.dtype, x: Entries, indices: Entries, *updates: Entries
    ) -> Entries:
        axis, indices = indexed_axis(step), indices[..., 0]
        assert axis is not None
        length, known = x.shape[axis], self._known(indices)
        if known is not None and not updates:
            return np.asarray(x.take(known, axis, mode="clip"))
        even = Grid.of(x.shape, self._span).positions().reshape(x.shape)
        if not updates:
            even = x if self._fitted(np.moveaxis(x, axis, 0).reshape(length, -1)) else self._copy(x)
        starts = np.asarray(even.take(np.zeros_like(indices), axis))
        stride = int(np.diff(even, axis=axis).flat[0]) if length > 1 else 0
        spread = indices.reshape(indices.shape + (1,) * (x.ndim - 1 - axis))
        lookup = nodes.Lookup(np.broadcast_to(spread, starts.shape), stride, length)
        if updates:
            return self._add(x.shape, dtype, nodes.Scatter(x, updates[0], starts, lookup))
        return self._add(starts.shape, dtype, nodes.Gather(starts, lookup))


def _is_symmetric(name: str, operands: Sequence[Entries]) -> bool:
    first, last = operands[0], operands[-1]
    if first.ndim != 2 or first.shape[0] != first.shape[1]:
        return False
    is_swapped = name in COMMUTATIVE and np.array_equal(first, last.T)
    return is_swapped or all(np.array_equal(x, x.T) for x in operands)


def _has_whole_rows(rows: Entries) -> bool:
    return rows.shape[1] > 1 and bool((np.diff(rows) == 1).all())


def _is_readable(rows: Entries) -> bool:
    return not rows.strides[1] or _has_whole_rows(rows) or not np.diff(rows).any()
