"""The table that picks a back end, and the switch that overrides it."""

from typing import Any, NamedTuple

import jax
import numpy as np

BACKENDS = ("tiled", "portable", "pallas", "library")

requested = jax.make_user_context(default_value=None)


class Row(NamedTuple):
    platforms: tuple[str, ...]
    dtypes: tuple[str, ...]
    largest_matrix: int  # of those factorised or multiplied
    largest_argument: int
    smallest_batch: int
    backend: str


_FLOATS = ("float32", "float64")

# The first row that fits wins; "library" takes the rest. "pallas" has no row until it has been
# checked and timed on a GPU.
_TABLE = (
    Row(("cpu",), _FLOATS, 4, 8, 1, "tiled"),
    Row(("cpu",), _FLOATS, 32, 64, 16, "tiled"),
    Row(("cpu",), _FLOATS, 64, 64, 64, "tiled"),
    Row(("cuda", "other"), _FLOATS, 8, 8, 1, "portable"),
    Row(("cuda", "other"), _FLOATS, 16, 16, 1024, "portable"),  # dozens of launches, not a few
)

# How far a requested back end reaches before its unrolled code grows too long.
LARGEST_REQUESTED = {"tiled": 64, "portable": 32, "pallas": 16, "library": 0}


class Target(NamedTuple):
    """Where a kernel is being compiled, and the back end that the user asked for, if any."""

    platform: str
    requested: str | None

    def choose(self, matrix: int, argument: int, dtype: Any, batch: int) -> str:
        """The back end for `batch` examples, given the longest axes of their arrays."""
        if self.requested == "tiled" and self.platform != "cpu":
            raise ValueError("the 'tiled' back end is a sequential loop and runs only on a CPU")
        if self.requested == "pallas" and self.platform == "other":
            raise ValueError("the 'pallas' back end needs an NVIDIA GPU, or a CPU to interpret it")
        if self.requested is not None:
            fits = max(matrix, argument) <= LARGEST_REQUESTED[self.requested]
            return self.requested if fits else "library"
        fitting = (
            row.backend
            for row in _TABLE
            if self.platform in row.platforms
            and np.dtype(dtype).name in row.dtypes
            and matrix <= row.largest_matrix
            and argument <= row.largest_argument
            and batch >= row.smallest_batch
        )
        return next(fitting, "library")
