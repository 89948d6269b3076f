"""Interprets a program on NumPy arrays of entry numbers, so that moving data costs nothing."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from gaussjax._fusion.ir.program import Program, Step, shape_of
from gaussjax._fusion.ir.table import TABLE, Kind

Entries: TypeAlias = np.ndarray
"""For each position of an array, the number of the entry that stands there."""

COMMUTATIVE = ("add", "mul", "and", "or", "eq", "ne")


class Interpreter(ABC):
    """Reduces the table's primitives to a few; subclasses record the work that those take."""

    def interpret(self, program: Program, arguments: Sequence[Entries]) -> list[Entries]:
        return program.run(arguments, self._step, self.constant)

    @abstractmethod
    def constant(self, values: Any) -> Entries: ...

    @abstractmethod
    def apply(self, name: str, dtype: np.dtype, *operands: Entries) -> Entries:
        """An elementwise operation, whose result has this `dtype`."""

    @abstractmethod
    def fold(self, name: str, dtype: np.dtype, terms: Entries, *, running: bool) -> Entries:
        """Combine along the first axis, in order; if `running`, keep each partial result."""

    @abstractmethod
    def product(self, dtype: np.dtype, left: Entries, right: Entries) -> Entries:
        """Of two matrices."""

    @abstractmethod
    def other(self, step: Step, dtype: np.dtype, operands: list[Entries]) -> Sequence[Entries]:
        """A factorisation, a solve, a branch or a step with indices."""

    def joinable(self, entries: Entries) -> Entries:
        """The same values, in entries that may stand beside any others."""
        return entries

    def _step(self, step: Step, operands: list[Entries]) -> Sequence[Entries]:
        name, params, result = step.primitive.name, step.params, step.outvars[0]
        row, dtype = TABLE[name], np.dtype(result.aval.dtype)  # type: ignore[attr-defined]
        if row.kind is Kind.MOVE:
            pieces = operands if len(operands) == 1 else map(self.joinable, operands)
            moved = row.meaning(*pieces, **params)
            return list(map(np.asarray, moved if step.primitive.multiple_results else [moved]))
        if row.kind is Kind.SOURCE:
            return [self.constant(row.meaning(**params))]
        if name == "integer_pow":
            return [self._power(dtype, operands[0], params["y"])]
        if row.kind is Kind.ELEMENTWISE:
            return [self.apply("add" if name == "add_any" else name, dtype, *operands)]
        if name == "cumsum":
            order = slice(None, None, -1 if params["reverse"] else 1)
            terms = np.moveaxis(operands[0], params["axis"], 0)[order]
            sums = self.fold(row.meaning, dtype, terms, running=True)
            return [np.moveaxis(sums[order], 0, params["axis"])]
        if row.kind is Kind.FOLD:  # an axis at a time, which keeps sums short and so accurate
            total = operands[0]
            for done, axis in enumerate(sorted(params["axes"])):
                terms = np.moveaxis(total, axis - done, 0)
                total = self.fold(row.meaning, dtype, terms, running=False)
            return [total]
        if name == "dot_general":
            left, right = map(_summed_first, operands, params["dimension_numbers"][0])
            return [self.product(dtype, left.T, right).reshape(shape_of(result))]
        return self.other(step, dtype, operands)

    def _power(self, dtype: np.dtype, x: Entries, exponent: int) -> Entries:
        power = functools.reduce(functools.partial(self.apply, "mul", dtype), [x] * abs(exponent))
        one = self.constant(dtype.type(1))
        return power if exponent > 0 else self.apply("div", dtype, one, power)


def _summed_first(x: Entries, summed: Sequence[int]) -> Entries:
    terms = math.prod(x.shape[axis] for axis in summed)
    return np.moveaxis(x, summed, range(len(summed))).reshape(terms, -1)
