"""Which products are in bfloat16, which in true float32, and which are left to the device."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo import make_train, make_trainer
from purejaxppo.util.platforms import tracing_for
from tests.envs.test_resets import Clock
from tests.helpers import keys, tiny_config
from tests.probes import Probe

pytestmark = pytest.mark.usefixtures("default_precision")


def products(config):
    """The lines of the program for a GPU that multiply matrices, once it has started."""
    trainer = make_trainer(config)
    state = jax.eval_shape(trainer.init, jax.random.key(0))
    traced = jax.jit(lambda state: trainer.run(state, 1)).trace(state)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    return re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)


@pytest.mark.slow
@pytest.mark.parametrize("network", ["mlp", "cnn"])
def test_bfloat16_reaches_every_large_product_forwards_and_backwards(network):
    config = tiny_config("Breakout-MinAtar", network=network, hidden_sizes=(16, 16))
    rounded = products(config.replace(precision="bfloat16"))
    assert len(rounded) > 8
    assert all(line.count("xbf16>") == 3 for line in rounded)
    assert not any("bf16" in line for line in products(config))


def test_bfloat16_reaches_a_users_module():
    class Module(nn.Module):
        @nn.compact
        def __call__(self, obs):
            return nn.Dense(2)(obs), nn.Dense(1)(obs)[:, 0]

    rounded = products(tiny_config(Probe(), network=Module(), precision="bfloat16"))
    assert rounded
    assert all("lhs_precision_type = bf16" in line for line in rounded)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.slow
def test_bfloat16_rounds_the_products_but_learns_and_keeps_a_float32_state(platform):
    config = tiny_config(Probe(), env_params={"match_reward": 1.0, "length": 1}, kernel="xla")
    config = config.replace(hidden_sizes=(16, 16), learning_rate=0.01, total_timesteps=960)
    with tracing_for(platform):
        rounded, exact = (
            jax.jit(jax.vmap(make_train(config.replace(precision=x))))(keys(3))
            for x in ("bfloat16", "float32")
        )
    assert jax.tree.map(jax.typeof, rounded) == jax.tree.map(jax.typeof, exact)
    first, expected = (out.metrics["value_loss"][:, 0] for out in (rounded, exact))
    assert 1e-6 < abs(first / expected - 1).max() < 0.05
    assert (rounded.metrics["episode_return"][:, -1] > 1.9).all()


def test_the_fused_kernel_says_that_it_has_no_bfloat16(kernel_is_built):
    with pytest.raises(ValueError, match=r"kernel='fused'.*float32"):
        make_train(tiny_config(Probe(), precision="bfloat16", kernel="fused"))


@pytest.mark.slow
def test_an_environment_multiplies_in_true_float32_unless_the_user_says_otherwise():
    class Turning(Clock):
        def step(self, key, state, action, params):
            obs, state, *rest = super().step(key, state, action, params)
            return obs, (jnp.resize(state, 17) @ np.eye(17, dtype="f"))[:2], *rest

    config = tiny_config(Turning(), hidden_sizes=(16, 16))
    lines = products(config)
    assert {("17x17" in x, "HIGHEST" in x) for x in lines} == {(True, True), (False, False)}
    with jax.default_matmul_precision("default"):
        assert not any("HIGHEST" in line for line in products(config))
