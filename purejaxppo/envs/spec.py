"""`EnvSpec`: the one view of an environment that the trainer has."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from purejaxppo.agent.distributions import ActionArray
from purejaxppo.agent.mixed import Actions
from purejaxppo.agent.observations import Observations
from purejaxppo.core.types import EnvBatch, Flat, PyTree
from purejaxppo.envs.check import FINAL_OBS, any_action, dtypes_of
from purejaxppo.envs.info import info_number, numbers_in
from purejaxppo.envs.params import as_arrays, check_same_shapes, override_params, step_limit
from purejaxppo.envs.protocol import Environment, Traits
from purejaxppo.envs.spaces import read_actions, read_observations, with_dtypes
from purejaxppo.util.loops import count_operations
from purejaxppo.util.platforms import full_precision, on_accelerator
from purejaxppo.util.replicas import while_loop

LONG_EPISODE = 1000  # the episode length to assume where no time limit is known
_RESET_SHARE = 1 / 32  # the share of the environments that one pass of the reset loop can reset
_LONG_RESET = 1_000_000  # operations, as when a simulator is left to settle for hundreds of steps


class Outcome(NamedTuple):
    """The result of one step, with a row for each agent of each parallel environment."""

    reward: Array
    terminated: Array
    truncated: Array
    next_obs: Flat  # the observation from before any reset
    info: dict[str, Array]  # the entries that `EnvSpec.logged` names
    side: Array | None = None  # in a game, 1 if the first player moved and -1 if the second did
    next_side: Array | None = None  # likewise, for the player who moves next
    episode_params: dict[str, PyTree] | None = None  # as from `Environment.episode_params`

    @property
    def ended(self) -> Array:
        return self.terminated | self.truncated


@dataclass(frozen=True, eq=False)
class EnvSpec:
    """A checked environment, which the trainer resets and steps in batches.

    Keys, actions, observations and outcomes have a row for each agent of each environment. Here an
    environment has one agent, and in `TeamSpec` it has several. Observations are flattened, and
    neither they nor the state change dtype between steps, so that an update compiles once.

    Attributes:
        env: One environment, in its adapter.
        default_params: Its params, with the config's `env_params` applied.
        base_params: Its params, before they were applied.
        observations: The layout of an observation.
        default_actions: The action space under `default_params`.
        traceable_actions: Whether `env.action_space` accepts traced params.
        dtypes: A function from params to the dtypes of the observation and the state.
        key_impl: The PRNG implementation of the keys that the environment receives.
        logged: The entries of `info` that each step keeps.
        restart: If a pool has set it, `restart(envs, ended)` takes the place of the resets in
            `step`. See `pools.py`.
        on_host: Whether the environment steps in Python, through a callback. See `HostSpec`.
        is_team: Whether this is a `TeamSpec`.
    """

    env: Environment
    default_params: PyTree
    base_params: PyTree
    observations: Observations
    default_actions: Actions
    traceable_actions: bool
    dtypes: Callable[[PyTree], EnvBatch]
    key_impl: Any
    logged: tuple[str, ...] = ()
    restart: Callable[[EnvBatch, Array], EnvBatch] | None = None

    on_host: ClassVar[bool] = False
    is_team: ClassVar[bool] = False

    def params(self, given: Any, over: PyTree = None) -> PyTree:
        """Return the params for a run, as arrays.

        Args:
            given: A mapping of overrides, a whole params object, or None.
            over: The params to override. By default they are the config's.
        """
        if isinstance(given, dict):
            self.env.check_overrides(given)
        arrays = as_arrays(override_params(self.default_params if over is None else over, given))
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

    def reset(self, keys: Array, params: PyTree) -> EnvBatch:
        """Start an episode in every environment, given a key for each row."""
        return self._reset(keys, params)

    def reset_one(self, key: Array, params: PyTree) -> EnvBatch:
        """Start an episode in one environment. The result has no axis for the batch."""
        with full_precision():
            return self._as_batch(*self.env.reset(self._env_keys(key), params), params)

    def step(
        self, keys: Array, envs: EnvBatch, actions: PyTree, params: PyTree, *, restart: bool = True
    ) -> tuple[EnvBatch, Outcome]:
        """Step every environment, and reset those whose episode ends.

        Args:
            keys: A PRNG key for each row.
            envs: The observations and states, from `reset` or the last `step`.
            actions: An action for each row, as the environment takes it.
            params: The environment's params, which all rows share.
            restart: If false, the caller ignores what follows an end, and resets may be skipped.

        Returns:
            The observations and states after any reset, and the step's outcome.
        """
        agent_shape = envs.obs[0].shape[1:-1]  # `()`, or `(agents,)` when `TeamSpec` calls

        def step_one(key: Array, state: PyTree, action: PyTree) -> tuple[EnvBatch, Outcome]:
            obs, next_state, reward, terminated, truncated, info = self.env.step(
                key, state, action, params
            )
            if self.traits.ends_at_limit:
                terminated, truncated = jnp.logical_or(terminated, truncated), False
            # The check lets the entry be missing only if truncations are not bootstrapped.
            next_obs = info.get(FINAL_OBS, obs) if self.auto_reset else obs
            obs, next_obs = self.observations.flatten(obs), self.observations.flatten(next_obs)
            return EnvBatch(obs, next_state), Outcome(
                reward=jnp.asarray(reward, jnp.float32).reshape(agent_shape),
                terminated=jnp.asarray(terminated, bool).reshape(agent_shape),
                truncated=jnp.asarray(truncated, bool).reshape(agent_shape),
                next_obs=jax.tree.map(_cast, next_obs, dtypes_of(envs.obs)),
                info={name: info_number(info, name, agent_shape) for name in self.logged},
                side=self.env.side_to_move(state),
                next_side=self.env.side_to_move(next_state),
                episode_params=self.env.episode_params(state),
            )

        with full_precision():
            after, outcome = jax.vmap(step_one)(self._env_keys(keys), envs.state, actions)
        jax.tree.map_with_path(_check_keeps_fractions, after.state, envs.state)
        after = jax.tree.map(_cast, after, dtypes_of(envs._replace(pool=None)))
        if restart and self.restart:
            return self.restart(after._replace(pool=envs.pool), outcome.ended), outcome
        if restart and not self.auto_reset:
            ended = outcome.ended[:, 0] if agent_shape else outcome.ended
            after = self._restart(keys, after, ended, params)
        return after._replace(pool=envs.pool), outcome

    # What the trainer needs to know. `Environment` documents the members that are passed on.

    @property
    def agents(self) -> int:
        """The number of agents, and so of rows, in one environment."""
        return 1

    @property
    def auto_reset(self) -> bool:
        return self.env.auto_reset

    @property
    def traits(self) -> Traits:
        return self.env.traits

    @property
    def action_array(self) -> ActionArray | None:
        return self.env.action_array

    @property
    def info_reduction(self) -> str:
        return self.env.info_reduction

    @property
    def is_game(self) -> bool:
        return self.env.is_game

    @property
    def hides_information(self) -> bool:
        return self.env.hides_information

    @property
    def time_limit(self) -> int | None:
        """The most steps in an episode, if the params or the environment give a concrete number."""
        limit = step_limit(self.default_params, self.traits.limit_field)
        if limit is None:
            limit = self.env.time_limit
        if isinstance(limit, jax.core.Tracer):
            return None
        if isinstance(limit, int | float | np.number | Array) and math.isfinite(limit):
            return int(limit)
        return None

    @cached_property
    def shows_final_obs(self) -> bool:
        """Whether `Outcome.next_obs` is from before the reset at terminations too."""
        if not self.auto_reset:
            return True
        if self.env.hides_final_obs:
            return False
        return FINAL_OBS in self._first_info(self.env)

    def for_evaluation(self, env_params: Any = None) -> "EnvSpec":
        """Return the spec in which to evaluate a policy.

        There a game has a random opponent, and the fields in `env_params` are not randomised.
        """
        env = self.env.for_evaluation(env_params)
        return self if env is self.env else replace(self, env=env)

    def normalized_params(self, params: Any) -> PyTree:
        """Return a state's `env_params` as arrays. A user may have put a dict or numbers there."""
        if isinstance(params, dict) and self.default_params is not None:
            return as_arrays(override_params(self.default_params, params))
        return as_arrays(params)

    def keeps_layout(self, params: PyTree) -> bool:
        """Say whether concrete `params` leave the observations' shapes and scales as they are."""
        observations = read_observations(self.env.observation_space(params))
        dtypes = tuple(field.dtype for field in self.observations.fields)
        return (
            observations.structure == self.observations.structure
            and with_dtypes(observations, dtypes) == self.observations
        )

    def info_numbers(self) -> list[str]:
        """Return the names of the entries of `info` that `log_info` can log."""
        return numbers_in(self._first_info(self.env), ())

    def _first_info(self, env: Environment) -> PyTree:
        def first_info(key: Array, action: PyTree, params: PyTree) -> PyTree:
            _, state = env.reset(key, params)
            return env.step(key, state, action, params)[-1]

        key, action = jax.random.key(0), any_action(self.default_actions)
        with full_precision():
            return jax.eval_shape(first_info, key, action, self.params(None))

    # These do nothing unless this is a `SpecWrapper`.

    @property
    def unwrapped(self) -> "EnvSpec":
        """The spec without any history, noise, delay or opponents."""
        return self

    def rewrapped(self, inner: "EnvSpec") -> "EnvSpec":
        """Return the spec with `inner` in place of `unwrapped`."""
        return inner

    def started(self, first: EnvBatch, keys: Array, params: PyTree) -> EnvBatch:
        """Turn the result of `unwrapped.reset` into that of `reset`."""
        return first

    # These do nothing for a JAX environment. `HostSpec` overrides them.

    def resumed(self, envs: EnvBatch) -> tuple[EnvBatch, Array | None]:
        """Prepare a state's environments for stepping.

        Returns:
            The environments, and whether their episodes were lost and had to restart. That is None
            if they can't be lost, because the state holds all of them.
        """
        return envs, None

    def original_errors(self) -> AbstractContextManager[None]:
        """Return a context that re-raises an environment's own exception in place of JAX's."""
        return nullcontext()

    def fingerprint(self) -> list[Any] | None:
        """Return values that identify the part of the environment that a jaxpr doesn't show."""
        return None

    # Resets

    def _reset(self, keys: Array, params: PyTree) -> EnvBatch:
        """Reset with one key for each environment, even in a team."""
        with full_precision():
            obs, state = jax.vmap(self.env.reset, (0, None))(self._env_keys(keys), params)
        return self._as_batch(obs, state, params)

    def _as_batch(self, obs: PyTree, state: PyTree, params: PyTree) -> EnvBatch:
        envs = EnvBatch(self.observations.flatten(obs), state)
        return jax.tree.map(_cast, envs, self.dtypes(params))

    def _restart(self, keys: Array, envs: EnvBatch, ended: Array, params: PyTree) -> EnvBatch:
        """Reset the environments that `ended`. All three ways give the same first states."""

        def starts(rows: Array) -> EnvBatch:
            return self._next_starts(keys[rows], params)

        if not on_accelerator() or self.traits.has_costly_reset:
            return restart_lazily(envs, ended, starts, (keys, params))
        if self._has_long_reset:  # its kernels take as long for one environment as for all
            return restart_lazily(envs, ended, starts, (keys, params), share=1)
        # On an accelerator a loop makes the host wait to learn which episodes ended. It is faster
        # to reset them all and select, and the rollout can then compute the resets ahead of time.
        return jax.vmap(optax.tree.where)(ended, self._next_starts(keys, params), envs)

    def _next_starts(self, step_keys: Array, params: PyTree) -> EnvBatch:
        # The large constant keeps the reset's key apart from the environment's splits of its key.
        return self._reset(jax.vmap(jax.random.fold_in, (0, None))(step_keys, 2**31 - 1), params)

    @cached_property
    def _has_long_reset(self) -> bool:
        def reset() -> PyTree:
            with full_precision():
                return self.env.reset(jax.random.key(0, impl=self.key_impl), self.params(None))

        return count_operations(jax.make_jaxpr(reset)().eqns) > _LONG_RESET

    def _env_keys(self, keys: Array) -> Array:
        """Return the same keys in the PRNG implementation that the environment receives."""
        return jax.random.wrap_key_data(jax.random.key_data(keys), impl=self.key_impl)


def restart_lazily(
    envs: EnvBatch,
    ended: Array,
    starts: Callable[[Array], EnvBatch],
    reads: PyTree,
    share: float = _RESET_SHARE,
) -> EnvBatch:
    """Restart a `share` of the environments at a time, until all that `ended` are restarted.

    `starts(rows)` computes the starts of those rows, and `reads` holds the arrays that it closes
    over. Under `vmap` a `cond` would run at every step, whereas a loop still runs only if it must.
    """
    count = len(ended)

    def any_waiting(progress: tuple[EnvBatch, Array]) -> Array:
        _, waiting = progress
        return waiting.any()

    def restart_some(progress: tuple[EnvBatch, Array]) -> tuple[EnvBatch, Array]:
        envs, waiting = progress
        (rows,) = jnp.nonzero(waiting, size=math.ceil(count * share), fill_value=count)
        fresh = starts(rows % count)
        envs = jax.tree.map(lambda old, new: old.at[rows].set(new, mode="drop"), envs, fresh)
        return envs, waiting.at[rows].set(False, mode="drop")

    envs, _ = while_loop(any_waiting, restart_some, (envs, ended), reads)
    return envs


def _check_keeps_fractions(path: Any, after: Array, before: Array) -> None:
    """Refuse a state that casting back to its integer dtype would silently round."""
    if jnp.issubdtype(after.dtype, jnp.floating) and not jnp.issubdtype(before.dtype, jnp.floating):
        raise ValueError(
            f"The environment's state{jax.tree_util.keystr(path)} is {before.dtype}, but a step "
            f"makes it {after.dtype}. Give env_params to init with the dtypes that they will keep."
        )


def _cast(value: Array, dtype: Any) -> Array:
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return value
    return jnp.asarray(value, dtype)
