import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from gaussjax import vbpca
from tests.vbpca.tables import low_rank, mask

X = low_rank(1000, 12, 3).astype("float32")

KILLED_AFTER_THREE_SWEEPS = """
import os, signal, sys
from gaussjax import vbpca
from tests.vbpca.tables import low_rank, mask

x = low_rank(1000, 12, 3).astype("float32")
die = lambda fit: fit.n_iter == 3 and os.kill(os.getpid(), signal.SIGKILL)
vbpca.fit(x, 5, observed=mask(x), checkpoint=sys.argv[1], callback=die)
"""


@pytest.fixture(scope="module")
def expected():
    return vbpca.fit(X, 5, observed=mask(X))


def python(*arguments):
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    command = [sys.executable, *map(str, arguments)]
    root = Path(__file__).parents[2]
    return subprocess.Popen(command, cwd=root, env=environment | {"JAX_PLATFORMS": "cpu"})


def exit_codes(*processes):
    try:
        return [process.wait(timeout=240) for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_two_processes_with_half_the_rows_each_reach_the_same_fit(tmp_path, expected):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    path = tmp_path / "model"
    workers = [python("-m", "tests.vbpca.half_of_the_rows", port, i, path) for i in range(2)]
    assert exit_codes(*workers) == [0, 0]
    model = vbpca.load(path)
    assert_allclose(model.w.mean, expected.model.w.mean, atol=2e-3)
    assert_allclose(model.tau.mean, expected.model.tau.mean, rtol=2e-3)


def test_a_killed_fit_resumes_to_the_same_end(tmp_path, expected):
    path = tmp_path / "model"
    assert exit_codes(python("-c", KILLED_AFTER_THREE_SWEEPS, path)) == [-signal.SIGKILL]
    resumed = vbpca.fit(X, 5, observed=mask(X), start=vbpca.load(path))
    assert resumed.n_iter < expected.n_iter
    assert_allclose(resumed.elbo, expected.elbo, rtol=2e-6)
    assert_allclose(resumed.model.w.mean, expected.model.w.mean, atol=2e-3)
