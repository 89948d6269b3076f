"""The arithmetic of larger matrices, as loops over scratch memory."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Sequence

import numpy as np

from gaussjax._fusion.ir.entries import Entries
from gaussjax._fusion.ir.program import Program
from gaussjax._fusion.llvm import elementwise, nodes
from gaussjax._fusion.llvm.builder import Function
from gaussjax._fusion.llvm.graph import Graph
from gaussjax._fusion.llvm.matrices import Matrix, Routines
from gaussjax._fusion.llvm.memory import Slot, Vectors
from gaussjax._fusion.llvm.nodes import Node
from gaussjax._fusion.llvm.schedule import Loop, Schedule, Term
from gaussjax._fusion.llvm.values import BOOL, INDEX, INT32, Index, Value


class Looped:
    """An `Arithmetic` whose code grows with the number of steps, and not with their size."""

    def __init__(self, program: Program, are_shared: Sequence[bool], vectors: Vectors) -> None:
        self._schedule = Schedule(graph := Graph(program, are_shared, vectors))
        self.scratch_bytes = self._schedule.scratch_bytes
        self.inputs = [self._slot(node) if node.in_scratch else None for node in graph.inputs]
        self.outputs = list(map(self._slot, graph.outputs))

    def _slot(self, node: Node) -> Slot:
        is_used = self._schedule.is_live[node.entries].ravel()
        return Slot(int(self._schedule.offsets[node.first]), node.dtype, node.grid, is_used)

    def emit(self, code: Function, scratch: Value, arguments: Sequence[Value]) -> None:
        emitter = _Emitter(self._schedule, code, scratch, arguments)
        for guard, tasks in itertools.groupby(self._schedule.tasks, lambda task: task.node.guard):
            with code.when(emitter.holds(guard)) if guard else contextlib.nullcontext():
                for task in tasks:
                    if isinstance(task, Loop):
                        emitter.loop(task)
                    else:
                        emitter.routine(task.node)


class _Emitter:
    def __init__(
        self, schedule: Schedule, code: Function, scratch: Value, arguments: Sequence[Value]
    ) -> None:
        self._schedule, self._graph = schedule, schedule.graph
        self._code, self._scratch, self._arguments = code, scratch, arguments
        self._vectors = schedule.graph.vectors
        self._routines = Routines(code, self._vectors)

    def holds(self, guard: nodes.Guard) -> Value:
        tests = []
        for flag, case in guard:
            flags = self._load(Term(np.full((1, 1, 1), flag), BOOL), 0, 0)
            tests.append(self._code.any(flags if case else flags ^ 1))
        return functools.reduce(operator.and_, tests)

    def routine(self, node: Node) -> None:
        routines, recipe = self._routines, node.recipe

        def out(*shape: int) -> Matrix:
            entries = node.entries.reshape(shape)
            return self._matrix(nodes.Strided(entries, 1 if shape[1] == 1 else node.grid.pitch, 1))

        match recipe:
            case nodes.Transpose(source):
                routines.transpose(self._matrix(source), out(*source.entries.T.shape))
            case nodes.Product(left, right):
                shape = len(left.entries), right.entries.shape[1]
                is_live = self._schedule.is_live[node.entries].reshape(shape)
                routines.product(self._matrix(left), self._matrix(right), out(*shape), is_live)
            case nodes.Solve(lower, b):
                routines.solve(self._matrix(lower), self._matrix(b), out(*b.entries.shape))
            case nodes.Cholesky(a):
                routines.cholesky(self._matrix(a), out(*a.entries.shape))
            case nodes.Orthogonalise(a):
                columns = nodes.Strided(node.entries[: len(a)], node.grid.pitch, 1)
                routines.orthogonalise(self._matrix(columns))

    def loop(self, loop: Loop) -> None:
        code, dtype = self._code, loop.node.dtype
        count, outputs, span = loop.targets.shape
        width = self._vectors.lanes * span

        def value(vector: Index, term: Index) -> Value:
            return code.widened(self._evaluate(loop.value, vector, term, {}), dtype, width)

        for vector in code.range(0, count):
            if loop.index is not None:
                self._indexed(loop, self._evaluate(loop.index, vector, 0, {}), vector)
            elif loop.fold is None:
                self._address(loop.targets, vector, 0).store(value(vector, 0))
            else:
                total = [code.constant(_neutral(loop.fold, dtype), dtype, width)]
                for term in code.range(0, loop.value.operands[0].entries.shape[1], total):
                    total[0] = elementwise.apply(
                        code, loop.fold, dtype, *total, value(vector, term)
                    )
                    if outputs > 1:
                        self._address(loop.targets, vector, term).store(total[0])
                if outputs == 1:
                    self._address(loop.targets, vector, 0).store(total[0])

    def _evaluate(self, term: Term, i: Index, k: Index, known: dict[Term, Value]) -> Value:
        if term not in known:
            if term.name is None:
                known[term] = self._load(term, i, k)
            else:
                operands = [self._evaluate(operand, i, k, known) for operand in term.operands]
                known[term] = elementwise.apply(self._code, term.name, term.dtype, *operands)
        return known[term]

    def _load(self, term: Term, i: Index, k: Index) -> Value:
        entries, node = term.entries, self._graph.node_at(term.entries.flat[0])
        if isinstance(node.recipe, nodes.Constant) and (entries == entries.flat[0]).all():
            return self._code.constant(node.recipe.values[entries.flat[0] - node.first], node.dtype)
        span = entries.shape[-1] if np.diff(entries).any() else 1
        return self._address(entries, i, k).load(term.dtype, self._lanes(node) * span)

    def _indexed(self, loop: Loop, index: Value, i: Index) -> None:
        """One entry of a gather or a scatter. Indices are clamped, so any value is safe."""
        code, dtype, recipe = self._code, loop.node.dtype, loop.node.recipe
        assert isinstance(recipe, nodes.Gather | nodes.Scatter)
        entries = loop.value.entries if isinstance(recipe, nodes.Gather) else loop.targets
        node, (_, stride, length) = self._graph.node_at(entries.flat[0]), recipe.lookup
        index = code.intrinsic("smin", code.intrinsic("smax", index, 0), length - 1)
        distance = elementwise.apply(code, nodes.COPY, INT32, index)
        distance *= stride * self._schedule.entry_bytes(node)
        if index.width > 1 and node.in_scratch:
            distance += code.constant(dtype.itemsize * np.arange(index.width), INT32, index.width)
        address = self._address(entries, i, 0).offset(distance)
        found = (
            address.load(dtype, self._lanes(node)) if index.width == 1 else address.gather(dtype)
        )
        if isinstance(recipe, nodes.Gather):
            self._address(loop.targets, i, 0).store(code.widened(found, dtype, self._vectors.lanes))
        else:
            total = found + self._evaluate(loop.value, i, 0, {})
            (address.store if index.width == 1 else address.scatter)(total)

    def _lanes(self, node: Node) -> int:
        return self._vectors.lanes if node.in_scratch else 1

    def _base(self, node: Node) -> Value:
        match node.recipe:
            case nodes.Constant(values):  # the last vector of a row may be read past its end
                return self._code.table(np.pad(values, (0, self._vectors.span)))
            case nodes.Argument(position, is_shared=True):
                return self._arguments[position]
        return self._scratch

    def _address(self, entries: Entries, i: Index, k: Index) -> Value:
        """Of the vector `entries[i, k]`."""
        offsets = self._schedule.offsets[entries[..., 0]]
        first = int(offsets[0, 0])
        down, across = offsets[:, 0] - first, offsets[0] - first
        if np.array_equal(offsets, first + down[:, None] + across):
            distance = self._look_up(down, i) + self._look_up(across, k)
        else:
            distance = self._look_up(offsets.ravel() - first, i * len(across) + k)
        return self._base(self._graph.node_at(entries.flat[0])).offset(distance).offset(first)

    def _look_up(self, offsets: np.ndarray, i: Index) -> Index:
        """`offsets[i]`, for offsets that start at zero."""
        if not isinstance(i, Value) or not offsets.any():
            return 0 if isinstance(i, Value) else int(offsets[i])
        if np.array_equal(offsets, offsets[1] * np.arange(len(offsets))):
            return i * int(offsets[1])
        return self._code.table(offsets.astype(INT32)).offset(4 * i).load(INT32).cast("sext", INDEX)

    def _matrix(self, strided: nodes.Strided) -> Matrix:
        entries, down, across = strided
        node = self._graph.node_at(entries[0, 0])
        start = self._base(node).offset(int(self._schedule.offsets[entries[0, 0]]))
        size = self._schedule.entry_bytes(node)
        return Matrix(
            start, entries.shape, down * size, across * size, node.dtype, self._lanes(node)
        )


def _neutral(name: str, dtype: np.dtype) -> float:
    if name not in ("max", "min"):
        return name == "and"
    limits = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return limits[name == "min"]
