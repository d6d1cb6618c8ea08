"""`EnvSpec`: the one view of an environment that the trainer has."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from purejaxppo.agent.distributions import Actions
from purejaxppo.agent.observations import Observations
from purejaxppo.core.types import EnvBatch, Flat, PyTree
from purejaxppo.envs.check import any_action, dtypes_of, resets_itself
from purejaxppo.envs.params import (
    GYMNAX_LIMIT,
    as_arrays,
    check_same_shapes,
    override_params,
    step_limit,
)
from purejaxppo.envs.spaces import read_actions, read_observations, with_dtypes
from purejaxppo.util.errors import unknown_name
from purejaxppo.util.loops import count_operations
from purejaxppo.util.platforms import full_precision, on_accelerator
from purejaxppo.util.replicas import while_loop

# Environments that don't reset by themselves are reset in groups of this share of them all.
_RESET_SHARE = 1 / 32
_LONG_RESET = 1_000_000  # operations, as when a simulator is left to settle for hundreds of steps
LONG_EPISODE = 1000  # steps, for where no time limit is known


class Traits(NamedTuple):
    """What a suite knows about one of its environments, which also holds under users' wrappers."""

    limit_field: str = GYMNAX_LIMIT  # the field of its params that is its time limit
    ends_at_limit: bool = False  # whether that limit is the task's own end, though it truncates
    auto_reset: bool = True
    builds_worlds: bool = False  # whether a reset is so much arithmetic that any device skips it
    has_binary_obs: bool = False  # so that its float32 observations can be stored as bytes


class Outcome(NamedTuple):
    """What one step brought, in each of the parallel environments."""

    reward: Array
    terminated: Array
    truncated: Array
    next_obs: Flat  # before any reset
    info: dict[str, Array]
    side: Array | None = None  # as in `Rollout`, as is the next
    next_side: Array | None = None

    @property
    def ended(self) -> Array:
        return self.terminated | self.truncated


@dataclass(frozen=True, eq=False)
class EnvSpec:
    """A checked gymnax-style environment, stepped in batches whose types never change.

    The observations that it returns are flattened. They, the keys, the actions and the outcomes
    have a row for each agent of each environment, and here an environment has one agent.
    """

    env: Any
    default_params: PyTree
    observations: Observations
    default_actions: Actions
    traceable_actions: bool  # whether `action_space` accepts traced parameters
    dtypes: Callable[[PyTree], EnvBatch]  # of observation and state, under given parameters
    key_impl: Any  # the kind of key that the environment receives
    traits: Traits = Traits()
    own_params: PyTree = None  # the environment's, before the config's overrides
    logged: tuple[str, ...] = ()  # the entries of `info` that each step keeps

    on_host: ClassVar[bool] = False
    is_team: ClassVar[bool] = False

    @property
    def auto_reset(self) -> bool:
        return resets_itself(self.env)

    @property
    def action_array(self) -> Any:
        return getattr(self.env, "action_array", None)

    @property
    def info_reduction(self) -> str:
        return getattr(self.env, "info_reduction", "last")

    def fingerprint(self) -> list[Any] | None:
        return None

    @property
    def agents(self) -> int:
        return 1

    @property
    def is_game(self) -> bool:
        """Say whether two players take turns, and the policy plays both."""
        return hasattr(type(self.env), "side_to_move")

    @property
    def hides_information(self) -> bool:
        """Say whether it is a game in which one player may know what the other doesn't."""
        return self.is_game and getattr(self.env, "hides_information", True)

    @cached_property
    def shows_final_obs(self) -> bool:
        """Say whether an outcome's `next_obs` is from before the reset at every kind of end."""
        if not resets_itself(self.env) or getattr(self.env, "hides_final_obs", False):
            return not resets_itself(self.env)

        def info(key: Array, action: PyTree, params: PyTree) -> PyTree:
            return self.env.step(key, self.env.reset(key, params)[1], action, params)[-1]

        arguments = jax.random.key(0), any_action(self.default_actions), self.params(None)
        return "final_observation" in jax.eval_shape(info, *arguments)

    def for_evaluation(self, env_params: Any = None) -> "EnvSpec":
        """A game gets a random opponent, and the `env_params` that are named aren't randomised."""
        is_special = hasattr(type(self.env), "for_evaluation")
        return replace(self, env=self.env.for_evaluation(env_params)) if is_special else self

    def resumed(self, envs: EnvBatch) -> tuple[EnvBatch, Array | None]:
        """Get ready to step them. If they may have had to start again, say whether they did."""
        return envs, None

    def original_errors(self) -> AbstractContextManager[None]:
        """Raise what the environment itself raised, if the block fails because of it."""
        return nullcontext()

    @property
    def time_limit(self) -> int | None:
        """Return the most steps in an episode, if the parameters or the environment say."""
        limit = step_limit(self.default_params, self.traits.limit_field)
        limit = getattr(self.env, "time_limit", None) if limit is None else limit
        is_number = isinstance(limit, int | float | np.number | Array)
        if limit is None or not is_number or isinstance(limit, jax.core.Tracer):
            return None
        return int(limit) if math.isfinite(limit) else None

    def normalized_params(self, params: Any) -> PyTree:
        """Tidy a state's parameters, which a user may have replaced by a dict or by numbers."""
        if isinstance(params, dict) and self.default_params is not None:
            return as_arrays(override_params(self.default_params, params))
        return as_arrays(params)

    def params(self, given: Any, over: PyTree = None) -> PyTree:
        """Return a run's parameters: the config's, or those of `over`, overridden by `given`."""
        if hasattr(type(self.env), "check_not_drawn") and isinstance(given, dict):
            self.env.check_not_drawn(given)
        params = override_params(self.default_params if over is None else over, given)
        arrays = as_arrays(params)
        check_same_shapes(arrays, self.default_params)
        if given is not None and not self.traceable_actions:
            raise ValueError(
                "This environment's action_space needs concrete parameters, so it can't follow "
                "env_params given to train or init. Set env_params in the Config instead, or "
                "build the bounds with jax.numpy."
            )
        return arrays

    def actions(self, params: PyTree) -> Actions:
        """Return the action space under `params`, on which its bounds may depend."""
        if not self.traceable_actions:
            return self.default_actions
        squashed = getattr(self.default_actions, "squashed", False)
        return read_actions(self.env.action_space(params), squashed)

    def keeps_layout(self, params: PyTree) -> bool:
        """Say whether concrete `params` leave the observations' shapes and scales as they are."""
        observations = read_observations(self.env.observation_space(params))
        dtypes = tuple(field.dtype for field in self.observations.fields)
        return (
            observations.structure == self.observations.structure
            and with_dtypes(observations, dtypes) == self.observations
        )

    def reset(self, keys: Array, params: PyTree) -> EnvBatch:
        """Start the environments, given a key for each row."""
        return self._reset(keys, params)

    def _reset(self, keys: Array, params: PyTree) -> EnvBatch:
        with full_precision():
            obs, state = jax.vmap(self.env.reset, (0, None))(self._convert(keys), params)
        return jax.tree.map(
            _cast, EnvBatch(self.observations.flatten(obs), state), self.dtypes(params)
        )

    def step(
        self, keys: Array, envs: EnvBatch, actions: PyTree, params: PyTree, *, restart: bool = True
    ) -> tuple[EnvBatch, Outcome]:
        """Step every environment; those that end start again, or may if not `restart`."""

        shape = envs.obs[0].shape[1:-1]  # of an environment's agents

        def step_one(key: Array, before: PyTree, action: PyTree) -> tuple[EnvBatch, Outcome]:
            obs, state, reward, terminated, truncated, info = self.env.step(
                key, before, action, params
            )
            if self.traits.ends_at_limit:
                terminated, truncated = jnp.logical_or(terminated, truncated), False
            # It may be missing only where time limits are not bootstrapped.
            next_obs = info.get("final_observation", obs) if resets_itself(self.env) else obs
            obs, next_obs = map(self.observations.flatten, (obs, next_obs))
            return EnvBatch(obs, state), Outcome(
                jnp.asarray(reward, jnp.float32).reshape(shape),
                jnp.asarray(terminated, bool).reshape(shape),
                jnp.asarray(truncated, bool).reshape(shape),
                jax.tree.map(_cast, next_obs, dtypes_of(envs.obs)),
                {name: info_number(info, name, shape) for name in self.logged},
                *(map(self.env.side_to_move, (before, state)) if self.is_game else ()),
            )

        with full_precision():
            after, outcome = jax.vmap(step_one)(self._convert(keys), envs.state, actions)
        jax.tree.map_with_path(_check_keeps_fractions, after.state, envs.state)
        after = jax.tree.map(_cast, after, dtypes_of(envs))
        if restart and not resets_itself(self.env):
            ended = outcome.ended[:, 0] if shape else outcome.ended
            after = self._restart(keys, after, ended, params)
        return after, outcome

    def _restart(self, keys: Array, envs: EnvBatch, ended: Array, params: PyTree) -> EnvBatch:
        """Reset the environments that `ended`. Every way of doing so gives the same starts."""
        if not on_accelerator() or self.traits.builds_worlds:
            return self._restart_lazily(keys, envs, ended, params, _RESET_SHARE)
        if self._has_long_reset:  # its kernels take as long for one environment as for all
            return self._restart_lazily(keys, envs, ended, params, 1)
        # The host needn't wait to learn which have ended, and the rollout computes these ahead.
        return jax.vmap(optax.tree.where)(ended, self._next_starts(keys, params), envs)

    def _restart_lazily(
        self, keys: Array, envs: EnvBatch, ended: Array, params: PyTree, share: float
    ) -> EnvBatch:
        """Reset a `share` of the environments at a time, until none that `ended` is waiting.

        Under `vmap` a `cond` would run at every step, whereas a loop still runs only if it must.
        """
        count = len(ended)

        def restart_some(progress: tuple[EnvBatch, Array]) -> tuple[EnvBatch, Array]:
            envs, waiting = progress
            (rows,) = jnp.nonzero(waiting, size=math.ceil(count * share), fill_value=count)
            fresh = self._next_starts(keys[rows % count], params)
            envs = jax.tree.map(lambda old, new: old.at[rows].set(new, mode="drop"), envs, fresh)
            return envs, waiting.at[rows].set(False, mode="drop")

        return while_loop(lambda now: now[1].any(), restart_some, (envs, ended), (keys, params))[0]

    def _next_starts(self, step_keys: Array, params: PyTree) -> EnvBatch:
        # No split of the step's key gives this one, as it would with a small number.
        return self._reset(jax.vmap(jax.random.fold_in, (0, None))(step_keys, 2**31 - 1), params)

    @cached_property
    def _has_long_reset(self) -> bool:
        def reset() -> PyTree:
            with full_precision():
                return self.env.reset(jax.random.key(0, impl=self.key_impl), self.params(None))

        return count_operations(jax.make_jaxpr(reset)().eqns) > _LONG_RESET

    def _convert(self, keys: Array) -> Array:
        return jax.random.wrap_key_data(jax.random.key_data(keys), impl=self.key_impl)


def _check_keeps_fractions(path: Any, after: Array, before: Array) -> None:
    if jnp.issubdtype(after.dtype, jnp.floating) and not jnp.issubdtype(before.dtype, jnp.floating):
        raise ValueError(
            f"The environment's state{jax.tree_util.keystr(path)} is {before.dtype}, but a step "
            f"makes it {after.dtype}. Give env_params to init with the dtypes that they will keep."
        )


def _cast(value: Array, dtype: Any) -> Array:
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return value
    return jnp.asarray(value, dtype)


def info_number(info: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> Array:
    """Return one environment's entry. A nested one is named by its path, as in `a/b`.

    `shape` is that of its agents, which may have a number each.
    """
    entries = {
        jax.tree_util.keystr(path, simple=True, separator="/"): value
        for path, value in jax.tree.leaves_with_path(dict(info))
        if not isinstance(value, str)
    }
    numbers = [name for name, x in entries.items() if jnp.size(x) == 1 or jnp.shape(x) == shape]
    if name not in entries:
        raise unknown_name("entry of the environment's info", name, numbers)
    if name not in numbers:
        raise ValueError(
            f"log_info needs one number for each step, but info[{name!r}] has the shape "
            f"{jnp.shape(entries[name])}."
        )
    return jnp.broadcast_to(jnp.asarray(entries[name], jnp.float32).squeeze(), shape)
