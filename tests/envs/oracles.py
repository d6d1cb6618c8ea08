"""Each suite through its own public API, with none of our code.

An oracle plays one environment. `reset` and `step` give the suite's state and a `Seen`, whose
observation is nested as `docs/environments.md` says. `play` also takes the action as a `Policy`
gives it, and says whether the suite allows it.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Seen(NamedTuple):
    obs: Any
    reward: Any = 0.0
    terminated: Any = False
    truncated: Any = False
    side: Any = None  # in a game: 1 if the player who began is to move, else -1


class Oracle:
    envs = 32  # played side by side
    tolerance = 1e-5
    choices = None  # the number of discrete actions, or of continuous ones, if it is one number
    env_params = None  # what makes our episodes as short as the oracle's
    limit = None  # the same, for a suite that takes it among the env_kwargs

    def own_action(self, action):
        return action

    def play(self, key, state, action):
        action = self.own_action(action)
        return *self.step(key, state, action), self.allows(state, action)

    def allows(self, state, action):
        return (action >= 0) & (action < self.choices)


class Gymnax(Oracle):
    # Their limit is a part of the task, though gymnax flags it as it does any other.
    END_AT_THE_LIMIT = (
        *("DiscountingChain-bsuite", "BernoulliBandit-misc", "GaussianBandit-misc"),
        *("PointRobot-misc", "MetaMaze-misc", "Freeway-MinAtar"),
    )
    tolerance = 1e-4

    def __init__(self, name, **kwargs):
        import gymnax

        self.env, self.params = gymnax.make(name, **kwargs)
        self.space = self.env.action_space(self.params)
        self.choices = getattr(self.space, "n", None)
        self.ends_at_the_limit = name in self.END_AT_THE_LIMIT

    def reset(self, key):
        obs, state = self.env.reset(key, self.params)
        return state, Seen(obs)

    def step(self, key, state, action):
        _, state, reward, terminated, truncated, info = self.env.step(
            key, state, action, self.params
        )
        terminated |= truncated & self.ends_at_the_limit
        return state, Seen(info["final_observation"], reward, terminated, truncated)

    def allows(self, state, action):
        return self.space.contains(action)


class Brax(Oracle):
    envs, tolerance, steps = 4, 2e-3, 6

    def __init__(self, name, action_repeat=1, **kwargs):
        from brax import envs

        if name == "inverted_pendulum":  # it has time to fall, and no contacts to amplify rounding
            self.steps = 40
        length = self.steps * action_repeat
        self.env = envs.create(name, length, action_repeat, auto_reset=False, **kwargs)
        self.choices, self.env_params = self.env.action_size, {"max_steps_in_episode": self.steps}

    def reset(self, key):
        state = self.env.reset(key)
        return state, Seen(state.obs)

    def step(self, key, state, action):
        state = self.env.step(state, action)
        truncated = state.info["truncation"] == 1
        return state, Seen(state.obs, state.reward, (state.done == 1) & ~truncated, truncated)

    def allows(self, state, action):
        return (abs(action) <= 1).all()


class Playground(Brax):
    def __init__(self, name, **kwargs):
        from brax.envs.wrappers.training import EpisodeWrapper
        from mujoco_playground import registry

        env = registry.load(name, config_overrides={"impl": "jax"} | kwargs)
        repeat = kwargs.get("action_repeat", registry.get_default_config(name).action_repeat)
        self.env = EpisodeWrapper(env, self.steps * repeat, repeat)  # as wrap_for_brax_training
        self.choices, self.env_params = env.action_size, {"max_steps_in_episode": self.steps}


class Jumanji(Oracle):
    envs = 8
    # An action has several parts, and their mask lists the legal combinations.
    JOINT = ("Minesweeper", "Sudoku", "BinPack", "FlatPack", "Tetris")

    def __init__(self, name, **kwargs):
        import jumanji.wrappers

        self.env, self.is_joint = jumanji.make(name, **kwargs), name.startswith(self.JOINT)
        if self.env.reward_spec.shape:
            self.env = self.given = jumanji.wrappers.MultiToSingleWrapper(self.env)
        self.spec = self.env.action_spec

    def reset(self, key):
        return self._seen(*self.env.reset(key))

    def step(self, key, state, action):
        return self._seen(*self.env.step(state[0], action))

    def own_action(self, action):
        if self.is_joint:
            action = jnp.unravel_index(action, self.spec.num_values.tolist())
        return jnp.asarray(action, self.spec.dtype).reshape(self.spec.shape)

    def allows(self, state, action):
        is_inside = ((action >= self.spec.minimum) & (action <= self.spec.maximum)).all()
        if (mask := state[1]) is None:
            return is_inside
        if self.is_joint:
            return is_inside & (mask[tuple(action)] | ~mask.any())
        is_marked = jnp.take_along_axis(mask, action[..., None], -1)[..., 0] == 1
        return is_inside & (is_marked | ~mask.any(-1)).all()

    def _seen(self, state, timestep):
        obs, goes_on = _as_dicts(timestep.observation), timestep.discount > 0
        ends = timestep.last() & ~goes_on, timestep.last() & goes_on
        return (state, obs.get("action_mask")), Seen(obs, timestep.reward, *ends)


class Navix(Oracle):
    limit = {"max_steps": 60}  # noqa: RUF012

    def __init__(self, name, **kwargs):
        import navix

        self.env = navix.make(name, **kwargs)
        self.choices = len(self.env.action_set)

    def reset(self, key):
        timestep = self.env.reset(key)
        return timestep, Seen(timestep.observation)

    def step(self, key, timestep, action):
        # A constant saves compiling the reset that follows an end, after which nothing is compared.
        timestep = self.env.step(timestep.replace(step_type=jnp.int32(0)), action)
        ends = timestep.is_termination(), timestep.is_truncation()
        return timestep, Seen(timestep.observation, timestep.reward, *ends)


class Craftax(Oracle):
    envs = 8

    def __init__(self, name):
        from craftax.craftax_env import make_craftax_env_from_name

        self.env, self.env_params = make_craftax_env_from_name(name, False), {"max_timesteps": 150}
        self.params = self.env.default_params.replace(**self.env_params)
        self.choices = self.env.action_space(self.params).n

    def reset(self, key):
        obs, state = self.env.reset(key, self.params)
        return state, Seen(obs)

    def step(self, key, state, action):
        obs, state, reward, done, _ = self.env.step(key, state, action, self.params)
        is_over = self.env.is_terminal(state.replace(timestep=0), self.params)
        return state, Seen(obs, reward, is_over, done & ~is_over)


class XMinigrid(Oracle):
    limit = {"max_steps": 60}  # noqa: RUF012

    def __init__(self, name, **kwargs):
        import xminigrid

        self.env, self.params = xminigrid.make(name, **kwargs)
        if name.startswith("XLand"):
            self.env_params = {"ruleset": pick_up_a_ball()}
            self.params = self.params.replace(**self.env_params)
        self.choices = self.env.num_actions(self.params)

    def reset(self, key):
        timestep = self.env.reset(self.params, key)
        return timestep, Seen(timestep.observation)

    def step(self, key, timestep, action):
        timestep = self.env.step(self.params, timestep, action)
        goes_on = timestep.discount > 0
        ends = timestep.last() & ~goes_on, timestep.last() & goes_on
        return timestep, Seen(timestep.observation, timestep.reward, *ends)


def pick_up_a_ball():
    """A ruleset for XLand, whose own come in a download."""
    from xminigrid.core import constants, goals, rules
    from xminigrid.types import RuleSet

    ball = constants.TILES_REGISTRY[constants.Tiles.BALL, constants.Colors.RED]
    return RuleSet(goals.AgentHoldGoal(ball).encode(), rules.EmptyRule().encode()[None], ball[None])


class Pgx(Oracle):
    envs = 8

    def __init__(self, name):
        import pgx

        self.env = pgx.make(name)
        self.choices = len(jax.eval_shape(self.env.init, jax.random.PRNGKey(0)).legal_action_mask)

    def reset(self, key):
        state = self.env.init(key)
        return self._seen(state, state.current_player, 0.0)

    def step(self, key, state, action):
        before, first_player = state
        after = self.env.step(before, action, key)
        reward = after.rewards[before.current_player]
        if self.env.num_players == 2:  # self-play takes one player's gain for the other's loss
            reward = jnp.where(after.rewards.sum() == 0, reward, jnp.nan)
        return self._seen(after, first_player, reward)

    def allows(self, state, action):
        return state[0].legal_action_mask[action]

    def _seen(self, state, first_player, reward):
        obs = {"obs": state.observation, "action_mask": state.legal_action_mask}
        obs = obs["obs"] if self.env.id.startswith("minatar") else obs
        side = jnp.where(state.current_player == first_player, 1, -1)
        side = side if self.env.num_players == 2 else None
        return (state, first_player), Seen(obs, reward, state.terminated, state.truncated, side)


class JaxMARL(Oracle):
    """JaxMARL has one flag for both kinds of end, so each game's rules say which it was."""

    MABRAX = ("ant_4x2", "halfcheetah_6x1", "hopper_3x1", "humanoid_9|8", "walker2d_2x3")

    def __init__(self, name, **kwargs):
        import jaxmarl
        from jaxmarl.environments.smax import map_name_to_scenario

        if "scenario" in kwargs:
            kwargs["scenario"] = map_name_to_scenario(kwargs["scenario"])
        if name in self.MABRAX:
            kwargs["auto_reset"], self.envs, self.tolerance = False, Brax.envs, Brax.tolerance
        if name == "jaxnav":  # rounding can move a lidar's reading by one step of its resolution
            self.envs, self.tolerance = 8, 0.01
        self.name, self.env = name, jaxmarl.make(name, **kwargs)
        self.spaces = {agent: self.env.action_space(agent) for agent in self.env.agents}
        self.sizes = [getattr(space, "n", None) for space in self.spaces.values()]

    def reset(self, key):
        obs, state = self.env.reset(key)
        out = jnp.zeros(len(self.spaces), bool)
        return (state, out), Seen(self._observed(obs, state, out))

    def step(self, key, state, actions):
        before, out = state
        obs, after, rewards, dones, info = self.env.step_env(key, before, actions)
        over, done = dones["__all__"], self._stacked(dones)
        terminated = over & self._is_decided(before, actions, after, info)
        if self.name == "jaxnav":
            done &= ~info["TimeO"] | after.goal_reached | after.move_term
            done &= self.env.evaporating
        elif "SMAX" not in self.name:
            done &= ~over
        out |= done & ~terminated
        ends = (jnp.full(len(out), end) for end in (terminated, over & ~terminated))
        return (after, out), Seen(self._observed(obs, after, out), self._stacked(rewards), *ends)

    def own_action(self, actions):
        def own(action, space):
            return action[: math.prod(space.shape)] if hasattr(space, "low") else action

        return {x: own(actions[i], space) for i, (x, space) in enumerate(self.spaces.items())}

    def allows(self, state, actions):
        allowed = [space.contains(actions[agent]) for agent, space in self.spaces.items()]
        if legal := self._legal(state[0]):
            allowed += [legal[agent][actions[agent]] == 1 for agent in self.spaces]
        return jnp.array(allowed).all()

    def _is_decided(self, before, actions, after, info):
        if "SMAX" in self.name:
            alive, allies = getattr(after, "state", after).unit_alive, self.env.num_allies
            return ~alive[:allies].any() | ~alive[allies:].any()
        if self.name == "switch_riddle":
            return self._stacked(actions)[before.agent_in_room] == self.env.game_actions["TELL"]
        if self.name == "jaxnav":
            return (after.term | after.goal_reached | after.move_term).all()
        if self.name in self.MABRAX:
            return info["truncation"] == 0
        return self.name == "hanabi"

    def _legal(self, state):
        if self.name == "hanabi":
            return self.env.get_legal_moves(state)
        if "SMAX" in self.name and self.sizes[0]:
            return self.env.get_avail_actions(state)
        if len(set(self.sizes)) > 1:
            return {agent: jnp.ones(space.n) for agent, space in self.spaces.items()}
        return None

    def _observed(self, obs, state, out):
        seen = jax.vmap(jnp.where, (0, None, 0))(out, 0, self._stacked(obs))
        found = {"obs": seen, "agent": jnp.arange(len(out))}
        legal = self._legal(state)
        return found | {"action_mask": self._stacked(legal)} if legal else found

    def _stacked(self, by_agent):
        values = [jnp.asarray(by_agent[agent]) for agent in self.spaces]
        if len({x.shape for x in values}) > 1:
            size = max(x.size for x in values)
            values = [jnp.pad(x.ravel(), (0, size - x.size)) for x in values]
        return jnp.stack(values)


class Gymnasium:
    """It isn't JAX, so the test steps it in Python."""

    def __init__(self, name, **kwargs):
        import gymnasium

        self.env = gymnasium.make(name, **kwargs)

    def reset(self, seed=None):
        obs, self.info = self.env.reset(seed=seed)
        return Seen(self._observed(obs))

    def play(self, action):
        space = self.env.action_space
        action = np.asarray(action, space.dtype).reshape(space.shape)[()]
        is_legal = space.contains(action)
        if "action_mask" in self.info:
            is_legal &= self.info["action_mask"][action - space.start] == 1
        obs, *outcome, self.info = self.env.step(action)
        return Seen(self._observed(obs), *outcome), is_legal

    def _observed(self, obs):
        has_mask = "action_mask" in self.info
        return {"obs": obs, "action_mask": self.info["action_mask"]} if has_mask else obs


def _as_dicts(obs):
    if hasattr(obs, "_asdict"):
        return {name: _as_dicts(part) for name, part in obs._asdict().items()}
    if dataclasses.is_dataclass(obs):
        return {x.name: _as_dicts(getattr(obs, x.name)) for x in dataclasses.fields(obs)}
    return obs


ORACLES = {
    "gymnax": Gymnax,
    "brax": Brax,
    "playground": Playground,
    "jumanji": Jumanji,
    "navix": Navix,
    "craftax": Craftax,
    "xminigrid": XMinigrid,
    "pgx": Pgx,
    "jaxmarl": JaxMARL,
    "gymnasium": Gymnasium,
}
