import os
from pathlib import Path

import jax
import pytest

from purejaxppo.backends.cpu.library import KernelUnavailableError, instruction_sets
from purejaxppo.util.platforms import DETERMINISTIC
from tests.processes import QUICK_COMPILER

# Compiling is most of the suite's time, and the programs under test are tiny.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_num_cpu_devices", 4)
# The tolerances are float32's, and a GPU would round the factors of a product to 11 bits.
jax.config.update("jax_default_matmul_precision", "highest")
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"  # for the processes that tests start
# Workers share a card, and many tests compare bits.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {DETERMINISTIC}"


def pytest_addoption(parser):
    parser.addoption(
        "--default-compiler", action="store_true", help="use XLA's default code generator: slower"
    )
    parser.addoption(
        "--all-names", action="store_true", help="compare every environment with its suite"
    )


def pytest_configure(config):
    if not config.getoption("--default-compiler"):
        os.environ["XLA_FLAGS"] += f" {QUICK_COMPILER}"


def pytest_runtest_setup(item):
    for marker in item.iter_markers("devices"):
        if jax.device_count() < marker.args[0]:
            pytest.skip(f"it needs {marker.args[0]} devices")


@pytest.fixture(scope="module")
def optimised():
    """For a file whose tests train for so long that running costs more than compiling."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def default_precision():
    """As users have it."""
    with jax.default_matmul_precision(None):
        yield


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory):
    """Equal programs compile once, and the command line leaves the user's own cache alone."""
    folder = tmp_path_factory.getbasetemp()
    of_all_workers = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    jax.config.update("jax_compilation_cache_dir", str(of_all_workers / "programs"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(scope="module", autouse=True)
def trusted_kernel(request):
    """Skip comparing the kernel with the JAX code, which takes seconds for each new network.

    The tests in `tests/backends` keep that check, and so does every process that a test starts.
    """
    with pytest.MonkeyPatch.context() as patch:
        if not request.path.is_relative_to(Path(__file__).parent / "backends"):
            patch.setattr("purejaxppo.backends.agreement._agree", lambda *_: True)
        yield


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
