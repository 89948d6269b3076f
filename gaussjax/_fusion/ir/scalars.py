"""A program as straight-line code on single entries, which small matrices keep in registers."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gaussjax._fusion.ir.entries import COMMUTATIVE, Entries, Interpreter
from gaussjax._fusion.ir.program import Program, Step, flatten, shape_of, trace
from gaussjax._fusion.ir.table import TABLE, Kind, branches, kind_of
from gaussjax._fusion.ir.unrolled import EXPANSIONS


class Load(NamedTuple):
    argument: int
    position: int  # in row-major order


class Constant(NamedTuple):
    value: Any


class Operation(NamedTuple):
    name: str
    dtype: np.dtype
    operands: tuple[int, ...]


class Branch(NamedTuple):
    """A program that runs only if `flag` holds in some example."""

    program: Program
    flag: int
    operands: list[Entries]


class Outcome(NamedTuple):
    """An entry of a branch's result, which may be anything if the branch did not run."""

    branch: int
    output: int
    position: int


Node: TypeAlias = Load | Constant | Operation | Branch | Outcome
Reader: TypeAlias = Callable[[int, int], Any]
"""Gives the entry of an argument or a result at a position."""


def is_straight(program: Program) -> bool:
    """Whether `ScalarProgram` takes this program of supported steps."""
    inner = (b for step in program.steps if kind_of(step) is Kind.BRANCH for b in branches(step))
    has_indices = any(kind_of(step) is Kind.INDEXED for step in program.steps)
    return not has_indices and all(map(is_straight, inner))


class ScalarProgram(Interpreter):
    """A list of nodes, one for each entry that is loaded, known or computed.

    Unless `inlines_branches`, the second branch of a `cond` stays whole, as a node of its own.
    """

    def __init__(self, program: Program, *, inlines_branches: bool = False) -> None:
        self.nodes: list[Node] = []
        self._inlines_branches = inlines_branches
        self._numbers: dict[Any, int] = {}
        self._skips_zeros = False  # only linear algebra may: elsewhere 0 * NaN must show
        arguments = [
            self._array(functools.partial(Load, i), shape_of(atom))
            for i, atom in enumerate(program.inputs)
        ]
        self.outputs = self.interpret(program, arguments)

    @functools.cached_property
    def needed(self) -> list[int]:
        """The nodes that the outputs depend on, in order."""
        needed = {int(number) for output in self.outputs for number in output.flat}
        for number in reversed(range(len(self.nodes))):
            match self.nodes[number] if number in needed else None:
                case Operation(operands=operands):
                    needed.update(operands)
                case Branch(flag=flag, operands=arrays):
                    needed.update([flag], *(x.ravel().tolist() for x in arrays))
                case Outcome(branch=branch):
                    needed.add(branch)
        return sorted(needed)

    def evaluate(
        self,
        load: Reader,
        apply: Callable[..., Any],
        branch: Callable[[Program, Any, Reader], Reader] | None = None,
    ) -> list[Iterator[Any]]:
        """Each output's entries in row-major order. Constants stay NumPy scalars.

        `apply` takes an operation's name, the dtype of its result, and its operands. `branch` runs
        a program on a flag and on arguments that it reads, and gives a reader of the results.
        """
        values: dict[int, Any] = {}

        def fetch(number: int) -> Any:
            match node := self.nodes[number]:
                case Load() if number not in values:
                    return load(*node)
                case Outcome() if number not in values:
                    return values[node.branch](node.output, node.position)
            return node.value if isinstance(node, Constant) else values[number]

        def read(number: int) -> Any:  # loaded at first use, to hold few registers
            values[number] = fetch(number)
            return values[number]

        for number in self.needed:
            match node := self.nodes[number]:
                case Operation():
                    values[number] = apply(node.name, node.dtype, *map(read, node.operands))
                case Branch(program, flag, arrays) if branch:
                    operand = lambda i, at, arrays=arrays: fetch(arrays[i].flat[at])  # noqa: E731
                    values[number] = branch(program, read(flag), operand)
        return [map(read, output.flat) for output in self.outputs]

    def constant(self, values: Any) -> Entries:
        values = np.asarray(values)
        return np.array(list(map(self._constant, values.flat)), int).reshape(values.shape)

    def apply(self, name: str, dtype: np.dtype, *operands: Entries) -> Entries:
        arrays = np.broadcast_arrays(*operands)
        rows = zip(*(x.ravel().tolist() for x in arrays), strict=True)
        numbers = [self._operation(name, dtype, row) for row in rows]
        return np.array(numbers, int).reshape(arrays[0].shape)

    def fold(self, name: str, dtype: np.dtype, terms: Entries, *, running: bool) -> Entries:
        partial = list(itertools.accumulate(terms, functools.partial(self.apply, name, dtype)))
        return np.asarray(partial if running else partial[-1])

    def product(self, dtype: np.dtype, left: Entries, right: Entries) -> Entries:
        self._skips_zeros = True
        terms = (
            self.apply("mul", dtype, a[:, None], b) for a, b in zip(left.T, right, strict=True)
        )
        total = functools.reduce(functools.partial(self.apply, "add", dtype), terms)
        self._skips_zeros = False
        return total

    def other(self, step: Step, dtype: np.dtype, operands: list[Entries]) -> Sequence[Entries]:
        if kind_of(step) is Kind.BRANCH:
            return self._either(step, operands[0], operands[1:])
        expansion = functools.partial(EXPANSIONS[step.primitive.name], step, lambda x: x)
        expanded = flatten(trace(expansion, (atom.aval for atom in step.invars)))
        self._skips_zeros = True
        results = self.interpret(expanded, operands)
        self._skips_zeros = False
        return results

    def _either(self, step: Step, index: Entries, operands: list[Entries]) -> list[Entries]:
        usual, rare = branches(step)
        flag = self.apply("gt", np.dtype(bool), index, self.constant(np.int32(0)))
        if self._inlines_branches:
            outcomes = self.interpret(rare, operands)
        else:
            branch = self._node(object(), Branch(rare, int(flag), operands))
            outcomes = [
                self._array(functools.partial(Outcome, branch, i), shape_of(atom))
                for i, atom in enumerate(rare.outputs)
            ]
        return [
            self.apply("select_n", atom.aval.dtype, flag, *pair)
            for atom, *pair in zip(
                rare.outputs, self.interpret(usual, operands), outcomes, strict=True
            )
        ]

    def _node(self, key: Any, node: Node) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.nodes)
            self.nodes.append(node)
        return self._numbers[key]

    def _array(self, node_at: Callable[[int], Node], shape: tuple[int, ...]) -> Entries:
        nodes = map(node_at, range(int(np.prod(shape))))
        return np.array([self._node(node, node) for node in nodes], int).reshape(shape)

    def _constant(self, value: np.generic) -> int:
        return self._node((value.dtype.char, value.tobytes()), Constant(value))

    def _operation(self, name: str, dtype: np.dtype, operands: tuple[int, ...]) -> int:
        known = [n.value if isinstance(n := self.nodes[i], Constant) else None for i in operands]
        has_known = any(value is not None for value in known)
        if has_known and (shortcut := self._shortcut(name, dtype, operands, known)) is not None:
            return shortcut
        # One node serves both orders, so symmetric matrices cost a triangle.
        order = sorted(operands) if name in COMMUTATIVE else operands
        return self._node((name, dtype.char, *order), Operation(name, dtype, operands))

    def _shortcut(
        self, name: str, dtype: np.dtype, operands: tuple[int, ...], known: list[Any]
    ) -> int | None:
        """The result's node, if its constant operands settle it."""
        if name == "select_n" and known[0] is not None:
            return operands[1 + int(known[0])]
        if all(value is not None for value in known):
            with np.errstate(all="ignore"):
                return self._constant(dtype.type(TABLE[name].meaning(*known)))
        if name in ("add", "sub") and known[1] == 0:
            return operands[0]
        if name == "add" and known[0] == 0:
            return operands[1]
        if self._skips_zeros and ((name == "mul" and 0 in known) or (name, known[0]) == ("div", 0)):
            return self._constant(dtype.type(0))
        if name == "mul":
            for factor, other in zip(known, reversed(operands), strict=True):
                if factor == 1:
                    return other
                if factor == 0.5:
                    return self._half_of(other)
        return None

    def _half_of(self, number: int) -> int | None:
        """x, if this node is x + x, as in the symmetric part of what is already symmetric."""
        node = self.nodes[number]
        if isinstance(node, Operation) and node.name == "add":
            first, second = node.operands
            return first if first == second else None
        return None


# Where `lax` has another name, or Mosaic has no rule for the primitive as it stands.
_RESPELLED: dict[str, Callable[..., Array]] = {
    "select_n": lambda which, if_false, if_true: jnp.where(which, if_true, if_false),
    "is_finite": lambda x: jnp.abs(x) < jnp.inf,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "not": lax.bitwise_not,
}


def apply_in_jax(name: str, dtype: np.dtype, *operands: Any) -> Array:
    """The `apply` of `ScalarProgram.evaluate` for entries that are JAX arrays."""
    if name == "convert_element_type":
        return lax.convert_element_type(operands[0], dtype)
    return (_RESPELLED.get(name) or getattr(lax, name))(*operands)
