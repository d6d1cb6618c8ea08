"""From a name or an object to a checked `EnvSpec`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.envs import check
from purejaxppo.envs.params import as_arrays, override_params
from purejaxppo.envs.spaces import read_actions, read_observations
from purejaxppo.envs.spec import EnvSpec
from purejaxppo.errors import unknown_name
from purejaxppo.threefry import UNROLLED
from purejaxppo.types import EnvBatch, PyTree


def make_env(
    env: Any,
    env_params: Any = None,
    env_kwargs: Mapping[str, Any] | None = None,
    *,
    needs_final_obs: bool = True,
) -> EnvSpec:
    """Build `env` if it is a name, and raise `ValueError` if it breaks the interface."""
    # Spaces must be concrete even when the caller builds the trainer inside `jit`.
    with jax.ensure_compile_time_eval():
        if isinstance(env, str):
            env = _from_registry(env, env_kwargs or {})
        check.check_methods(env)
        params = override_params(getattr(env, "default_params", None), env_params)
        arrays = as_arrays(params)
        obs_space = check.call(env, "observation_space(params)", env.observation_space, params)
        action_space = check.call(env, "action_space(params)", env.action_space, params)
        observations, actions = read_observations(obs_space), read_actions(action_space)
        check.check_bounds(env, actions)

    def trace(params: PyTree, key_impl: Any) -> EnvBatch:
        key = jax.eval_shape(lambda: jax.random.key(0, impl=key_impl))
        dtypes = check.check_transitions(env, key, params, observations, actions, needs_final_obs)
        if type(env).__module__.startswith("gymnax.environments.minatar."):
            return dtypes._replace(obs=jnp.dtype(jnp.uint8))  # its float32 grids hold 0 and 1
        return dtypes

    key_impl, default_dtypes = _choose_keys(partial(trace, arrays))
    default_kinds = check.dtypes_of(jax.tree.leaves(arrays))

    def dtypes(params: PyTree) -> EnvBatch:
        as_default = check.dtypes_of(jax.tree.leaves(params)) == default_kinds
        return default_dtypes if as_default else trace(params, key_impl)

    return EnvSpec(
        env=env,
        default_params=params,
        observations=observations,
        default_actions=actions,
        traceable_actions=check.has_traceable_actions(env, arrays),
        dtypes=dtypes,
        key_impl=key_impl,
    )


def _choose_keys(trace: Callable[[Any], EnvBatch]) -> tuple[Any, EnvBatch]:
    """The fast keys, unless the environment needs JAX's own kind. The bits are the same.

    `jax.random.poisson` accepts no other kind, and a key kept in the state reaches users.
    """
    with suppress(ValueError):
        dtypes = trace(UNROLLED)
        if not any(jnp.issubdtype(d, jax.dtypes.prng_key) for d in jax.tree.leaves(dtypes)):
            return UNROLLED, dtypes
    return "threefry2x32", trace("threefry2x32")


def _from_registry(name: str, kwargs: Mapping[str, Any]) -> Any:
    import gymnax  # takes seconds, because it imports pyplot and seaborn

    by_lowercase = {known.lower(): known for known in gymnax.registered_envs}
    known = name if name in gymnax.registered_envs else by_lowercase.get(name.lower())
    if known is None:
        raise unknown_name("env", name, gymnax.registered_envs)
    try:
        return gymnax.make(known, **kwargs)[0]
    except TypeError as error:
        raise ValueError(f"{known} can't be built with env_kwargs={kwargs!r}: {error}") from error
