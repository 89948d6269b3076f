"""Evaluates a program one matrix entry at a time, each entry a vector of lanes.

Indexing happens here, at trace time, so what remains is elementwise and fits in registers.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gaussjax._fusion.program import Program, Step, bind, flatten, shape_of, trace
from gaussjax._fusion.unrolled import EXPANSIONS, Style

# NumPy's version of each operation, for the entries that are constants.
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide,
    "neg": np.negative, "abs": np.abs, "sign": np.sign, "max": np.maximum, "min": np.minimum,
    "sqrt": np.sqrt, "square": np.square, "log": np.log, "exp": np.exp, "is_finite": np.isfinite,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal, "and": np.logical_and, "or": np.logical_or, "not": np.logical_not,
    "select_n": np.where, "convert_element_type": np.asarray,
}  # fmt: skip


def _broadcast(x: np.ndarray, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    added = tuple(axis for axis in range(len(shape)) if axis not in broadcast_dimensions)
    return np.broadcast_to(np.expand_dims(x, added), shape)


def _slice(x: np.ndarray, *, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _pad(x: np.ndarray, fill: np.ndarray, *, padding_config: Any) -> np.ndarray:
    for axis, (before, after, between) in enumerate(padding_config):
        length = x.shape[axis]
        sources = np.full(before + length + max(length - 1, 0) * between + after, length)
        targets = before + np.arange(length) * (between + 1)
        inside = (targets >= 0) & (targets < len(sources))
        sources[targets[inside]] = np.flatnonzero(inside)
        filler = np.broadcast_to(fill, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
        x = np.concatenate([x, filler], axis).take(sources, axis)
    return x


_MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "copy": lambda x: x,
    "slice": _slice,
    "pad": _pad,
    "squeeze": lambda x, *, dimensions: x.squeeze(tuple(dimensions)),
    "reshape": lambda x, *, new_sizes, **_: x.reshape(new_sizes),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "rev": lambda x, *, dimensions: np.flip(x, dimensions),
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "unstack": lambda x, *, axis: list(np.moveaxis(x, axis, 0)),
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
}


class Load(NamedTuple):
    argument: int
    position: tuple[int, ...]


class Constant(NamedTuple):
    value: Any


class Operation(NamedTuple):
    step: Step
    operands: tuple[int, ...]


def supports(program: Program) -> bool:
    known = {*ELEMENTWISE, *_MOVES, *EXPANSIONS, "iota"}
    return all(step.primitive.name in known for step in program.steps)


class ScalarProgram:
    """A program as a list of scalar nodes. Its arrays are NumPy arrays of node numbers."""

    def __init__(self, program: Program) -> None:
        self.nodes: list[Load | Constant | Operation] = []
        self._numbers: dict[Any, int] = {}
        arguments = [self._loads(i, shape_of(atom)) for i, atom in enumerate(program.inputs)]
        self.outputs = program.run(arguments, self._rule, self._constants)

    def evaluate(self, load: Callable[[int, tuple[int, ...]], Array]) -> list[list[Any]]:
        """Each output's entries in row-major order, given a way to load an argument's entry."""
        values: dict[int, Any] = {}

        def read(number: int) -> Any:
            if number not in values:  # loaded at first use, to hold few registers
                node = self.nodes[number]
                values[number] = load(*node) if isinstance(node, Load) else node[0]
            return values[number]

        for number in self.needed():
            if isinstance(node := self.nodes[number], Operation):
                values[number] = _apply(node.step, [read(operand) for operand in node.operands])
        return [[read(number) for number in output.flat] for output in self.outputs]

    def needed(self) -> list[int]:
        """The nodes that the outputs depend on, in order."""
        needed = {int(number) for output in self.outputs for number in output.flat}
        for number in reversed(range(len(self.nodes))):
            if number in needed and isinstance(node := self.nodes[number], Operation):
                needed.update(node.operands)
        return sorted(needed)

    def _node(self, key: Any, node: Load | Constant | Operation) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.nodes)
            self.nodes.append(node)
        return self._numbers[key]

    def _loads(self, argument: int, shape: tuple[int, ...]) -> np.ndarray:
        loads = (Load(argument, index) for index in np.ndindex(shape))
        return np.array([self._node(load, load) for load in loads], int).reshape(shape)

    def _constant(self, value: np.generic) -> int:
        return self._node((value.dtype, value.tobytes()), Constant(value))

    def _constants(self, array: Any) -> np.ndarray:
        array = np.asarray(array)
        return np.array([self._constant(value) for value in array.flat], int).reshape(array.shape)

    def _rule(self, step: Step, operands: list[Any], skip_zeros: bool = False) -> Sequence[Any]:
        name, params = step.primitive.name, step.params
        if name in EXPANSIONS:
            expansion = functools.partial(EXPANSIONS[name], step, Style(keep=lambda x: x))
            expanded = flatten(trace(expansion, (atom.aval for atom in step.invars)))
            rule = functools.partial(self._rule, skip_zeros=True)
            return expanded.run(operands, rule, self._constants)
        if name == "iota":
            counts = np.indices(params["shape"], params["dtype"])[params["dimension"]]
            return [self._constants(counts)]
        if name in _MOVES:
            moved = _MOVES[name](*operands, **params)
            return [np.asarray(x) for x in (moved if step.primitive.multiple_results else [moved])]
        entries = np.broadcast(*operands)
        numbers = [self._operation(step, tuple(map(int, entry)), skip_zeros) for entry in entries]
        return [np.array(numbers, int).reshape(entries.shape)]

    def _operation(self, step: Step, operands: tuple[int, ...], skip_zeros: bool) -> int:
        """One entry's node. Only linear algebra may skip zeros: elsewhere 0 * NaN must show."""
        name, dtype = step.primitive.name, step.outvars[0].aval.dtype  # type: ignore[attr-defined]
        known = [n.value if isinstance(n := self.nodes[i], Constant) else None for i in operands]
        if name == "select_n" and known[0] is not None:
            return operands[1 + int(known[0])]
        if all(value is not None for value in known):
            with np.errstate(all="ignore"):
                return self._constant(dtype.type(ELEMENTWISE[name](*known)))
        if name in ("add", "add_any", "sub") and known[1] == 0:
            return operands[0]
        if name in ("add", "add_any") and known[0] == 0:
            return operands[1]
        if skip_zeros and ((name == "mul" and 0 in known) or (name == "div" and known[0] == 0)):
            return self._constant(dtype.type(0))
        if name == "mul":
            for factor, other in zip(known, reversed(operands), strict=True):
                if factor == 1:
                    return other
                if factor == 0.5 and (half := self._half_of(other)) is not None:
                    return half
        # One node serves both orders, so symmetric matrices cost a triangle.
        order = sorted(operands) if name in ("add", "add_any", "mul") else operands
        return self._node((name, dtype, *order), Operation(step, operands))

    def _half_of(self, number: int) -> int | None:
        """x, if this node is x + x, as in the symmetric part of what is already symmetric."""
        node = self.nodes[number]
        if isinstance(node, Operation) and node.step.primitive.name in ("add", "add_any"):
            first, second = node.operands
            return first if first == second else None
        return None


# Respelled for Mosaic, which has no rule for these as they stand.
_RESPELLED: dict[str, Callable[..., Array]] = {
    "select_n": lambda which, if_false, if_true: jnp.where(which, if_true, if_false),
    "add_any": lax.add,
    "is_finite": lambda x: jnp.abs(x) < jnp.inf,
}


def _apply(step: Step, operands: list[Any]) -> Array:
    respelled = _RESPELLED.get(step.primitive.name)
    return respelled(*operands) if respelled else bind(step, operands)[0]


def evaluate(program: Program, arguments: Sequence[Array], lanes: int) -> list[Array]:
    """Arguments and results end in an axis of `lanes`; an argument without one is shared."""

    def load(argument: int, index: tuple[int, ...]) -> Array:
        return jnp.broadcast_to(arguments[argument][index], (lanes,))

    outputs = ScalarProgram(program).evaluate(load)
    return [
        jnp.stack([jnp.broadcast_to(entry, (lanes,)) for entry in entries]).reshape(
            *shape_of(atom), lanes
        )
        for entries, atom in zip(outputs, program.outputs, strict=True)
    ]
