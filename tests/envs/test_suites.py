"""What `test_conformance.py` leaves: the suites in the trainer, users' own objects and refusals."""

import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from purejaxppo import make_trainer
from purejaxppo.envs import make_env
from purejaxppo.envs.old_gymnax import FiveValueAdapter
from purejaxppo.envs.suites.physics import PhysicsAdapter
from tests.helpers import all_finite, keys, recorded_updates, tiny_config

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Brax System")]


@pytest.mark.parametrize(
    "name",
    [
        "brax/inverted_pendulum",
        "playground/PendulumSwingup",
        "jumanji/Snake-v1",
        pytest.param("navix/Navix-DoorKey-5x5-v0", marks=pytest.mark.every_python),
        "craftax/Craftax-Classic-Symbolic-v1",
    ],
)
def test_an_update_keeps_the_states_types_and_so_compiles_once(name):
    trainer = make_trainer(tiny_config(name, kernel="xla"))
    start = jax.eval_shape(trainer.init, jax.random.key(0))
    end, _ = jax.eval_shape(lambda state: trainer.run(state, 1), start)
    assert jax.tree.leaves(start) == jax.tree.leaves(end)


def test_every_episode_has_a_new_start_where_braxs_wrappers_would_reuse_the_first():
    kwargs, limit = {"backend": "spring"}, {"max_steps_in_episode": 2}
    config = tiny_config("brax/inverted_pendulum", env_kwargs=kwargs, env_params=limit)
    (update,) = recorded_updates(config, 1)
    assert all_finite(update.state.params)
    assert len(np.unique(update.rollout.obs[0][::2, :, 0])) == 4 * 4


def test_a_death_on_craftaxs_last_step_is_a_termination():
    env = make_env("craftax/Craftax-Classic-Symbolic-v1", {"max_timesteps": 1})

    def step():
        envs = env.reset(keys(2), params := env.params(None))
        envs = envs._replace(state=envs.state.replace(player_health=jax.numpy.array([0, 9])))
        return env.step(keys(2), envs, np.zeros(2, np.int32), params, restart=False)[1]

    outcome = jax.jit(step)()
    assert (outcome.terminated.tolist(), outcome.ended.tolist()) == ([True, False], [True, True])


def test_a_users_brax_environment_with_privileged_state():
    from brax import envs

    class Counter(envs.Env):
        action_size = observation_size = 1
        backend = "none"

        def reset(self, rng):
            zero = jax.numpy.zeros(())
            return envs.State(None, {"state": zero, "privileged_state": zero}, zero, zero)

        def step(self, state, action):
            obs = jax.tree.map(lambda x: x + 1, state.obs)
            return state.replace(obs=obs, reward=obs["state"], done=1.0 * (obs["state"] == 2))

    assert make_env(Counter()).observations.has_privileged
    repeating = PhysicsAdapter(Counter(), episode_length=9, action_repeat=3)
    key, params = jax.random.key(0), repeating.default_params
    _, _, reward, *_ = repeating.step(key, repeating.reset(key, params)[1], 0, params)
    own = envs.training.EpisodeWrapper(Counter(), 9, 3)
    assert (params.max_steps_in_episode, reward) == (3, own.step(own.reset(key), 0).reward)
    with pytest.raises(ValueError, match=r"EpisodeWrapper.*bare environment"):
        make_env(envs.training.EpisodeWrapper(Counter(), 9, 1))


def test_a_wrapped_craftax_that_does_not_reset_is_reset_for_it():
    from craftax.craftax_env import make_craftax_env_from_name

    for auto_reset in (False, True):
        inner = make_craftax_env_from_name("Craftax-Classic-Symbolic-v1", auto_reset)
        wrapper = SimpleNamespace(_env=inner, reset=inner.reset, action_space=inner.action_space)
        wrapper.observation_space = inner.observation_space
        assert FiveValueAdapter(wrapper).auto_reset == auto_reset


def test_jumanji_pays_a_reward_that_reads_its_time_limit():
    from jumanji.environments import Maze

    class PaidAtTheEnd(Maze):
        def step(self, state, action):
            state, timestep = super().step(state, action)
            return state, timestep.replace(reward=7.0 * (state.step_count == self.time_limit))

    env = make_env(PaidAtTheEnd(time_limit=1))
    up = np.zeros(2, np.int32)
    _, outcome = jax.jit(lambda: env.step(keys(2), env.reset(keys(2), None), up, None))()
    assert (outcome.reward.tolist(), outcome.terminated.tolist()) == ([7, 7], [True, True])


@pytest.mark.parametrize(
    ("env", "limit"),
    [("jumanji/Snake-v1", "time_limit"), ("xminigrid/MiniGrid-Empty-5x5", "max_steps")],
)
def test_reinforce_knows_a_time_limit_that_is_not_among_the_params(env, limit):
    with pytest.raises(ValueError, match="Set num_steps=9"):
        make_trainer(tiny_config(env, env_kwargs={limit: 9}, algorithm="reinforce"))


def test_a_wrapper_that_would_hide_the_final_observation_is_refused():
    import jumanji
    from jumanji.wrappers import AutoResetWrapper

    with pytest.raises(ValueError, match=r"AutoResetWrapper.*bare environment"):
        make_env(AutoResetWrapper(jumanji.make("Snake-v1")))


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("jumanji/Snake-v9", {}, "Did you mean 'jumanji/Snake-v1'"),
        ("jumanjy/Snake-v1", {}, "Unknown suite 'jumanjy'. Did you mean 'jumanji'"),
        ("jumanji/Snake-v1", {"rows": 3}, "env_kwargs={'rows': 3}"),
        ("jumanji/LevelBasedForaging-v0", {}, "several agents.*MultiToSingleWrapper"),
    ],
)
def test_bad_names_are_refused(name, kwargs, message):
    with pytest.raises(ValueError, match=message):
        make_env(name, env_kwargs=kwargs)


def test_no_suite_is_needed_until_it_is_used():
    script = """
import sys, pytest
from purejaxppo.envs.suites import SUITES
sys.modules.update(dict.fromkeys(SUITES.values()))  # importing them now fails
from purejaxppo import make_train
from tests.probes import Probe
make_train({"env": Probe(), "kernel": "xla"})
for suite in SUITES:
    with pytest.raises(ValueError, match=rf"pip install '\\.\\[{suite}\\]'"):
        make_train({"env": f"{suite}/any"})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_playgrounds_reacher_builds_on_the_required_mujoco():
    assert make_env("playground/ReacherEasy").default_actions.size == 2


@pytest.mark.parametrize(
    "name", ["brax/inverted_pendulum", "jumanji/Snake-v1", "navix/Navix-DoorKey-5x5-v0"]
)
def test_a_suite_works_with_another_default_kind_of_key(name):
    with jax.default_prng_impl("rbg"):
        trainer = make_trainer(tiny_config(name, kernel="xla"))
        jax.eval_shape(lambda key: trainer.run(trainer.init(key), 1), jax.random.key(0))
        starts = jax.jit(jax.vmap(lambda key: trainer.init(key).envs.obs))(keys(2))
    assert any(not np.array_equal(*of_seeds) for of_seeds in starts)
