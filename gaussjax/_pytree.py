"""The base of every type: an immutable pytree of arrays that share leading batch axes."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gaussjax._arguments import as_array, broadcast_batches, float_dtype, is_traced


class Batched:
    """Subclasses name their fields in `_fields`, each with its number of event axes."""

    _fields: ClassVar[dict[str, int]] = {}

    def __init_subclass__(cls) -> None:
        names = tuple(cls._fields)
        keys = tuple(map(jax.tree_util.GetAttrKey, names))

        def flatten(self: Batched) -> tuple[list[Any], None]:
            return [self.__dict__[name] for name in names], None

        # With keys, not `register_dataclass`, under which `lax.cond` confuses two classes.
        jax.tree_util.register_pytree_with_keys(
            cls,
            lambda self: (list(zip(keys, flatten(self)[0], strict=True)), None),
            lambda _, children: cls._of(*children),
            flatten,
        )

    @classmethod
    def _of(cls, *children: Any) -> Self:
        """Build without checks: JAX also fills pytrees with things that are not arrays."""
        instance = object.__new__(cls)
        instance.__dict__.update(zip(cls._fields, children, strict=True))
        return instance

    def _set_fields(self, *values: Any) -> None:
        """Store the constructor's arguments with one dtype and one number of batch axes."""
        arrays = [as_array(name, value) for name, value in zip(self._fields, values, strict=True)]
        self._check_event_shapes(*arrays)
        typed = (x for x, value in zip(arrays, values, strict=True) if hasattr(value, "dtype"))
        self.__dict__.update(zip(self._fields, arrays, strict=True))
        self._align(float_dtype(*typed))

    def _align(self, dtype: Any) -> None:
        shapes = self._batch_shapes()
        if len(set(shapes)) > 1:
            broadcast_batches(dict(zip(self._paths(), shapes, strict=True)))
        rank = max(map(len, shapes))

        def aligned(x: Any, shape: tuple[int, ...]) -> Array:
            if not isinstance(x, Array) or x.dtype != dtype or x.weak_type:
                x = jnp.asarray(x, dtype)
            return x if len(shape) == rank else x.reshape((1,) * (rank - len(shape)) + x.shape)

        self.__dict__.update(self._map_leaves(aligned).__dict__)

    def _check_event_shapes(self, *arrays: Any) -> None:
        """Raise unless the constructor's arguments fit together."""

    def _paths(self) -> list[str]:
        paths = jax.tree.leaves_with_path(self)
        return [jax.tree_util.keystr(path).lstrip(".") for path, _ in paths]

    def _event_ndims(self) -> list[int]:
        return list(self._fields.values())

    def _batch_shapes(self) -> list[tuple[int, ...]]:
        leaves = zip(jax.tree.leaves(self), self._event_ndims(), strict=True)
        return [leaf.shape[: leaf.ndim - ndim] for leaf, ndim in leaves]

    def _map_leaves(self, function: Any) -> Self:
        """Apply `function(leaf, its batch shape)` to every leaf."""
        leaves, structure = jax.tree.flatten(self)
        return jax.tree.unflatten(structure, map(function, leaves, self._batch_shapes()))

    def _replace(self, **changes: Any) -> Self:
        return self._of(*(changes.get(name, self.__dict__[name]) for name in self._fields))

    def _is_well_formed(self) -> Array | bool:
        """For one example: whether any call should accept it as an argument."""
        return True

    def _has_valid_spread(self) -> Array | bool:
        """For one example: whether it may be returned as a result."""
        return True

    def _is_semidefinite(self) -> Array | bool:
        """For one example: the whole verdict, which may take a factorisation."""
        return self._has_valid_spread()

    def _unmasked(self, observed: Array) -> Self:
        """For one example: with nothing at fault in the coordinates that are not observed."""
        return self

    def _without_data(self) -> Self:
        """With zeros for the parts whose NaNs are the caller's own and pass through."""
        return self

    @property
    def dtype(self) -> np.dtype:
        """The dtype of every leaf."""
        return self.__dict__[next(iter(self._fields))].dtype

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The broadcast of the leaves' leading axes."""
        return jnp.broadcast_shapes(*self._batch_shapes())

    def broadcast(self, batch_shape: Sequence[int] | None = None) -> Self:
        """Expand every leaf to `batch_shape`, for mapping over it or carrying it through `scan`."""
        target = self.batch_shape if batch_shape is None else tuple(batch_shape)
        if broadcast_batches({"this batch": self.batch_shape, "batch_shape": target}) != target:
            raise ValueError(f"cannot broadcast batch shape {self.batch_shape} to {target}")
        return self._map_leaves(
            lambda x, shape: jnp.broadcast_to(x, target + x.shape[len(shape) :])
        )

    def __getitem__(self, index: Any) -> Self:
        """Index the batch as NumPy would. What was shared stays shared."""
        batch_shape = self.batch_shape
        parts = _one_part_per_axis(index, batch_shape)

        def indexed(x: Array, shape: tuple[int, ...]) -> Array:
            shared = map(operator.ne, shape, batch_shape)
            own = (_first(part) if part is not None and next(shared) else part for part in parts)
            return x[tuple(own)]

        return self._map_leaves(indexed)

    def __iter__(self) -> Iterator[Self]:
        if not self.batch_shape:
            raise TypeError(f"cannot iterate over a {type(self).__name__} without batch axes")
        return (self[i] for i in range(self.batch_shape[0]))

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable; construct a new one")

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={self.__dict__[name]!r}" for name in self._fields)
        return f"{type(self).__name__}({fields})"


def _one_part_per_axis(index: Any, batch_shape: tuple[int, ...]) -> list[Any]:
    """Spell out masks and ellipses, and check what JAX would clamp."""
    given = index if isinstance(index, tuple) else (index,)
    parts = [np.asarray(part) if isinstance(part, list) else part for part in given]
    if not is_traced(parts) and not any(map(jax.export.is_symbolic_dim, batch_shape)):
        np.broadcast_to(False, batch_shape)[tuple(parts)]
    parts = [
        piece
        for part in parts
        for piece in (np.nonzero(part) if getattr(part, "dtype", None) == np.bool_ else [part])
    ]
    unnamed = len(batch_shape) - sum(part is not None and part is not ... for part in parts)
    if unnamed < 0:
        raise IndexError(f"too many indices for batch shape {batch_shape}")
    at = next((i for i, part in enumerate(parts) if part is ...), len(parts))
    return [*parts[:at], *[slice(None)] * unnamed, *parts[at + 1 :]]


def _first(part: Any) -> Any:
    """What `part` becomes on an axis of length one."""
    return slice(None) if isinstance(part, slice) else np.zeros((1,) * np.ndim(part), int)
