import os

import jax
import pytest

from purejaxppo.backends.cpu.build import KernelUnavailableError
from purejaxppo.backends.cpu.library import instruction_sets
from purejaxppo.util.platforms import DETERMINISTIC

# Compiling is most of the suite's time, and the programs under test are tiny.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_num_cpu_devices", 4)
# The tolerances are float32's, and a GPU would round the factors of a product to 11 bits.
jax.config.update("jax_default_matmul_precision", "highest")
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"  # for the processes that tests start
# Workers share a card, and many tests compare bits.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {DETERMINISTIC}"


def pytest_runtest_setup(item):
    for marker in item.iter_markers("devices"):
        if jax.device_count() < marker.args[0]:
            pytest.skip(f"it needs {marker.args[0]} devices")


@pytest.fixture
def default_precision():
    """As users have it."""
    with jax.default_matmul_precision(None):
        yield


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory):
    """Equal programs compile once, and the command line leaves the user's own cache alone."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("programs")))


@pytest.fixture(scope="session")
def kernel_is_built():
    """The suite passes without a compiler, but CI must not pass without testing the kernel."""
    if jax.default_backend() != "cpu":
        pytest.skip("the fused kernel is for the CPU")
    try:
        instruction_sets()
    except KernelUnavailableError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="module", params=["xla", "fused"])
def kernel(request):
    """Runs a test on both paths."""
    if request.param == "fused":
        request.getfixturevalue("kernel_is_built")
    return request.param
