"""Each adapter against its real package. `benchmarks/tasks.py` has the runs that learn."""

import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from purejaxppo import make_trainer
from purejaxppo.envs import make_env
from purejaxppo.envs.five_values import FiveValueAdapter
from purejaxppo.envs.suites.physics import PhysicsAdapter
from tests.helpers import all_finite, assert_close, keys, pick, recording_trainer, tiny_config

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Brax System")]

LIMIT, STEPS, ENVS = 3, 15, 2


def trained(env, **settings):
    """A function from `env_params` to the first state and the rollout of one real update."""
    trainer = recording_trainer(tiny_config(env, num_envs=ENVS, num_steps=STEPS, **settings))

    init, update = jax.jit(trainer.init), jax.jit(lambda state: trainer.run(state, 1))

    def checked(env_params=None, hparams=None, edit=lambda env_state: env_state):
        start = init(jax.random.key(0), hparams, env_params)
        start = start.replace(envs=start.envs._replace(state=edit(start.envs.state)))
        end, metrics = update(start)
        assert all_finite(end.params)
        assert not metrics["skipped_steps"].any()
        assert list(map(jax.typeof, jax.tree.leaves(start))) == list(
            map(jax.typeof, jax.tree.leaves(end))
        )
        return start, pick(metrics["rollout"], 0)

    return checked


def assert_ten_cut_off_episodes(rollout):
    assert not rollout.terminated.any()
    assert np.flatnonzero(rollout.truncated.all(1)).tolist() == list(range(LIMIT - 1, STEPS, LIMIT))
    assert rollout.truncated.sum() == 10
    starts = np.concatenate(rollout.obs, axis=-1)[::LIMIT].reshape(10, -1)
    assert len(np.unique(starts, axis=0)) == 10


def assert_final_observation_is_kept(short, long):
    """The same run with a later time limit shows what the last step really led to."""
    assert not long.ended[:LIMIT].any()
    assert_close(pick(short.next_obs, LIMIT - 1), pick(long.obs, LIMIT))
    assert not np.allclose(short.next_obs[0][LIMIT - 1], short.obs[0][LIMIT])


def test_brax():
    update = trained("brax/inverted_pendulum", env_kwargs={"backend": "spring"})
    gentle = {"initial_std": 0.01}
    short, long = (update({"max_steps_in_episode": n}, gentle)[1] for n in (LIMIT, 99))
    assert_ten_cut_off_episodes(short)
    assert_final_observation_is_kept(short, long)

    _, wild = update({"max_steps_in_episode": 99}, {"initial_std": 9.0})
    assert wild.terminated.any()
    np.testing.assert_array_equal(wild.terminated, abs(wild.next_obs[0][..., 1]) > 0.2)


def test_playground():
    update = trained("playground/CartpoleBalance")
    short, long = (update({"max_steps_in_episode": n})[1] for n in (LIMIT, 99))
    assert_ten_cut_off_episodes(short)
    assert_final_observation_is_kept(short, long)


def test_craftax():
    update = trained("craftax/Craftax-Classic-Symbolic-v1")
    short, long = (update({"max_timesteps": n})[1] for n in (LIMIT, 99))
    assert_ten_cut_off_episodes(short)
    assert_final_observation_is_kept(short, long)

    _, dying = update({"max_timesteps": 1}, edit=lambda s: s.replace(player_health=0 * s.timestep))
    assert dying.terminated.tolist() == [[True] * ENVS] + [[False] * ENVS] * (STEPS - 1)
    assert dying.truncated[1:].all()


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
    _, _, reward, terminated, *_ = repeating.step(key, repeating.reset(key, params)[1], 0, params)
    assert (params.max_steps_in_episode, reward, terminated) == (3, 1 + 2, True)
    with pytest.raises(ValueError, match=r"EpisodeWrapper.*bare environment"):
        make_env(envs.training.EpisodeWrapper(Counter(), 9, 1))


def test_a_wrapped_craftax_that_does_not_reset_is_reset_for_it():
    from craftax.craftax_env import make_craftax_env_from_name

    for auto_reset in (False, True):
        inner = make_craftax_env_from_name("Craftax-Classic-Symbolic-v1", auto_reset)
        wrapper = SimpleNamespace(_env=inner, reset=inner.reset, action_space=inner.action_space)
        assert FiveValueAdapter(wrapper).auto_reset == auto_reset


def test_jumanji():
    import jumanji

    start, rollout = trained("jumanji/Snake-v1", env_kwargs={"time_limit": LIMIT})()
    assert_ten_cut_off_episodes(rollout)
    assert np.take_along_axis(rollout.obs[0], rollout.action[..., None], -1).all(), (
        "an illegal move"
    )

    step, state = jax.jit(jumanji.make("Snake-v1").step), pick(start.envs.state.inner, 0)
    for action in rollout.action[:LIMIT, 0]:
        state, timestep = step(state, action)
    assert_close(rollout.next_obs[1][LIMIT - 1, 0], timestep.observation.grid.ravel())


def test_jumanji_terminates_even_at_the_time_limit_and_unravels_joint_actions():
    import jumanji

    snake = make_env(jumanji.make("Snake-v1", num_rows=1, num_cols=4, time_limit=1))
    up = np.zeros(2, np.int32)
    _, outcome = jax.jit(lambda: snake.step(keys(2), snake.reset(keys(2), None), up, None))()
    assert outcome.terminated.all()

    mines = make_env("jumanji/Minesweeper-v0")
    assert mines.default_actions.size == 100
    cells = np.array([7, 93], np.int32)
    _, outcome = jax.jit(lambda: mines.step(keys(2), mines.reset(keys(2), None), cells, None))()
    assert np.nonzero(~outcome.next_obs[0])[1].tolist() == [7, 93]


@pytest.mark.every_python  # each has its own version of NAVIX
def test_navix():
    import navix

    name = "Navix-FourRooms-v0"
    start, rollout = trained(f"navix/{name}", env_kwargs={"max_steps": LIMIT})()
    assert_ten_cut_off_episodes(rollout)

    step, timestep = jax.jit(navix.make(name).step), pick(start.envs.state, 0)
    for action in rollout.action[:LIMIT, 0]:
        timestep = step(timestep, action)
    np.testing.assert_array_equal(rollout.next_obs[0][LIMIT - 1, 0], timestep.observation.ravel())


def test_navix_terminates_at_the_goal():
    env = make_env("navix/Navix-Empty-5x5-v0")

    def step(envs, action):
        return env.step(keys(1), envs, action[None], None, restart=False)

    path = np.array([2, 2, 1, 2, 2])  # forward, and one turn to the right
    _, outcome = jax.jit(lambda: jax.lax.scan(step, env.reset(keys(1), None), path))()
    assert outcome.terminated.ravel().tolist() == [False] * 4 + [True]
    assert not outcome.truncated.any()


@pytest.mark.parametrize(
    ("env", "limit"),
    [("jumanji/Snake-v1", "time_limit"), ("navix/Navix-Empty-5x5-v0", "max_steps")],
)
def test_reinforce_knows_a_time_limit_that_is_not_among_the_params(env, limit):
    with pytest.raises(ValueError, match="Set num_steps=9"):
        recording_trainer(tiny_config(env, env_kwargs={limit: 9}, algorithm="reinforce"))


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
