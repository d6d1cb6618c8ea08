"""`Probe` pays its `reward` at each of `length` steps, and shows its `offset`."""

import json

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.wrappers.purerl import GymnaxWrapper
from scipy import stats

from purejaxppo import (
    Config,
    Range,
    load_checkpoint,
    load_policy,
    make_train,
    make_trainer,
    runs,
    save_checkpoint,
)
from purejaxppo.cli import main
from purejaxppo.envs import env_of
from tests.helpers import all_finite, assert_close, keys, recorded_updates, tiny_config
from tests.lowered import host_waits
from tests.probes import Probe

KEY = jax.random.key(0)


def doubled(key, params):
    return params.replace(reward=params.reward * jax.random.uniform(key, minval=2, maxval=3))


@pytest.mark.slow
@pytest.mark.parametrize("randomize", [{"Reward": Range(2, 3)}, doubled])
def test_each_episode_has_values_of_its_own_from_its_first_step_to_its_last(randomize):
    config = tiny_config(
        Probe(),
        randomize=randomize,
        num_steps=20,
        normalize_reward=False,
        num_envs=64,
        total_timesteps=1280,
        privileged_critic=True,
    )
    (update,) = recorded_updates(config, 1)
    by_episode = update.rollout.reward.reshape(4, 5, 64)
    assert (by_episode == by_episode[:, :1]).all()
    assert len(np.unique(by_episode)) == 4 * 64
    assert stats.kstest(by_episode[:, 0].ravel() - 2, "uniform").pvalue > 1e-3
    secret = update.policy.observations.unflatten(update.rollout.obs)["privileged"]["drawn"]
    expected = update.rollout.reward if randomize is doubled else 2 * update.rollout.reward - 5
    assert_close(secret[..., 0], expected, atol=1e-5)
    assert update.policy.act(jnp.zeros((2, 3))).shape == (2,)


@pytest.mark.slow
def test_a_reset_and_a_final_observation_are_under_the_episodes_own_values():
    settings = {"env_params": {"terminates": False}, "num_steps": 12, "num_envs": 32}
    randomize = {"offset": (10, 20), "length": "1:3"}
    (update,) = recorded_updates(
        tiny_config(Probe(), randomize=randomize, total_timesteps=384, **settings), 1
    )
    (obs,), (final,), ended = update.rollout.obs, update.rollout.next_obs, update.rollout.ended
    assert (obs[..., 1] >= 10).all()
    # XLA may round one drawn value differently in the state and in the first observation.
    np.testing.assert_allclose(final[..., 1][ended], obs[..., 1][ended], rtol=1e-6)
    changed = ~np.isclose(obs[1:, :, 1], obs[:-1, :, 1], rtol=1e-6)
    assert (changed == ended[:-1]).all()


@pytest.mark.slow
def test_evaluation_is_randomised_but_for_the_params_that_it_names():
    trainer = make_trainer(tiny_config(Probe(), randomize={"reward": (2, 3), "length": (1, 3)}))
    state = jax.jit(trainer.init)(KEY)
    with pytest.raises(ValueError, match="Keep one"):
        trainer.init(KEY, env_params={"reward": 7.0})
    drawn = trainer.evaluate(state, KEY, 600)
    assert stats.chisquare(np.bincount(drawn.lengths)[1:]).pvalue > 1e-3
    assert (drawn.lengths.max(), len(np.unique(drawn.returns)) > 500) == (3, True)
    held = trainer.evaluate(state, KEY, 600, env_params={"reward": 7.0})
    assert held.returns.tolist() == (7 * drawn.lengths).tolist()


def anew(key, params):
    return {"reward": jax.random.uniform(key, minval=2, maxval=3)}


class Curriculum:
    def __init__(self, change):
        self._change = change

    def before_update(self, update):
        return {"env_params": self._change(update.env_params)}


def last_return(config, env_params=None):
    return jax.jit(make_train(config))(KEY, None, env_params).metrics["episode_return"][-1]


@pytest.mark.slow
@pytest.mark.parametrize("randomize", [{"reward": Range(2, 3)}, anew])
def test_a_value_for_a_field_that_is_drawn_holds_or_is_refused(randomize):
    config = tiny_config(Probe(), randomize=randomize, kernel="xla")
    with pytest.raises(ValueError, match="Reward is both in env_params and randomised"):
        make_train(config)(KEY, None, {"Reward": 7.0})
    with pytest.raises(ValueError, match=r"Curriculum\.before_update.*Keep one"):
        make_train(config.replace(extensions=[Curriculum(lambda _: {"reward": 7.0})]))
    assert last_return(config, Probe().default_params.replace(reward=7.0)) == 35
    whole = Curriculum(lambda params: params.replace(reward=7.0))
    assert last_return(config.replace(extensions=[whole])) == 35


@pytest.mark.slow
def test_a_function_scales_the_value_that_it_is_given_but_never_ignores_one():
    assert 70 < last_return(tiny_config(Probe(), randomize=doubled), {"reward": 7.0}) < 105
    with pytest.raises(ValueError, match="reward is both in env_params and randomised"):
        make_train(tiny_config(Probe(), randomize=anew, env_params={"reward": 7.0}))


def test_a_run_with_a_whole_object_of_params_opens_again(tmp_path):
    params = gymnax.make("CartPole-v1")[1].replace(gravity=3.7)
    config = tiny_config("CartPole-v1", env_params=params, randomize={"length": (0.1, 1)})
    save_checkpoint(tmp_path, config, jax.jit(make_trainer(config).init)(KEY))
    assert load_checkpoint(tmp_path)[1].env_params.gravity == np.float32(3.7)


@pytest.mark.slow
@pytest.mark.parametrize("randomize", [None, {"gravity": (9, 10)}])
def test_what_a_wrapper_hides_stays_hidden_in_every_observation(randomize):
    class Blind(GymnaxWrapper):
        def reset(self, key, params):
            obs, state = self._env.reset(key, params)
            return obs.at[1].set(0), state

        def step(self, key, state, action, params):  # which forgets the final observation
            obs, *rest = self._env.step(key, state, action, params)
            return obs.at[1].set(0), *rest

    env, params = Blind(gymnax.make("CartPole-v1")[0]), {"max_steps_in_episode": 3}
    (update,) = recorded_updates(tiny_config(env, randomize=randomize, env_params=params), 1)
    (obs,), (final,), cut = update.rollout.obs, update.rollout.next_obs, update.rollout.truncated
    assert cut.sum() == 8
    assert not obs[..., 1].any()
    assert not final[cut][:, 1].any()
    assert_close(final[cut][:, 2], (obs[..., 2] + 0.02 * obs[..., 3])[cut])  # Euler's step


@pytest.mark.slow
def test_a_gpu_does_not_wait_for_it():
    config = tiny_config("CartPole-v1", randomize={"length": Range(0.1, 1, log=True)})
    assert not host_waits(jax.jit(jax.vmap(make_train(config))).trace(keys(2)))


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"randomize": {"rewards": (1, 2)}}, "Did you mean 'reward'"),
        ({"randomize": {"reward": 2}}, "must be a range"),
        ({"randomize": {"reward": (2, 1)}}, "must be below"),
        ({"randomize": {"terminates": (0, 1)}}, "not a traced number"),
        ({"randomize": {"length": (1.2, 1.8)}}, "there is none"),
        ({"randomize": {"reward": (1, 2)}, "env_params": {"reward": 1}}, "Keep one"),
        ({"randomize": lambda key, params: params}, "changes nothing"),
        ({"randomize": lambda key, params: {"reward": jnp.ones(2)}}, r"reward the shape \(2,\)"),
        ({"randomize": True}, "is for a MuJoCo Playground task"),
        ({"privileged_critic": True}, "has neither"),
    ],
)
def test_bad_settings_are_explained(changes, problem):
    with pytest.raises(ValueError, match=problem):
        make_trainer(tiny_config(Probe(), **changes))


@pytest.mark.slow
def test_it_works_from_the_command_line_to_an_export(tmp_path):
    flags = "--randomize.g 5:15 --privileged-critic --total-timesteps 2048 --seeds 2"
    main(["train", "Pendulum-v1", *flags.split(), "--out", str(tmp_path)])
    assert json.loads((tmp_path / "config.json").read_text())["randomize"] == {"g": "5.0:15.0"}
    runs.resume(tmp_path, total_timesteps=4096)
    assert runs.render(tmp_path, max_steps=2).exists()
    obs, exported = np.ones((1, 3), "f"), jax.export.deserialize(runs.export(tmp_path).read_bytes())
    assert_close(
        exported.call({"obs": obs}), load_policy(runs.export(tmp_path, format="npz")).act(obs)
    )


@pytest.mark.slow
def test_a_playground_randomiser_changes_the_physics_of_each_episode(monkeypatch):
    """The tasks that have one need a download, so this one is written as theirs are."""
    from mujoco_playground import registry

    def gears(model, rng):
        drawn = jax.vmap(lambda key: model.actuator_gear * jax.random.uniform(key))(rng)
        axes = jax.tree.map(lambda _: None, model).tree_replace({"actuator_gear": 0})
        return model.tree_replace({"actuator_gear": drawn}), axes

    config = Config(env="playground/CartpoleBalance", randomize=True, privileged_critic=True)
    with pytest.raises(ValueError, match="no randomiser for CartpoleBalance"):
        env_of(config)
    monkeypatch.setattr(registry, "get_domain_randomizer", lambda _: gears)
    env = env_of(config)

    @jax.jit
    def pushed(keys):
        start, params = env.reset(keys, env.params(None)), env.params(None)
        speeds = (
            env.step(keys, start, jnp.full((4, 1), x), params)[0].state.inner.inner.data.qvel[:, 0]
            for x in (1.0, 0.0)
        )
        return jnp.subtract(*speeds), start.state.drawn["actuator_gear"][:, 0, 0], start.obs

    gained, gear, obs = pushed(keys(4))
    assert all_finite(obs)
    assert np.ptp(gear) > 1
    assert_close(gained / gear, np.full(4, gained[0] / gear[0]), rtol=0.02)
