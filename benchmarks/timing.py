"""How everything here is timed."""

import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def median_seconds(call: Callable[[], Any], budget: float = 0.4) -> float:
    """The median of at least three calls, and of more until `budget` seconds are spent."""
    times = [seconds(call) for _ in range(3)]
    while sum(times) < budget and len(times) < 1000:
        times.append(seconds(call))
    return statistics.median(times)


def copy_bandwidth(size: int) -> float:
    """Bytes read and written per second by an elementwise pass over `size` bytes."""
    # Into a donated buffer, or this would time the allocator's page faults.
    shift = jax.jit(lambda target, x: x + 1, donate_argnums=0, keep_unused=True)
    source, targets = jnp.ones(size // 4, "float32"), [jnp.zeros(size // 4, "float32")]

    def copy() -> jax.Array:
        targets.append(shift(targets.pop(), source))
        return targets[0]

    return 2 * source.nbytes / median_seconds(copy)


def device_name() -> str:
    device = jax.devices()[0]
    if device.platform != "cpu":
        return device.device_kind
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return f"{names[0]}, {len(names)} cores" if names else platform.processor()
