"""History, noise and delay, on an environment whose observations say what reached it and when."""

from functools import partial

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo import (
    Config,
    Range,
    load_checkpoint,
    load_policy,
    make_train,
    make_trainer,
    rewards,
    save_checkpoint,
)
from purejaxppo.agent import history
from purejaxppo.agent.observations import Field, Observations
from purejaxppo.cli import main
from purejaxppo.config.records import from_record, to_record
from purejaxppo.envs import env_of
from purejaxppo.loop.rollout import act_with
from tests.helpers import (
    all_finite,
    assert_close,
    keys,
    random_policy,
    recorded_updates,
    tiny_config,
)
from tests.probes import Everything, Probe, box

LENGTH = 5


class Echo:
    """It shows the time and the action that has just arrived, and is cut off after five steps."""

    auto_reset, time_limit = False, LENGTH

    def observation_space(self, params):
        return {"state": box(-9, 9, (2,)), "privileged": box(-9, 9, (1,))}

    def action_space(self, params):
        return box(-2.0, 9.0, (1,))

    def reset(self, key, params):
        return {"state": jnp.array([0.0, -1.0]), "privileged": jnp.zeros(1)}, 0

    def step(self, key, time, action, params):
        obs = {"state": jnp.append(time + 1.0, action), "privileged": jnp.full(1, time + 1.0)}
        return obs, time + 1, action[0], False, time + 1 >= LENGTH, {}


class HostEcho(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict(
        state=gymnasium.spaces.Box(-9, 9, (2,)), privileged=gymnasium.spaces.Box(-9, 9, (1,))
    )
    action_space = gymnasium.spaces.Box(-2, 9, (1,))

    def reset(self, seed=None, options=None):
        self.time = 0
        return {"state": np.float32([0, -1]), "privileged": np.float32([0])}, {}

    def step(self, action):
        self.time += 1
        obs = {"state": np.float32([self.time, *action]), "privileged": np.float32([self.time])}
        return obs, float(action[0]), False, self.time >= LENGTH, {}


def played(env, count=2, steps=7):
    """Take the actions 1, 2, 3... Return the observations after each, and those before resets."""
    params = env.params(None)

    def step(envs, now):
        action, key = now
        envs, outcome = env.step(
            jax.random.split(key, count), envs, jnp.full((count, 1), action), params
        )
        return envs, (envs.obs, outcome.next_obs)

    def play():
        steps_taken = jnp.arange(1.0, steps + 1), keys(steps, 1)
        return jax.lax.scan(step, env.reset(keys(count), params), steps_taken)[1]

    return tuple(map(env.observations.unflatten, jax.jit(play)()))


@pytest.mark.parametrize("env", [Echo(), lambda: HostEcho()], ids=["jax", "gymnasium"])
def test_history_and_delay_give_the_known_answer_through_an_episodes_end(env):
    obs, final = played(env_of(Config(env=env, obs_history=3, action_delay=2)))
    assert obs["state"][:, 0].tolist() == [
        [0, -1, 0, -1, 1, 0],
        [0, -1, 1, 0, 2, 0],
        [1, 0, 2, 0, 3, 1],
        [2, 0, 3, 1, 4, 2],
        [0, -1, 0, -1, 0, -1],
        [0, -1, 0, -1, 1, 0],  # the last episode's actions 4 and 5 never arrive
        [0, -1, 1, 0, 2, 0],
    ]
    assert final["state"][4, 0].tolist() == [3, 1, 4, 2, 5, 3]
    assert obs["privileged"][:, 0, 0].tolist() == [1, 2, 3, 4, 0, 1, 2]


def test_a_range_of_delays_is_drawn_for_each_episode():
    obs, _ = played(env_of(Config(env=Echo(), action_delay=Range(0, 2))), 600, 9)
    arrived = np.asarray(obs["state"][..., 1])
    first, second = 3 - arrived[2], 8 - arrived[7]
    np.testing.assert_array_equal(arrived[3], 4 - first)  # it holds through the episode
    pairs = np.bincount((3 * first + second).astype(int), minlength=9)
    assert len(pairs) == 9
    assert pairs.min() > 40  # of 67 expected


@pytest.mark.parametrize("noise", [(0.1, 0.5), {"state": [0.1, 0.5]}])
def test_noise_is_the_actors_and_only_in_training(noise):
    env = env_of(Config(env=Echo(), obs_noise=noise, obs_history=2))
    (obs, _), (clean, _) = (played(x, 2000, 3) for x in (env, env.for_evaluation()))
    error = np.asarray(obs["state"] - clean["state"])
    assert_close(error[2].std(0), np.array([0.1, 0.5, 0.1, 0.5]), rtol=0.06)
    assert abs(np.corrcoef(error[2, :, 1], error[2, :, 3])[0, 1]) < 0.07
    np.testing.assert_array_equal(error[1, :, 2:], error[2, :, :2])  # a frame keeps its noise
    np.testing.assert_array_equal(obs["privileged"], clean["privileged"])
    assert clean["state"][2, 0].tolist() == [2, 2, 3, 3]


@pytest.mark.parametrize(
    ("shape", "stacked"),
    [((), (3,)), ((2,), (6,)), ((4, 5), (4, 5, 3)), ((4, 5, 2), (4, 5, 6))],
)
def test_frames_lie_side_by_side_on_the_last_axis(shape, stacked):
    frame = Observations((Field((), shape),), jax.tree.structure(0))
    layout = history.with_history(frame, 3)
    frames = np.random.default_rng(0).normal(size=(4, 7, *shape)).astype("f")
    obs = history.at_start(layout, frame.flatten(frames[0]))
    for new in frames[1:]:
        obs = history.pushed(layout, obs, frame.flatten(new))
    expected = np.concatenate(frames[1:].reshape(3, 7, *stacked[:-1], -1), -1)
    np.testing.assert_array_equal(layout.unflatten(obs), expected)
    np.testing.assert_array_equal(frame.unflatten(history.frame_at(layout, obs, 1)), frames[2])


@pytest.mark.parametrize("network", ["mlp", pytest.param("gru", marks=pytest.mark.slow)])
def test_a_policy_keeps_the_history_that_training_saw(network, tmp_path):
    config = tiny_config(Echo(), obs_history=3, normalize_obs=True, network=network)
    random_policy(config).save(tmp_path / "policy.npz")
    policy = load_policy(tmp_path / "policy.npz")
    env, (stacks, _), (frames, _) = (
        env_of(config),
        played(env_of(config)),
        played(env_of(Config(env=Echo()))),
    )
    act, step = jax.jit(act_with(policy)), jax.jit(policy.step)
    carry, memory = (
        policy.initial_carry(),
        jax.tree.map(lambda x: jnp.stack([x, x]), policy.network.initial_carry()),
    )
    for time in (4, 5, 6):  # the second episode, from its start
        action, carry = step({"state": frames["state"][time]}, carry)
        decision = act(
            env.observations.flatten(jax.tree.map(lambda x, t=time: x[t], stacks)), memory, 0.0
        )
        memory = decision.carry
        assert_close(action, decision.env_action)
    with pytest.raises(ValueError, match=r"policy\.step"):
        policy.act({"state": frames["state"][0]})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Everything("masked"), {"obs_noise": 0.1}),
        ("Breakout-MinAtar", {"network": "cnn", "obs_noise": 0.1, "action_delay": 1}),
        ("FrozenLake-misc", {"action_delay": 1, "stagger_resets": True}),
        ("jaxmarl/MPE_simple_spread_v3", {"obs_noise": 0.1, "stagger_resets": True}),
        ("gymnasium/Pendulum-v1", {"obs_noise": 0.1, "action_delay": "1:2"}),
        ("CartPole-v1", {"algorithm": "a3c", "action_delay": 1, "randomize": {"length": (1, 2)}}),
    ],
)
def test_any_environment_trains_and_resumes(env, settings, tmp_path):
    config = tiny_config(env, obs_history=2, **settings)
    state, metrics = jax.jit(make_train(config))(jax.random.key(0))
    assert all_finite(state.params)
    assert not metrics["skipped_steps"].any()
    save_checkpoint(tmp_path, config, state)
    trainer = make_trainer(config.replace(anneal_lr=False))
    later = jax.jit(partial(trainer.run, num_updates=1))(load_checkpoint(tmp_path, config)[1])
    assert all_finite(later.state.params)


def test_a_staggered_reset_clears_the_history_and_the_delayed_actions():
    config = tiny_config(Echo(), obs_history=2, action_delay=1, stagger_resets=True, num_steps=2)
    (update,) = recorded_updates(config, 1)
    was_cut, envs = update.rollout.cut[-1], update.state.envs
    assert 0 < was_cut.sum() < len(was_cut)
    np.testing.assert_array_equal((envs.obs[1] == np.array([0, -1, 0, -1])).all(1), was_cut)
    np.testing.assert_array_equal(envs.delayed.actions.ravel() == 0, was_cut)


def test_a_privileged_actor_reads_what_the_critic_does():
    seen, hidden = (random_policy(tiny_config(Echo(), privileged_actor=x)) for x in (True, False))
    obs = {"state": np.ones((2, 2)), "privileged": np.array([[0.0], [1.0]])}
    assert np.ptp(seen.act(obs)) > 1e-3
    assert np.ptp(hidden.act(obs)) == 0
    with pytest.raises(ValueError, match="no obs\\['privileged'\\]"):
        seen.act({"state": obs["state"]})


@pytest.mark.slow
def test_a_recording_shows_the_policy_one_step_and_keeps_the_history():
    config = tiny_config(Echo(), obs_history=2, obs_noise=1.0)
    episodes = rewards.record(config, lambda obs, key: obs["state"][:1] + 3, jax.random.key(0), 1)
    assert episodes.obs["state"][0, 2].tolist() == [1, 3, 2, 4]
    copy, _ = rewards.clone(config, episodes, jax.random.key(0), steps=2)
    assert rewards.record(config, copy, jax.random.key(0), 1).lengths == LENGTH


def test_a_state_is_refused_under_another_delay_or_history():
    config = tiny_config(Echo(), action_delay=1, obs_history=2, kernel="xla")
    state = jax.eval_shape(make_trainer(config).init, jax.random.key(0))
    for name, value in (("action_delay", 2), ("action_delay", 0), ("obs_history", 3)):
        run = partial(make_trainer(config.replace(**{name: value})).run, num_updates=1)
        with pytest.raises(ValueError, match=name):
            jax.eval_shape(run, state)


def test_the_settings_survive_a_record_and_the_flags(capsys):
    config = Config(env="Pendulum-v1", obs_noise=[0.1, 0.1, 1], action_delay=(0, 2), obs_history=4)
    assert from_record(to_record(config), "") == config
    flags = "--obs-noise [0.1,0.1,1] --action-delay 0:2 --obs-history 4 --no-preset --dry-run"
    main(["train", "Pendulum-v1", *flags.split()])
    assert '"action_delay": "0.0:2.0"' in capsys.readouterr().out


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Echo(), {"obs_history": 0}, "1 or more"),
        (Echo(), {"obs_noise": -1}, "out of range"),
        (Echo(), {"obs_noise": [0.1] * 3}, r"3 numbers, but obs\['state'\] has 2"),
        (Echo(), {"obs_noise": {"stat": 0.1}}, "Did you mean 'state'"),
        (Echo(), {"action_delay": 0.5}, "whole number"),
        (Echo(), {"action_delay": Range(0.5, 2)}, "whole number"),
        (Everything("masked"), {"action_delay": 1}, "may be illegal"),
        (Probe(), {"privileged_actor": True}, "shows the actor"),
        ("FrozenLake-misc", {"obs_noise": 0.1}, "float observations"),
        ("pgx/tic_tac_toe", {"obs_history": 2}, "self-play"),
    ],
)
def test_mistakes_are_named(env, settings, message):
    with pytest.raises(ValueError, match=message):
        env_of(Config(env=env, **settings))
