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
    """Bytes read and written per second by the best elementwise pass over `size` bytes."""
    x, shifted = jnp.ones(size // 4, "float32"), jax.jit(lambda x: x + 1)
    return 2 * x.nbytes / min(seconds(lambda: shifted(x)) for _ in range(50))


def device_name() -> str:
    device = jax.devices()[0]
    if device.platform != "cpu":
        return device.device_kind
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return f"{names[0]}, {len(names)} cores" if names else platform.processor()
