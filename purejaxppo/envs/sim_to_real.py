"""`obs_history`, `obs_noise`, `action_delay` and `privileged_actor`, around any `EnvSpec`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from purejaxppo.agent import history
from purejaxppo.agent.distributions import BoxActions, MultiDiscreteActions
from purejaxppo.agent.mixed import Actions, MixedActions
from purejaxppo.agent.observations import Field, Observations
from purejaxppo.config import Config, Range
from purejaxppo.core.types import EnvBatch, Flat, PyTree
from purejaxppo.envs.spec import EnvSpec, Outcome
from purejaxppo.envs.spec_wrapper import SpecWrapper
from purejaxppo.util.errors import unknown_name

# Large constants keep these keys apart from the environment's splits, and from its resets' keys.
_NOISE_KEY, _DELAY_KEY = 2**31 - 2, 2**31 - 3
_where = jax.vmap(optax.tree.where)


class Delayed(NamedTuple):
    """The actions that are on their way to the environments."""

    actions: PyTree  # `[rows, longest delay, ...]`, newest first
    steps: Array  # `[rows]`, the delay in each one's episode


def delay_range(config: Config) -> tuple[int, int]:
    """Return the shortest and the longest delay."""
    delay = config.action_delay
    return (int(delay.low), int(delay.high)) if isinstance(delay, Range) else (delay, delay)


def with_sim_to_real(spec: EnvSpec, config: Config) -> EnvSpec:
    """Wrap `spec` as the config asks. If it asks for nothing, return `spec` itself."""
    asked = [x for x in ("obs_noise", "action_delay", "privileged_actor") if getattr(config, x)]
    if config.obs_history > 1:
        asked.append("obs_history")
    if not asked:
        return spec
    if spec.is_game:
        raise ValueError(f"{asked[0]} is not for self-play, where the players' turns alternate.")
    observations = spec.observations
    if config.action_delay and any(field.is_mask for field in observations.fields):
        raise ValueError("action_delay can't obey an action mask: a late action may be illegal.")
    noise = _noise_by_field(config.obs_noise, observations)
    if config.privileged_actor:
        fields = (replace(x, shown_to_actor=x.is_privileged) for x in observations.fields)
        observations = replace(observations, fields=tuple(fields))
    observations = history.with_history(observations, config.obs_history)
    delays = delay_range(config)
    return SimToRealSpec.around(spec, observations=observations, noise=noise, delays=delays)


@dataclass(frozen=True, eq=False, kw_only=True)
class SimToRealSpec(SpecWrapper):
    """A spec whose actions reach `inner` late, and whose observations are noisy and stacked.

    The history needs no state, as it is the observation itself.

    Attributes:
        noise: For each field of a frame, its features' standard deviations, or None.
        delays: The shortest and the longest delay, in steps.
    """

    noise: tuple[np.ndarray | None, ...]
    delays: tuple[int, int]

    def reset(self, keys: Array, params: PyTree) -> EnvBatch:
        return self.started(self.inner.reset(keys, params), keys, params)

    def started(self, first: EnvBatch, keys: Array, params: PyTree) -> EnvBatch:
        obs = history.at_start(self.observations, self._noisy(first.obs, keys))
        return first._replace(obs=obs, delayed=self._nothing_delayed(keys, params))

    def step(
        self, keys: Array, envs: EnvBatch, actions: PyTree, params: PyTree, *, restart: bool = True
    ) -> tuple[EnvBatch, Outcome]:
        delayed = envs.delayed
        if delayed is not None:
            queue = jax.tree.map(
                lambda new, old: jnp.concatenate([new[:, None], old], 1), actions, delayed.actions
            )
            actions = jax.vmap(lambda x, i: jax.tree.map(lambda y: y[i], x))(queue, delayed.steps)
            delayed = delayed._replace(actions=jax.tree.map(lambda x: x[:, :-1], queue))
        after, outcome = self.inner.step(
            keys, self._unwrapped_batch(envs, params), actions, params, restart=restart
        )
        obs, next_obs = (
            history.pushed(self.observations, envs.obs, self._noisy(frame, keys))
            for frame in (after.obs, outcome.next_obs)
        )
        fresh = self.started(after, keys, params)
        obs, delayed = _where(outcome.ended, (fresh.obs, fresh.delayed), (obs, delayed))
        return after._replace(obs=obs, delayed=delayed), outcome._replace(next_obs=next_obs)

    def resumed(self, envs: EnvBatch) -> tuple[EnvBatch, Array | None]:
        first, is_lost = self.inner.resumed(envs)
        if is_lost is None:
            return envs, None
        fresh = self.started(first, jax.random.split(jax.random.key(0), len(envs.obs[0])), None)
        return optax.tree.where(is_lost, fresh, envs)._replace(state=first.state), is_lost

    def for_evaluation(self, env_params: Any = None) -> "SimToRealSpec":
        inner = self.inner.for_evaluation(env_params)
        return replace(self, env=inner.env, inner=inner, noise=(None,) * len(self.noise))

    def _unwrapped_batch(self, envs: EnvBatch, params: PyTree) -> EnvBatch:
        """Return the batch for `inner.step`, which reads only the dtypes of its observations."""
        frame = history.frame_at(self.observations, envs.obs, -1)
        obs = tuple(map(jnp.astype, frame, self.dtypes(params).obs))
        return envs._replace(obs=obs, delayed=None)

    def _noisy(self, frame: Flat, keys: Array) -> Flat:
        def draw(key: Array, index: int) -> Array:
            key = jax.random.fold_in(jax.random.fold_in(key, _NOISE_KEY), index)
            return jax.random.normal(key, frame[index].shape[1:], jnp.float32)

        return tuple(
            rows if std is None else rows + std * jax.vmap(draw, (0, None))(keys, index)
            for index, (rows, std) in enumerate(zip(frame, self.noise, strict=True))
        )

    def _nothing_delayed(self, keys: Array, params: PyTree) -> Delayed | None:
        shortest, longest = self.delays
        if not longest:
            return None

        def draw(key: Array) -> Array:
            key = jax.random.fold_in(key, _DELAY_KEY)
            return jax.random.randint(key, (), shortest, longest + 1, jnp.int32)

        idle = _idle_action(self.actions(params))
        actions = jax.tree.map(lambda x: jax.lax.broadcast(x, (len(keys), longest)), idle)
        if shortest == longest:
            return Delayed(actions, jnp.full(len(keys), longest, jnp.int32))
        return Delayed(actions, jax.vmap(draw)(keys))


def _idle_action(actions: Actions) -> PyTree:
    """Return the action 0, or the nearest that there is, as the environment takes it."""
    if isinstance(actions, MixedActions):
        return actions.nested([_idle_action(part) for part in actions.parts])
    if isinstance(actions, MultiDiscreteActions):
        return tuple(map(_idle_action, actions.parts))
    if isinstance(actions, BoxActions):
        return jnp.clip(0.0, actions.low, actions.high).astype(actions.dtype)
    return jnp.clip(0, actions.start, actions.start + actions.size - 1).astype(actions.dtype)


def _noise_by_field(given: Any, observations: Observations) -> tuple[np.ndarray | None, ...]:
    """Return `SimToRealSpec.noise` for the config's `obs_noise`."""
    if not given:
        return (None,) * len(observations.fields)
    by_name = {
        ".".join(map(str, field.path)): field
        for field in observations.fields
        if field.is_quantity and not field.is_privileged
        if jnp.issubdtype(field.dtype, jnp.floating)
    }
    if not by_name:
        raise ValueError("obs_noise is for float observations, and the actor sees none.")
    if not isinstance(given, Mapping):
        if len(by_name) > 1 and not isinstance(given, float):
            raise ValueError(
                f"The observation has several parts, so give obs_noise for each that has any: a "
                f"dict with keys among {', '.join(by_name)}."
            )
        given = dict.fromkeys(by_name, given)
    noise: dict[Field, np.ndarray] = {}
    for name, std in given.items():
        if name not in by_name:
            raise unknown_name("part of the observation in obs_noise", name, filter(None, by_name))
        field = by_name[name]
        if not isinstance(std, float) and len(std) != field.size:
            raise ValueError(
                f"obs_noise has {len(std)} numbers, but {field.name} has {field.size} features."
            )
        noise[field] = np.array(std, np.float32)
    return tuple(noise.get(field) for field in observations.fields)
