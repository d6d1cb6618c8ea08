"""Train on an environment of your own: `python examples/own_environment.py`.

A courier on a grid has to reach a parcel. The observation is a dict, moves off the grid are masked,
and the critic alone is told how far away the parcel is.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from gymnax.environments import spaces

from purejaxppo import Config, make_train, make_trainer

SIZE = 9
MOVES = jnp.array([[-1, 0], [1, 0], [0, -1], [0, 1]])


class Params(NamedTuple):
    step_cost: float = 0.02
    max_steps_in_episode: int = 20


class State(NamedTuple):
    courier: jax.Array
    parcel: jax.Array
    time: int


class Courier:
    auto_reset = False  # the trainer starts each new episode
    default_params = Params()

    def observation_space(self, params: Params) -> spaces.Dict:
        return spaces.Dict(
            {
                "courier": spaces.Box(0, SIZE - 1, (2,), jnp.int32),
                "parcel": spaces.Box(0, SIZE - 1, (2,), jnp.int32),
                "action_mask": spaces.Box(0, 1, (len(MOVES),), bool),
                "privileged": spaces.Box(0, 2, ()),
            }
        )

    def action_space(self, params: Params) -> spaces.Discrete:
        return spaces.Discrete(len(MOVES))

    def reset(self, key: jax.Array, params: Params) -> tuple[dict[str, jax.Array], State]:
        courier, parcel = jax.random.randint(key, (2, 2), 0, SIZE)
        state = State(courier, parcel, time=0)
        return observe(state), state

    def step(self, key: jax.Array, state: State, action: jax.Array, params: Params) -> Any:
        state = State(state.courier + MOVES[action], state.parcel, state.time + 1)
        terminated = jnp.all(state.courier == state.parcel)
        truncated = state.time >= params.max_steps_in_episode
        return observe(state), state, terminated - params.step_cost, terminated, truncated, {}


def observe(state: State) -> dict[str, jax.Array]:
    targets = state.courier + MOVES
    return {
        "courier": state.courier,
        "parcel": state.parcel,
        "action_mask": jnp.all((targets >= 0) & (targets < SIZE), axis=1),
        "privileged": jnp.abs(state.courier - state.parcel).sum() / SIZE,
    }


config = Config(env=Courier(), total_timesteps=100_000, num_steps=32, learning_rate=0.003)
out = jax.jit(jax.vmap(make_train(config)))(jax.random.split(jax.random.key(0), 2))
returns = out.metrics["episode_return"].mean(0)
print(f"The mean return went from {returns[0]:.2f} to {returns[-1]:.2f}.")

# A trained policy needs nothing privileged.
policy = make_trainer(config).policy(jax.tree.map(lambda x: x[0], out.state))
obs = {"courier": [0, 2], "parcel": [0, 7], "action_mask": [False, True, True, True]}
print("From [0, 2] to [0, 7], the first move is", MOVES[jax.jit(policy.act)(obs)])
