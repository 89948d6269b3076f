"""The table that picks a back end, and the switch that overrides it."""

from typing import Any, NamedTuple

import jax
import numpy as np

BACKENDS = ("tiled", "portable", "pallas", "library")

requested = jax.make_user_context(default_value=None)


class Row(NamedTuple):
    platform: str
    largest_size: dict[str, int]
    smallest_batch: int
    backend: str


# The first row that fits wins; "library" takes the rest.
_TABLE = (
    Row("cpu", {"float32": 4, "float64": 4}, 1, "tiled"),
    Row("cpu", {"float32": 32, "float64": 32}, 64, "tiled"),
    Row("cuda", {"float32": 16, "float64": 16}, 1, "portable"),
    Row("other", {"float32": 16, "float64": 16}, 1, "portable"),
)

# A requested back end applies up to these sizes, past which unrolled code compiles too slowly.
_LARGEST_REQUESTED = {"tiled": 64, "portable": 32, "pallas": 16}


class Target(NamedTuple):
    """Where a kernel is being compiled, and the back end that the user asked for, if any."""

    platform: str
    requested: str | None

    def choose(self, size: int, dtype: Any, batch: int) -> str:
        """The back end for `batch` examples whose longest axis is `size`."""
        if self.requested == "tiled" and self.platform != "cpu":
            raise ValueError("the 'tiled' back end is a sequential loop and runs only on a CPU")
        if self.requested is not None:
            return (
                self.requested if size <= _LARGEST_REQUESTED.get(self.requested, 0) else "library"
            )
        fitting = (
            row.backend
            for row in _TABLE
            if row.platform == self.platform
            and size <= row.largest_size[np.dtype(dtype).name]
            and batch >= row.smallest_batch
        )
        return next(fitting, "library")
