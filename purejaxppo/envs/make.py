"""From a name, a function or an object to a checked `EnvSpec`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.config import Config
from purejaxppo.config.extensions import having_hook, info_entry, matching_entries
from purejaxppo.core.types import EnvBatch, PyTree
from purejaxppo.envs import check, mistakes, native, old_gymnax, suites
from purejaxppo.envs.host import make_host_spec
from purejaxppo.envs.model_params import named_in
from purejaxppo.envs.protocol import Environment, Team
from purejaxppo.envs.randomized import FromFunction, FromRanges, Randomized, Randomizer
from purejaxppo.envs.sim_to_real import with_sim_to_real
from purejaxppo.envs.spaces import with_dtypes
from purejaxppo.envs.spec import EnvSpec
from purejaxppo.envs.suites import models
from purejaxppo.envs.suites.physics import PhysicsAdapter, models_on_this_host
from purejaxppo.envs.teams import FirstAgent, TeamSpec
from purejaxppo.envs.wrappers import is_stock, package_of
from purejaxppo.util.errors import summarize
from purejaxppo.util.keys import UNROLLED


def env_of(config: Config, *, needs_final_obs: bool = False) -> EnvSpec:
    """Return the environment that a config trains on.

    This is `make_env` with the config's `randomize`, `privileged_critic` and `log_info` applied,
    and the settings of `sim_to_real.py`.

    Args:
        config: The settings.
        needs_final_obs: As for `make_env`.
    """
    spec = make_env(
        config.env,
        config.env_params,
        config.env_kwargs,
        needs_final_obs=needs_final_obs,
        squash_actions=config.squash_actions,
    )
    env = spec.env
    privileged = [x for x in ("critic", "actor") if getattr(config, f"privileged_{x}")]
    if config.randomize:
        is_chosen = bool(having_hook(config.extensions, "at_reset"))
        env = Randomized(spec, _randomizer(config, spec), bool(privileged), reports_draws=is_chosen)
        if is_chosen and env.traits.pool == "kept":  # a kept start would outlive the choice
            env.traits = env.traits._replace(pool="drawn")
        env.check_config(config.env_params, spec.base_params)
    elif privileged and isinstance(env, Team):
        env = env.with_central_critic()
    elif privileged and not spec.observations.has_privileged:
        raise ValueError(
            f"privileged_{privileged[0]}=True shows the {privileged[0]} the values that randomize "
            "draws, or the other agents' observations, and this config has neither."
        )
    if env is not spec.env:
        description = check.describe(env, spec.default_params, None, config.squash_actions)
        spec = _checked_spec(env, description, needs_final_obs)
    entries = [info_entry(name)[0] for name in config.log_info]
    known = spec.info_numbers() if any("*" in entry for entry in entries) else []
    logged = [name for entry in entries for name in matching_entries(entry, known)]
    return with_sim_to_real(replace(spec, logged=tuple(dict.fromkeys(logged))), config)


def make_env(
    env: Any,
    env_params: Any = None,
    env_kwargs: Mapping[str, Any] | None = None,
    *,
    needs_final_obs: bool = True,
    squash_actions: bool = False,
) -> EnvSpec:
    """Build an environment, put it in its adapter, and check it.

    Args:
        env: A name such as `"brax/ant"`, an environment, or a function that makes one. As
            `gymnax.make` does, the function may return `(env, params)`.
        env_params: A mapping that overrides fields of its default params, or a whole object.
        env_kwargs: Arguments for its constructor, if `env` is a name.
        needs_final_obs: Whether to refuse an environment that resets itself and doesn't return
            the observation from before that reset.
        squash_actions: Whether `Box` actions pass through tanh.

    Returns:
        The environment as the trainer sees it.

    Raises:
        ValueError: If it can't be used. The message gives the reason and the remedy.
    """
    make: Callable[[], Any] | None = None
    if isinstance(env, str):
        make = partial(suites.by_name, env, env_kwargs or {})
    elif callable(env) and not hasattr(env, "step"):
        make = env

    def build() -> tuple[Any, PyTree]:
        with models_on_this_host():
            built = make() if make else env
        return built if type(built) is tuple and len(built) == 2 else (built, None)

    def spec_of(built: Any, base_params: PyTree) -> EnvSpec:
        adapter = _adapter(built)
        description = check.describe(adapter, base_params, env_params, squash_actions)
        may_be_old = isinstance(adapter, native.NativeAdapter) and not is_stock(built, "gymnax")
        if may_be_old and old_gymnax.is_needed(built, description):
            adapter = old_gymnax.adapt(built, description)
        return _checked_spec(adapter, description, needs_final_obs)

    built, base_params = build()
    if suites.suite_of(built) == "gymnasium":
        return make_host_spec(built, make, env_params, squash_actions)
    try:
        spec = spec_of(built, base_params)
    except check.InterfaceError as error:
        raise ValueError(mistakes.explain(error, built, lambda: spec_of(*build()))) from error
    spec.env.check_overrides(named_in(spec.default_params))
    mistakes.check_episodes(spec, built)
    return spec


def _adapter(env: Any) -> Environment:
    """Return `env` in its suite's adapter, or else in that for the gymnax 1.x interface."""
    env = suites.adapted(env)
    is_adapter = Environment in type(env).__mro__ and package_of(type(env)) == "purejaxppo"
    if is_adapter or isinstance(env, Team):
        return env
    check.check_methods(env)
    return native.adapt(env)


def _checked_spec(
    env: Environment, description: check.Description, needs_final_obs: bool
) -> EnvSpec:
    """Trace `reset` and `step`, which checks them and finds the dtypes of their results."""
    one_agent = FirstAgent(env) if isinstance(env, Team) else env

    def trace(params: PyTree, key_impl: Any) -> EnvBatch:
        key = check.abstract_key(key_impl)
        return check.check_transitions(one_agent, key, params, description, needs_final_obs)

    key_impl, default_dtypes = _choose_keys(partial(trace, description.arrays))
    default_param_dtypes = check.dtypes_of(jax.tree.leaves(description.arrays))

    def dtypes(params: PyTree) -> EnvBatch:
        is_as_default = check.dtypes_of(jax.tree.leaves(params)) == default_param_dtypes
        found = default_dtypes if is_as_default else trace(params, key_impl)
        return found._replace(obs=(jnp.dtype(jnp.uint8),)) if env.traits.has_binary_obs else found

    spec_class: type[EnvSpec] = TeamSpec if isinstance(env, Team) else EnvSpec
    return spec_class(
        env=env,
        default_params=description.params,
        base_params=description.base_params,
        observations=with_dtypes(description.observations, default_dtypes.obs),
        default_actions=description.actions,
        traceable_actions=check.has_traceable_actions(env, description.arrays),
        dtypes=dtypes,
        key_impl=key_impl,
    )


def _choose_keys(trace: Callable[[Any], EnvBatch]) -> tuple[Any, EnvBatch]:
    """Return the PRNG implementation for the environment's keys, and what `trace` gives for it.

    Our unrolled Threefry is faster than JAX's, and gives the same bits. JAX's is used where the
    environment needs it: `jax.random.poisson` accepts no other, and a key that is kept in the state
    would reach the user's code and checkpoints.
    """
    with suppress(ValueError):
        dtypes = trace(UNROLLED)
        if not any(jnp.issubdtype(dtype, jax.dtypes.prng_key) for dtype in jax.tree.leaves(dtypes)):
            return UNROLLED, dtypes
    return "threefry2x32", trace("threefry2x32")


def _randomizer(config: Config, spec: EnvSpec) -> Randomizer:
    """Return the randomiser for `config.randomize`: ranges, a function, or True."""
    if spec.on_host or spec.is_team or spec.is_game:
        raise ValueError("randomize is for JAX environments with one agent and env_params.")
    env, params, given = spec.env, spec.default_params, config.randomize
    if given is True:
        return FromFunction(_playground_randomizer(config, env), params)
    try:
        randomizer = (FromFunction if callable(given) else FromRanges)(given, params)
    except ValueError as error:
        if not callable(given) or not isinstance(env, PhysicsAdapter):
            raise
        # A function for a simulator may have Playground's form instead, which its result shows.
        try:
            randomizer = FromFunction(models.from_model_randomizer(given, env.model), params)
        except ValueError as second:
            raise ValueError(
                f"{error} Nor does it map (model, keys) to (model, in_axes), as in Playground: "
                f"{summarize(second.__cause__ or second)}"
            ) from second
        models.check_draws_with_keys(given, env.model)
        if str(getattr(given, "__module__", "")).startswith("mujoco_playground."):
            return randomizer  # as it is, like `True`, even if it draws a field that nothing reads
    env.check_overrides(randomizer.names)
    return randomizer


def _playground_randomizer(config: Config, env: Environment) -> Callable[..., Any]:
    full_name = suites.canonical_name(config.env) if isinstance(config.env, str) else ""
    suite, _, name = full_name.partition("/")
    if suite != "playground":
        raise ValueError(
            "randomize=True is for a MuJoCo Playground task that is given by name. For any other "
            "environment, give ranges, such as {'gravity': Range(5, 15)}."
        )
    from purejaxppo.envs.suites import playground

    if (randomizer := playground.randomizer(name)) is None:
        raise ValueError(f"randomize=True can't be used: Playground has no randomiser for {name}.")
    assert isinstance(env, PhysicsAdapter)
    return models.from_model_randomizer(randomizer, env.model)
