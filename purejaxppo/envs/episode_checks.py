"""Refusals of environments that follow the interface, but whose episodes are not as meant."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxppo.core.types import ActorOutput, EnvBatch
from purejaxppo.envs.params import GYMNAX_LIMIT, has_placeholder_limit
from purejaxppo.envs.spec import LONG_EPISODE, EnvSpec
from purejaxppo.envs.suites.shared import innermost, package_of

_PLAYERS = 32


def check_episodes(spec: EnvSpec, env: Any, may_not_reset: bool) -> None:
    """Only a suspect `env` is played, as that takes a compile."""
    core = innermost(env)
    name, has_placeholder = type(core).__name__, has_placeholder_limit(spec.default_params)
    is_from_a_suite = package_of(type(core)) in ("gymnax", "craftax")
    if is_from_a_suite or not (has_placeholder or may_not_reset):
        return
    limit = spec.time_limit if (spec.time_limit or 0) > 1 else None
    if (ends := _ends(spec, 2 * min(limit or LONG_EPISODE, LONG_EPISODE) + 4)) is None:
        return
    ended, truncated = ends
    if has_placeholder and truncated.all():
        raise ValueError(
            f"Every episode of {name} lasts one step, as its params inherit {GYMNAX_LIMIT}=1 from "
            f"gymnax's EnvParams. Give them a {GYMNAX_LIMIT} of their own."
        )
    if may_not_reset and _never_restarts(ended, limit):
        raise ValueError(
            f"{name}.step seems not to start the next episode: after the first end, it ends at "
            "once or never again. Give the class auto_reset = False, for the trainer to reset it. "
            "If step does start it, declare auto_reset = True."
        )


def _never_restarts(ended: np.ndarray, limit: int | None) -> bool:
    """`ended` has the shape `[steps, players]`."""
    first = ended.argmax(axis=0)
    seen = ended.any(axis=0) & (first < len(ended) // 2)
    if not seen.any() or ended[0].any():  # an episode may then really last one step
        return False
    ends_at_once = ended[first[seen] + 1, seen].mean() >= 0.5
    has_time_for_two = limit is not None and limit <= LONG_EPISODE
    return bool(ends_at_once or (has_time_for_two and (ended.sum(axis=0) == 1).all()))


def _ends(spec: EnvSpec, steps: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Say where episodes ended under random actions, and where they were truncated."""
    actions = spec.default_actions

    def step(envs: EnvBatch, key: Array) -> tuple[EnvBatch, tuple[Array, Array]]:
        zeros = jnp.zeros((_PLAYERS, actions.size), jnp.float32)
        action = actions.sample(ActorOutput(zeros, zeros), actions.noise(key, (_PLAYERS,)))
        keys = jax.random.split(key, _PLAYERS)
        envs, outcome = spec.step(keys, envs, actions.to_env(action), spec.params(None))
        return envs, (outcome.ended, outcome.truncated & ~outcome.terminated)

    def play() -> tuple[Array, Array]:
        keys = jax.random.split(jax.random.key(0, impl="threefry2x32"), _PLAYERS + steps)
        envs = spec.reset(keys[:_PLAYERS], spec.params(None))
        return jax.lax.scan(step, envs, keys[_PLAYERS:])[1]

    # In a thread of its own, it runs at once even if the trainer is being built inside `jit`.
    def run() -> Any:
        traced = jax.jit(play).trace()
        # A callback would reach the world outside.
        return None if traced.jaxpr.effects else jax.device_get(traced.lower().compile()())

    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(spec.default_params)):
        return None
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()
