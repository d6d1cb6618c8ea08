"""Gymnasium's conventions: masks, wrappers, `info`, and objects that must be copied."""

import itertools
import json
import shutil
import threading
from functools import partial
from pathlib import Path

import flax.linen as nn
import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces, wrappers

from purejaxppo import load_policy, make_train, make_trainer, rewards, runs
from purejaxppo.envs import make_env
from purejaxppo.loop import evaluation
from tests.helpers import keys, random_policy, tiny_config

KEY = jax.random.key(0)
OLD_TAXI = Path(__file__).parents[1] / "data" / "format-2-taxi"


class Steps(gymnasium.Env):
    """An episode lasts `length` steps. `info` is a function of the time."""

    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(2)

    def __init__(self, length=4, info=lambda time: {}, reward=1.0):
        self.length, self.info, self.reward = length, info, reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.time += 1
        obs, ended = np.float32([self.time]), self.time >= self.length
        return obs, self.reward, ended, False, self.info(self.time)


class OneLegal(gymnasium.Env):
    """Each part of the action has one legal choice, which the observation doesn't show."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, space, form=None):
        self.action_space, self.form = space, form
        self.sizes = np.ravel(space.nvec if hasattr(space, "nvec") else space.n)

    def masks(self):
        return [np.eye(n, dtype=np.int8)[x] for n, x in zip(self.sizes, self.legal, strict=True)]

    def observe(self):
        self.legal = self.np_random.integers(self.sizes)
        return np.zeros(1, "f"), {"action_mask": self.form(self.masks())} if self.form else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe()

    def step(self, action):
        assert np.ravel(action - self.action_space.start).tolist() == self.legal.tolist()
        self.time += 1
        obs, info = self.observe()
        return obs, 1.0, self.time == 3, False, info if self.time < 3 else {}


class WithMethod(OneLegal):
    def action_masks(self):
        assert self.time < 3, "the task is over"
        return np.concatenate(self.masks()).astype(bool).tolist()


SEVERAL = spaces.MultiDiscrete([3, 2], start=[-1, 4])
MASKED = {
    "info": partial(OneLegal, spaces.Discrete(4, start=2), np.concatenate),
    "a tuple in info": partial(OneLegal, SEVERAL, tuple),
    "a method behind a wrapper": lambda: wrappers.TimeLimit(WithMethod(SEVERAL), 5),
}


@pytest.mark.slow
@pytest.mark.parametrize("make", MASKED.values(), ids=MASKED)
def test_a_mask_is_obeyed_in_training_in_evaluation_and_by_a_policy(make, tmp_path):
    config = tiny_config(make, eval_every=4, eval_episodes=2, normalize_obs=True)
    out = jax.jit(make_train(config))(KEY)
    assert out.metrics["eval_return"][-1] == 3
    make_trainer(config).policy(out.state).save(tmp_path / "policy.npz")
    policy, env = load_policy(tmp_path / "policy.npz"), make()
    obs, info = env.reset(seed=0)
    with pytest.raises(ValueError, match="'action_mask': mask"):
        policy.act(obs)
    for key in keys(3):
        mask = info["action_mask"] if info else env.unwrapped.action_masks()
        action = policy.act({"obs": obs, "action_mask": mask}, key)
        obs, *_, info = env.step(np.asarray(action))


@pytest.mark.slow
def test_demonstrations_keep_the_masks_and_the_starts():
    config = tiny_config(MASKED["a tuple in info"])
    shown = rewards.record(config, random_policy(config), KEY, 4, max_steps=3)
    for taken, mask, start in zip(shown.actions, shown.obs["action_mask"], (-1, 4), strict=True):
        assert taken.tolist() == (mask[:, :-1].argmax(-1) + start).tolist()
    # Only one action is legal, so it has probability 1.
    assert rewards.clone(config, shown, KEY, steps=1)[1]["loss"].tolist() == [0]


def test_a_custom_network_sees_the_observation_without_the_mask():
    class Plain(nn.Module):
        @nn.compact
        def __call__(self, obs):
            return nn.Dense(4)(obs), obs[:, 0]

    policy = random_policy(tiny_config(MASKED["info"], network=Plain()))
    assert policy.act({"obs": [0.0], "action_mask": [0, 0, 1, 0]}) == 4


def test_a_mask_that_cannot_be_obeyed_is_refused():
    with pytest.raises(ValueError, match=r"one entry for each action, 3 \+ 2"):
        make_env(OneLegal(SEVERAL, lambda masks: masks[0]))
    late = Steps(info=lambda time: {"action_mask": [1, 0]})
    with pytest.raises(ValueError, match="from every reset too"):
        make_train(tiny_config(late))(KEY)


@pytest.mark.slow
def test_a_run_from_before_masks_were_obeyed_opens_and_resumes(tmp_path):
    run = shutil.copytree(OLD_TAXI / "run", tmp_path / "run")
    old, places = load_policy(OLD_TAXI / "policy.npz"), np.arange(0, 500, 10)
    expected = json.loads((OLD_TAXI / "actions.json").read_text())
    assert old.act(places).tolist() == expected
    opened = load_policy(runs.export(run, format="npz", best=True))
    assert opened.act({"obs": 0, "action_mask": np.eye(6)[5]}) == 5
    config, state = runs.load(run)
    trainer = make_trainer(config)
    last = trainer.policy(jax.tree.map(lambda x: x[0], state))
    assert last.act({"obs": places, "action_mask": np.ones((50, 6))}).tolist() == expected
    # A step costs 1, and an illegal one 10.
    assert trainer.evaluate(old, KEY, 4, greedy=False).returns.tolist() == [-10] * 4
    jax.eval_shape(partial(trainer.init, policy=old), KEY)
    runs.resume(run, total_timesteps=64)
    assert runs.read_metrics(run)["episode_return"][0, -1] == -10


def first_steps(env):
    """Return what the trainer's copy of `env` sees after two steps with actions of 0."""
    spec = make_env(env)
    twin, action = spec.env.make(), np.zeros(env.action_space.shape, env.action_space.dtype)[()]
    twin.reset(seed=1), env.reset(seed=1)
    return [[x.step(action)[0].tolist() for _ in range(2)] for x in (twin, env)]


def test_a_copy_keeps_the_edits_to_a_mujoco_model():
    pytest.importorskip("mujoco")
    env = gymnasium.make("InvertedPendulum-v5")
    env.unwrapped.model.opt.gravity[:] = [30, 0, 0]
    copied, original = first_steps(env)
    assert copied == original != first_steps(gymnasium.make("InvertedPendulum-v5"))[0]


@pytest.mark.filterwarnings("ignore:builtin type .* has no __module__")
def test_a_box2d_object_keeps_its_edits_or_is_refused():
    pytest.importorskip("Box2D")
    lander = gymnasium.make("LunarLander-v3")
    lander.reset()
    lander.unwrapped.gravity = -2.0
    copied, original = first_steps(lander)
    assert copied == original != first_steps(gymnasium.make("LunarLander-v3"))[0]
    walker = gymnasium.make("BipedalWalker-v3")
    make_env(walker)
    walker.unwrapped.world.gravity = (0, -2)
    with pytest.raises(ValueError, match=r"behaves differently.*env=lambda"):
        make_env(walker)


def test_an_object_that_a_copy_would_not_match_is_refused():
    inner = Steps()
    inner.reset()
    make_env(wrappers.TransformReward(inner, lambda reward: reward * inner.length))
    with pytest.raises(ValueError, match="behaves differently"):
        make_env(wrappers.TransformReward(inner, lambda reward: inner.time))
    inner.lock = threading.Lock()
    with pytest.raises(ValueError, match=r"can't be copied.*env=lambda"):
        make_env(inner)


def test_a_factory_that_shares_an_environment_is_refused():
    shared = Steps()
    for make in (lambda: shared, lambda: wrappers.TimeLimit(shared, 3)):
        with pytest.raises(ValueError, match="the same Steps each time"):
            make_env(make)


@pytest.mark.parametrize(
    ("wrapper", "setting"),
    [
        (wrappers.NormalizeObservation, "normalize_obs"),
        (wrappers.NormalizeReward, "normalize_reward"),
    ],
)
def test_running_statistics_in_a_wrapper_are_refused_unless_they_are_frozen(wrapper, setting):
    env = wrappers.TimeLimit(wrapper(Steps()), 3)
    with pytest.raises(ValueError, match=f"{setting}=True"):
        make_env(env)
    env.env.update_running_mean = False
    assert make_env(env).time_limit == 3


def test_info_is_read_from_each_environment_as_it_is():
    def info(time):
        sometimes = {"bump": np.float32([time])} if time in (2, 3) else {}
        return {"cost": 0.5 if time == 2 else 0, "hand": np.zeros(time), "note": "x", **sometimes}

    expected = {"cost:sum": 0.5, "bump:sum": 5, "bump:mean": 1.25, "bump:max": 3, "bump": 3}
    config = tiny_config(Steps(info=info, reward=np.float32([2])), log_info=list(expected))
    metrics = jax.jit(make_train(config))(KEY).metrics
    assert {name: metrics[f"info/{name}"][-1] for name in expected} == expected
    assert metrics["episode_return"][-1] == 8


def test_the_totals_of_lost_episodes_are_dropped():
    trainer = make_trainer(tiny_config(Steps(5, lambda time: {"n": 1}), log_info=["n:sum"]))
    run = jax.jit(partial(trainer.run, num_updates=1))
    state = run(jax.jit(trainer.init)(KEY)).state
    assert [run(state).metrics["info/n:sum"][0] for _ in range(2)] == [5, 5]


def test_a_wrong_log_info_is_refused_with_the_choices():
    env = Steps(info=lambda time: {"hand": np.zeros(3), "end": {"score": 1} if time == 4 else {}})
    make_trainer(tiny_config(env, log_info=["end/score"]))
    with pytest.raises(ValueError, match=r"choices are: hand, end/score\..*reset's info"):
        make_trainer(tiny_config(env, log_info=["wins"]))
    with pytest.raises(ValueError, match="'hand' to be one number"):
        make_trainer(tiny_config(env, log_info=["hand"]))


def test_an_observation_is_never_rounded_to_fit_its_space():
    env = wrappers.TransformObservation(Steps(), lambda x: x / 2, spaces.Box(0, 9, (1,), int))
    with pytest.raises(ValueError, match=r"obs holds 0\.5.*a float dtype"):
        make_train(tiny_config(env))(KEY)


def test_an_evaluation_stops_when_episodes_stop_ending(monkeypatch, caplog):
    monkeypatch.setattr(evaluation, "_HOST_STEPS_IN_ALL", 30)
    monkeypatch.setattr(evaluation, "_HOST_STEPS_IN_EACH", 1)
    monkeypatch.setattr(evaluation, "MAX_EPISODE_STEPS", 40)

    def lengths(make):
        config = tiny_config(make)
        evaluate = jax.jit(partial(make_trainer(config).evaluate, num_episodes=3))
        stats = evaluate(random_policy(config), KEY)
        jax.effects_barrier()
        return sorted(stats.lengths.tolist())

    assert lengths(lambda: wrappers.TimeLimit(Steps(np.inf), 50)) == [50] * 3
    assert not caplog.text
    in_turn = itertools.cycle([8, 16, np.inf])
    assert lengths(lambda: Steps(next(in_turn))) == [8, 16, 26]
    assert "1 of 3 episodes hadn't ended after 26 steps" in caplog.text


@pytest.mark.slow
def test_a_name_may_bring_its_module_but_a_stored_one_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "short_pole.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('Short-v0', 'gymnasium.envs.classic_control:CartPoleEnv', "
        "max_episode_steps=3)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    name = "gymnasium/short_pole:Short-v0"
    run = runs.train(tiny_config(name), tmp_path / "run", seeds=1)
    with pytest.raises(ValueError, match="If you trust it"):
        runs.evaluate(run)
    assert runs.evaluate(run, num_episodes=2, config={"env": name}).lengths.tolist() == [[3, 3]]
    assert runs.render(run, config={"env": name}).exists()


def test_a_mask_from_inside_an_action_wrapper_is_refused_until_the_wrapper_has_its_own():
    class Reversed(gymnasium.ActionWrapper):
        def action(self, action):
            return 5 - action

    class WithMask(Reversed):
        @property
        def action_masks(self):
            return self.unwrapped.action_mask(self.unwrapped.s)[::-1]

    name = next(x for x in gymnasium.registry if x.startswith("Taxi"))
    with pytest.raises(ValueError, match=r"Reversed changes the actions.*action_masks\(\)"):
        make_env(lambda: Reversed(gymnasium.make(name)))
    adapter, env = (
        make_env(lambda: WithMask(gymnasium.make(name))).env,
        WithMask(gymnasium.make(name)),
    )
    obs, info = adapter.reset(env, 0)
    assert obs["action_mask"].tolist() == info["action_mask"][::-1].tolist()


def test_a_resume_notices_another_limit_wrapper_or_unseeded_reward():
    class Noisy(Steps):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, reward * np.random.rand(), *rest

    makers = [
        partial(Noisy),
        partial(Noisy, reward=-1.0),
        lambda: wrappers.TimeLimit(Noisy(), 100),
        lambda: wrappers.TimeLimit(Noisy(), 500),
        lambda: wrappers.ClipReward(Noisy(), -1, 1),
    ]
    probes = [str(make_env(make).fingerprint()) for make in (*makers, makers[0])]
    assert probes[0] == probes[-1]
    assert len(set(probes)) == len(makers)
