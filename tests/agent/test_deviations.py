"""`state_dependent_std`, against Brax's distribution and a task whose best spread is known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from brax.training.distribution import NormalTanhDistribution

from purejaxppo import load_policy, make_train, make_trainer
from purejaxppo.agent.distributions import BoxActions
from purejaxppo.agent.networks import deviations
from purejaxppo.agent.policy import outputs_for
from tests.helpers import assert_close, assert_same_bits, random_policy, tiny_config
from tests.probes import Probe, box

KEY = jax.random.key(0)


def std_of(policy, obs):
    return np.exp(outputs_for(policy, obs, policy.initial_carry()).actor.log_std)


def test_the_same_outputs_give_braxs_density():
    rng = np.random.default_rng(0)
    outputs, action = rng.normal(0, 3, (50, 6)).astype("f"), rng.normal(size=(50, 3)).astype("f")
    actions = BoxActions(-jnp.ones(3), jnp.ones(3), (3,), jnp.float32, squashed=True)
    ours = actions.log_prob(deviations.from_outputs(outputs), action)
    assert_close(ours, NormalTanhDistribution(3).log_prob(outputs, action), 1e-4, 1e-4)


@pytest.mark.parametrize("settings", [{}, {"shared_trunk": True, "network": "gru"}])
def test_it_starts_at_initial_std(settings):
    trainer = make_trainer(tiny_config("Pendulum-v1", state_dependent_std=True, **settings))
    stds = jnp.array([0.05, 0.7, 200])
    states = jax.jit(jax.vmap(lambda std: trainer.init(KEY, {"initial_std": std})))(stds)
    for index, std in enumerate(stds):
        policy = trainer.policy(jax.tree.map(lambda x, index=index: x[index], states))
        assert_close(std_of(policy, jnp.ones(3)), [std + 0.001], rtol=0.03)


class TwoBowls:
    """One step, which pays `-k * action**2`. The observation says whether `k` is 1 or 16."""

    default_params, auto_reset = None, False

    def observation_space(self, params):
        return box(-1, 1, (1,))

    def action_space(self, params):
        return box(-np.inf, np.inf, (1,))

    def reset(self, key, params):
        side = jax.random.rademacher(key, (1,), jnp.float32)
        return side, side

    def step(self, key, state, action, params):
        reward = -(jnp.where(state > 0, 16, 1) * action**2).sum()
        return state, state, reward, jnp.array(True), jnp.array(False), {}


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["auto", "xla"])
def test_each_state_gets_the_spread_that_is_best_for_it(kernel):
    """`-k * std**2 + ent_coef * log(std)` is largest at `std = sqrt(ent_coef / (2 * k))`."""
    config = tiny_config(
        TwoBowls(),
        **{"state_dependent_std": True, "kernel": kernel, "ent_coef": 0.5, "learning_rate": 0.01},
        **{"normalize_advantages": False, "normalize_reward": False},
        **{"num_envs": 64, "num_steps": 16, "total_timesteps": 300_000},
    )
    policy = make_trainer(config).policy(jax.jit(make_train(config))(KEY).state)
    assert_close(std_of(policy, jnp.array([[-1.0], [1.0]]))[:, 0], [0.5, 0.125], rtol=0.1)


@pytest.mark.slow
def test_a_policy_is_saved_and_exported_with_it(tmp_path):
    config = tiny_config("Pendulum-v1", state_dependent_std=True)
    policy, obs = random_policy(config), np.eye(3, dtype="f")
    assert len(np.unique(std_of(policy, obs))) == 3
    policy.save(tmp_path / "a.npz")
    assert_same_bits(load_policy(tmp_path / "a.npz").act(obs, KEY), policy.act(obs, KEY))
    policy.export(tmp_path / "a.stablehlo")
    exported = jax.export.deserialize((tmp_path / "a.stablehlo").read_bytes())
    assert_close(exported.call(obs), policy.act(obs))
    with pytest.raises(ValueError, match="has state_dependent_std True, but"):
        make_trainer(config.replace(state_dependent_std=False)).init(KEY, policy=policy)


def test_it_needs_box_actions_and_leaves_a_beta_alone():
    with pytest.raises(ValueError, match="state_dependent_std=True is for Box actions"):
        make_trainer(tiny_config(Probe(), state_dependent_std=True))
    beta = tiny_config("Pendulum-v1", distribution="beta")
    both = beta.replace(state_dependent_std=True)
    assert make_trainer(both).network == make_trainer(beta).network
