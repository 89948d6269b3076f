"""The primitives that fused back ends run. Any other, or any other parameter, goes to `library`."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from gaussjax._fusion.ir.program import Program, Step, flatten, shape_of, size_of


class Kind(enum.Enum):
    ELEMENTWISE = enum.auto()
    MOVE = enum.auto()  # rearranges entries in a way that is known when compiling
    SOURCE = enum.auto()  # has no operand
    FOLD = enum.auto()
    MATRIX = enum.auto()
    INDEXED = enum.auto()
    BRANCH = enum.auto()


class Row(NamedTuple):
    """`meaning` is the NumPy function of an elementwise step, a move or a source.

    For a fold it names the operation that combines two terms.
    """

    kind: Kind
    meaning: Any = None
    parameters: tuple[str, ...] = ()  # understood; any other must be None or False
    dtypes: str = "bif"  # the kinds that the last operand may have
    accepts: Callable[[Step], bool] = lambda step: True


_DTYPES = set(map(np.dtype, ["bool", "int32", "int64", "float32", "float64"]))
_CLAMPING = (lax.GatherScatterMode.CLIP, lax.GatherScatterMode.PROMISE_IN_BOUNDS)
_INDEXING = ("dimension_numbers", "mode", "unique_indices", "indices_are_sorted")


def supports(step: Step) -> bool:
    row = TABLE.get(step.primitive.name)
    atoms: list[Any] = [*step.invars, *step.outvars]
    return (
        row is not None
        and all(k in row.parameters or v is None or v is False for k, v in step.params.items())
        and all(atom.aval.dtype in _DTYPES and size_of(atom) != 0 for atom in atoms)
        and all(atom.aval.dtype.kind in row.dtypes for atom in atoms[: len(step.invars)][-1:])
        and row.accepts(step)
    )


def kind_of(step: Step) -> Kind:
    return TABLE[step.primitive.name].kind


def branches(step: Step) -> list[Program]:
    return [flatten(branch) for branch in step.params["branches"]]


def indexed_axis(step: Step) -> int | None:
    """The axis of a gather that is `np.take`, or of the scatter that is its transpose."""
    windows, dropped, indexed, *batching = map(tuple, step.params["dimension_numbers"])
    operand, indices = map(shape_of, step.invars[:2])
    if len(indexed) != 1 or dropped != indexed or any(batching) or indices[-1] != 1:
        return None
    (axis,) = indexed
    taken = shape_of(step.outvars[0] if step.primitive.name == "gather" else step.invars[2])
    is_take = taken == operand[:axis] + indices[:-1] + operand[axis + 1 :]
    in_order = windows == (*range(axis), *range(axis + len(indices) - 1, len(taken)))
    return axis if is_take and in_order and step.params["mode"] in _CLAMPING else None


def _broadcast(x: np.ndarray, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    added = tuple(axis for axis in range(len(shape)) if axis not in broadcast_dimensions)
    ascending = x.transpose(np.argsort(broadcast_dimensions))
    return np.broadcast_to(np.expand_dims(ascending, added), shape)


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


def _iota(*, shape: Any, dtype: Any, dimension: int, **_: Any) -> np.ndarray:
    counts = np.arange(shape[dimension], dtype=dtype)
    return _broadcast(counts, shape=shape, broadcast_dimensions=[dimension])


def _dtypes(step: Step) -> list[np.dtype]:
    return [atom.aval.dtype for atom in (*step.invars, *step.outvars)]  # type: ignore[attr-defined]


def _never_truncates(step: Step) -> bool:
    return [dtype.kind for dtype in _dtypes(step)] != ["f", "i"]


def _is_one_matrix(step: Step) -> bool:
    shape = shape_of(step.invars[0])
    return len(shape) == 2 and shape[0] >= shape[1]


def _is_plain_product(step: Step) -> bool:
    return len(set(_dtypes(step))) == 1 and not step.params["dimension_numbers"][1][0]


def _has_two_fused_branches(step: Step) -> bool:
    programs = branches(step)
    return len(programs) == 2 and all(supports(s) for p in programs for s in p.steps)


def _elementwise(dtypes: str, **meanings: Callable[..., Any]) -> dict[str, Row]:
    return {name: Row(Kind.ELEMENTWISE, f, dtypes=dtypes) for name, f in meanings.items()}


def _move(meaning: Callable[..., Any], *parameters: str) -> Row:
    return Row(Kind.MOVE, meaning, (*parameters, "sharding"))


def _reduction(operation: str, dtypes: str) -> Row:
    return Row(Kind.FOLD, operation, ("axes", "out_sharding"), dtypes)


TABLE: dict[str, Row] = {
    **_elementwise("if", add=np.add, add_any=np.add, sub=np.subtract, mul=np.multiply),
    **_elementwise("if", neg=np.negative, max=np.maximum, min=np.minimum, square=np.square),
    **_elementwise("if", lt=np.less, le=np.less_equal, gt=np.greater, ge=np.greater_equal),
    **_elementwise("if", clamp=lambda low, x, high: np.minimum(np.maximum(low, x), high)),
    **_elementwise("bif", eq=np.equal, ne=np.not_equal),
    **_elementwise("f", div=np.divide, abs=np.abs, sign=np.sign, is_finite=np.isfinite),
    **_elementwise("f", sqrt=np.sqrt, rsqrt=lambda x: 1 / np.sqrt(x)),
    **_elementwise("f", log=np.log, exp=np.exp, asinh=np.arcsinh),
    **_elementwise("b", **{"and": np.logical_and, "or": np.logical_or, "not": np.logical_not}),
    "integer_pow": Row(Kind.ELEMENTWISE, None, ("y",), "f", lambda step: step.params["y"] != 0),
    "select_n": Row(
        Kind.ELEMENTWISE,
        lambda which, if_false, if_true: np.where(which, if_true, if_false),
        accepts=lambda step: len(step.invars) == 3 and _dtypes(step)[0].kind == "b",
    ),
    "convert_element_type": Row(
        Kind.ELEMENTWISE,
        np.asarray,
        ("new_dtype", "weak_type", "sharding"),
        accepts=_never_truncates,
    ),
    "broadcast_in_dim": _move(_broadcast, "shape", "broadcast_dimensions"),
    "copy": _move(lambda x: x),
    "slice": _move(_slice, "start_indices", "limit_indices", "strides"),
    "pad": _move(_pad, "padding_config"),
    "squeeze": _move(lambda x, *, dimensions: x.squeeze(tuple(dimensions)), "dimensions"),
    "reshape": _move(lambda x, *, new_sizes, **_: x.reshape(new_sizes), "new_sizes"),
    "transpose": _move(lambda x, *, permutation: x.transpose(permutation), "permutation"),
    "rev": _move(lambda x, *, dimensions: np.flip(x, dimensions), "dimensions"),
    "concatenate": _move(lambda *xs, dimension: np.concatenate(xs, dimension), "dimension"),
    "stack": _move(lambda *xs, axis: np.stack(xs, axis), "axis"),
    "unstack": _move(lambda x, *, axis: list(np.moveaxis(x, axis, 0)), "axis"),
    "split": _move(
        lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis), "sizes", "axis"
    ),
    "gaussjax_any_example": _move(lambda x: x),  # in a kernel, each example may branch alone
    "iota": Row(Kind.SOURCE, _iota, ("dtype", "shape", "dimension", "sharding")),
    "empty2": Row(Kind.SOURCE, lambda dtype, **_: np.zeros((), dtype), ("dtype", "memory_space")),
    "reduce_sum": _reduction("add", "if"),
    "reduce_max": _reduction("max", "if"),
    "reduce_min": _reduction("min", "if"),
    "reduce_and": _reduction("and", "b"),
    "reduce_or": _reduction("or", "b"),
    "cumsum": Row(Kind.FOLD, "add", ("axis", "reverse"), "if"),
    "dot_general": Row(
        Kind.MATRIX,
        parameters=("dimension_numbers", "precision", "preferred_element_type", "out_sharding"),
        dtypes="f",
        accepts=_is_plain_product,
    ),
    # Of a symmetric matrix; anything may lie above the factor's diagonal.
    "cholesky": Row(Kind.MATRIX, dtypes="f", accepts=_is_one_matrix),
    "triangular_solve": Row(
        Kind.MATRIX, None, ("left_side", "lower", "transpose_a", "conjugate_a"), "f", _is_one_matrix
    ),
    # Up to the signs of R's rows.
    "qr": Row(Kind.MATRIX, dtypes="f", accepts=_is_one_matrix),
    "gaussjax_gram_schmidt": Row(Kind.MATRIX, dtypes="f", accepts=_is_one_matrix),
    "gather": Row(
        Kind.INDEXED,
        parameters=(*_INDEXING, "slice_sizes", "fill_value", "out_sharding"),
        accepts=lambda step: indexed_axis(step) is not None,
    ),
    "scatter-add": Row(
        Kind.INDEXED,
        parameters=(*_INDEXING, "update_jaxpr", "update_consts", "out_sharding"),
        dtypes="f",
        accepts=lambda step: indexed_axis(step) is not None,
    ),
    "cond": Row(Kind.BRANCH, parameters=("branches",), accepts=_has_two_fused_branches),
}
