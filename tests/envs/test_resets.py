"""Environments that leave resets to the trainer, and those that return five values."""

from typing import NamedTuple

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.wrappers import LegacyStepAPIWrapper

from purejaxppo.envs import make_env
from tests.helpers import keys
from tests.probes import box, discrete


class Limits(NamedTuple):
    max_steps_in_episode: int = 3
    falls_at: int = 99


class Clock:
    """It shows the time, and a random number that names the episode."""

    auto_reset = False
    default_params = Limits()

    def observation_space(self, params):
        return box(0, 99, (2,))

    def action_space(self, params):
        return discrete(2)

    def reset(self, key, params):
        obs = jnp.array([0, jax.random.uniform(key)])
        return obs, obs

    def step(self, key, state, action, params):
        obs = state.at[0].add(1)
        terminated = (obs[0] == params.falls_at) | (action == 1)
        return obs, obs, 1.0, terminated, obs[0] >= params.max_steps_in_episode, {}


class OldClock(Clock):
    """As in gymnax 0.x: it resets itself, and hides why. It may say so under `flag`."""

    auto_reset = True

    def __init__(self, flag=None):
        self.flag = flag

    def step(self, key, state, action, params):
        obs, _, reward, terminated, truncated, _ = super().step(key, state, action, params)
        obs = jnp.where(terminated | truncated, self.reset(key, params)[0], obs)
        info = {self.flag: 1.0 * (truncated & ~terminated)} if self.flag else {}
        return obs, obs, reward, terminated | truncated, info


def play(env, actions, **env_params):
    """The observations before each step, and the outcomes, for actions of shape [steps, envs]."""
    spec = make_env(env, env_params or None)
    params, step_keys = spec.params(None), jax.random.split(jax.random.key(1), actions.shape)

    def step(envs, now):
        after, outcome = spec.step(now[0], envs, now[1], params)
        return after, (envs.obs[0], outcome._replace(next_obs=outcome.next_obs[0]))

    def run():
        return jax.lax.scan(step, spec.reset(keys(actions.shape[1]), params), (step_keys, actions))

    return jax.jit(run)()[1]


@pytest.mark.slow
@pytest.mark.parametrize("env", [Clock(), OldClock(), OldClock("truncation")])
@pytest.mark.parametrize("falls_at", [99, 3])
def test_ends_are_told_apart_and_every_start_is_new(env, falls_at):
    actions = (np.random.default_rng(0).random((12, 70)) < 0.2).astype(np.int32)
    obs, outcome = play(env, actions, falls_at=falls_at)
    time, ended = obs[..., 0] + 1, outcome.terminated | outcome.truncated
    np.testing.assert_array_equal(outcome.terminated, (actions == 1) | (time == falls_at))
    np.testing.assert_array_equal(ended, outcome.terminated | (time == 3))
    np.testing.assert_array_equal(obs[1:, :, 0], np.where(ended, 0, time)[:-1])
    cut_off = ended & ~outcome.terminated
    np.testing.assert_array_equal(outcome.next_obs[cut_off], obs.at[..., 0].add(1)[cut_off])
    assert cut_off.any() == (falls_at == 99)
    assert len(np.unique(obs[..., 1])) == (obs[..., 0] == 0).sum()


def test_a_reset_is_computed_only_where_an_episode_ended_even_under_vmap():
    computed = []

    class Counting(Clock):
        def reset(self, key, params):
            obs, state = super().reset(key, params)
            jax.debug.callback(computed.append, obs)
            return obs, state

    spec = make_env(Counting())
    params = spec.params(None)
    envs = jax.vmap(lambda key: spec.reset(jax.random.split(key, 20), params))(keys(2))
    step = jax.jit(jax.vmap(lambda envs, actions: spec.step(keys(20), envs, actions, params)))
    jax.effects_barrier()
    for ending, expected in ((0, 0), (3, 6)):
        computed.clear()
        step(envs, np.tile(np.arange(20) < ending, (2, 1)).astype(np.int32))
        jax.effects_barrier()
        assert len(computed) == expected


def test_gymnaxs_own_five_value_wrapper_changes_nothing():
    env, actions = gymnax.make("CartPole-v1")[0], np.zeros((30, 8), np.int32)
    old, new = (play(e, actions, max_steps_in_episode=9) for e in (LegacyStepAPIWrapper(env), env))
    np.testing.assert_array_equal(old[0], new[0])
    np.testing.assert_array_equal(old[1].terminated, new[1].terminated)
    np.testing.assert_array_equal(old[1].truncated, new[1].truncated & ~new[1].terminated)
    np.testing.assert_array_equal(old[1].next_obs, new[1].next_obs)
    assert old[1].terminated.any()
    assert old[1].truncated.any()


def test_an_old_wrapper_that_knows_nothing_of_final_observations_still_shapes_them():
    class Doubling(LegacyStepAPIWrapper):
        def step(self, *arguments):
            obs, *rest = super().step(*arguments)
            return 2 * obs, *rest

    env, actions = gymnax.make("CartPole-v1")[0], np.zeros((2, 1), np.int32)
    doubled, bare = (play(e, actions, max_steps_in_episode=2)[1] for e in (Doubling(env), env))
    assert doubled.truncated[1].all()
    np.testing.assert_array_equal(doubled.next_obs, 2 * bare.next_obs)


class NoLimit(OldClock):
    default_params = None

    def step(self, key, state, action, params):
        return super().step(key, state, action, Limits())


def test_with_no_sign_of_a_time_limit_every_end_is_a_termination():
    _, outcome = play(NoLimit(), np.zeros((3, 1), np.int32))
    assert outcome.terminated.ravel().tolist() == [False, False, True]
    assert not outcome.truncated.any()


def test_a_reset_observation_is_never_taken_for_a_final_one():
    class UnusedLimit(NoLimit):
        default_params = Limits(max_steps_in_episode=50)

    _, outcome = play(UnusedLimit("truncated"), np.zeros((3, 1), np.int32))
    assert outcome.terminated[2].all()


def test_a_flagged_time_limit_without_its_final_observation_is_refused():
    with pytest.raises(ValueError, match=r"NoLimit.*final_observation.*bootstrap_truncation=False"):
        make_env(NoLimit("truncated"))
