import jax
import pytest


@pytest.fixture(autouse=True)
def _on_a_cpu():
    if jax.default_backend() != "cpu":
        pytest.skip("concerns kernels that run on a CPU")
