"""A recurrent critic's targets, from a network whose value is known."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo import make_train, make_trainer
from purejaxppo.core.types import Rollout
from purejaxppo.loop.values import rollout_values
from tests.helpers import all_finite, tiny_config
from tests.probes import Probe


class Summing(nn.Module):
    """The value is 100, plus the first entry of each observation so far."""

    def initial_carry(self):
        return 100.0

    def __call__(self, obs, carry):
        carry += obs[:, 0]
        return obs[:, 1:], carry, carry


def test_a_time_limit_bootstraps_with_the_carry_from_before_the_reset():
    trainer = make_trainer(tiny_config(Probe(), network=Summing()))
    policy = trainer.policy(jax.jit(trainer.init)(jax.random.key(0)))

    def observations(*entries):
        return (jnp.broadcast_to(jnp.array(entries, jnp.float32)[:, None, None], (5, 1, 3)),)

    rollout = Rollout(
        obs=observations(1, 2, 3, 4, 5),
        next_obs=observations(np.nan, 70, np.nan, np.nan, 80),
        truncated=jnp.array([0, 1, 0, 0, 0], bool)[:, None],
        terminated=jnp.array([0, 0, 1, 0, 0], bool)[:, None],
        first_carry=jnp.array([120.0]),  # from an episode already under way
        action=None,
        log_prob=None,
        actor=None,
        reward=None,
    )
    values, next_values = jax.jit(rollout_values)(policy, rollout)
    assert values.ravel().tolist() == [121, 123, 103, 104, 109]
    assert next_values[np.array([0, 1, 3, 4]), 0].tolist() == [123, 193, 109, 189]


@pytest.mark.slow
def test_a_nan_observation_spoils_one_update_however_long_the_episode():
    config = tiny_config(Probe(), network="gru", env_params={"length": 999, "bad_obs_at": 10})
    state, metrics = jax.jit(make_train(config))(jax.random.key(0))
    assert np.flatnonzero(metrics["skipped_steps"]).tolist() == [1]
    assert all_finite((state.params, state.carry))
