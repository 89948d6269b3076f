"""Decides which entries of a graph to compute, which nodes to merge, and where the rest lie."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gaussjax._fusion.ir.entries import Entries
from gaussjax._fusion.llvm import nodes
from gaussjax._fusion.llvm.graph import Graph
from gaussjax._fusion.llvm.memory import CACHE_LINE, in_lines
from gaussjax._fusion.llvm.nodes import Map, Node

_SLOW = ("div", "sqrt", "rsqrt", "log", "exp", "asinh")
_MOST_COPIES = 4  # of one node's code


@dataclass(eq=False)
class Term:
    """Entries with the axes (vector, term, position in the vector).

    They are loaded, unless `name` says how to compute them from `operands`.
    """

    entries: Entries
    dtype: np.dtype
    name: str | None = None
    operands: tuple["Term", ...] = ()


@dataclass(eq=False)
class Task:
    """Work that writes to `node`."""

    node: Node
    reads: set[Node] = field(default_factory=set)


@dataclass(eq=False, kw_only=True)
class Loop(Task):
    """Stores `value` at `targets`; with `index`, one of the two is moved by the node's lookup."""

    targets: Entries
    value: Term = field(init=False)
    index: Term | None = None
    fold: str | None = None
    terms: dict[bytes, Term] = field(default_factory=dict)


class Schedule:
    """`tasks` in order, and the offset in bytes of each entry from its node's kind of memory."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.is_live = np.zeros(graph.size, bool)
        self._readers: dict[Node, list[tuple[Loop, Term]]] = defaultdict(list)
        self._stored: set[Node] = set()
        results = Task(graph.outputs[0])
        for node in graph.outputs:
            self._require(results, node.entries)
        self.tasks: list[Task] = []
        for node in reversed(graph.nodes):  # so that every reader of a node is known
            if node in self._stored or node in self._readers:
                self.tasks += reversed(self._tasks_for(node))
        self.tasks.reverse()
        self.offsets = np.zeros(graph.size, np.int64)
        self.scratch_bytes = self._allocate(results)

    def entry_bytes(self, node: Node) -> int:
        return node.dtype.itemsize * (self.graph.vectors.lanes if node.in_scratch else 1)

    def _require(self, task: Task, entries: Any) -> None:
        """These entries must be in memory when `task` runs."""
        self.is_live[entries] = True
        owners = self.graph.owners(np.asarray(entries))
        task.reads.update(owners)
        self._stored.update(owners)

    def _term(self, loop: Loop, entries: Entries) -> Term:
        key = entries.tobytes()
        if key not in loop.terms:
            first, *others = self.graph.owners(entries)
            loop.terms[key] = Term(entries, first.dtype)
            if others:
                self._require(loop, entries)
            else:
                self.is_live[entries] = True
                loop.reads.add(first)
                self._readers[first].append((loop, loop.terms[key]))
        return loop.terms[key]

    def _tasks_for(self, node: Node) -> list[Task]:
        tasks: list[Task] = []
        match recipe := node.recipe:
            case nodes.Argument() | nodes.Constant():
                pass
            case Map():
                tasks = self._map(node, recipe)
            case nodes.Gather():
                live = self.is_live[node.entries].ravel()
                parts = node.entries, recipe.source, recipe.lookup.indices
                targets, source, indices = (x.reshape(-1, 1, 1)[live] for x in parts)
                tasks = [loop := Loop(node, targets=targets)]
                loop.value, loop.index = Term(source, node.dtype), self._term(loop, indices)
                self._require(loop, source + recipe.lookup.stride * np.arange(recipe.lookup.length))
            case nodes.Scatter():
                loop = self._copy(node, node.first + recipe.positions, recipe.updates, 1)
                loop.index = self._term(loop, recipe.lookup.indices.reshape(-1, 1, 1))
                tasks = [self._copy(node, node.entries, recipe.base, 1), loop]
            case _:
                tasks = self._routine(node, recipe)
        for task in tasks:
            for flag, _ in node.guard:
                self._require(task, flag)
        return tasks

    def _routine(self, node: Node, recipe: nodes.Routine) -> list[Task]:
        task = Task(node)
        match recipe:
            case nodes.Transpose():
                self._require(task, recipe.source.entries)
            case nodes.Product():
                live = self.is_live[node.entries].reshape(len(recipe.left.entries), -1)
                self._require(task, recipe.left.entries[live.any(axis=1)])
                self._require(task, recipe.right.entries[:, live.any(axis=0)])
            case nodes.Solve():
                self._require(task, recipe.lower.entries[np.tri(len(recipe.b.entries), dtype=bool)])
                self._require(task, recipe.b.entries)
            case nodes.Cholesky():
                self._require(task, recipe.a.entries[np.tri(len(recipe.a.entries), dtype=bool).T])
            case nodes.Orthogonalise():
                span = self.graph.vectors.span
                return [self._copy(node, node.entries[: len(recipe.a)], recipe.a, span), task]
        return [task]

    def _copy(self, node: Node, targets: Entries, values: Entries, span: int) -> Loop:
        shape = -1, (targets.shape[-1] if span > 1 else 1)
        rows, columns = _vectors(np.ones(targets.reshape(shape).shape, bool), span)
        loop = Loop(node, targets=targets.reshape(shape)[rows, columns][:, None])
        loop.value = self._term(loop, values.reshape(shape)[rows, columns][:, None])
        return loop

    def _map(self, node: Node, recipe: Map) -> list[Task]:
        targets = node.entries.reshape(-1, *recipe.operands[0].shape[1:])
        rows, columns = _vectors(self.is_live[targets].any(axis=0), recipe.span)
        if self._merge(node, recipe, len(rows)):
            return []

        def in_vectors(entries: Entries) -> Entries:
            return entries[:, rows, columns].swapaxes(0, 1)

        loop = Loop(node, targets=in_vectors(targets), fold=recipe.fold)
        operands = tuple(self._term(loop, in_vectors(x)) for x in recipe.operands)
        loop.value = Term(loop.targets, node.dtype, recipe.name, operands)
        return [loop]

    def _merge(self, node: Node, recipe: Map, count: int) -> bool:
        """Compute `node` inside the loops that read it, if that costs less than storing it."""
        readers = self._readers[node]
        reads = sum(term.entries[..., 0].size for _, term in readers)
        if (
            node in self._stored
            or recipe.fold
            or len(readers) > _MOST_COPIES
            or reads > (1.2 if recipe.name in _SLOW else 2.2) * count
            or any(loop.node.guard != node.guard for loop, _ in readers)
        ):
            return False
        merged = []
        for _, term in readers:
            rows, columns = np.divmod(term.entries - node.first, node.grid.pitch)
            merged.append([x[0, rows, columns] for x in recipe.operands])
            if not all(_is_one_load(x, term.entries) for x in merged[-1]):
                return False
        for (loop, term), operands in zip(readers, merged, strict=True):
            term.name, term.operands = recipe.name, tuple(self._term(loop, x) for x in operands)
            loop.reads.discard(node)
        return True

    def _allocate(self, results: Task) -> int:
        """First fit, reusing what no later task reads, so that scratch memory stays in cache."""
        last_use = {
            node: task for task in (*self.tasks, results) for node in (task.node, *task.reads)
        }
        taken: dict[Node, range] = {}
        needed = 0

        def place(node: Node) -> None:
            nonlocal needed
            size, start = in_lines(node.grid.size * self.entry_bytes(node)), 0
            if node.in_scratch:
                for other in sorted(taken.values(), key=lambda other: other.start):
                    if start + size <= other.start:
                        break
                    start = other.stop
                taken[node], needed = range(start, start + size), max(needed, start + size)
            own = self.offsets[node.first :][: node.grid.size]
            own[:] = start + self.entry_bytes(node) * np.arange(node.grid.size)

        made = {task.node for task in self.tasks}
        for node in self.graph.nodes:
            if node in last_use and node not in made:
                place(node)
        for task in self.tasks:
            if task.node not in taken:
                place(task.node)
            for node in task.reads:
                if last_use[node] is task:
                    taken.pop(node, None)
        return needed + 2 * CACHE_LINE  # the last vector of a row may be read past its end


def _vectors(is_live: np.ndarray, span: int) -> tuple[np.ndarray, np.ndarray]:
    """The row and columns of each vector with a live entry. Past a row's end, its last repeats."""
    length = is_live.shape[1]
    rows, vectors = np.nonzero(np.logical_or.reduceat(is_live, np.arange(0, length, span), axis=1))
    return rows[:, None], np.minimum(span * vectors[:, None] + np.arange(span), length - 1)


def _is_one_load(entries: Entries, reader: Entries) -> bool:
    """Whether each vector is a run, as in `reader`, or else each is one entry repeated."""
    steps = np.diff(entries)
    return not steps.any() or np.array_equal(steps, np.diff(reader))
