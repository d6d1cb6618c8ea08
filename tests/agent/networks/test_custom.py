"""Users' modules: what they receive, where their weights go, and what is refused."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial

import distrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from purejaxppo import make_train, make_trainer
from tests import modules
from tests.helpers import assert_same_bits, tiny_config
from tests.probes import Everything, Probe, Target


class Returning(nn.Module):
    function: Callable

    @nn.compact
    def __call__(self, obs):
        return self.function(self, nn.Dense(2)(obs))


class Remembering(nn.Module):
    function: Callable

    def initial_carry(self):
        return jnp.zeros(3)

    def __call__(self, obs, carry):
        return obs[:, :2], obs[:, 0], self.function(carry)


class NNXWith(modules.NNX):
    def __init__(self, make_layer, rngs):
        super().__init__(3, 2, rngs)
        self.layer = make_layer(rngs)

    def __call__(self, obs):
        return super().__call__(self.layer(obs))


class Noise(nnx.Module):
    def __init__(self, rngs):
        self.rngs = rngs

    def __call__(self, x):
        return x + jax.random.normal(self.rngs.noise(), x.shape)


class Scaled(nnx.Module):
    def __init__(self, rngs):
        self.scale = np.ones(3)

    def __call__(self, x):
        return self.scale * x


class BuildsACell(Remembering):
    def initial_carry(self):
        return nn.GRUCell(3).initialize_carry(jax.random.key(0), (3,))


def through(layer):
    return Returning(lambda module, x: (layer(module, x), x[:, 0]))


def start_of(env, network, **settings):
    trainer = make_trainer(tiny_config(env, network=network, **settings))
    return jax.eval_shape(trainer.init, jax.random.key(0))


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (modules.Linen, r"pass Linen\(\.\.\.\) instead"),
        (modules.Linen(3), r"Linen.*logits must be .*\[batch, 2\].*float32\[1, 3\]"),
        (Returning(lambda _, x: x), r"must map obs to \(logits, value\), but returned float32"),
        (Returning(lambda _, x: (x, x)), r"value must be an array of shape \[batch\]"),
        (Returning(lambda _, x: (x, x.sum())), r"value must be an array of shape \[batch\]"),
        (Returning(lambda _, x: (x[:1], x[:1, 0])), "for a batch of 7"),
        (through(lambda _, x: distrax.Categorical(x)), "a Categorical.*builds the distribution"),
        (through(lambda _, x: x @ jnp.ones((9, 2))), r"obs=float32\[7, 3\].*raised TypeError"),
        (through(lambda _, x: nn.Dropout(0.1, deterministic=False)(x)), "dropout.*ratio"),
        (through(lambda _, x: nn.BatchNorm(False)(x)), "batch statistics.*ratio.*LayerNorm"),
        (through(lambda m, x: x + m.variable("cache", "n", lambda: 0.0).value), r"\(cache\)"),
        (Remembering(lambda carry: carry[:, :2]), r"carry like .*\[1, 3\].*\[1, 2\]"),
        (Remembering(lambda carry: (carry,)), "carry like"),
        (partial(NNXWith, lambda rngs: nnx.Dropout(0.1, rngs=rngs)), "NNXWith.*dropout.*ratio"),
        (partial(NNXWith, Scaled), r"not a parameter \(layer.scale\)"),
        (BuildsACell(abs), r"initial_carry\(\) must return arrays.*new layers"),
        (partial(NNXWith, Noise), "draws other random numbers"),
        (partial(NNXWith, lambda rngs: nnx.BatchNorm(3, rngs=rngs)), "batch statistics"),
        (modules.NNX, "takes rngs=nnx.Rngs.*TypeError.*'inputs'"),
        (lambda rngs: jnp.zeros(2), "returns an NNX module"),
    ],
)
def test_a_module_that_breaks_the_contract_is_refused_before_compiling(network, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(tiny_config(Probe(), network=network))


def test_a_built_nnx_module_must_come_through_a_function():
    built = modules.NNX(3, 2, nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"same weights.*lambda rngs: NNX"):
        make_trainer(tiny_config(Probe(), network=built))
    trainer = make_trainer(tiny_config(Probe(), network=lambda rngs: built))
    params = jax.jit(trainer.init)(jax.random.key(0)).params
    assert (params["actor"]["actor"]["kernel"] == built.actor.kernel[...]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "network",
    [
        through(lambda _, x: nn.Dropout(0.1, deterministic=True)(x)),
        partial(NNXWith, lambda rngs: nnx.Dropout(0.0, rngs=rngs)),
    ],
)
@pytest.mark.every_python
def test_dropout_that_is_off_is_accepted(network):
    train = make_train(tiny_config(Probe(), network=network, learning_rate=0, total_timesteps=32))
    assert jax.jit(train)(jax.random.key(0)).metrics["approx_kl"] < 1e-10  # nothing was dropped


def test_a_carry_may_come_from_a_cell_that_setup_defines():
    class WithSetup(nn.Module):
        def setup(self):
            self.cell = nn.GRUCell(2)

        def initial_carry(self):
            return self.cell.initialize_carry(jax.random.key(0), (3,))

        def __call__(self, obs, carry):
            carry, hidden = self.cell(carry, obs)
            return hidden, hidden[:, 0], carry

    assert start_of(Probe(), WithSetup()).carry.shape == (4, 2)


def test_two_functions_that_build_the_same_nnx_module_share_policies():
    first, second = (
        make_trainer(tiny_config(Probe(), network=lambda rngs: modules.NNX(3, 2, rngs)))
        for _ in range(2)
    )
    policy = first.policy(jax.jit(first.init)(jax.random.key(0)))
    assert_same_bits(jax.jit(second.init)(jax.random.key(1), policy=policy).params, policy.params)


def test_a_recurrent_module_needs_whole_sequences():
    with pytest.raises(ValueError, match="num_minibatches=8 does not divide num_envs=4"):
        make_trainer(tiny_config(Probe(), network=Remembering(abs), num_minibatches=8))


def test_weights_are_sorted_by_the_names_of_their_layers():
    params = start_of(Target(), modules.Linen(4)).params
    names = {part: sorted(layers) for part, layers in params.items()}
    assert names == {"actor": ["actor", "log_std"], "critic": ["critic"], "shared": ["Dense_0"]}
    assert "log_std" not in start_of(Target(), modules.LinenLSTM(4)).params["actor"]


@pytest.mark.parametrize("normalize_obs", [False, True])
def test_it_receives_what_the_environment_gives_with_a_batch_axis(normalize_obs):
    received = []

    class Spy(nn.Module):
        def __call__(self, obs):
            received.append(jax.tree.map(lambda x: (x.shape[1:], x.dtype), obs))
            return jnp.zeros((len(obs["privileged"]), 5)), obs["privileged"][:, 0]

    env = Everything("multi-masked")
    start_of(env, Spy(), normalize_obs=normalize_obs)
    given = jax.eval_shape(env.observe, jax.random.key(0))[0]
    expected = jax.tree.map(lambda x: (x.shape, x.dtype), given)
    if normalize_obs:
        expected["sensors"] = {"pixels": ((4, 5, 2), "float32"), "walls": ((3, 3), "float32")}
    assert received[-1] == expected


@pytest.mark.every_python
@pytest.mark.slow
def test_orthogonal_initialisers_under_vmap_never_hang():
    script = """
import flax.linen as nn, jax
from purejaxppo import make_trainer
from tests.helpers import keys, tiny_config
from tests.probes import Probe
class Deep(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = jax.numpy.tile(x[:, :1], 64)
        for _ in range(4):
            x = nn.Dense(64, kernel_init=nn.initializers.orthogonal())(x)
        return x[:, :2], x[:, 2]
for network in (Deep(), "mlp"):
    config = tiny_config(Probe(), network=network, hidden_sizes=(64, 64, 64), kernel="xla")
    init = jax.jit(jax.vmap(make_trainer(config).init))
    for seed in range(300):
        jax.block_until_ready(init(keys(8, seed)))
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=300).returncode == 0
