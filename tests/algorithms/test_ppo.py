"""Whole updates, from acting to Adam, against an independent NumPy version."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo import make_trainer
from tests.algorithms.numpy_ppo import NumpyPPO
from tests.helpers import assert_close, tiny_config
from tests.probes import box, discrete

STEPS = 8
MINIBATCHES = np.random.default_rng(0).permuted(np.tile(np.arange(32), (3, 1)), axis=1)
MINIBATCHES = MINIBATCHES.reshape(6, 16)


class Recorder:
    """Random transitions. The state holds the last rollout, as the environment saw it."""

    def __init__(self, continuous):
        self.continuous = continuous

    def observation_space(self, params):
        return box(-jnp.inf, jnp.inf, (2,))

    def action_space(self, params):
        return box(-jnp.inf, jnp.inf, (2,)) if self.continuous else discrete(3)

    def reset(self, key, params):
        obs = 3 + 2 * jax.random.normal(key, (2,))
        return obs, (obs, jnp.zeros((STEPS, 9)))

    def step(self, key, state, action, params):
        obs, log = state
        action = jnp.broadcast_to(action, (2,))
        noise = jax.random.normal(key, (6,))
        next_obs, reward = 3 + 2 * noise[:2], obs[0] - action[0]
        terminated, truncated = noise[2] > 1, noise[3] > 0.7
        row = jnp.hstack([obs, action, reward, terminated, truncated, next_obs])
        obs = jnp.where(terminated | truncated, noise[4:], next_obs)
        state = (obs, jnp.vstack([log[1:], row]))
        return obs, state, reward, terminated, truncated, {"final_observation": next_obs}


def recorded_rollout(state):
    log = np.asarray(state.envs.state[1], float).swapaxes(0, 1)
    return log[..., :2], log[..., 2:4], log[..., 4], log[..., 5], log[..., 6], log[..., 7:]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("continuous", "settings"),
    [
        (False, {"normalize_reward": False}),
        (True, {"normalize_obs": True, "normalize_reward": True, "clip_value": True}),
        (
            False,
            {
                "shared_trunk": True,
                "bootstrap_truncation": False,
                "normalize_advantages": False,
                "anneal_lr": False,
                "max_grad_norm": 1e3,
                "target_kl": 0.002,
            },
        ),
    ],
)
def test_two_updates_match_numpy(continuous, settings, kernel, monkeypatch):
    monkeypatch.setattr("purejaxppo.core.sgd.minibatch_indices", lambda *_: MINIBATCHES)
    numbers = {"learning_rate": 0.03, "gamma": 0.9, "gae_lambda": 0.8, "clip_eps": 0.1}
    config = tiny_config(
        Recorder(continuous), hidden_sizes=(4, 3), update_epochs=3, **numbers, **settings
    )
    trainer = make_trainer(config.replace(kernel=kernel))
    run = jax.jit(partial(trainer.run, num_updates=1))
    state = jax.jit(trainer.init)(jax.random.key(0))
    params, first_obs = jax.tree.map(
        partial(np.array, dtype=float), (state.params, *state.envs.obs)
    )
    reference = NumpyPPO(config, params, first_obs)

    for _ in range(2):
        state, metrics = run(state)
        expected = reference.update(MINIBATCHES, *recorded_rollout(state))
        assert_close(state.params, reference.params, rtol=1e-3, atol=1e-4)
        assert_close({name: metrics[name][0] for name in expected}, expected, 1e-3, 1e-5)
        assert expected["clip_fraction"] > 0
    assert (reference.steps < 12) == ("target_kl" in settings)
