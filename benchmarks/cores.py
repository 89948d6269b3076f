"""The speed on all cores over that on one, on Linux. Arguments are those of `-m benchmarks`."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any


def results_on(cores: set[int]) -> list[dict[str, Any]]:
    """XLA sizes its pool when it starts, so each count needs a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "results.json"
        subprocess.run(
            [sys.executable, "-m", "benchmarks", *sys.argv[1:], "--peers", "JAX", "--json", report],
            check=True,
            stdout=subprocess.DEVNULL,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
        return json.loads(report.read_text())["results"]


if __name__ == "__main__":
    cores = os.sched_getaffinity(0)
    for one, every in zip(results_on({min(cores)}), results_on(cores), strict=True):
        gain = one["seconds"] / every["seconds"]
        print(f"{one['case']:21} d={one['d']:<3} {len(cores)} cores: {gain:.2f}x")
