"""The values of LLVM IR, on which Python's operators emit instructions."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from gaussjax._fusion.llvm.builder import Function

BOOL, BYTE, INT32, INDEX = map(np.dtype, ["bool", "int8", "int32", "int64"])
POINTER = np.dtype("V8")
_TYPES = {"b1": "i1", "i1": "i8", "i4": "i32", "i8": "i64", "f4": "float", "f8": "double"}


def type_name(dtype: np.dtype, width: int = 1) -> str:
    name = "ptr" if dtype == POINTER else _TYPES[dtype.str[1:]]
    return name if width == 1 else f"<{width} x {name}>"


def _operator(name: str, *, swapped: bool = False) -> Callable[..., Any]:
    if swapped:
        return lambda self, other: self.code.binary(name, other, self)
    return lambda self, other: self.code.binary(name, self, other)


class Value:
    """A scalar or a vector. In arithmetic, Python numbers and scalars are widened to match."""

    __array_ufunc__ = None

    def __init__(self, code: "Function", name: str, dtype: np.dtype, width: int = 1) -> None:
        self.code, self.name, self.dtype, self.width = code, name, dtype, width
        self.type = type_name(dtype, width)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__, __radd__ = _operator("add"), _operator("add")
    __mul__, __rmul__ = _operator("mul"), _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")  # of what is never negative
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ["lt", "le", "gt", "ge"])

    def __neg__(self) -> "Value":
        return self.like(f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def like(self, instruction: str, dtype: np.dtype | None = None) -> "Value":
        """The result of `instruction`, which has this width."""
        return self.code.value(instruction, dtype or self.dtype, self.width)

    def cast(self, how: str, dtype: np.dtype) -> "Value":
        return self.like(f"{how} {self} to {type_name(dtype, self.width)}", dtype)

    def offset(self, distance: "Index") -> "Value":
        """This pointer, moved by so many bytes."""
        if not isinstance(distance, Value):
            return self.like(f"getelementptr i8, {self}, i64 {distance}") if distance else self
        return distance.like(f"getelementptr i8, {self}, {distance}", POINTER)

    def load(self, dtype: np.dtype, width: int = 1) -> "Value":
        if dtype == BOOL:
            return self.code.binary("ne", self.load(BYTE, width), 0)
        loaded = f"load {type_name(dtype, width)}, {self}, align {dtype.itemsize}"
        return self.code.value(loaded, dtype, width)

    def store(self, value: "Value") -> None:
        value = value.cast("zext", BYTE) if value.dtype == BOOL else value
        self.code.emit(f"store {value}, {self}, align {value.dtype.itemsize}")

    def gather(self, dtype: np.dtype) -> "Value":
        """Load through a vector of pointers."""
        if dtype == BOOL:
            return self.code.binary("ne", self.gather(BYTE), 0)
        zero = self.code.constant(0, dtype, self.width)
        name = f"llvm.masked.gather.{suffix(zero)}.{suffix(self)}"
        return self.code.call(name, [self, *self._every_lane(dtype), zero], dtype, self.width)

    def scatter(self, value: "Value") -> None:
        name = f"llvm.masked.scatter.{suffix(value)}.{suffix(self)}"
        self.code.call(name, [value, self, *self._every_lane(value.dtype)])

    def _every_lane(self, dtype: np.dtype) -> list["Value"]:
        """The alignment and the mask of a gather or a scatter."""
        return [self.code.constant(dtype.itemsize, INT32), self.code.constant(1, BOOL, self.width)]


Index: TypeAlias = Value | int


def suffix(x: Value) -> str:
    """How the name of an intrinsic spells the type of `x`."""
    scalar = f"f{8 * x.dtype.itemsize}" if x.dtype.kind == "f" else type_name(x.dtype)
    scalar = "p0" if x.dtype == POINTER else scalar
    return scalar if x.width == 1 else f"v{x.width}{scalar}"
