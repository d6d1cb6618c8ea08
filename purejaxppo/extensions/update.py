"""`Update`: the view of an update that an extension's methods are given."""

import zlib
from collections.abc import Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxppo.agent.policy import Policy, hidden_outputs, layer_outputs
from purejaxppo.config import checks
from purejaxppo.core.types import (
    ActorOutput,
    EpisodeStats,
    Hparams,
    Metrics,
    PyTree,
    Rollout,
    Targets,
    TrainState,
)
from purejaxppo.extensions.contract import starting_with
from purejaxppo.loop.evaluation import evaluate_policy
from purejaxppo.loop.matches import evaluation_env
from purejaxppo.loop.rollout import collect_rollout
from purejaxppo.loop.setup import Setup
from purejaxppo.util.errors import warn
from purejaxppo.util.replicas import (
    mean_across,
    replica_count,
    replica_key,
    replica_rows,
    sum_across,
    while_loop,
)

_ON_SAMPLES = ("after_rollout", "after_advantages")  # whose keys differ from replica to replica


class UpdateSoFar(NamedTuple):
    """What an update has produced by the time that a hook is called."""

    state: TrainState
    key: Array
    metrics: Metrics
    data: dict[str, PyTree]  # for each extension's loss
    rollout: Rollout | None = None
    targets: Targets | None = None
    scheduled: Hparams | None = None  # in `after_update`, where the state has the stored ones again
    more_samples: tuple[Mapping[str, Any], ...] = ()  # how each copy differs from the rollout


class Call(NamedTuple):
    """One call of one extension's method."""

    setup: Setup
    now: UpdateSoFar
    part: str  # such as "evaluation" or "extensions.rnd"
    hook: str  # the method's name

    @property
    def is_custom(self) -> bool:
        return self.part.startswith("extensions.")

    def warn_without_final_obs(self) -> None:
        if self.is_custom and not self.setup.env.shows_final_obs:
            warn(
                "This environment restarts without giving info['final_observation'], so where an "
                "episode ends, next_obs may be the next one's first. Leave those steps out."
            )


class _Entries(dict[str, Array]):
    def __init__(self, entries: Mapping[str, Array], what: str, remedy: str) -> None:
        super().__init__(entries)
        self._what, self._remedy = what, remedy

    def __missing__(self, name: str) -> Array:
        raise ValueError(f"update.{self._what} has no {name!r}. {self._remedy}")


class Update:
    """An update, as an extension's methods see it. `docs/extensions.md` shows how to write one.

    The update is read-only: a method returns a dict of what it changes. The rollout's arrays are
    `[num_steps, num_envs, ...]`, and in `init` they are zeros, for their shapes.

    Examples:
        >>> class StayCentred:
        ...     def after_rollout(self, update):
        ...         distance = jnp.abs(update.next_obs[..., 0])
        ...         return {"reward": update.reward - distance, "metrics": {"x": distance.mean()}}
        >>> jax.jit(make_train(config.replace(extensions=[StayCentred()])))(key).metrics["x"].shape
        (2,)
    """

    _call: Call
    _setup: Setup
    _now: UpdateSoFar

    def __init__(self, call: Call) -> None:
        vars(self).update(_call=call, _setup=call.setup, _now=call.now)

    def __setattr__(self, name: str, value: Any) -> None:
        raise ValueError(f"the update is read-only. To change it, return {{{name!r}: ...}}.")

    @property
    def state(self) -> PyTree:
        """The extension's own state, as its methods last returned it."""
        return self._now.state.extensions.common.get(self._call.part)

    @property
    def per_env(self) -> PyTree:
        """The extension's state for each environment, with those on the first axis."""
        return self._now.state.extensions.by_env.get(self._call.part)

    @property
    def params(self) -> PyTree:
        """The extension's own parameters, which its `loss` trains beside the network's."""
        return self._now.state.params.get("extensions", {}).get(self._call.part.partition(".")[2])

    @property
    def hparams(self) -> Mapping[str, Array]:
        """The traced numbers: as scheduled, or in `after_update`, as stored."""
        return MappingProxyType(self._now.state.hparams)

    @property
    def scheduled_hparams(self) -> Mapping[str, Array]:
        """The traced numbers that this update trains with, also in `after_update`."""
        return MappingProxyType(self._now.scheduled or self._now.state.hparams)

    @property
    def env_params(self) -> PyTree:
        """The environment's parameters. In `after_update` they are the stored ones."""
        return self._now.state.env_params

    @property
    def metrics(self) -> Mapping[str, Array]:
        """The update's metrics so far. All built-in ones are there in `after_update`."""
        remedy = f"It has {sorted(self._now.metrics)}. The built-in ones come in after_update."
        return MappingProxyType(_Entries(self._now.metrics, "metrics", remedy))

    @property
    def index(self) -> Array:
        """The number of updates before this one."""
        return self._now.state.update_index

    @property
    def progress(self) -> Array:
        """`index / num_updates`, which stays at 1 past the run's end."""
        return jnp.minimum(self.index / self._setup.config.num_updates, 1).astype(jnp.float32)

    @property
    def num_envs(self) -> int:
        """The number of environments on this device, times the agents in each."""
        return len(self._now.state.envs.obs[0])

    @cached_property
    def key(self) -> Array:
        """A random key for this call alone, which leaves the agent's draws as they were."""
        if not self._call.is_custom:
            return self._key
        # A user's code may draw from distributions that accept only JAX's own keys.
        return jax.random.wrap_key_data(jax.random.key_data(self._key), impl="threefry2x32")

    @property
    def env_keys(self) -> Array:
        """A key for each environment. They differ from device to device too."""
        return replica_rows(jax.random.split(self.key, self.num_envs * replica_count()))

    @property
    def data(self) -> PyTree:
        """What the extension has returned as `"data"` so far in this update."""
        return self._now.data.get(self._call.part)

    @cached_property
    def policy(self) -> Policy:
        """The `Policy` that acts in this update, or in `after_update`, the new one."""
        return self._setup.policy(self._now.state)

    @cached_property
    def fast_policy(self) -> Policy:
        """`policy` on the fused kernel's layers, where it can be. It can't be saved or exported."""
        return self._setup.fast_policy(self._now.state)

    @cached_property
    def obs(self) -> PyTree:
        """The raw observations that were acted on, nested as the environment's."""
        return self._setup.env.observations.unflatten(self._rollout.obs)

    @cached_property
    def next_obs(self) -> PyTree:
        """The observation that each step led to, before any reset."""
        self._call.warn_without_final_obs()
        return self._setup.env.observations.unflatten(self._rollout.next_obs)

    @property
    def action(self) -> Array:
        """The actions as sampled: a `Box`'s are flat, in units of bounds at -1 and 1."""
        return self._rollout.action

    @property
    def action_distribution(self) -> ActorOutput:
        """What each action was drawn from: logits or a mean as `.location`, and `.log_std`."""
        return self._rollout.actor

    @property
    def log_prob(self) -> Array:
        """Each action's log-probability, when it was taken."""
        return self._rollout.log_prob

    @property
    def reward(self) -> Array:
        """The rewards as earlier extensions left them, and not normalised."""
        return self._rollout.reward

    @property
    def terminated(self) -> Array:
        """Where the task ended."""
        return self._rollout.terminated

    @property
    def truncated(self) -> Array:
        """Where a time limit cut an episode off."""
        return self._rollout.truncated

    @property
    def ended(self) -> Array:
        """Where an episode ended, by itself or at a time limit."""
        return self._rollout.ended

    @property
    def completed(self) -> Array:
        """Where an episode ended that counts in `episode_return`: not one cut short by a reset."""
        return self._rollout.completed

    @property
    def info(self) -> Mapping[str, Array]:
        """The entries of the environment's `info` that `log_info` names."""
        return MappingProxyType(_Entries(self._rollout.info or {}, "info", "Name it in log_info."))

    @cached_property
    def features(self) -> PyTree:
        """The actor's last hidden layer, or your own network's extra outputs."""
        steps = self._rollout
        return hidden_outputs(self.policy, steps.obs, steps.first_carry, steps.ended)

    @cached_property
    def activations(self) -> dict[str, dict[str, Array]]:
        """Each hidden layer's outputs in a built-in network, nested as `policy.params` are."""
        steps = self._rollout
        return layer_outputs(self.policy, steps.obs, steps.first_carry, steps.ended)

    @property
    def episode_params(self) -> dict[str, PyTree]:
        """The randomised parameters of each step's episode, as `at_reset` left them."""
        if self._rollout.episode_params is None:
            raise ValueError("update.episode_params needs an extension with a method at_reset.")
        return self._rollout.episode_params

    @property
    def value(self) -> Array | None:
        """The critic's values, in the units of the normalised rewards."""
        return self._targets.value

    @property
    def advantage(self) -> Array:
        """The advantages, normalised if `normalize_advantages` is on."""
        return self._targets.advantage

    @property
    def target(self) -> Array:
        """The critic's targets."""
        return self._targets.target

    def sum(self, values: PyTree) -> PyTree:
        """Sum over the steps and environments, also those on the agent's other devices."""
        return jax.tree.map(lambda x: sum_across(x.sum((0, 1))), self._of_rollout(values))

    def mean(self, values: PyTree) -> PyTree:
        """Average over the steps and environments, also those on the agent's other devices."""
        return jax.tree.map(lambda x: mean_across(x.mean((0, 1))), self._of_rollout(values))

    def evaluate(
        self,
        num_episodes: int = 128,
        greedy: bool = True,
        *,
        env_params: Any = None,
        when: Array | bool = True,
    ) -> EpisodeStats:
        """Play whole episodes with `policy`, as `Trainer.evaluate` does.

        Args:
            num_episodes: How many.
            greedy: Whether to take the likeliest actions.
            env_params: Overrides of the update's.
            when: If it is false, nothing is played, also under `vmap`, and the returns are NaN.

        Returns:
            The return and the length of each episode.
        """
        count = checks.episodes("num_episodes", num_episodes)
        env = evaluation_env(self._setup.env, self._setup.network, env_params)
        params = env.params(env_params, over=self.env_params)
        policy = self._setup.fast_policy(self._now.state.replace(env_params=params))
        (params, policy), key = jax.lax.stop_gradient((params, policy)), self._key

        def play(_: Any) -> tuple[Array, EpisodeStats]:
            return jnp.array(False), evaluate_policy(env, params, policy, key, count, greedy)

        unplayed = EpisodeStats(jnp.full(count, jnp.nan, jnp.float32), jnp.zeros(count, jnp.int32))
        # Under `vmap` a `cond` would run at every update, whereas a loop runs only if it must.
        start = jnp.asarray(when, bool), unplayed
        stats: EpisodeStats = while_loop(lambda now: now[0], play, start, (params, policy, key))[1]
        return stats

    def _of_rollout(self, values: PyTree) -> PyTree:
        return starting_with("its argument", values, self.reward.shape, "[num_steps, num_envs]")

    @cached_property
    def _key(self) -> Array:
        """This call's PRNG key. The large constants keep it apart from the trainer's splits."""
        key = replica_key(self._now.key) if self._call.hook in _ON_SAMPLES else self._now.key
        if self._call.part == "reward":
            return jax.random.fold_in(key, 2**31 - 1)
        call = zlib.crc32(f"{self._call.part}.{self._call.hook}".encode())
        return jax.random.fold_in(jax.random.fold_in(key, 2**31 - 2), call >> 1)

    @cached_property
    def _rollout(self) -> Rollout:
        if self._call.hook == "init":
            shapes = jax.eval_shape(self._first_rollout, self._now.state, self._now.key)
            return optax.tree.zeros_like(shapes)
        if self._now.rollout is None:
            remedy = "Read the minibatch" if self._call.hook == "loss" else "Use after_rollout"
            raise ValueError(f"The update has no rollout in {self._call.hook}. {remedy} instead.")
        return self._now.rollout

    def _first_rollout(self, state: TrainState, key: Array) -> Rollout:
        setup = self._setup
        policy, num_steps = setup.policy(state), setup.config.num_steps
        return with_next_obs(collect_rollout(setup.env, state, policy, key, num_steps).rollout)

    @property
    def _targets(self) -> Targets:
        if self._now.targets is None:
            raise ValueError(
                f"The update has no values or advantages in {self._call.hook}. Use "
                "after_advantages, or a minibatch's."
            )
        return self._now.targets


def with_next_obs(rollout: Rollout) -> Rollout:
    """Fill in `next_obs` at every step. The trainer itself needs it only where an episode ends."""
    is_kept = rollout.ended.at[-1].set(True)[..., None]
    pairs = zip(rollout.next_obs, rollout.obs, strict=True)
    next_obs = tuple(jnp.where(is_kept, kept, jnp.roll(obs, -1, 0)) for kept, obs in pairs)
    return rollout._replace(next_obs=next_obs)
