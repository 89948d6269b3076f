"""Finds the kernels of a call, and plans each as compiling it would."""

from collections.abc import Callable, Iterator
from typing import Any

import jax

from gaussjax._fusion._jax import core, without_dead_steps
from gaussjax._fusion.ir.kernel import place
from gaussjax._fusion.ir.program import Step, pick
from gaussjax._fusion.plan import Plan, Target, plan
from gaussjax._fusion.primitive import fused_p


def plans_in(function: Callable[..., Any], arguments: Any, platform: str) -> list[Plan]:
    leaves, structure = jax.tree.flatten(arguments)
    traced = tuple(i for i, leaf in enumerate(leaves) if hasattr(leaf, "shape"))

    def call(*arrays: Any) -> Any:
        return function(*jax.tree.unflatten(structure, place(leaves, traced, arrays)))

    plans = []
    for step in _launches(without_dead_steps(jax.make_jaxpr(call)(*pick(leaves, traced)))):
        kernel = step.params["kernel"]
        shapes = kernel.batch_shapes([atom.aval for atom in step.invars])
        plans.append(plan(kernel, shapes, Target(platform, step.params["backend"])))
    return plans


def _launches(jaxpr: core.Jaxpr) -> Iterator[Step]:
    for step in jaxpr.eqns:
        if step.primitive is fused_p:
            yield step
        for inner in core.jaxprs_in_params(step.params):
            yield from _launches(inner)
