"""What several adapters need."""

import re
from collections.abc import Iterator
from importlib import import_module
from typing import Any, NamedTuple

import jax
from jax import Array

from purejaxppo.core.types import PyTree
from purejaxppo.envs.spec import Traits

_TRAINING_WRAPPERS = re.compile(r".*(AutoReset|Episode|Vmap)Wrapper|ToGymnax")
_INNER_NAMES = ("env", "_env", "base_env", "_base_env", "inner_env", "wrapped_env")


class Timed(NamedTuple):
    """A suite's own state, with the steps taken in this episode."""

    inner: PyTree
    time: Array


def traits_of(env: Any) -> Traits:
    core = innermost(env)
    packages = set(map(package_of, type(core).__mro__))
    for suite in ("craftax", "gymnax", "xminigrid"):
        if suite in packages:
            traits: Traits = import_module(f"{__package__}.{suite}").traits(core)
            return traits if core is env else traits._replace(has_binary_obs=False)
    return Traits()


def layers_of(env: Any) -> Iterator[Any]:
    """Yield `env`, and each environment that it wraps."""
    while env is not None:
        yield env
        name = inner_name(env)
        env = vars(env)[name] if name else None


def innermost(env: Any) -> Any:
    """Return the environment under all of its wrappers."""
    return [*layers_of(env)][-1]


def inner_name(wrapper: Any) -> str | None:
    """Return the attribute that holds what it wraps."""
    return next((x for x in _INNER_NAMES if x in getattr(wrapper, "__dict__", {})), None)


def package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def raw_key(key: Array) -> Array:
    """Give a key as the plain integers that suites keep, and read as JAX's default kind."""
    like, data = jax.eval_shape(lambda: jax.random.PRNGKey(0)), jax.random.key_data(key)
    return data if data.shape == like.shape else jax.random.bits(key, like.shape, like.dtype)


def refuse_wrappers(env: Any, instead: str) -> None:
    """A suite's wrappers for training would hide the final observation, or the real start."""
    for layer in layers_of(env):
        if _TRAINING_WRAPPERS.fullmatch(name := type(layer).__name__):
            raise ValueError(
                f"env is wrapped in {name}, but the trainer batches, times and resets episodes "
                f"itself. Pass the bare environment, from {instead}."
            )


def copied(env: Any, /, **changes: Any) -> Any:
    """`copy.copy` never ends on a wrapper that forwards its attributes."""
    copy = object.__new__(type(env))
    vars(copy).update(vars(env), **changes)
    return copy
