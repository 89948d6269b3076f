"""The arithmetic of small matrices, as straight-line code."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gaussjax._fusion.ir.program import Program, size_of
from gaussjax._fusion.ir.scalars import Load, ScalarProgram
from gaussjax._fusion.llvm import elementwise
from gaussjax._fusion.llvm.builder import Function
from gaussjax._fusion.llvm.memory import Grid, Slot, in_lines
from gaussjax._fusion.llvm.values import Value


class StraightLine:
    """An `Arithmetic` with one instruction for each operation on an entry."""

    def __init__(self, program: Program, are_shared: Sequence[bool], lanes: int) -> None:
        self._scalars, self._lanes = ScalarProgram(program), lanes
        self._dtypes = [atom.aval.dtype for atom in program.inputs]
        used = [np.zeros(size_of(atom), bool) for atom in program.inputs]
        for number in self._scalars.needed:
            if isinstance(node := self._scalars.nodes[number], Load):
                used[node.argument][node.position] = True
        self.scratch_bytes = 0
        self.inputs = [
            None if is_shared or lanes == 1 else self._slot(atom, is_used)
            for atom, is_shared, is_used in zip(program.inputs, are_shared, used, strict=True)
        ]
        self.outputs = [self._slot(atom, np.ones(size_of(atom), bool)) for atom in program.outputs]

    def _slot(self, atom: Any, is_used: np.ndarray) -> Slot:
        size, dtype = size_of(atom), atom.aval.dtype
        slot = Slot(self.scratch_bytes, dtype, Grid(1, size, size), is_used)
        self.scratch_bytes += in_lines(size * self._lanes * dtype.itemsize)
        return slot

    def emit(self, code: Function, scratch: Value, arguments: Sequence[Value]) -> None:
        def entry(slot: Slot, position: int) -> Value:
            return scratch.offset(slot.offset + position * self._lanes * slot.dtype.itemsize)

        def load(argument: int, position: int) -> Value:
            slot, dtype = self.inputs[argument], self._dtypes[argument]
            if slot is None:
                shared = arguments[argument].offset(position * dtype.itemsize).load(dtype)
                return code.widened(shared, dtype, self._lanes)
            return entry(slot, position).load(dtype, self._lanes)

        code.contracts = True
        results = self._scalars.evaluate(load, functools.partial(elementwise.apply, code))
        code.contracts = False
        for slot, values in zip(self.outputs, results, strict=True):
            for position, value in enumerate(values):
                entry(slot, position).store(code.widened(value, slot.dtype, self._lanes))
