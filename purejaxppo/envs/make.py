"""From a name or an object to a checked `EnvSpec`."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.config import Config
from purejaxppo.config.extensions import info_entry
from purejaxppo.core.types import EnvBatch, PyTree
from purejaxppo.envs import check, suites
from purejaxppo.envs.host import on_host
from purejaxppo.envs.mistakes import EXPECTS_FIVE, check_episodes, explained
from purejaxppo.envs.old_gymnax import FiveValueAdapter, WrapperAdapter, readings_of, without_jit
from purejaxppo.envs.params import as_arrays, override_params
from purejaxppo.envs.randomized import FromFunction, FromRanges, Randomized, Randomizer
from purejaxppo.envs.spaces import check_mask, read_actions, read_observations, with_dtypes
from purejaxppo.envs.spec import EnvSpec, Traits
from purejaxppo.envs.suites.physics import models_on_this_host
from purejaxppo.envs.suites.shared import layers_of, package_of, traits_of
from purejaxppo.envs.teams import FirstAgent, Team, TeamSpec
from purejaxppo.util.keys import UNROLLED
from purejaxppo.util.platforms import full_precision


def env_of(config: Config, *, needs_final_obs: bool = False) -> EnvSpec:
    """Return the environment as the config trains on it."""
    given, squashed = (config.env, config.env_params, config.env_kwargs), config.squash_actions
    spec = make_env(*given, needs_final_obs=needs_final_obs, squash_actions=squashed)
    if config.randomize:
        env: Any = Randomized(spec, _randomizer(config, spec), config.privileged_critic)
        env.check_config(config.env_params, spec.own_params)
        traits = spec.traits._replace(has_binary_obs=False)
        spec = _checked(env, spec.default_params, None, needs_final_obs, squashed, traits)
    elif config.privileged_critic and isinstance(spec.env, Team):
        spec = _checked(
            spec.env.with_central_critic(), None, None, needs_final_obs, squashed, spec.traits
        )
    elif config.privileged_critic and not spec.observations.has_privileged:
        raise ValueError(
            "privileged_critic=True shows the critic what randomize draws, or what other agents "
            "see, and this config has neither."
        )
    return replace(spec, logged=tuple(dict.fromkeys(info_entry(x)[0] for x in config.log_info)))


def _randomizer(config: Config, spec: EnvSpec) -> Randomizer:
    if type(spec) is not EnvSpec or spec.is_game:
        raise ValueError("randomize is for JAX environments with one agent and env_params.")
    if isinstance(config.randomize, Mapping):
        return FromRanges(config.randomize, spec.default_params)
    if callable(config.randomize):
        return FromFunction(config.randomize, spec.default_params)
    full_name = suites.canonical_name(config.env) if isinstance(config.env, str) else ""
    suite, _, name = full_name.partition("/")
    if suite != "playground":
        raise ValueError(
            "randomize=True is for a MuJoCo Playground task, by name. For any other, give ranges, "
            "such as {'gravity': Range(5, 15)}."
        )
    from purejaxppo.envs.suites.playground import ModelRandomizer

    return ModelRandomizer(name, spec.env)


def make_env(
    env: Any,
    env_params: Any = None,
    env_kwargs: Mapping[str, Any] | None = None,
    *,
    needs_final_obs: bool = True,
    squash_actions: bool = False,
) -> EnvSpec:
    """Build `env` if it is a name or a function, and raise `ValueError` if it can't be used."""
    make: Callable[[], Any] | None
    if isinstance(env, str):
        make = partial(suites.by_name, env, env_kwargs or {})
    else:
        make = env if callable(env) and not hasattr(env, "step") else None
    with models_on_this_host():
        env = make() if make else env
    if suites.suite_of(env) == "gymnasium":
        return on_host(env, make, env_params, squash_actions)
    # A factory may return the parameters too, as `gymnax.make` does.
    env, defaults = env if type(env) is tuple and len(env) == 2 else (env, None)
    options = defaults, env_params, needs_final_obs, squash_actions, traits_of(env)
    try:
        spec = _checked(env, *options)
    except check.InterfaceError as error:
        try:
            spec = _checked(without_jit(env), *options)
        except check.InterfaceError as cause:
            raise ValueError(explained(cause, env, partial(_checked, env, *options))) from error
    is_old = isinstance(spec.env, FiveValueAdapter) and not hasattr(env, "auto_reset")
    check_episodes(spec, env, may_not_reset=is_old)
    return spec


def _checked(
    env: Any,
    defaults: Any,
    env_params: Any,
    needs_final_obs: bool,
    squash_actions: bool,
    traits: Traits,
) -> EnvSpec:
    adapted = suites.adapted(env)
    env = FirstAgent(adapted) if isinstance(adapted, Team) else adapted
    check.check_methods(env)
    # Spaces must be concrete even when the caller builds the trainer inside `jit`.
    with jax.ensure_compile_time_eval():
        defaults = getattr(env, "default_params", None) if defaults is None else defaults
        if inspect.isroutine(defaults):  # it lacks @property
            defaults = check.call(env, "default_params()", defaults)
        params = override_params(defaults, env_params)
        arrays = as_arrays(params)
        obs_space = check.call(env, "observation_space(params)", env.observation_space, params)
        action_space = check.call(env, "action_space(params)", env.action_space, params)
        observations = read_observations(obs_space)
        actions = read_actions(action_space, squash_actions)
        check.check_bounds(env, actions)
    check_mask(observations, actions)

    def trace(env: Any, params: PyTree, key_impl: Any) -> EnvBatch:
        key = jax.eval_shape(lambda: jax.random.key(0, impl=key_impl))
        with full_precision():  # as in training, which then finds these traces in JAX's cache
            return check.check_transitions(env, key, params, observations, actions, needs_final_obs)

    def read(env: Any) -> tuple[Any, Any, EnvBatch]:
        try:
            six = WrapperAdapter(env) if _wraps_gymnax(env) else env
            return six, *_choose_keys(partial(trace, six, arrays))
        except check.FiveValuesError:
            return read(FiveValueAdapter(env))

    env, key_impl, default_dtypes = _best(
        read, *readings_of(env, arrays, check.any_action(actions))
    )
    default_kinds = check.dtypes_of(jax.tree.leaves(arrays))

    def dtypes(params: PyTree) -> EnvBatch:
        as_default = check.dtypes_of(jax.tree.leaves(params)) == default_kinds
        found = default_dtypes if as_default else trace(env, params, key_impl)
        return found._replace(obs=(jnp.dtype(jnp.uint8),)) if traits.has_binary_obs else found

    return (TeamSpec if isinstance(adapted, Team) else EnvSpec)(
        env=adapted if isinstance(adapted, Team) else env,
        default_params=params,
        observations=with_dtypes(observations, default_dtypes.obs),
        default_actions=actions,
        traceable_actions=check.has_traceable_actions(env, arrays),
        dtypes=dtypes,
        key_impl=key_impl,
        traits=traits,
        own_params=defaults,
    )


def _best(read: Callable[[Any], Any], over_six: Any, over_five: Any = None) -> Any:
    """Wrappers that return five values are given five, unless they can only take six."""
    if over_five is None:
        return read(over_six)
    try:
        found = read(over_six)
    except check.InterfaceError as error:
        try:
            return read(over_five)
        except check.InterfaceError as other:
            raise (other if EXPECTS_FIVE in error.problem else error) from error.__cause__
    if isinstance(found[0], FiveValueAdapter):
        with suppress(check.InterfaceError):
            return read(over_five)
    return found


def _choose_keys(trace: Callable[[Any], EnvBatch]) -> tuple[Any, EnvBatch]:
    """Choose the fast keys, unless the environment needs JAX's own kind. The bits are the same.

    `jax.random.poisson` accepts no other kind, and a key kept in the state reaches users.
    """
    with suppress(ValueError):
        dtypes = trace(UNROLLED)
        if not any(jnp.issubdtype(d, jax.dtypes.prng_key) for d in jax.tree.leaves(dtypes)):
            return UNROLLED, dtypes
    return "threefry2x32", trace("threefry2x32")


def _wraps_gymnax(env: Any) -> bool:
    """Say whether it is a user's wrapper over a gymnax environment, and starts its own episodes."""
    *wrappers, core = layers_of(env)
    is_users = any(package_of(type(x)) not in ("gymnax", "purejaxppo") for x in wrappers)
    return is_users and "gymnax" in map(package_of, type(core).__mro__) and check.resets_itself(env)
