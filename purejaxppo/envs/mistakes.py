"""Mistakes in an environment that the check of its interface misses, or would blame wrongly."""

import inspect
import re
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
from purejaxppo.envs.params import GYMNAX_LIMIT, has_placeholder_limit
from purejaxppo.envs.spec import LONG_EPISODE, EnvSpec
from purejaxppo.envs.suites import SUITES
from purejaxppo.envs.suites.shared import inner_name, innermost, layers_of, package_of
from purejaxppo.util.errors import refuse_if_new

EXPECTS_FIVE = "too many values to unpack (expected 5"
STATIC_PARAMS = "Non-hashable static arguments"
_AS_GYMNASIUM = "Wrap it as a Gymnasium environment, or write it in JAX"
_OTHER_LIBRARIES = {
    "gym": f"Gym, which Gymnasium has replaced. {_AS_GYMNASIUM}",
    "dm_env": f"dm_env. {_AS_GYMNASIUM}",
    "pettingzoo": "PettingZoo, which steps on the host. Use its counterpart in JaxMARL",
}
_PLAYERS = 32


def explained(error: InterfaceError, env: Any, check_again: Callable[[], object]) -> str:
    name = type(env).__name__
    for package in map(package_of, type(env).__mro__):
        if package in _OTHER_LIBRARIES:
            return f"{name} is an environment of {_OTHER_LIBRARIES[package]}."
    if (
        EXPECTS_FIVE in error.problem
        and "gymnax" in map(package_of, type(env).__mro__)
        and not inner_name(env)
    ):
        return (
            f"{name}.step expects five values from gymnax's own step, which now gives six: obs, "
            "state, reward, terminated, truncated and info. Unpack and return those."
        )
    if EXPECTS_FIVE in error.problem:
        return (
            f"{name} expects five values from the step inside it, as in gymnax 0.x, and gets six. "
            "Put gymnax.wrappers.LegacyStepAPIWrapper between it and the environment."
        )
    if STATIC_PARAMS in error.problem:
        return (
            f"{name} passes params to a jitted function as a static argument, but the trainer "
            "traces them. Take params out of its static_argnums."
        )
    if _keeps_a_step(env):
        return (
            f"{name} keeps the step of the environment that it wraps, as jax.jit(env.step) does, "
            f"so code for gymnax 0.x can't be adapted, and {error.problem}. Call "
            f"self.{inner_name(env)}.step at each step instead."
        )
    # An environment that made 64-bit arrays when it was built fails in either mode.
    mixes_widths = re.search(r"(int|float)64", error.problem)
    if jax.config.jax_enable_x64 and (mixes_widths or _works_in_32_bits(check_again)):
        return f"{name} doesn't work with jax_enable_x64, so turn that off: {error.problem}."
    packages = {package_of(type(layer)) for layer in layers_of(env)}
    if error.__cause__ and len(packages) == 1 and packages <= {"gymnax", *SUITES.values()}:
        return f"{name} fails inside {min(packages)}, under jax {jax.__version__}: {error.problem}."
    return str(error)


def _keeps_a_step(env: Any) -> bool:
    """Say whether a wrapper holds the `step` of the gymnax 0.x environment inside it."""
    core = innermost(env)
    if core is env or not hasattr(core, "is_terminal"):
        return False
    kept = (inspect.unwrap(x, stop=inspect.ismethod) for x in vars(env).values() if callable(x))
    return any(inspect.ismethod(x) and x == core.step for x in kept)


def _works_in_32_bits(check_again: Callable[[], object]) -> bool:
    with suppress(ValueError), jax.enable_x64(False):
        check_again()
        return True
    return False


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
        refuse_if_new(
            f"Every episode of {name} lasts one step, as its params inherit {GYMNAX_LIMIT}=1 from "
            f"gymnax's EnvParams. Give them a {GYMNAX_LIMIT} of their own."
        )
    if may_not_reset and _never_restarts(ended, limit):
        refuse_if_new(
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
