"""When a program for CUDA holds the kernel, and what it is told when it doesn't."""

from importlib.util import find_spec
from types import SimpleNamespace

import jax
import optax
import pytest

from purejaxppo import make_train, make_trainer
from purejaxppo.backends.gpu import launch, steps
from purejaxppo.backends.gpu.plan import MAX_DEPTH, MAX_OUTPUTS, MAX_WIDTH
from tests.backends.gpu.cases import Sized
from tests.helpers import keys, tiny_config
from tests.lowered import operations
from tests.probes import Everything

CONFIG = tiny_config("CartPole-v1", kernel="fused")


@pytest.fixture(autouse=True)
def gpu_is_the_default(monkeypatch):
    monkeypatch.setattr("purejaxppo.backends.choice.default_platform", lambda: "gpu")
    steps.say_why_not.cache_clear()


def lowered(config, platform="cuda"):
    return (
        jax.jit(jax.vmap(make_train(config))).trace(keys(2)).lower(lowering_platforms=(platform,))
    )


@pytest.fixture
def cuda(triton):
    """jax-triton compiles through JAX's plugin for CUDA, which needs no card."""
    if not (find_spec("jax_cuda13_plugin") or find_spec("jax_cuda12_plugin")):
        pytest.skip("it needs the cuda extra")


@pytest.mark.slow
def test_an_update_is_one_launch_that_no_loop_of_epochs_holds(cuda):
    module = lowered(CONFIG.replace(update_epochs=7)).compiler_ir()
    calls = [x for x in operations(module.operation) if x.name == "stablehlo.custom_call"]
    (kernel,) = (x for x in calls if "triton" in str(x.attributes["call_target_name"]))
    assert kernel.results[-1].type.shape == [2, 7 * CONFIG.num_minibatches, 8]


@pytest.mark.parametrize(("setting", "platform"), [("auto", "cuda"), ("fused", "tpu")])
def test_it_is_for_cuda_and_on_request(setting, platform, triton):
    assert "triton" not in lowered(CONFIG.replace(kernel=setting), platform).as_text()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"algorithm": "a2c"}, "is for algorithm='ppo'"),
        ({"optimizer": optax.sgd}, "is a custom one"),
        ({"optimizer": "muon"}, "has only Adam"),
        ({"network": "gru"}, "is for network='mlp'"),
        ({"layer_norm": True}, "without layer_norm"),
        ({"activation": "swish"}, "not swish"),
        ({"precision": "bfloat16"}, "is for precision='float32'"),
        ({"hidden_sizes": (MAX_WIDTH + 1,)}, f"up to {MAX_WIDTH} wide"),
        ({"hidden_sizes": (8,) * (MAX_DEPTH + 1)}, f"at most {MAX_DEPTH} hidden layers"),
        ({"env": Sized(inputs=MAX_WIDTH + 1)}, f"inputs, not {MAX_WIDTH + 1}"),
        ({"env": Sized(outputs=MAX_OUTPUTS + 1)}, f"outputs, not {MAX_OUTPUTS + 1}"),
        ({"env": Everything("discrete")}, "privileged"),
        ({"env": Everything("multi-masked", "open")}, "multi-discrete"),
    ],
)
@pytest.mark.every_python
def test_outside_what_it_covers_it_says_why_once(changes, reason, caplog):
    for _ in range(2):
        plan = make_trainer(CONFIG.replace(**changes)).backend.plan
    assert (plan.level, plan.kernel) == ("none", None)
    assert reason in plan.reason
    assert caplog.text.count(reason) == 1


def test_runs_record_the_kernel(triton):
    assert make_trainer(CONFIG).backend.plan.kernel == "triton"


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(launch, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match=r"pip install 'purejaxppo\[triton\]'"):
        make_trainer(CONFIG)


@pytest.mark.parametrize("version", ["7.5", "gfx942"])
def test_other_cards_are_refused(version, triton, monkeypatch):
    monkeypatch.setattr(launch, "card", lambda: SimpleNamespace(compute_capability=version))
    with pytest.raises(ValueError, match="an NVIDIA card of compute capability 8"):
        make_trainer(CONFIG)


@pytest.mark.parametrize(("capability", "first"), [(80, 70), (90, 80), (110, 90), (121, 88)])
def test_the_version_of_ptx_is_one_that_knows_the_card(capability, first):
    """CUDA 12's assembler stops at 8.8, so only a card that needs a later version gets one."""
    assert first <= launch.compiler_options(capability)["ptx_version"] <= max(first, 88)
