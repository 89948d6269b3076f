"""On a GPU: the accelerator tests, then every back end beside every peer, within eight minutes."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import jax

BACKENDS = ["--backends", "pallas", "portable", "library"]


def run(limit: int, *arguments: str) -> bool:
    """Each step has its own process, and so the whole device; one that overruns is stopped."""
    command = [sys.executable, "-m", *arguments]
    try:
        return subprocess.run(command, timeout=limit).returncode == 0
    except subprocess.TimeoutExpired:
        print(f"stopped after {limit} s: {' '.join(arguments)}", flush=True)
        return False


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the JSON results")
    out = parser.parse_args().out
    jax.config.update("jax_platforms", "cuda")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    print(jax.devices()[0].device_kind, flush=True)

    def benchmark(limit: int, name: str, *options: str) -> bool:
        return run(limit, "benchmarks", *BACKENDS, *options, "--json", str(out / f"{name}.json"))

    # Host NumPy takes seconds for a gigabyte, so it meets a tenth of one, once.
    on_device = ["--peers", "JAX", "PyTorch", "--sizes", "4", "8", "16", "32"]
    outcomes = [
        run(170, "pytest", "-q", "-m", "accelerator", "-n", "8"),
        benchmark(90, "condition", "--cases", "condition", *on_device, "64"),
        benchmark(25, "numpy", "--cases", "condition", "--sizes", "8", "--megabytes", "100"),
        benchmark(180, "others", "--cases", "log_prob", "condition_masked", "gradient", *on_device),
    ]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
