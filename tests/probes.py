"""Tiny environments with known answers. Their settings are traced, so tests share a compile."""

from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct


def box(low, high, shape):
    return SimpleNamespace(low=low, high=high, shape=shape)


def discrete(n):
    return SimpleNamespace(n=n, shape=())


@struct.dataclass
class ProbeParams:
    length: int = 5
    terminates: bool = True  # otherwise the episode is cut off
    reward: float = 1.0  # paid at every step
    match_reward: float = 0.0  # paid at the last step, if the first action matched the cue
    clock: float = 0.0  # how much of the time the observation shows
    offset: float = 0.0
    bad_reward_at: int = -1  # counted in steps since the run began
    bad_obs_at: int = -1
    bad_value: float = float("nan")


class ProbeState(NamedTuple):
    time: int
    total_steps: int
    cue: int
    matched: bool


class Probe:
    """Episodes of a fixed length. It shows a random cue, the time, and whether it was matched."""

    default_params = ProbeParams()

    def observation_space(self, params):
        return box(-jnp.inf, jnp.inf, (3,))

    def action_space(self, params):
        return discrete(2)

    def reset(self, key, params):
        state = ProbeState(0, 0, jax.random.bernoulli(key).astype(jnp.int32), False)
        return self.observe(state, params), state

    def step(self, key, state, action, params):
        matched = jnp.where(state.time == 0, action == state.cue, state.matched)
        state = ProbeState(state.time + 1, state.total_steps + 1, state.cue, matched)
        ended = state.time >= params.length
        reward = params.reward + params.match_reward * (ended & matched)
        reward = jnp.where(state.total_steps == params.bad_reward_at, params.bad_value, reward)
        info = {"final_observation": self.observe(state, params)}
        info |= {"time": state.time, "nested": {"peak, of two": -jnp.abs(state.time - 2)}}
        fresh = self.reset(key, params)[1]._replace(total_steps=state.total_steps)
        state = jax.tree.map(lambda a, b: jnp.where(ended, a, b), fresh, state)
        terminated, truncated = ended & params.terminates, ended & ~params.terminates
        return self.observe(state, params), state, reward, terminated, truncated, info

    def render(self, state, params):
        return jnp.arange(6).reshape(2, 3) == state.time

    def observe(self, state, params):
        obs = jnp.array(
            [2 * state.cue - 1, params.clock * state.time, params.clock * state.matched]
        )
        bad = state.total_steps == params.bad_obs_at
        return jnp.where(bad, params.bad_value, obs + params.offset)


@struct.dataclass
class TargetParams:
    low: jax.Array
    high: jax.Array
    target: jax.Array


class Target:
    """One-step episodes that reward being near a target. The state counts illegal actions."""

    default_params = TargetParams(
        low=jnp.array([[10.0, -0.01], [0.0, -jnp.inf]]),
        high=jnp.array([[30.0, 0.03], [jnp.inf, jnp.inf]]),
        target=jnp.array([[26.0, 0.0], [0.7, -0.5]]),
    )

    def observation_space(self, params):
        return box(0, 1, (1,))

    def action_space(self, params):
        return box(params.low, params.high, (2, 2))

    def reset(self, key, params):
        return jnp.ones(1), 0

    def step(self, key, illegal, action, params):
        illegal += ~jnp.all((action >= params.low) & (action <= params.high))
        width = params.high - params.low
        error = (action - params.target) / jnp.where(jnp.isfinite(width), width / 2, 1)
        obs = jnp.ones(1)
        return obs, illegal, -jnp.sum(error**2), True, False, {"final_observation": obs}


ACTION_SPACES = {
    "discrete": discrete(5),
    "masked": discrete(5),
    "multi": SimpleNamespace(spaces=[discrete(2), discrete(3)]),
    "multi-masked": SimpleNamespace(spaces=[discrete(2), discrete(3)]),
    "box": box(-0.5, 2.0, (5,)),
}


class Everything:
    """Every kind of observation, and both kinds of end.

    Every action space takes five numbers from the actor. Some states have no legal action.
    """

    auto_reset = False

    def __init__(self, actions, secret="privileged"):
        self.actions, self.secret = actions, secret

    def observation_space(self, params):
        spaces = {
            "sensors": {"pixels": box(0, 255, (4, 5, 2)), "walls": box(0, 1, (3, 3))},
            "pair": (discrete(3), box(-jnp.inf, jnp.inf, ())),
            self.secret: box(-jnp.inf, jnp.inf, (2,)),
        }
        masks = {"masked": box(0, 1, (5,)), "multi-masked": (box(0, 1, (2,)), box(0, 1, (3,)))}
        return spaces | ({"action_mask": masks[self.actions]} if self.actions in masks else {})

    def action_space(self, params):
        return ACTION_SPACES[self.actions]

    def reset(self, key, params):
        obs, legal = self.observe(key)
        return obs, {"time": 0, "legal": legal}

    def step(self, key, state, action, params):
        illegal = ~self.allows(state["legal"], action)
        obs, legal = self.observe(key)
        state = {"time": state["time"] + 1, "legal": legal}
        # A NaN makes an illegal action visible in any return, and in `skipped_steps`.
        reward = jnp.where(illegal, jnp.nan, jnp.sum(jnp.asarray(action)) * obs[self.secret][0])
        return obs, state, reward, obs[self.secret][1] > 1, state["time"] >= 3, {}

    def allows(self, legal, action):
        if self.actions == "box":
            return jnp.all((action >= -0.5) & (action <= 2))
        if self.actions.startswith("multi"):
            assert isinstance(action, tuple)
            parts = zip(jnp.split(legal, [2]), action, strict=True)
        else:
            parts = [(legal, action)]
        return jnp.all(jnp.array([mask[chosen] | ~mask.any() for mask, chosen in parts]))

    def observe(self, key):
        # Without the barrier, XLA compiles the generator again for each use.
        noise = jax.lax.optimization_barrier(jax.random.normal(key, (58,)))
        legal = noise[53:] > 0.3 if "masked" in self.actions else jnp.ones(5, bool)
        obs = {
            "sensors": {
                "pixels": (127 * (1 + jnp.tanh(noise[:40]))).astype(jnp.uint8).reshape(4, 5, 2),
                "walls": noise[40:49].reshape(3, 3) > 0,
            },
            "pair": ((noise[49] > 0).astype(jnp.int32), 5 + noise[50]),
            self.secret: noise[51:53],
        }
        masks = {"masked": legal, "multi-masked": (legal[:2], legal[2:])}
        return obs | ({"action_mask": masks[self.actions]} if self.actions in masks else {}), legal
