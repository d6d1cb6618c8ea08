"""Gymnasium, stepped on the host."""

import signal
import subprocess
import sys
import time
from functools import partial

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from purejaxppo import make_sharded_trainer, make_train, make_trainer, runs
from purejaxppo.cli import main
from tests.helpers import assert_close, assert_same_bits, keys, recorded_updates, tiny_config

KEY = jax.random.key(0)


class Counter(gymnasium.Env):
    """It shows its time and a draw from its reset, pays the action, and ends after `length`."""

    observation_space = spaces.Dict(time=spaces.Discrete(9), draw=spaces.Box(0, 1, (1,), float))

    def __init__(self, length=3, action_space=None, error=None):
        self.length, self.error = length, error
        self.action_space = action_space or spaces.Discrete(2, start=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.draw = 0, self.np_random.random(1)
        return {"time": 0, "draw": self.draw}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        if self.error:
            raise self.error
        self.time += 1
        ended = self.time >= self.length
        info = {"last": {"time": self.time}} if ended else {}
        return {"time": self.time, "draw": self.draw}, float(np.sum(action)), ended, False, info


def limited():
    return gymnasium.wrappers.TimeLimit(Counter(length=8), 3)


@pytest.mark.slow
@pytest.mark.parametrize("env", [Counter(), limited])
def test_rewards_ends_final_observations_and_seeds_are_right(env):
    logged = [] if env is limited else ["last/time"]  # which only its own end gives
    config = tiny_config(env, normalize_reward=False, log_info=logged)
    first, second = recorded_updates(config, 2)
    rollout, (draws, times) = first.rollout, first.rollout.obs
    assert rollout.reward.tolist() == (rollout.action + 5).tolist()
    assert times[:, 0, 0].tolist() == [0, 1, 2] * 2 + [0, 1]
    ends = rollout.truncated if env is limited else rollout.terminated
    assert ends.tolist() == rollout.ended.tolist() == (times[..., 0] == 2).tolist()
    assert rollout.next_obs[1][ends].ravel().tolist() == [3] * 8
    assert_same_bits(rollout.next_obs[0], draws)
    assert len(np.unique(draws)) == 3 * 4
    assert (second.rollout.obs[1][0] == 2).all()  # the episodes go on
    assert env is limited or first.metrics["info/last/time"] == 3
    assert_same_bits(recorded_updates(config, 1)[0].rollout, rollout)


@pytest.mark.slow
@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-1, 3, (2,)),
        spaces.MultiDiscrete([2, 3]),
        spaces.MultiBinary(2),
        spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]),
    ],
)
def test_every_kind_of_action_arrives_as_its_space_has_it(space):
    train = make_train(tiny_config(partial(Counter, action_space=space)))
    assert jax.jit(train)(KEY).metrics["episode_length"].tolist() == [3] * 4


@pytest.mark.slow
def test_agents_under_vmap_have_their_own_environments_even_with_one_key():
    config = tiny_config(Counter(), total_timesteps=640, eval_every=10, eval_episodes=2)
    rates = jnp.array([0.0, 0.03, 0.03])
    metrics = jax.jit(jax.vmap(make_train(config), (None, 0)))(
        KEY, {"learning_rate": rates}
    ).metrics
    assert (metrics["episode_length"] == 3).all()
    assert_same_bits(*metrics["episode_return"][1:])
    assert metrics["eval_return"][1:, -1].tolist() == [18, 18]
    assert metrics["episode_return"][0].mean() < 17


@pytest.mark.slow
def test_evaluations_of_different_lengths_go_side_by_side():
    trainer = make_trainer(tiny_config("gymnasium/CartPole-v1"))

    def play(key):
        return trainer.evaluate(trainer.init(key), key, 2, greedy=False)

    together = jax.jit(jax.vmap(play))(keys(3))
    assert len(set(together.lengths.max(1).tolist())) > 1
    assert together.returns.tolist() == [jax.jit(play)(key).lengths.tolist() for key in keys(3)]


def test_a_state_that_is_used_again_restarts_its_episodes_and_says_so(caplog):
    trainer = make_trainer(tiny_config(Counter()))
    run = jax.jit(partial(trainer.run, num_updates=1))
    state = run(jax.jit(trainer.init)(KEY)).state
    assert run(state).metrics["episodes"] == 12
    assert not caplog.text
    metrics = run(state).metrics
    assert (metrics["episodes"], metrics["episode_length"]) == (8, 3)
    assert "episodes restart" in caplog.text


class Broken(Exception):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("error", [Broken("no fuel"), KeyboardInterrupt()])
def test_an_exception_reaches_the_user_as_itself(error, tmp_path):
    config = tiny_config(lambda: Counter(error=error))
    trainer = make_trainer(config)
    for attempt in (
        lambda: make_train(config)(KEY),
        lambda: trainer.evaluate(trainer.init(KEY), KEY),
        lambda: runs.train(config, tmp_path / "run"),
        lambda: runs.sweep(config, {"gamma": [0.9]}, tmp_path / "sweep", seeds=1),
    ):
        with pytest.raises(type(error)) as raised:
            attempt()
        assert raised.value is error
    with pytest.raises(Exception, match=type(error).__name__):
        jax.block_until_ready(jax.jit(make_train(config))(KEY))


@pytest.mark.slow
def test_ctrl_c_stops_a_compiled_run():
    script = """
import jax, signal, purejaxppo
signal.signal(signal.SIGINT, signal.default_int_handler)
config = purejaxppo.Config(env="gymnasium/CartPole-v1", total_timesteps=10**8, kernel="xla")
train = jax.jit(purejaxppo.make_train(config)).lower(jax.random.key(0)).compile()
print(flush=True)
jax.block_until_ready(train(jax.random.key(0)))
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        try:
            process.stdout.readline()
            time.sleep(1)
            process.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in process.communicate(timeout=30)[1]
        finally:
            process.kill()


@pytest.mark.devices(2)
def test_what_it_cannot_do_is_refused():
    for changes, problem in [
        ({"env_params": {"gravity": 1}}, "Give it env_kwargs"),
        ({"env": gymnasium.make_vec("CartPole-v1", 2)}, "a function that makes one"),
        ({"env": "gymnasium/CartPole-v9"}, "Did you mean 'gymnasium/CartPole-v"),
    ]:
        with pytest.raises(ValueError, match=problem):
            make_trainer(tiny_config(Counter()).replace(**changes))
    with pytest.raises(ValueError, match="one device"):
        make_sharded_trainer(tiny_config(Counter()), devices=2)


@pytest.mark.slow
def test_it_works_from_the_command_line_to_an_export(tmp_path, caplog):
    flags = "--seeds 2 --total-timesteps 2048 --env-kwargs.g 3.7"
    main(["train", "gymnasium/pendulum-v1", *flags.split(), "--out", str(tmp_path)])
    runs.resume(tmp_path, total_timesteps=4096)
    assert "episodes restart" in caplog.text
    assert runs.evaluate(tmp_path, num_episodes=2).lengths.tolist() == [[200, 200]] * 2
    assert runs.render(tmp_path, max_steps=2).exists()
    exported = jax.export.deserialize(runs.export(tmp_path).read_bytes())
    assert exported.call(np.ones((4, 3), "f")).shape == (4, 1)


@pytest.mark.slow
def test_an_accelerators_program_and_callback_give_the_same_run(monkeypatch):
    config = tiny_config(Counter(), kernel="xla")
    expected = jax.jit(make_train(config))(KEY).metrics
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, cpu, default: default(*x))
    assert_close(jax.jit(make_train(config))(KEY).metrics, expected, atol=1e-5)
