"""`Update` and `Minibatch`: what an extension's methods are shown."""

import zlib
from collections.abc import Callable, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxppo.agent.policy import Policy, forward, hidden_outputs
from purejaxppo.config import Config, checks
from purejaxppo.core.types import (
    ActorOutput,
    EpisodeStats,
    Hparams,
    Metrics,
    Outputs,
    PyTree,
    Rollout,
    TrainState,
)
from purejaxppo.envs import EnvSpec
from purejaxppo.extensions.contract import flat_like, starting_with
from purejaxppo.loop.batch import Batch, Steps, Targets
from purejaxppo.loop.evaluation import evaluate_policy
from purejaxppo.loop.rollout import collect_rollout, next_observations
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


class Setup(NamedTuple):
    """What stays fixed through a run."""

    config: Config
    env: EnvSpec
    policy: Callable[[TrainState], Policy]
    fast_policy: Callable[[TrainState], Policy]  # which may be a kernel's


class Snapshot(NamedTuple):
    """An update, as far as it has got."""

    state: TrainState
    key: Array
    metrics: Metrics
    data: dict[str, PyTree]  # for each extension's loss
    rollout: Rollout | None = None
    targets: Targets | None = None
    scheduled: Hparams | None = None  # this update's numbers, once the state has its own back
    more_samples: tuple[Mapping[str, Any], ...] = ()  # how each copy differs from the rollout


class _Entries(dict[str, Array]):
    def __init__(self, entries: Mapping[str, Array], what: str, remedy: str) -> None:
        super().__init__(entries)
        self._what, self._remedy = what, remedy

    def __missing__(self, name: str) -> Array:
        raise ValueError(f"update.{self._what} has no {name!r}. {self._remedy}")


class Update:
    """An update, as an extension's methods see it. `docs/extensions.md` shows how to write one.

    It is read-only: a method returns a dict of what it changes. The arrays of the rollout are
    `[num_steps, num_envs, ...]`, and in `init` they are zeros, for their shapes.

    Examples:
        >>> class StayCentred:
        ...     def after_rollout(self, update):
        ...         distance = jnp.abs(update.next_obs[..., 0])
        ...         return {"reward": update.reward - distance, "metrics": {"x": distance.mean()}}
        >>> jax.jit(make_train(config.replace(extensions=[StayCentred()])))(key).metrics["x"].shape
        (2,)
    """

    _setup: Setup
    _now: Snapshot
    _part: str
    _hook: str

    def __init__(self, setup: Setup, now: Snapshot, part: str, hook: str) -> None:
        vars(self).update(_setup=setup, _now=now, _part=part, _hook=hook)

    def __setattr__(self, name: str, value: Any) -> None:
        raise ValueError(f"the update is read-only. To change it, return {{{name!r}: ...}}.")

    @property
    def state(self) -> PyTree:
        """It is the extension's own state, as its methods last returned it."""
        return self._now.state.extensions.common.get(self._part)

    @property
    def per_env(self) -> PyTree:
        """It is its state for each environment, with those on the first axis."""
        return self._now.state.extensions.by_env.get(self._part)

    @property
    def params(self) -> PyTree:
        """They are its own parameters, which its `loss` trains beside the network's."""
        return self._now.state.params.get("extensions", {}).get(self._part.partition(".")[2])

    @property
    def hparams(self) -> Mapping[str, Array]:
        """They are the traced numbers: as scheduled, or in `after_update`, as stored."""
        return MappingProxyType(self._now.state.hparams)

    @property
    def env_params(self) -> PyTree:
        """They are the environment's parameters. In `after_update` they are the stored ones."""
        return self._now.state.env_params

    @property
    def metrics(self) -> Mapping[str, Array]:
        """They are the update's metrics so far. All built-in ones are there in `after_update`."""
        remedy = f"It has {sorted(self._now.metrics)}. The built-in ones come in after_update."
        return MappingProxyType(_Entries(self._now.metrics, "metrics", remedy))

    @property
    def index(self) -> Array:
        """It is the number of updates before this one."""
        return self._now.state.update_index

    @property
    def progress(self) -> Array:
        """It is `index / num_updates`, and stays at 1 past the run's end."""
        return jnp.minimum(self.index / self._setup.config.num_updates, 1).astype(jnp.float32)

    @property
    def num_envs(self) -> int:
        """It is the number of environments on this device, times the agents in each."""
        return len(self._now.state.envs.obs[0])

    @cached_property
    def key(self) -> Array:
        """It is a random key for this call alone, which leaves the agent's draws as they were."""
        if not self._part.startswith("extensions."):
            return self._key
        # A user's code may draw from distributions that accept only JAX's own keys.
        return jax.random.wrap_key_data(jax.random.key_data(self._key), impl="threefry2x32")

    @property
    def env_keys(self) -> Array:
        """They are a key for each environment, which differ from device to device too."""
        return replica_rows(jax.random.split(self.key, self.num_envs * replica_count()))

    @property
    def data(self) -> PyTree:
        """It is what the extension has returned as `"data"` so far in this update."""
        return self._now.data.get(self._part)

    @cached_property
    def policy(self) -> Policy:
        """It is the `Policy` that acts in this update, or in `after_update`, the new one."""
        return self._setup.policy(self._now.state)

    @cached_property
    def obs(self) -> PyTree:
        """They are the raw observations that were acted on, nested as the environment's."""
        return self._setup.env.observations.unflatten(self._rollout.obs)

    @cached_property
    def next_obs(self) -> PyTree:
        """They are what each step led to, before any reset."""
        self._check_final_obs()
        return self._setup.env.observations.unflatten(self._rollout.next_obs)

    @property
    def action(self) -> Array:
        """They are the actions as sampled: a `Box`'s are flat, in units of bounds at -1 and 1."""
        return self._rollout.action

    @property
    def log_prob(self) -> Array:
        """It is each action's log-probability, when it was taken."""
        return self._rollout.log_prob

    @property
    def reward(self) -> Array:
        """They are the rewards as earlier extensions left them, and not normalised."""
        return self._rollout.reward

    @property
    def terminated(self) -> Array:
        """It says where the task ended."""
        return self._rollout.terminated

    @property
    def truncated(self) -> Array:
        """It says where a time limit cut an episode off."""
        return self._rollout.truncated

    @property
    def ended(self) -> Array:
        """It says where an episode ended, by itself or at a time limit."""
        return self._rollout.ended

    @property
    def info(self) -> Mapping[str, Array]:
        """They are the entries of the environment's `info` that `log_info` names."""
        return MappingProxyType(_Entries(self._rollout.info or {}, "info", "Name it in log_info."))

    @cached_property
    def features(self) -> PyTree:
        """They are the actor's last hidden layer, or your own network's extra outputs."""
        steps = self._rollout
        return hidden_outputs(self.policy, steps.obs, steps.first_carry, steps.ended)

    @property
    def value(self) -> Array | None:
        """They are the critic's values, in the units of the normalised rewards."""
        return self._targets.value

    @property
    def advantage(self) -> Array:
        """They are the advantages, normalised if `normalize_advantages` is on."""
        return self._targets.advantage

    @property
    def target(self) -> Array:
        """They are the critic's targets."""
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
        """
        count, env = (
            checks.count("num_episodes", num_episodes),
            self._setup.env.for_evaluation(env_params),
        )
        params = env.params(env_params, over=self.env_params)
        policy = self._setup.fast_policy(self._now.state.replace(env_params=params))
        reads = jax.lax.stop_gradient((params, policy)), self._key

        def play(_: Any) -> tuple[Array, EpisodeStats]:
            return jnp.array(False), evaluate_policy(env, *reads[0], reads[1], count, greedy)

        unplayed = EpisodeStats(jnp.full(count, jnp.nan, jnp.float32), jnp.zeros(count, jnp.int32))
        # Under `vmap` a `cond` would run at every update, whereas a loop runs only if it must.
        start = jnp.asarray(when, bool), unplayed
        stats: EpisodeStats = while_loop(lambda now: now[0], play, start, reads)[1]
        return stats

    def _of_rollout(self, values: PyTree) -> PyTree:
        return starting_with("its argument", values, self.reward.shape, "[num_steps, num_envs]")

    def _check_final_obs(self) -> None:
        if self._part.startswith("extensions.") and not self._setup.env.shows_final_obs:
            warn(
                "This environment restarts without giving info['final_observation'], so where an "
                "episode ends, next_obs may be the next one's first. Leave those steps out."
            )

    @cached_property
    def _key(self) -> Array:
        """No split of the update's key gives these."""
        key = replica_key(self._now.key) if self._hook in _ON_SAMPLES else self._now.key
        if self._part == "reward":
            return jax.random.fold_in(key, 2**31 - 1)
        call = zlib.crc32(f"{self._part}.{self._hook}".encode())
        return jax.random.fold_in(jax.random.fold_in(key, 2**31 - 2), call >> 1)

    @cached_property
    def _rollout(self) -> Rollout:
        if self._hook == "init":
            shapes = jax.eval_shape(self._first_rollout, self._now.state, self._now.key)
            return optax.tree.zeros_like(shapes)
        if self._now.rollout is None:
            remedy = "Read the minibatch" if self._hook == "loss" else "Use after_rollout"
            raise ValueError(f"The update has no rollout in {self._hook}. {remedy} instead.")
        return self._now.rollout

    def _first_rollout(self, state: TrainState, key: Array) -> Rollout:
        config, env, policy_of, _ = self._setup
        return with_next_obs(
            collect_rollout(env, state, policy_of(state), key, config.num_steps)[2]
        )

    @property
    def _targets(self) -> Targets:
        if self._now.targets is None:
            raise ValueError(
                f"The update has no values or advantages in {self._hook}. Use after_advantages, "
                "or a minibatch's."
            )
        return self._now.targets


def with_next_obs(rollout: Rollout) -> Rollout:
    """Fill in every step's, which the trainer itself doesn't need."""
    return rollout._replace(next_obs=next_observations(rollout))


class Minibatch(Steps):
    """A minibatch, as an extension's `loss` sees it. It also has all the attributes of `Steps`.

    Every array starts with `[minibatch]`, or `[num_steps, sequences]` with a recurrent network. The
    network runs only for the attributes that are read, and gradients flow through those.

    Examples:
        >>> class SmallFeatures:
        ...     def loss(self, update, minibatch):
        ...         return 1e-3 * jnp.square(minibatch.features).sum(-1)
        >>> train = make_train(config.replace(extensions=[SmallFeatures()]))
    """

    def __init__(self, policy: Policy, plain: Policy, old: Batch, update: Update) -> None:
        """Both policies have the parameters being trained. Only `plain` shows its insides."""
        self._policy, self._plain, self._update = policy, plain, update
        self._actions, self._old = policy.actions, old

    @cached_property
    def obs(self) -> PyTree:
        """They are the raw observations, nested as the environment's."""
        return self._policy.observations.unflatten(self._old.obs)

    @cached_property
    def next_obs(self) -> PyTree:
        """They are what each step led to, before any reset."""
        self._update._check_final_obs()
        return self._policy.observations.unflatten(self._old.data["next_obs"])

    @property
    def action(self) -> Array:
        """They are the actions as sampled, as in `Update.action`."""
        return self._old.action

    @property
    def data(self) -> PyTree:
        """It is these samples' part of what the extension returned as `"data"` in this update."""
        return self._old.data["own"].get(self._update._part)

    @property
    def actor(self) -> Array:
        """They are the actor's outputs: masked logits, a mean, or a distribution's arguments."""
        return self._actor.location

    @property
    def value(self) -> Array:
        """They are the critic's values, under the parameters being trained."""
        return self._outputs.value

    @property
    def target(self) -> Array:
        """They are the critic's targets."""
        return self._old.target

    @cached_property
    def features(self) -> PyTree:
        """They are the actor's last hidden layer, or your own network's extra outputs."""
        return hidden_outputs(self._plain, self._old.obs, self._old.first_carry, self._old.ended)

    def with_obs(self, obs: PyTree) -> "Minibatch":
        """Return the same steps, as the network sees them with these raw observations instead."""
        flat = flat_like("obs", obs, self._policy.observations, self._old.obs)
        return Minibatch(self._policy, self._plain, self._old._replace(obs=flat), self._update)

    @property
    def _actor(self) -> ActorOutput:
        return self._outputs.actor

    @cached_property
    def _outputs(self) -> Outputs:
        return forward(self._policy, self._old.obs, self._old.first_carry, self._old.ended)
