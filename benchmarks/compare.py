"""Checks one case against its peers, then times it."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import gaussjax as gj
from benchmarks import timing
from benchmarks.cases import CASES, make_input
from benchmarks.peers import Peer, StockJax


class Result(NamedTuple):
    case: str
    d: int
    batch: int
    dtype: str
    backend: str
    seconds: float
    compile_seconds: float
    bandwidth_share: float
    bandwidth: float
    peer_seconds: dict[str, float]

    @property
    def ratio(self) -> float:
        """How many times faster than the best peer."""
        return min(self.peer_seconds.values()) / self.seconds

    def __str__(self) -> str:
        ratios = "  ".join(
            f"{name} {s / self.seconds:5.1f}x" for name, s in self.peer_seconds.items()
        )
        return (
            f"{self.case:21} d={self.d:<3} B={self.batch:<8} {self.backend:8} "
            f"{self.seconds * 1e3:8.3f} ms  compile {self.compile_seconds:4.1f} s  "
            f"{self.bandwidth_share:4.0%} of {self.bandwidth / 1e9:.0f} GB/s  {ratios}"
        )


def compare(
    name: str,
    d: int,
    batch: int,
    dtype: str,
    peers: Sequence[Peer],
    copied: int,
    backends: Sequence[str | None] = (None,),
    plain: bool = False,
) -> Iterator[Result]:
    """One result for each back end; `plain` calls gaussjax without `jit`.

    Copy bandwidth is measured on `copied` bytes.
    """
    case = CASES[name]
    arrays = [make_input(kind, batch, d, dtype) for kind in case.inputs.split()]
    peer_seconds, answers = {}, []
    for peer in peers:
        ways = peer.formulas(case)
        if calls := [call for way in ways for call in peer.variants(way, arrays, case.gradient)]:
            if isinstance(peer, StockJax) or not case.is_random:
                for call in calls:
                    answer = [peer.to_numpy(_ends(x)) for x in jax.tree.leaves(call())]
                    answers.append((peer.name, answer))
            peer_seconds[peer.name] = min(map(timing.median_seconds, calls))

    on_device = jax.device_put(arrays)
    function = jax.value_and_grad(case.ours, (0, 1)) if case.gradient else case.ours
    call = functools.partial(function if plain else jax.jit(function), *on_device)
    for backend in backends:
        with gj.backends.use(backend):
            first = timing.seconds(call)
            results = jax.tree.leaves(call())
            for peer_name, answer in answers:
                _check(results, answer, f"{name} at d = {d} against {peer_name}", case.gradient)
            moved = sum(x.nbytes for x in (*arrays, *results))
            del results
            seconds = timing.median_seconds(call)
        bandwidth = timing.copy_bandwidth(copied)  # now, as it changes with a machine's other load
        share, label = moved / seconds / bandwidth, backend or "default"
        yield Result(
            name, d, batch, dtype, label, seconds, first - seconds, share, bandwidth, peer_seconds
        )


def _ends(x: Any) -> Any:
    """The first and last rows, where tiling goes wrong if it does."""
    return x[np.r_[:500, len(x) - 500 : len(x)]] if x.ndim and len(x) > 1000 else x


def _check(results: list[Any], answers: list[np.ndarray], label: str, gradient: bool) -> None:
    for result, answer in zip(results, answers, strict=True):
        if gradient and answer.ndim == 3:  # peers put a matrix's gradient in either triangle
            answer = (answer + answer.mT) / 2
        ours, theirs = np.asarray(_ends(result), float), answer.astype(float)
        np.testing.assert_allclose(ours, theirs, 0, 1e-3 * np.abs(theirs).max(), False, label)
