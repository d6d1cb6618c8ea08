"""Why an environment failed its check, where the interface is not the true cause."""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax

from purejaxppo.envs.check import InterfaceError
from purejaxppo.envs.suites import SUITES
from purejaxppo.envs.suites.shared import inner_name, innermost, layers_of, package_of

EXPECTS_FIVE = "too many values to unpack (expected 5"
STATIC_PARAMS = "Non-hashable static arguments"
_AS_GYMNASIUM = "Wrap it as a Gymnasium environment, or write it in JAX"
_OTHER_LIBRARIES = {
    "gym": f"Gym, which Gymnasium has replaced. {_AS_GYMNASIUM}",
    "dm_env": f"dm_env. {_AS_GYMNASIUM}",
    "pettingzoo": "PettingZoo, which steps on the host. Use its counterpart in JaxMARL",
}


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
