"""Cuts a program into stages: where sharing ends, and around steps that cannot be fused."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from jax import lax

from gaussjax._fusion.ir.branches import if_shared_p
from gaussjax._fusion.ir.kernel import Axes
from gaussjax._fusion.ir.program import Program, Shape, Step, broadcast, size_of
from gaussjax._fusion.ir.table import Kind, kind_of, supports


class Stage(NamedTuple):
    """Steps that run together. Its outputs have one batch shape, and are summed as in `Kernel`."""

    program: Program
    input_shapes: Sequence[Shape]
    sums: Sequence[Axes]
    is_fusable: bool

    @property
    def batch_shape(self) -> Shape:
        return broadcast(self.input_shapes)

    @property
    def summed_axes(self) -> Axes:
        """Outputs are summed over these or not at all."""
        return max(self.sums)


def by_sharing(shapes: Iterable[Shape]) -> list[Shape]:
    """Each shape once, after all that it may depend on."""
    return sorted(dict.fromkeys(shapes), key=lambda shape: sum(n != 1 for n in shape))


def with_routes_chosen(program: Program, input_shapes: Sequence[Shape]) -> Program:
    """Settle each `if_shared`."""
    shapes = program.batch_shapes(input_shapes)

    def chosen(step: Step) -> Step:
        if step.primitive is not if_shared_p:
            return step
        matrix, then, otherwise = step.invars
        route = otherwise if shapes.get(matrix) == shapes.get(otherwise) else then
        return step.replace(primitive=lax.copy_p, invars=[route])

    routed = dataclasses.replace(program, steps=list(map(chosen, program.steps)))
    return routed.slice(routed.inputs, routed.outputs)


def cut(
    program: Program,
    input_shapes: Sequence[Shape],
    sums: Sequence[Axes],
    can_fuse: Callable[[Step], bool],
) -> list[Stage]:
    """Stages in the order that they run; `sums` names only axes longer than one."""
    shapes = program.batch_shapes(input_shapes)
    places = _places(program, shapes, can_fuse)
    origins = _origins(program, shapes)
    wanted = dict.fromkeys(zip(program.outputs, sums, strict=True))
    for step in program.steps:
        for operand in step.invars:
            if operand in places and places[operand] != places[step.outvars[0]]:
                wanted.update(dict.fromkeys((origin, ()) for origin in origins[operand]))

    stages, ready = [], list(program.inputs)
    for shape in by_sharing(shape for shape, _ in places.values()):
        for level in sorted({level for own, level in places.values() if own == shape}):
            results = [pair for pair in wanted if places.get(pair[0]) == (shape, level)]
            for group in _by_summed_axes(results):
                outputs, group_sums = zip(*group, strict=True)
                part = program.slice(ready, outputs)
                inputs = [v for v in ready if v in part.used]
                own_shapes, is_fusable = [shapes[v] for v in inputs], all(map(can_fuse, part.steps))
                stages.append(
                    Stage(part.slice(inputs, outputs), own_shapes, group_sums, is_fusable)
                )
            ready += [v for v, axes in results if not axes]
    return stages


def _places(
    program: Program, shapes: dict[Any, Shape], can_fuse: Callable[[Step], bool]
) -> dict[Any, tuple[Shape, int]]:
    """The batch shape and level of each result. Even levels are fused, and odd ones are not."""
    places: dict[Any, tuple[Shape, int]] = {}
    for step in program.steps:
        if (shape := shapes.get(step.outvars[0])) is not None:
            before = (places[v] for v in step.invars if v in places)
            level = max((level for own, level in before if own == shape), default=0)
            level += (level % 2 == 0) != can_fuse(step)
            places.update(dict.fromkeys(step.outvars, (shape, level)))
    return places


def _origins(program: Program, shapes: dict[Any, Shape]) -> dict[Any, list[Any]]:
    """What to store for a later stage: a value itself, or less from which it is soon rebuilt."""
    origins = {v: [v] for v in shapes}
    for step in program.steps:
        result = step.outvars[0]
        if result not in shapes or not supports(step):
            continue
        stored = list(dict.fromkeys(o for v in step.invars for o in origins.get(v, ())))
        size = sum(map(size_of, stored))
        # This keeps `any_example`, and its conversion to an index, with the branch that it guards.
        is_view = kind_of(step) is Kind.MOVE or step.primitive is lax.convert_element_type_p
        is_view &= len(step.invars) == 1
        is_cheap = kind_of(step) in (Kind.MOVE, Kind.ELEMENTWISE) and set(shapes[result]) - {1}
        if (is_view and size <= size_of(result)) or (is_cheap and size < size_of(result)):
            origins.update(dict.fromkeys(step.outvars, stored))
    return origins


def _by_summed_axes(results: list[tuple[Any, Axes]]) -> list[list[tuple[Any, Axes]]]:
    """One pass over a batch can sum along only one set of axes. The unsummed join the first."""
    kinds = sorted({axes for _, axes in results if axes}) or [()]
    groups = [[pair for pair in results if (pair[1] or kinds[0]) == axes] for axes in kinds]
    return [group for group in groups if group]
