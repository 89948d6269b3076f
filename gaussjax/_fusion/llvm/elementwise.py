"""Each elementwise operation of the table on LLVM values, with no call to a maths library."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gaussjax._fusion.llvm.builder import Function
from gaussjax._fusion.llvm.values import Value

# log 2 in two parts; the first is short enough that its multiples by exponents are exact.
_LOG_TWO = 0.693359375, -2.1219444005469057e-4


def apply(code: Function, name: str, dtype: np.dtype, *operands: Any) -> Value:
    """The operation `name`, whose result has this `dtype`, on values or NumPy scalars."""
    values = [x if isinstance(x, Value) else code.constant(x, x.dtype) for x in operands]
    if name == "convert_element_type":
        return _converted(values[0], dtype)
    if name in _OPERATIONS:
        return _OPERATIONS[name](*values)
    return code.binary(name, *values)


def multiply_add(a: Any, b: Any, c: Any) -> Value:
    """a b + c, rounded once where the processor can."""
    return (a if isinstance(a, Value) else b).code.intrinsic("fmuladd", a, b, c)


def sqrt(x: Value) -> Value:
    return x.code.intrinsic("sqrt", x)


def _abs(x: Value) -> Value:
    return x.code.intrinsic("fabs", x)


def _converted(x: Value, dtype: np.dtype) -> Value:
    if x.dtype == dtype:
        return x
    if dtype.kind == "b":
        return x.code.binary("ne", x, 0)
    if x.dtype.kind == "b":
        return x.code.select(x, x.code.constant(1, dtype), 0)
    if x.dtype.kind != dtype.kind:
        return x.cast("sitofp", dtype)
    shorter, longer = ("fptrunc", "fpext") if dtype.kind == "f" else ("trunc", "sext")
    return x.cast(shorter if dtype.itemsize < x.dtype.itemsize else longer, dtype)


def _extreme(beats: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    """The larger or the smaller; NaN if either is."""
    return lambda a, b: a.code.select(beats(a, b) | a.code.binary("ne", a, a), a, b)


_max, _min = _extreme(operator.gt), _extreme(operator.lt)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(x, total, coefficient)
    return total


def _integers_like(x: Value) -> np.dtype:
    return np.dtype(f"i{x.dtype.itemsize}")


def _log(x: Value) -> Value:
    """With x = 2ᵉ m and m within a factor √2 of one, log m = 2 atanh((m − 1)/(m + 1))."""
    code, info, integers = x.code, np.finfo(x.dtype), _integers_like(x)
    lowest = int(x.dtype.type(math.sqrt(0.5)).view(integers))
    is_tiny = x < info.smallest_normal
    bits = code.select(is_tiny, x * 2.0**info.nmant, x).cast("bitcast", integers)
    exponent = (bits - lowest) >> info.nmant
    m = (bits - (exponent << info.nmant)).cast("bitcast", x.dtype)
    e = _converted(_converted(exponent, np.dtype("int32")), x.dtype)
    e = code.select(is_tiny, e - info.nmant, e)
    s = (m - 1) / (m + 1)
    series = _polynomial(s * s, [2 / (2 * k + 1) for k in range(info.nmant // 5 + 1)])
    result = multiply_add(e, _LOG_TWO[0], multiply_add(s, series, e * _LOG_TWO[1]))
    result = code.select(x > 0, code.select(x < math.inf, result, x), math.nan)
    return code.select(code.binary("eq", x, 0), -math.inf, result)


def _exp(x: Value) -> Value:
    """2ⁿ exp r with |r| ≤ ½ log 2. The power comes in halves, neither of which overflows."""
    code, info, integers = x.code, np.finfo(x.dtype), _integers_like(x)
    limit = float(info.maxexp)
    x = code.select(x > limit, limit, code.select(x < -limit, -limit, x))
    rounder = 1.5 * 2.0**info.nmant  # adding it leaves the nearest integer in the lowest bits
    shifted = multiply_add(x, 1 / math.log(2), rounder)
    n = shifted.cast("bitcast", integers) - int(x.dtype.type(rounder).view(integers))
    whole = rounder - shifted
    r = multiply_add(whole, _LOG_TWO[1], multiply_add(whole, _LOG_TWO[0], x))
    result = _polynomial(r, [1 / math.factorial(k) for k in range(info.nmant // 5 + 4)])
    for half in (n >> 1, n - (n >> 1)):
        result *= ((half + (info.maxexp - 1)) << info.nmant).cast("bitcast", x.dtype)
    return result


def _asinh(x: Value) -> Value:
    """log(1 + t) with t = |x| + x²/(1 + √(1 + x²)), corrected for the rounding of 1 + t."""
    code, size = x.code, _abs(x)
    t = size + x * x / (1 + sqrt(multiply_add(x, x, 1)))
    is_large, rounded = size > 1e9, 1 + t
    correction = code.select(is_large, math.log(2), (t - (rounded - 1)) / rounded)
    return code.intrinsic("copysign", _log(code.select(is_large, size, rounded)) + correction, x)


_OPERATIONS: dict[str, Callable[..., Value]] = {
    "neg": operator.neg,
    "not": lambda x: x ^ 1,
    "abs": _abs,
    "sign": lambda x: x.code.select(x > 0, 1, x.code.select(x < 0, -1, x)),
    "square": lambda x: x * x,
    "sqrt": sqrt,
    "rsqrt": lambda x: 1 / sqrt(x),
    "is_finite": lambda x: _abs(x) < math.inf,
    "max": _max,
    "min": _min,
    "clamp": lambda low, x, high: _min(_max(low, x), high),
    "select_n": lambda which, if_false, if_true: which.code.select(which, if_true, if_false),
    "log": _log,
    "exp": _exp,
    "asinh": _asinh,
}
