import gc
import os
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 4)

# Tracing makes millions of objects, which the default collector would scan over and over.
gc.set_threshold(50_000, 20, 100)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("JAXSINGREG_EXAMPLES", 25)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def x64_off():
    with jax.enable_x64(False):
        yield


@pytest.fixture
def reference_data():
    folder = os.environ.get("JAXSINGREG_REFERENCE_DATA")
    if not folder:
        pytest.skip("JAXSINGREG_REFERENCE_DATA does not name the reference data folder")
    return Path(folder)


@pytest.fixture(autouse=True)
def _compile_quickly(request):
    """Compilation is most of the cost of a test, so only marked ones get XLA's best."""
    quick = not request.node.get_closest_marker("optimised") and jax.default_backend() == "cpu"
    jax.config.update("jax_disable_most_optimizations", quick)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    yield
    jax.clear_caches()
