"""The arithmetic of small matrices, as straight-line code."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gaussjax._fusion.ir.program import Program, size_of
from gaussjax._fusion.ir.scalars import Branch, Load, Reader, ScalarProgram
from gaussjax._fusion.llvm import elementwise
from gaussjax._fusion.llvm.builder import Function
from gaussjax._fusion.llvm.looped import Looped
from gaussjax._fusion.llvm.memory import Grid, Slot, Vectors, in_lines
from gaussjax._fusion.llvm.values import BOOL, Value


class StraightLine:
    """An `Arithmetic` with one instruction for each operation on an entry."""

    def __init__(self, program: Program, are_shared: Sequence[bool], vectors: Vectors) -> None:
        self._scalars, self._lanes = ScalarProgram(program), vectors.lanes
        self._dtypes = [atom.aval.dtype for atom in program.inputs]
        used = [np.zeros(size_of(atom), bool) for atom in program.inputs]
        self.scratch_bytes = 0
        self._branches: list[tuple[Looped, int]] = []
        for number in self._scalars.needed:
            if isinstance(node := self._scalars.nodes[number], Load):
                used[node.argument][node.position] = True
            elif isinstance(node, Branch):  # seldom run, so short code matters more than speed
                looped = Looped(node.program, [False] * len(node.operands), vectors)
                self._branches.append((looped, self.scratch_bytes))
                self.scratch_bytes += in_lines(looped.scratch_bytes)
        self.inputs = [
            None if is_shared or self._lanes == 1 else self._slot(atom, is_used)
            for atom, is_shared, is_used in zip(program.inputs, are_shared, used, strict=True)
        ]
        self.outputs = [self._slot(atom, np.ones(size_of(atom), bool)) for atom in program.outputs]

    def _slot(self, atom: Any, is_used: np.ndarray) -> Slot:
        size, dtype = size_of(atom), atom.aval.dtype
        slot = Slot(self.scratch_bytes, dtype, Grid(1, size, size), is_used)
        self.scratch_bytes += in_lines(size * self._lanes * dtype.itemsize)
        return slot

    def emit(self, code: Function, scratch: Value, arguments: Sequence[Value]) -> None:
        waiting = iter(self._branches)

        def entry(slot: Slot, position: int, start: int = 0) -> Value:
            row, column = divmod(position, slot.grid.columns)
            place = (row * slot.grid.pitch + column) * self._lanes * slot.dtype.itemsize
            return scratch.offset(start + slot.offset + place)

        def branch(program: Program, flag: Any, operand: Reader) -> Reader:
            looped, start = next(waiting)
            with code.when(code.any(code.widened(flag, BOOL, self._lanes))):
                for i, slot in enumerate(filter(None, looped.inputs)):
                    for at in np.flatnonzero(slot.is_used).tolist():
                        value = code.widened(operand(i, at), slot.dtype, self._lanes)
                        entry(slot, at, start).store(value)
                looped.emit(code, scratch.offset(start), [])
            slots = looped.outputs
            return lambda i, at: entry(slots[i], at, start).load(slots[i].dtype, self._lanes)

        def load(argument: int, position: int) -> Value:
            slot, dtype = self.inputs[argument], self._dtypes[argument]
            if slot is None:
                shared = arguments[argument].offset(position * dtype.itemsize).load(dtype)
                return code.widened(shared, dtype, self._lanes)
            return entry(slot, position).load(dtype, self._lanes)

        code.contracts = True
        results = self._scalars.evaluate(load, functools.partial(elementwise.apply, code), branch)
        code.contracts = False
        for slot, values in zip(self.outputs, results, strict=True):
            for position, value in enumerate(values):
                entry(slot, position).store(code.widened(value, slot.dtype, self._lanes))
