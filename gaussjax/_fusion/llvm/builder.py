"""Writes LLVM IR as text, several times sooner than `llvmlite.ir` builds it as objects."""

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gaussjax._fusion.llvm.values import BOOL, INDEX, POINTER, Index, Value, suffix, type_name

_NO_CHANGE = ("add", 0), ("mul", 1), ("udiv", 1)
_USUAL_TRIPS = 4
_FLOAT_TESTS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge"}


class Site(NamedTuple):
    """A line after which code can be added later. It runs `trips` times, counted by `counter`."""

    line: int
    counter: Index
    trips: int
    cost: int  # about how many instructions the function has run by the end of the last trip


class Module:
    """Functions, and the tables and declarations that they use."""

    def __init__(self) -> None:
        self._functions: list[Function] = []
        self._tables: dict[bytes, str] = {}
        self.declarations: dict[str, None] = {}

    def function(
        self, name: str, *parameters: np.dtype, returns: str = "void", is_public: bool = False
    ) -> "Function":
        kind = returns if is_public else f"internal {returns}"
        self._functions.append(Function(self, name, parameters, kind))
        return self._functions[-1]

    def table(self, array: np.ndarray) -> str:
        return self._tables.setdefault(array.tobytes(), f"@table{len(self._tables)}")

    def __str__(self) -> str:
        tables = (
            f'{name} = private constant [{len(data)} x i8] c"\\{_escaped(data)}", align 64'
            for data, name in self._tables.items()
        )
        return "\n".join([*self.declarations, *tables, *map(str, self._functions)])


def _escaped(data: bytes) -> str:
    return data.hex("\\")


class Function:
    """Instructions are appended in the order that they run."""

    def __init__(self, module: Module, name: str, types: Sequence[np.dtype], returns: str) -> None:
        self.module, self.address = module, Value(self, f"@{name}", POINTER)
        self.parameters = [Value(self, f"%p{i}", dtype) for i, dtype in enumerate(types)]
        self.contracts = False  # whether a product may be added before it is rounded
        self._returns, self._numbers = returns, itertools.count()
        self._lines, self._block = ["start:"], "start"
        self.cost, self._trips = 0, 1
        self._sites: list[Site] | None = None

    def __str__(self) -> str:
        signature = f"{self._returns} {self.address.name}({', '.join(map(str, self.parameters))})"
        ending = "ret void" if self._returns.endswith("void") else "unreachable"
        return "\n".join([f"define {signature} nounwind {{", *self._lines, ending, "}"])

    def emit(self, instruction: str) -> None:
        self._lines.append(instruction)
        self.cost += self._trips

    def value(self, instruction: str, dtype: np.dtype, width: int = 1) -> Value:
        name = f"%v{next(self._numbers)}"
        self.emit(f"{name} = {instruction}")
        if self._sites is not None and instruction.startswith(("f", "load", "shufflevector")):
            self._sites.append(Site(len(self._lines) - 1, 0, 1, self.cost))
        return Value(self, name, dtype, width)

    def constant(self, number: Any, dtype: np.dtype, width: int = 1) -> Value:
        """One number in every lane, or a sequence with one for each."""
        if np.ndim(number):
            lanes = [self.constant(each, dtype) for each in number]
            vector = Value(self, f"<{', '.join(map(str, lanes))}>", dtype, width)
            return vector if width > 1 else lanes[0]
        if dtype.kind == "f":
            text = "0x" + struct.pack(">d", dtype.type(number)).hex()
        else:
            text = "null" if dtype == POINTER else str(int(number))
        return Value(
            self, text if width == 1 else f"splat ({type_name(dtype)} {text})", dtype, width
        )

    def table(self, array: np.ndarray) -> Value:
        """The address of a constant copy of `array`."""
        return Value(self, self.module.table(array), POINTER)

    def widened(self, x: Any, dtype: np.dtype, width: int) -> Value:
        if not isinstance(x, Value):
            return self.constant(x, dtype, width)
        if x.width == width:
            return x
        vector = self.value(
            f"insertelement {type_name(dtype, width)} poison, {x}, i32 0", dtype, width
        )
        return self.shuffle(vector, vector, [0] * width)

    def matched(self, *operands: Any, width: int = 1) -> list[Value]:
        """Operands of one dtype, all as wide as the widest."""
        values = [x for x in operands if isinstance(x, Value)]
        width = max(width, *(x.width for x in values))
        return [self.widened(x, values[0].dtype, width) for x in operands]

    def binary(self, name: str, a: Any, b: Any) -> Value:
        if type(b) is int and a.dtype == INDEX and (name, b) in _NO_CHANGE:
            return a
        a, b = self.matched(a, b)
        is_float, operands = a.dtype.kind == "f", f"{a}, {b.name}"
        if name in _FLOAT_TESTS:
            signed = name if name in ("eq", "ne") else f"s{name}"
            test = f"fcmp {_FLOAT_TESTS[name]}" if is_float else f"icmp {signed}"
            return a.like(f"{test} {operands}", BOOL)
        if is_float:
            name = f"f{name} contract" if self.contracts else f"f{name}"
        return a.like(f"{name} {operands}")

    def select(self, condition: Value, if_true: Any, if_false: Any) -> Value:
        if_true, if_false = self.matched(if_true, if_false, width=condition.width)
        condition = self.widened(condition, BOOL, if_true.width)
        return if_true.like(f"select {condition}, {if_true}, {if_false}")

    def smaller(self, a: Index, b: Index) -> Any:
        return self.intrinsic("smin", a, b) if Value in (type(a), type(b)) else min(a, b)

    def shuffle(self, a: Value, b: Value, picks: Sequence[int]) -> Value:
        """Lanes of `a`, and after those of `b`, by number."""
        if len(picks) == 1:
            return self.value(f"extractelement {a}, i32 {picks[0]}", a.dtype)
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self.value(f"shufflevector {a}, {b}, {mask}", a.dtype, len(picks))

    def intrinsic(self, name: str, *operands: Any) -> Value:
        """One whose result has the type of its operands."""
        first, *_ = values = self.matched(*operands)
        return self.call(f"llvm.{name}.{suffix(first)}", values, first.dtype, first.width)

    def call(
        self, callee: Value | str, arguments: Sequence[Value], dtype: Any = None, width: int = 1
    ) -> Any:
        """Call a pointer, or a function from outside by name; without `dtype` it has no result."""
        returns = "void" if dtype is None else type_name(dtype, width)
        if isinstance(callee, str):
            types = ", ".join(x.type for x in arguments)
            self.module.declarations[f"declare {returns} @{callee}({types})"] = None
            callee = Value(self, f"@{callee}", POINTER)
        text = f"call {returns} {callee.name}({', '.join(map(str, arguments))})"
        return self.emit(text) if dtype is None else self.value(text, dtype, width)

    def any(self, flags: Value) -> Value:
        if flags.width == 1:
            return flags
        return self.call(f"llvm.vector.reduce.or.{suffix(flags)}", [flags], BOOL)

    def on_stack(self, size: int) -> Value:
        """Room for `size` bytes, set aside once however often this line runs."""
        with self.after(0):
            return self.value(f"alloca [{size} x i8], align 64", POINTER)

    @contextlib.contextmanager
    def after(self, line: int) -> Iterator[None]:
        """Straight-line code emitted here goes after that earlier line."""
        lines, self._lines = self._lines, []
        with self._nested(0):
            yield
        lines[line], self._lines = "\n".join([lines[line], *self._lines]), lines

    @contextlib.contextmanager
    def sites(self) -> Iterator[list[Site]]:
        """Collects those in what is emitted here, outside branches and inner loops."""
        self._sites = []
        yield self._sites
        self._sites = None

    @contextlib.contextmanager
    def _nested(self, trips: int) -> Iterator[None]:
        outer = self._sites, self._trips
        self._sites, self._trips = None, self._trips * trips
        yield
        self._sites, self._trips = outer

    def finish(self, result: Value) -> None:
        self.emit(f"ret {result}")
        self._enter(self._label())

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, after = self._label(), self._label()
        self.emit(f"br {condition}, label %{body}, label %{after}")
        self._enter(body)
        with self._nested(0):  # branches are seldom taken
            yield
        self._go_to(after)

    @contextlib.contextmanager
    def forever(self) -> Iterator[Callable[[Value], None]]:
        """A loop, and the function that leaves it on a condition."""
        body, after = self._label(), self._label()

        def leave_if(condition: Value) -> None:
            self.emit(f"br {condition}, label %{after}, label %{(rest := self._label())}")
            self._enter(rest)

        self._go_to(body)
        yield leave_if
        self.emit(f"br label %{body}")
        self._enter(after)

    def range(
        self, start: Index, stop: Index, carried: list[Value] | None = None
    ) -> Iterator[Index]:
        """A loop whose body may replace the items of `carried`, which keeps their last values."""
        if not isinstance(start, Value) and not isinstance(stop, Value) and stop - start < 2:
            yield from range(start, stop)
            return
        carried = [] if carried is None else carried
        first = [self.widened(start, INDEX, 1), *carried]
        before, body, after = self._block, self._label(), self._label()
        self.emit(f"br {first[0] < stop}, label %{body}, label %{after}")
        self._enter(body)
        top, current = len(self._lines), [x.like("phi") for x in first]
        counter, *carried[:] = current
        is_counted = not isinstance(start, Value) and not isinstance(stop, Value)
        trips = stop - start if is_counted else _USUAL_TRIPS
        with self._nested(trips):
            self.emit("")  # where a site's code goes, below the phis
            yield counter
            last = [counter + 1, *carried]
        if self._sites is not None and is_counted and start == 0:
            self._sites.append(Site(top + len(current), counter, trips, self.cost))
        self.emit(f"br {last[0] < stop}, label %{body}, label %{after}")
        merges = [
            f"phi {a.type} [{a.name}, %{before}], [{b.name}, %{self._block}]"
            for a, b in zip(first, last, strict=True)
        ]
        for line, (x, merge) in enumerate(zip(current, merges, strict=True), top):
            self._lines[line] = f"{x.name} = {merge}"
        self._enter(after)
        carried[:] = [x.like(merge) for x, merge in zip(first[1:], merges[1:], strict=True)]

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _enter(self, label: str) -> None:
        self.emit(f"{label}:")
        self._block = label

    def _go_to(self, label: str) -> None:
        self.emit(f"br label %{label}")
        self._enter(label)
