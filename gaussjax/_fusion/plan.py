"""Decides how a kernel runs: its stages, the back end of each, and every threshold behind that."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from gaussjax._fusion._jax import XLA_FUSES_SMALL_LOOPS
from gaussjax._fusion.ir import stages, sums
from gaussjax._fusion.ir.kernel import Axes, Kernel
from gaussjax._fusion.ir.program import (
    Program,
    Shape,
    Step,
    broadcast,
    is_factorisation,
    is_matrix_step,
    longest_axis,
    shape_of,
    size_of,
)
from gaussjax._fusion.ir.scalars import is_straight
from gaussjax._fusion.ir.stages import Stage
from gaussjax._fusion.ir.table import Kind, branches, kind_of, supports
from gaussjax._fusion.llvm.cpu import jit
from gaussjax._fusion.llvm.cpu.native import Tiling, axes_of
from gaussjax._fusion.llvm.cpu.walk import lane_axis
from gaussjax._fusion.llvm.memory import Vectors, ceiling

BACKENDS = ("tiled", "portable", "pallas", "library")

requested = jax.make_user_context(default_value=None)

# tiled
_MOST_TILED_ENTRIES = 1100**2  # in one array; the compiler works through them one by one
_MOST_TILED_WORK = 256**3  # in one step; past it, libraries that block for the cache win
_MOST_STRAIGHT_WORK = 3000
_MOST_TILED_ACROSS = 3 * 2**19  # bytes of a tile's arrays; past it, examples go one at a time
_MOST_IN_FEW_TILES = 32**2  # entries; fewer than four tiles of more would leave cores idle
_CACHE_BYTES = 2**19
_FETCHED_AHEAD = 2**13  # bytes, which hide the latency of memory
_LONGEST_FETCHED = 2**16  # bytes of an example; the processor streams longer ones by itself
_TASK_WORK = 50_000  # vector operations that repay waking a thread
_SMALLEST_SUMMED_BY_XLA = 24**2  # entries
_MOST_TERMS_BY_XLA = 8  # in one example's product; XLA joins those of a whole sum into one
_FUSED_ALONE = range(9**2, 65**2)  # entries of one example that multiplies no matrices
_LARGEST_LEFT_TO_XLA = 4 if XLA_FUSES_SMALL_LOOPS else 0  # for one example, as in one filter

# portable and pallas, by the longest axis of an array
_LARGEST_ENTRYWISE = 8  # XLA fuses single entries well, but compiles more of them slowly
_LARGEST_PORTABLE = 16
_FEWEST_FOR_SLABS = 1024  # examples, as slabs take dozens of launches and not a few
_LARGEST_REQUESTED = {"portable": 32, "pallas": 16}
PALLAS_BLOCK, _LARGEST_IN_BLOCKS = _LARGEST_REQUESTED["pallas"], 64

# what a CPU stores between stages, or for the library
_CHUNK_BYTES = 2**23
_FEWEST_CHUNKS = 8


class Target(NamedTuple):
    """Where a kernel is being compiled, and the back end that the user asked for, if any."""

    platform: str  # "cpu", "cuda" or "other"
    requested: str | None

    @staticmethod
    def named(platform: str | None) -> "Target":
        """For a name of JAX's, by default that of its default device, and the current request."""
        families = {"cpu": "cpu", "cuda": "cuda", "gpu": "cuda"}
        return Target(families.get(platform or jax.default_backend(), "other"), requested.value)

    def fused(self) -> str:
        """The back end for what is small enough."""
        if self.requested == "tiled" and self.platform != "cpu":
            raise ValueError("the 'tiled' back end is native code and runs only on a CPU")
        if self.requested == "pallas" and self.platform == "other":
            raise ValueError("the 'pallas' back end needs an NVIDIA GPU, or a CPU to interpret it")
        name = self.requested or ("tiled" if self.platform == "cpu" else "portable")
        return "library" if name == "tiled" and jit.host.machine() is None else name

    def choose(self, size: int, entries: int, work: int, batch: int) -> str:
        """The back end for a step with this longest axis, largest array and arithmetic."""
        match name := self.fused():
            case "library":
                fits = False
            case "tiled":
                fits = entries <= _MOST_TILED_ENTRIES and work <= _MOST_TILED_WORK
            case _ if self.requested:
                fits = size <= _LARGEST_REQUESTED[name]
            case _:
                fits = size <= (
                    _LARGEST_PORTABLE if batch >= _FEWEST_FOR_SLABS else _LARGEST_ENTRYWISE
                )
        return name if fits else "library"


class Route(NamedTuple):
    """A stage, its back end, and that back end's settings."""

    stage: Stage
    backend: str
    tiling: Tiling | None = None
    is_entrywise: bool = False  # for portable
    in_blocks: range = range(0)  # for library: the sizes of matrix that go to pallas in blocks

    def __repr__(self) -> str:
        program = self.stage.program
        notes = [f"batch {self.stage.batch_shape}", f"{len(program.steps)} steps"]
        if self.tiling:
            lanes, span, _ = self.tiling.vectors
            notes.append("loops" if self.tiling.is_looped else "straight-line")
            notes.append(f"vectors of {span} entries" if span > 1 else f"tiles of {lanes}")
        if self.stage.summed_axes:
            notes.append(f"sums over axes {self.stage.summed_axes}")
        return f"{self.backend}: {', '.join(notes)}"


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """The stages of one kernel, in the order that they run."""

    program: Program
    sums: Sequence[Axes]
    routes: Sequence[Route]
    chunk: int | None = None  # how much of the longest batch axis to take at a time, if not all

    @property
    def backends(self) -> list[str]:
        """The back end of each stage."""
        return [route.backend for route in self.routes]

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(atom.aval.str_short(short_dtypes=True) for atom in atoms)
            for atoms in (self.program.inputs, self.program.outputs)
        )
        chunks = f", in chunks of {self.chunk}" if self.chunk else ""
        return "\n  ".join([f"{inputs} -> {outputs}{chunks}", *map(repr, self.routes)])


def plan(kernel: Kernel, shapes: Sequence[Shape], target: Target) -> Plan:
    """For arguments with these batch shapes."""
    program = stages.with_routes_chosen(kernel.program, shapes)
    terms, own = kernel.term_shapes(shapes), program.batch_shapes(shapes)
    long_sums = [
        tuple(axis for axis in axes if term[axis] != 1)
        for axes, term in zip(kernel.sums, terms, strict=True)
    ]
    summed_by_xla = {
        step.outvars[0]
        for result, axes in zip(program.outputs, long_sums, strict=True)
        if axes and size_of(result) >= _SMALLEST_SUMMED_BY_XLA
        if all(
            size_of(v) <= _MOST_TERMS_BY_XLA * longest_axis([v])
            for v in sums.factors(program, result)
        )
        for step in sums.last_steps(program, result)
    }

    def can_fuse(step: Step) -> bool:
        if target.fused() == "library" or not supports(step) or step.outvars[0] in summed_by_xla:
            return False
        batch = math.prod(own.get(step.outvars[0], ()))
        return batch > 0 and all(
            _choice(part, batch, target) != "library" for part in _within(step)
        )

    cut = stages.cut(program, shapes, long_sums, can_fuse)
    is_whole = all(stage.is_fusable for stage in cut)
    is_alone = len(cut) == 1 and all(n == 1 for n in broadcast(shapes)) and not target.requested
    routes = [_route(stage, target, is_whole, is_alone) for stage in cut]
    chunk = _chunk(routes, program, broadcast(shapes)) if target == Target("cpu", None) else None
    return Plan(program, long_sums, routes, chunk)


def _within(step: Step) -> list[Step]:
    """The step, and those of its branches."""
    inner = branches(step) if kind_of(step) is Kind.BRANCH else []
    return [step, *(part for branch in inner for s in branch.steps for part in _within(s))]


def _atoms(step: Step) -> list[Any]:
    return [*step.invars, *step.outvars]


def _choice(step: Step, batch: int, target: Target) -> str:
    arrays = [atom for atom in _atoms(step) if is_matrix_step(step) or len(shape_of(atom)) > 1]
    entries = max(map(size_of, _atoms(step)))
    return target.choose(longest_axis(arrays), entries, _work(step), batch)


def _work(step: Step) -> int:
    """About how many operations a step takes on one example."""
    match step.primitive.name, list(map(size_of, _atoms(step))):
        case "dot_general", sizes:
            return math.isqrt(math.prod(sizes))
        case "cholesky", [size, _]:
            return size * math.isqrt(size) // 6
        case "triangular_solve", [size, right, _]:
            return right * math.isqrt(size) // 2
        case "qr" | "gaussjax_gram_schmidt", [size, _, triangle]:
            return size * math.isqrt(triangle)
        case _, sizes:
            return 0 if kind_of(step) in (Kind.MOVE, Kind.SOURCE) else max(sizes)
    raise AssertionError


def _route(stage: Stage, target: Target, is_whole: bool, is_alone: bool) -> Route:
    program, backend = stage.program, target.fused()
    if not stage.is_fusable or not _repays_fusing(stage, backend, is_whole):
        reach = _LARGEST_IN_BLOCKS if backend == "pallas" else 0
        return Route(stage, "library", in_blocks=range(PALLAS_BLOCK + 1, reach + 1))
    size = longest_axis([*program.inputs, *program.outputs, *_matrices(program)])
    if backend == "tiled":
        has_qr = any(step.primitive.name == "qr" for step in program.steps)
        if is_alone and size <= _LARGEST_LEFT_TO_XLA and is_straight(program) and not has_qr:
            return Route(stage, "portable")
        return Route(stage, backend, _tiling(stage))
    are_plain = all(
        v.aval.dtype in (bool, program.dtype) for v in (*program.inputs, *program.outputs)
    )
    if backend == "pallas" and size <= PALLAS_BLOCK and is_straight(program) and are_plain:
        return Route(stage, backend)
    return Route(
        stage, "portable", is_entrywise=size <= _LARGEST_ENTRYWISE and is_straight(program)
    )


def _matrices(program: Program) -> list[Any]:
    return [v for step in program.steps if is_matrix_step(step) for v in step.invars]


def _repays_fusing(stage: Stage, backend: str, is_whole: bool) -> bool:
    """Otherwise XLA does as well, and can merge the stage with what surrounds it."""
    program = stage.program
    read, written = (list(map(size_of, atoms)) for atoms in (program.inputs, program.outputs))
    if 0 in read:
        return False
    shrinks = is_whole and 2 * sum(written) <= sum(read)
    if backend == "tiled":
        has_matrix = any(len(shape_of(v)) > 1 for v in (*program.inputs, *program.outputs))
        if math.prod(stage.batch_shape) == 1:
            shrinks, has_matrix = False, has_matrix and max(read + written) in _FUSED_ALONE
        is_short_sum = (
            bool(stage.summed_axes) and not is_whole and max(written) < _SMALLEST_SUMMED_BY_XLA
        )
        return bool(_matrices(program)) or is_short_sum or shrinks or (is_whole and has_matrix)
    # The others expand partly shared arguments and the terms of sums to the whole batch.
    batch, counts = math.prod(stage.batch_shape), list(map(math.prod, stage.input_shapes))
    expanded = [size for size, count in zip(read, counts, strict=True) if 1 < count < batch]
    expanded += [size for size, axes in zip(written, stage.sums, strict=True) if axes]
    own = [size for size, count in zip(read, counts, strict=True) if count == batch]
    is_cheap = max(expanded, default=0) <= max(own, default=0)
    return is_cheap and (bool(_matrices(program)) or shrinks)


def _tiling(stage: Stage) -> Tiling:
    program, machine, axes = stage.program, jit.host.machine(), axes_of(stage)
    if machine is None:
        raise jit.NativeCodeError
    width = machine.vector_bytes // program.dtype.itemsize
    axis = axes[lane_axis(axes, width)]
    lanes = min(width, _power_of_two(axis.length))
    atoms = [*program.inputs, *program.outputs]
    own = [size_of(atom) for atom, stride in zip(atoms, axis.strides, strict=True) if stride]
    work = sum(map(_work, program.steps)) + 4 * sum(own)
    span, largest = min(width, _power_of_two(2 * longest_axis(atoms) - 1)), max(own, default=0)
    suits_rows = (
        2 * lanes < span
        or sum(own) * machine.vector_bytes > _MOST_TILED_ACROSS
        or (not _matrices(program) and longest_axis(atoms) >= 2 * width)
        or (largest >= _MOST_IN_FEW_TILES and math.prod(stage.batch_shape) < 4 * width)
    )
    is_looped = work > _MOST_STRAIGHT_WORK // (1 + suits_rows) or not is_straight(program)
    vectors = Vectors(lanes, 1, machine.registers)
    if is_looped and suits_rows:
        vectors, work = Vectors(1, span, machine.registers), 4 * work // span
    example_bytes = sum(own) * program.dtype.itemsize
    is_in_cache = example_bytes * math.prod(stage.batch_shape) <= _CACHE_BYTES
    is_long = example_bytes > _LONGEST_FETCHED or example_bytes * vectors.lanes > _CACHE_BYTES // 2
    ahead = (
        0 if is_in_cache or is_long else ceiling(_FETCHED_AHEAD, example_bytes * vectors.lanes + 1)
    )
    return Tiling(vectors, is_looped, ceiling(_TASK_WORK, work + 1), ahead)


def _power_of_two(most: int) -> int:
    return 1 << (most.bit_length() - 1)


def _chunk(routes: Sequence[Route], program: Program, batch: Shape) -> int | None:
    """A length that keeps temporary matrices small, if for the whole batch they would be large."""
    stored = set()
    for stage, backend, *_ in routes:
        if math.prod(stage.batch_shape) >= max(batch, default=1):
            steps = filter(is_factorisation, stage.program.steps if backend == "library" else ())
            results = [*stage.program.outputs, *(v for step in steps for v in step.outvars)]
            count, matrices = math.prod(stage.batch_shape), set(results).difference(program.outputs)
            stored |= {(v, count) for v in matrices if size_of(v) > longest_axis([v])}
    size = program.dtype.itemsize * sum(size_of(v) * count for v, count in stored)
    chunks = min(size // _CHUNK_BYTES, max(batch, default=1))
    return max(batch) // chunks if chunks >= _FEWEST_CHUNKS else None
