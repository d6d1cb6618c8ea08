"""What the kernel needs of each card that it targets. None has to be there."""

import jax
import pytest

from purejaxppo.backends.gpu.plan import MAX_DEPTH, MAX_OUTPUTS, MAX_WIDTH
from tests.backends.gpu.cases import Sized, traced_update
from tests.backends.gpu.compiler import compiled

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("triton")]
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # for one program
STEPS = {"num_steps": 128, "num_minibatches": 4, "update_epochs": 4, "clip_value": True}


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("env", ["CartPole-v1", "Acrobot-v1", "Pendulum-v1"])
def test_default_sizes_use_tensor_cores_and_spill_nothing(
    env, capability, tmp_path, default_precision
):
    kernel = compiled(*traced_update(env, hidden_sizes=(64, 64), **STEPS), capability, tmp_path)
    assert kernel.spilled == 0
    assert kernel.shared <= SHARED_MEMORY[capability]
    assert "mma." in kernel.ptx


@pytest.mark.parametrize("precision", [None, "highest"])
@pytest.mark.parametrize("shared_trunk", [False, True])
def test_the_largest_network_fits_the_smallest_card(shared_trunk, precision, tmp_path):
    env, hidden_sizes = Sized(MAX_WIDTH, MAX_OUTPUTS, "gaussian"), (MAX_WIDTH,) * MAX_DEPTH
    with jax.default_matmul_precision(precision):
        update = traced_update(env, hidden_sizes=hidden_sizes, shared_trunk=shared_trunk, **STEPS)
    kernel = compiled(*update, 89, tmp_path)
    assert kernel.shared <= SHARED_MEMORY[89]
    assert ("mma." in kernel.ptx) == (precision is None)
