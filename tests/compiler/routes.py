"""Runs a formula by a chosen route, whatever the planner would have preferred."""

import contextlib
from unittest import mock

import jax
import numpy as np

import gaussjax as gj
from gaussjax._fusion import fuse, plan
from gaussjax._fusion.llvm.cpu import jit
from gaussjax._fusion.llvm.cpu.jit import Machine

MACHINES = {
    "AVX-512": Machine("x86_64-unknown-linux-gnu", "x86-64-v4", "+avx,+avx512bw"),
    "AVX2": Machine("x86_64-unknown-linux-gnu", "x86-64-v3", "+avx,+avx2,+fma"),
    "AArch64": Machine("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
}
ROUTES = {
    "straight": ("tiled", {"_MOST_STRAIGHT_WORK": 10**9}),
    "loops": ("tiled", {"_MOST_STRAIGHT_WORK": -1}),
    "rows": ("tiled", {"_MOST_STRAIGHT_WORK": -1, "_MOST_TILED_ACROSS": -1}),
    "entries": ("portable", {"_LARGEST_ENTRYWISE": 100}),
    "slabs": ("portable", {"_LARGEST_ENTRYWISE": 0}),
    "pallas": ("pallas", {}),
    "library": ("library", {}),
}


def planned_for(machine):
    """Kernels get that machine's vectors, and are still compiled to run on this one."""
    return mock.patch.object(jit.host, "machine", lambda: MACHINES[machine])


@contextlib.contextmanager
def route(name):
    backend, thresholds = ROUTES[name]
    always = mock.patch.multiple(
        plan, _repays_fusing=lambda stage, *_: stage.is_fusable, **thresholds
    )
    with always, gj.backends.use(backend):
        yield backend


def fused(formula):
    """For arguments with one batch axis."""
    return lambda *arrays: fuse(formula, arrays, [x.ndim - 1 for x in arrays])


def in_float64(formula, *arrays):
    """The oracle: plain JAX on each example, in double precision."""
    batch = max(map(len, arrays))
    wide = [x.astype(float) if x.dtype.kind == "f" else x for x in arrays]
    with jax.enable_x64():
        expanded = [np.broadcast_to(x, (batch, *x.shape[1:])) for x in wide]
        return jax.device_get(jax.jit(jax.vmap(formula))(*expanded))
