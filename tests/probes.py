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
        fresh = self.reset(key, params)[1]._replace(total_steps=state.total_steps)
        state = jax.tree.map(lambda a, b: jnp.where(ended, a, b), fresh, state)
        terminated, truncated = ended & params.terminates, ended & ~params.terminates
        return self.observe(state, params), state, reward, terminated, truncated, info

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
