"""The order in which a kernel walks a batch: its tiles, its sums and its tasks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gaussjax._fusion.ir.kernel import Axes
from gaussjax._fusion.ir.program import Shape, broadcast
from gaussjax._fusion.llvm.memory import ceiling

_FEWEST_PIECES = 64  # of a long sum; it depends on no count of threads, so results repeat
_MOST_TERMS = 1024  # in a piece, to bound the rounding error


class Axis(NamedTuple):
    """Neighbouring batch axes that every array treats alike."""

    length: int
    is_summed: bool
    strides: tuple[int, ...]  # of each array, in examples; zero where it is shared


def merged_axes(shapes: Sequence[Shape], summed: Axes) -> list[Axis]:
    """The axes of a batch whose arrays have these batch shapes, those that are summed last."""
    axes: list[Axis] = []
    full = broadcast(shapes)
    for i, length in enumerate(full):
        if length > 1:
            strides = tuple(math.prod(shape[i + 1 :]) * (shape[i] > 1) for shape in shapes)
            axis = Axis(length, i - len(full) in summed, strides)
            if axes and axes[-1][1:] == (axis.is_summed, tuple(n * length for n in strides)):
                axis = axis._replace(length=axes.pop().length * length)
            axes.append(axis)
    return sorted(axes, key=lambda axis: axis.is_summed) or [Axis(1, False, (1,) * len(shapes))]


def lane_axis(axes: Sequence[Axis], lanes: int) -> int:
    """The axis to spread over lanes: of those that waste few, the one whose rows lie closest."""
    roomy = [i for i, axis in enumerate(axes) if axis.length >= 4 * lanes]
    if roomy:
        return min(roomy, key=lambda i: max(axes[i].strides))
    return max(range(len(axes)), key=lambda i: axes[i].length)


class Walk(NamedTuple):
    """A tile takes `lanes` examples along the axis `along`, and the last overlaps its neighbour.

    Tiles that add to the same results are the terms of a sum, which is cut into pieces. A unit is
    one piece of one sum, or without sums one tile. A task is a run of units.
    """

    axes: Sequence[Axis]
    along: int
    lanes: int
    tiles_per_task: int

    @property
    def steps(self) -> list[int]:
        """The number of tiles along each axis."""
        return [
            ceiling(axis.length, self.lanes if i == self.along else 1)
            for i, axis in enumerate(self.axes)
        ]

    def tiles(self, *, summed: bool) -> int:
        pairs = zip(self.steps, self.axes, strict=True)
        return math.prod(steps for steps, axis in pairs if axis.is_summed == summed)

    @property
    def terms_per_piece(self) -> int:
        terms, wanted = self.tiles(summed=True), ceiling(_FEWEST_PIECES, self.tiles(summed=False))
        return min(max(ceiling(terms, wanted), self.tiles_per_task), terms, _MOST_TERMS)

    @property
    def pieces(self) -> int:
        return ceiling(self.tiles(summed=True), self.terms_per_piece)

    @property
    def units(self) -> int:
        return self.pieces * self.tiles(summed=False)

    @property
    def units_per_task(self) -> int:
        return ceiling(self.tiles_per_task, self.terms_per_piece)

    @property
    def tasks(self) -> int:
        return ceiling(self.units, self.units_per_task)
