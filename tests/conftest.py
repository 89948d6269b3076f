import gc

import jax
import pytest
from hypothesis import settings

jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(200_000)  # tracing makes many objects and few cycles
jax.config.update("jax_num_cpu_devices", 4)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=12, database=None)
settings.load_profile("seeded")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """Thousands of live executables exhaust the process's memory maps."""
    yield
    jax.clear_caches()
