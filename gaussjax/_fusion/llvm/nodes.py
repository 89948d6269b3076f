"""The arrays of a looped kernel, and the recipes that fill them."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from gaussjax._fusion.ir.entries import Entries
from gaussjax._fusion.llvm.memory import Grid

COPY = "convert_element_type"  # to the dtype that it already has

Guard: TypeAlias = tuple[tuple[int, bool], ...]
"""Flags, by entry, and the value that each must have in some lane for the work to be needed."""


class Argument(NamedTuple):
    position: int
    is_shared: bool


class Constant(NamedTuple):
    values: np.ndarray  # laid out as the node's entries are


class Lookup(NamedTuple):
    """Moves an entry along an axis by an index that is known only when the kernel runs."""

    indices: Entries
    stride: int
    length: int


class Map(NamedTuple):
    """An elementwise operation. Operands have the axes (term, row, column).

    With `fold`, terms are combined; with `is_running`, each partial result is a row of its own.
    """

    name: str
    operands: tuple[Entries, ...]
    span: int
    fold: str | None = None
    is_running: bool = False


class Gather(NamedTuple):
    source: Entries
    lookup: Lookup


class Scatter(NamedTuple):
    """A copy of `base`, with each of `updates` added at its position moved by `lookup`."""

    base: Entries
    updates: Entries
    positions: np.ndarray
    lookup: Lookup


class Strided(NamedTuple):
    """A matrix whose entries lie evenly in one node."""

    entries: Entries
    down: int
    across: int


class Transpose(NamedTuple):
    source: Strided  # whose rows become columns


class Product(NamedTuple):
    left: Strided
    right: Strided


class Solve(NamedTuple):
    lower: Strided
    b: Strided


class Cholesky(NamedTuple):
    """Gives the upper factor, from the upper triangle."""

    a: Strided


class Orthogonalise(NamedTuple):
    """Gives the orthogonal columns unscaled, then a row of their inverse norms, then R."""

    a: Entries


Routine: TypeAlias = Transpose | Product | Solve | Cholesky | Orthogonalise
Recipe: TypeAlias = Argument | Constant | Map | Gather | Scatter | Routine


@dataclass(eq=False)
class Node:
    """An array whose entries are numbered from `first`."""

    first: int
    grid: Grid
    dtype: np.dtype
    recipe: Recipe
    guard: Guard

    @property
    def entries(self) -> Entries:
        return self.first + self.grid.positions()

    @property
    def in_scratch(self) -> bool:
        """Otherwise it is read where it lies, and its lanes share each number."""
        recipe = self.recipe
        is_shared = isinstance(recipe, Argument) and recipe.is_shared
        return not (is_shared or isinstance(recipe, Constant))
