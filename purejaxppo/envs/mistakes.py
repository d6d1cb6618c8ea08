"""Mistakes in an environment that `check.py` can't see, or would blame on the interface."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxppo.core.types import ActorOutput, EnvBatch
from purejaxppo.envs.check import InterfaceError
from purejaxppo.envs.old_gymnax import FiveValueAdapter
from purejaxppo.envs.params import GYMNAX_LIMIT, has_placeholder_limit
from purejaxppo.envs.spec import LONG_EPISODE, EnvSpec
from purejaxppo.envs.suites import SUITES
from purejaxppo.envs.wrappers import innermost, layers_of, package_of, packages_of
from purejaxppo.util.errors import refuse_if_new

_AS_GYMNASIUM = "Wrap it as a Gymnasium environment, or write it in JAX"
_OTHER_LIBRARIES = {
    "gym": f"Gym, which Gymnasium has replaced. {_AS_GYMNASIUM}",
    "dm_env": f"dm_env. {_AS_GYMNASIUM}",
    "pettingzoo": "PettingZoo, which steps on the host. Use its counterpart in JaxMARL",
}
_TRIAL_ENVS = 32  # parallel environments in the random play of `check_episodes`


def explain(error: InterfaceError, env: Any, build_again: Callable[[], object]) -> str:
    """Return the message for a failed check, with the real cause if that is not the interface.

    Args:
        error: What the check raised.
        env: The environment, without an adapter.
        build_again: Builds and checks the environment anew.
    """
    name = type(env).__name__
    for package, advice in _OTHER_LIBRARIES.items():
        if package in packages_of(env):
            return f"{name} is an environment of {advice}."
    message = str(error)
    packages = {package_of(type(layer)) for layer in layers_of(env)}
    if error.__cause__ and len(packages) == 1 and packages <= {"gymnax", *SUITES.values()}:
        package = packages.pop()
        message = f"{name} fails inside {package}, under jax {jax.__version__}: {error.problem}."
    if not jax.config.jax_enable_x64:
        return message
    with suppress(ValueError), jax.enable_x64(False):
        build_again()
        return f"{name} doesn't work with jax_enable_x64, so turn that off: {error.problem}."
    # An object that made 64-bit arrays when it was built or imported fails in either mode.
    return f"{message} If it was written for 32-bit arrays, turn off jax_enable_x64."


def check_episodes(spec: EnvSpec, env: Any) -> None:
    """Refuse an environment whose episodes all last one step, or that never starts another.

    Only random play can show either, and that takes a compilation. So an environment is played
    only if it inherits gymnax's limit of one step, or returns five values without `auto_reset`.
    """
    core = innermost(env)
    if package_of(type(core)) in ("gymnax", "craftax"):  # these are known to be sound
        return
    has_placeholder = has_placeholder_limit(spec.default_params)
    may_not_reset = isinstance(spec.env, FiveValueAdapter) and not spec.env.declares_auto_reset
    if not (has_placeholder or may_not_reset):
        return
    limit = spec.time_limit if (spec.time_limit or 0) > 1 else None
    ends = _play_randomly(spec, steps=2 * min(limit or LONG_EPISODE, LONG_EPISODE) + 4)
    if ends is None:
        return
    ended, truncated = ends
    name = type(core).__name__
    if has_placeholder and truncated.all():
        refuse_if_new(
            f"Every episode of {name} lasts one step, as its params inherit {GYMNAX_LIMIT}=1 from "
            f"gymnax's EnvParams. Declare {GYMNAX_LIMIT} in your params class."
        )
    if may_not_reset and _never_restarts(ended, limit):
        refuse_if_new(
            f"{name}.step seems not to start the next episode: after the first end, it ends again "
            "at once, or never. Give the class auto_reset = False, so that the trainer resets it. "
            "If step does start the next episode, declare auto_reset = True."
        )


def _never_restarts(ended: np.ndarray, limit: int | None) -> bool:
    """Say whether ends, of shape `[steps, envs]`, look as if no reset follows the first."""
    first = ended.argmax(axis=0)
    seen = ended.any(axis=0) & (first < len(ended) // 2)
    if not seen.any() or ended[0].any():  # an episode may then really last one step
        return False
    ends_at_once = ended[first[seen] + 1, seen].mean() >= 0.5
    has_time_for_two = limit is not None and limit <= LONG_EPISODE
    return bool(ends_at_once or (has_time_for_two and (ended.sum(axis=0) == 1).all()))


def _play_randomly(spec: EnvSpec, steps: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Return where episodes ended under random actions, and where they were truncated.

    Both have the shape `[steps, envs]`. The result is None if the environment can't be played here.
    """
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(spec.default_params)):
        return None
    actions = spec.default_actions

    def step(envs: EnvBatch, key: Array) -> tuple[EnvBatch, tuple[Array, Array]]:
        zeros = jnp.zeros((_TRIAL_ENVS, actions.size), jnp.float32)
        action = actions.sample(ActorOutput(zeros, zeros), actions.noise(key, (_TRIAL_ENVS,)))
        keys = jax.random.split(key, _TRIAL_ENVS)
        envs, outcome = spec.step(keys, envs, actions.to_env(action), spec.params(None))
        return envs, (outcome.ended, outcome.truncated & ~outcome.terminated)

    def play() -> tuple[Array, Array]:
        keys = jax.random.split(jax.random.key(0, impl="threefry2x32"), _TRIAL_ENVS + steps)
        envs = spec.reset(keys[:_TRIAL_ENVS], spec.params(None))
        return jax.lax.scan(step, envs, keys[_TRIAL_ENVS:])[1]

    def run() -> Any:
        traced = jax.jit(play).trace()
        if traced.jaxpr.effects:  # a callback may have side effects, which a check must not cause
            return None
        return jax.device_get(traced.lower().compile()())

    # In another thread it runs at once, even if the trainer is being built inside `jit`.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()
