"""The CPU back end: tiles of the batch that fit in cache, one example to a vector lane."""

from collections.abc import Sequence

from jax import Array

from gaussjax._fusion import chunks, slabs, threaded
from gaussjax._fusion.program import Program

_MOST_UNROLLED = 8


def run(program: Program, arguments: Sequence[Array], batch: int) -> list[Array]:
    """Results start with an axis of `batch`, as does each argument that is not shared."""
    if passes := threaded.plan(program, batch):
        return threaded.run(program, passes, arguments, batch)
    lanes = min(batch, _lanes(program))

    def evaluate(tiles: list[Array]) -> list[Array]:
        results = slabs.evaluate(program, tiles, lanes, _MOST_UNROLLED)
        return list(map(slabs.to_batch_first, results))

    return chunks.loop(evaluate, program, arguments, batch, lanes, slabs.to_batch_last)


def _lanes(program: Program) -> int:
    """An odd multiple of the vector width: at a power of two, rows collide in the cache."""
    if chunks.IS_OLD_XLA and program.largest_argument <= 8:
        return 504  # these releases pay to dispatch each step of the loop
    return 120  # LLVM unrolls shorter loops completely, which doubles the time to compile
