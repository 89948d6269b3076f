"""Check gaussjax against its peers, then time it, on whichever device JAX finds."""

import argparse
import itertools
import json
from collections.abc import Sequence
from pathlib import Path

import jax

import gaussjax as gj
from benchmarks import peers, timing
from benchmarks.cases import ALGEBRA, CASES, CORE
from benchmarks.compare import Result, compare
from benchmarks.plot import plot_ratios


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    groups = {"core": list(CORE), "algebra": list(ALGEBRA)}
    parser.add_argument(
        "--cases",
        nargs="+",
        default=["core"],
        choices=[*groups, *CASES],
        metavar="CASE",
        help=f"core, algebra, or any of: {'; '.join(CASES)}",
    )
    parser.add_argument("--sizes", nargs="+", type=int, default=[4, 8, 16, 32, 64], metavar="D")
    parser.add_argument("--batch", nargs="+", type=int, help="default: as many as fill --megabytes")
    parser.add_argument("--megabytes", type=float, help="of covariances: 30 on a CPU, else 1000")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--backends", nargs="+", default=[None], choices=gj.backends.NAMES)
    parser.add_argument("--peers", nargs="+", choices=["JAX", "jnp", "NumPy", "PyTorch"])
    parser.add_argument("--plain", action="store_true", help="call gaussjax without jit")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--plot", type=Path, help="draw the ratios to the best peer here")
    options = parser.parse_args(arguments)
    options.cases = [name for group in options.cases for name in groups.get(group, [group])]
    return options


def main(arguments: Sequence[str] | None = None) -> list[Result]:
    options = parse(arguments)
    jax.config.update("jax_enable_x64", options.dtype == "float64")
    size = int(1e6 * (options.megabytes or (30 if jax.default_backend() == "cpu" else 1000)))
    title = f"{timing.device_name()}, JAX {jax.__version__}, {options.dtype}"
    print(f"{title}. Shares are of copy bandwidth; ratios are a peer's time over ours.")

    rivals = [peer for peer in peers.installed() if peer.name in (options.peers or [peer.name])]
    jobs = list(itertools.product(options.cases, options.sizes, options.batch or [None]))
    results: list[Result] = []
    for number, (name, d, batch) in enumerate(jobs, 1):
        batch = batch or max(size // (d * d * jax.numpy.dtype(options.dtype).itemsize), 1)
        for result in compare(
            name, d, batch, options.dtype, rivals, size, options.backends, options.plain
        ):
            print(f"[{number:2}/{len(jobs)}] {result}", flush=True)
            results.append(result)
        if options.json:  # after every job, so that an interrupted run keeps its figures
            report = {"device": title, "results": [result._asdict() for result in results]}
            options.json.write_text(json.dumps(report, indent=1))
    if options.plot:
        plot_ratios(results, title).savefig(options.plot, dpi=120)
    return results


if __name__ == "__main__":
    main()
