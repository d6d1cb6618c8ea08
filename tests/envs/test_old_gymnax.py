"""Environments as people wrote them for gymnax 0.x, and objects of other libraries."""

import warnings
from functools import partial

import chex
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers import FlattenObservationWrapper, LegacyStepAPIWrapper, LogWrapper

from purejaxppo import make_train, make_trainer
from purejaxppo.envs import make_env, old_gymnax
from tests.envs.test_resets import Clock, OldClock, play
from tests.helpers import tiny_config

pytestmark = pytest.mark.filterwarnings("error::UserWarning:purejaxppo")


@struct.dataclass
class Count:
    steps: int


@struct.dataclass
class Timed:
    steps: int
    time: int


@struct.dataclass
class Goal:
    goal: int = 6


@struct.dataclass
class Limited:
    goal: int = 6
    max_steps_in_episode: int = 4


@struct.dataclass
class Inheriting(environment.EnvParams):
    goal: int = 6
    max_steps: int = 4


@chex.dataclass(frozen=True)
class OfChex:
    goal: int = 6
    max_steps_in_episode: int = 4


class Walk(environment.Environment):
    """It shows a grid that is filled with its steps."""

    def __init__(self, params, limit=None, has_time=False):
        self.params, self.limit, self.has_time = params, limit, has_time

    @property
    def default_params(self):
        return self.params

    def observation_space(self, params):
        return spaces.Box(0, 9, (2, 2))

    def action_space(self, params=None):
        return spaces.Discrete(2)

    def at(self, steps):
        return jnp.full((2, 2), 1.0 * steps), Timed(steps, steps) if self.has_time else Count(steps)

    def reset_env(self, key, params):
        return self.at(0)

    def step_env(self, key, state, action, params):
        obs, state = self.at(state.steps + 1)
        done = self.is_terminal(state, params)
        return obs, state, 1.0, done, {"discount": self.discount(state, params)}

    def is_terminal(self, state, params):
        is_late = state.steps >= getattr(params, self.limit) if self.limit else False
        return (state.steps >= params.goal) | is_late


class Flattening:
    """A wrapper in the style of PureJaxRL's."""

    def __init__(self, env):
        self._env = env

    def __getattr__(self, name):
        return getattr(self._env, name)

    def observation_space(self, params):
        return spaces.Box(0, 9, (np.prod(self._env.observation_space(params).shape),))

    def reset(self, key, params):
        obs, state = self._env.reset(key, params)
        return 2 * obs.ravel(), state

    def step(self, key, state, action, params):
        obs, state, reward, done, info = self._env.step(key, state, action, params)
        return 2 * obs.ravel(), state, reward, done, info


class Indexing(Flattening):
    """It would take `terminated` for `done`, keeps `env`, and passes `params` by name."""

    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        return self.env if name == "_env" else getattr(self.env, name)

    def step(self, key, state, action, params):
        out = self.env.step(key, state, action, params=params)
        return 2 * out[0].ravel(), out[1], out[2], out[3], out[4]


class Static(Flattening):
    @partial(jax.jit, static_argnums=(0, -1))
    def step(self, key, state, action, params):
        return Flattening.step(self, key, state, action, params)


class OwnLimit(Walk):
    time_limit = 4

    def is_terminal(self, state, params):
        return (state.steps >= params.goal) | (state.steps >= self.time_limit)


class Telling(Walk):
    """Its limit has no name, but its `info` says why an episode ended."""

    def step_env(self, key, state, action, params):
        obs, state, reward, done, _ = super().step_env(key, state, action, params)
        is_late = (state.steps >= 4) & ~done
        return obs, state, reward, done | is_late, {"truncated": is_late}


WRAPPERS = {
    "static params": (Static, 2),
    "indexing": (Indexing, 2),
    "bare": (lambda env: env, 1),
    "five values": (Flattening, 2),
    "gymnax's": (lambda env: LogWrapper(FlattenObservationWrapper(env)), 1),
    "both": (lambda env: Flattening(LogWrapper(env)), 2),
    "legacy": (lambda env: Flattening(LegacyStepAPIWrapper(env)), 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    ("env", "length", "is_cut_off"),
    [
        (Walk(Goal()), 6, False),
        (Walk(Limited(), "max_steps_in_episode"), 4, True),
        (Walk(Limited(goal=4), "max_steps_in_episode", has_time=True), 4, False),
        (Walk(Limited(), has_time=True), 4, True),
        (Walk(Inheriting(), "max_steps", has_time=True), 4, False),
        (Walk(Inheriting(), has_time=True), 6, False),
        (OwnLimit(Goal()), 4, True),
        (OwnLimit(Goal(goal=4)), 4, False),
        (Telling(Goal()), 4, True),
        (Telling(Limited(3, 9), has_time=True), 3, False),
        (Walk(OfChex(), "max_steps_in_episode"), 4, True),
    ],
)
def test_an_old_subclass_has_its_own_episodes(env, length, is_cut_off, wrapper):
    wrap, factor = WRAPPERS[wrapper]
    before = dict(vars(env))
    obs, outcome = play(wrap(env), np.zeros((12, 1), np.int32))
    time = np.arange(12) % length
    np.testing.assert_array_equal(obs[:, 0, 0], factor * time)
    np.testing.assert_array_equal(outcome.truncated[:, 0], (time == length - 1) & is_cut_off)
    np.testing.assert_array_equal(outcome.terminated[:, 0], (time == length - 1) & (not is_cut_off))
    assert (outcome.next_obs[outcome.truncated] == factor * length).all()
    assert vars(env) == before


@pytest.mark.parametrize("name", ["horizon", "max_steps", "episode_length", "time_limit", "days"])
@pytest.mark.parametrize("is_declared", [False, True])
def test_a_limit_is_declared_and_never_read_from_a_fields_name(name, is_declared):
    class Season(Stuck):
        auto_reset, default_params = False, {name: 3}
        time_limit = 3 if is_declared else None

        def step(self, key, state, action, params):
            obs = state.at[0].add(1)
            return obs, obs, 1.0, obs[0] >= (self.time_limit or params[name]), {}

    _, outcome = play(Season(None), np.zeros((3, 1), np.int32))
    assert outcome.truncated[:, 0].tolist() == [False, False, is_declared]
    assert outcome.terminated[:, 0].tolist() == [False, False, not is_declared]


@pytest.mark.parametrize("wrap", [None, LogWrapper, lambda x: Flattening(LegacyStepAPIWrapper(x))])
@pytest.mark.parametrize(
    ("name", "is_own_end"), [("DiscountingChain-bsuite", True), ("Catch-bsuite", False)]
)
def test_a_limit_that_is_the_tasks_own_end_terminates(name, is_own_end, wrap):
    env = wrap(gymnax.make(name)[0]) if wrap else name
    _, outcome = play(env, np.zeros((2, 1), np.int32), max_steps_in_episode=2)
    assert outcome.terminated[:, 0].tolist() == [False, is_own_end]
    assert outcome.truncated[:, 0].tolist() == [False, not is_own_end]


@pytest.mark.slow
def test_an_old_subclass_trains_with_default_params_as_a_method():
    env = type("Mine", (Walk,), {"default_params": lambda self: Goal()})(None)
    out = jax.jit(make_train(tiny_config(Flattening(env), env_params={"goal": 3})))(
        jax.random.key(0)
    )
    assert out.metrics["episode_length"].tolist() == [3] * 4


def test_a_subclass_that_leaves_the_time_limit_to_gymnax_keeps_it():
    class Scaled(environment.Environment):
        default_params, at, reset_env = Limited(), Walk.at, Walk.reset_env
        observation_space, action_space, has_time = Walk.observation_space, Walk.action_space, True

        def step_env(self, key, state, action, params):
            obs, state = self.at(state.steps + 1)
            return obs, state, 1.0, state.steps / params.max_steps_in_episode > params.goal, {}

    _, outcome = play(Scaled(), np.zeros((8, 1), np.int32))
    assert np.flatnonzero(outcome.truncated).tolist() == [3, 7]
    assert not outcome.terminated.any()


def test_a_subclass_for_gymnax_1_keeps_its_own_meaning():
    env = type("New", (Walk,), {"is_terminated": Walk.is_terminal})
    _, outcome = play(env(Limited(), "max_steps_in_episode", True), np.zeros((4, 1), np.int32))
    assert outcome.terminated[3].all()


@pytest.mark.slow
def test_an_old_wrapper_flattens_the_final_observation_of_a_grid():
    env, actions = gymnax.make("Breakout-MinAtar")[0], np.zeros((3, 2), np.int32)
    wrapped, bare = (
        play(x, actions, max_steps_in_episode=3)[1]
        for x in (Flattening(LegacyStepAPIWrapper(env)), env)
    )
    assert wrapped.truncated[2].all()
    np.testing.assert_array_equal(wrapped.next_obs, 2 * bare.next_obs)


def test_episodes_of_one_step_are_named():
    env = type("New", (Walk,), {"is_terminated": Walk.is_terminal})(Inheriting(), has_time=True)
    with pytest.raises(ValueError, match=r"New lasts one step.*max_steps_in_episode=1"):
        make_env(env)
    assert make_env(env, {"max_steps_in_episode": 5}).time_limit == 5


class Stuck:
    """Five values, and no next episode."""

    default_params = Clock.default_params
    observation_space, action_space, reset = (
        Clock.observation_space,
        Clock.action_space,
        Clock.reset,
    )

    def __init__(self, compare):
        self.compare = compare

    def step(self, key, state, action, params):
        obs = state.at[0].add(1)
        return obs, obs, 1.0, self.compare(obs[0], params.max_steps_in_episode), {}


@pytest.mark.parametrize("compare", [jnp.greater_equal, jnp.equal])
def test_a_step_that_never_restarts_is_named_even_inside_jit(compare):
    with pytest.raises(ValueError, match=r"Stuck.step.*auto_reset = False"):
        jax.eval_shape(lambda: make_env(Stuck(compare)).time_limit)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [1, 3, 5000])
def test_a_step_that_restarts_is_left_in_peace(limit):
    class Quiet(Stuck):
        def step(self, *arguments):
            return OldClock().step(*arguments)

    with warnings.catch_warnings(action="error"):
        assert make_env(Quiet(None), {"max_steps_in_episode": limit}).time_limit == limit


class Keeping(Flattening):
    def __init__(self, env):
        self._env, self.reset, self.step = env, env.reset, jax.jit(env.step)
        self.observation_space = env.observation_space


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Flattening(gymnax.make("CartPole-v1")[0]), "Put .*LegacyStepAPIWrapper between"),
        (lambda: Keeping(Walk(Goal())), r"keeps the step.*Call self._env.step at each"),
        (type("Go", (), {"__module__": "gym.go", "step": print}), "Go is an environment of Gym"),
        (lambda: "walker2d", "needs its suite's prefix: brax/walker2d"),
        (lambda: "Navix-Empty-5x5-v0", "prefix: navix/Navix-Empty-5x5-v0"),
        (lambda: "brax/swimmer", "Swimmer fails inside brax, under jax"),
    ],
)
@pytest.mark.slow
def test_a_refusal_gives_the_true_cause(build, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(tiny_config(build()))


class Strict(Flattening):
    """It expects five values, and says so in its own words."""

    def step(self, key, state, action, params):
        if len(self._env.step(key, state, action, params)) != 5:
            raise RuntimeError("not what I hoped for")
        return super().step(key, state, action, params)


class Misspelt(Flattening):
    def step(self, key, state, action, params):
        obs, state, reward, done, info = super().step(key, state, action, params)
        return obs, state, reward * params.scael, done, info


class StaticHelper(Clock):
    def step(self, *arguments):
        return jax.jit(super().step, static_argnums=3)(*arguments)


class Overriding(type(gymnax.make("CartPole-v1")[0])):
    def step(self, *arguments):
        obs, state, reward, done, info = super().step(*arguments)
        return obs, state, 2 * reward, done, info


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Strict(Clock()), "not what I hoped for.*LegacyStepAPIWrapper"),
        (Misspelt(Walk(Goal())), "given five values.*scael.*Given six"),
        (StaticHelper(), "only with concrete params.*static_argnums"),
        (Overriding(), "gymnax's own step, that now gives six values"),
    ],
)
def test_the_remedy_does_not_depend_on_an_errors_text(env, message):
    with pytest.raises(ValueError, match=message):
        make_env(env)


def test_code_for_gymnax_1_is_never_adapted(monkeypatch):
    monkeypatch.delattr(old_gymnax, "adapt")
    clock, (cartpole, _) = Clock(), gymnax.make("CartPole-v1")
    assert make_env(clock).env.wrapped is clock
    monkeypatch.delattr(old_gymnax, "is_needed")
    assert make_env(cartpole).env.wrapped is cartpole


@pytest.mark.parametrize("name", ["UmbrellaChain-bsuite", "MetaMaze-misc"])
def test_64_bit_mode_is_named_where_it_is_the_cause(name):
    with jax.enable_x64(), pytest.raises(ValueError, match="doesn't work with jax_enable_x64"):
        make_env(name)


def test_an_end_that_a_wrapper_adds_terminates_whatever_the_inner_info_says():
    class Failing:
        def __init__(self, env):
            self._env = env

        def __getattr__(self, name):
            return getattr(self._env, name)

        def step(self, key, state, action, params):
            obs, state, reward, done, info = self._env.step(key, state, action, params)
            return obs, state, reward, done | (state.time == 1), info

    env = Failing(LegacyStepAPIWrapper(gymnax.make("CartPole-v1")[0]))
    env.auto_reset = True
    spec, keys = make_env(env), jax.random.split(jax.random.key(0), 1)
    params = spec.params(None)
    _, outcome = spec.step(keys, spec.reset(keys, params), jnp.zeros(1, int), params)
    assert (outcome.terminated.item(), outcome.truncated.item()) == (True, False)
