"""The trainer: `init`, one update, and `run`, which scans it."""

from collections.abc import Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxppo.agent.networks.build import make_network
from purejaxppo.agent.observations import network_inputs, updated_obs_moments
from purejaxppo.agent.policy import Policy, started_from
from purejaxppo.algorithms import algorithm_of
from purejaxppo.algorithms.critic import extra_critic_steps, init_critic_optimizer
from purejaxppo.backends.choice import choose_backends
from purejaxppo.config import Config, as_config, checks
from purejaxppo.core.advantages import explained_variance
from purejaxppo.core.carries import repeated
from purejaxppo.core.normalize import initial_moments
from purejaxppo.core.types import EpisodeStats, Metrics, TrainResult, TrainState
from purejaxppo.envs import make_env
from purejaxppo.loop.batch import make_batch
from purejaxppo.loop.episodes import empty_log
from purejaxppo.loop.evaluation import evaluate_policy
from purejaxppo.loop.hparams import annealed, resolve_hparams
from purejaxppo.loop.rewards import Stage, prepare_rewards, stage_key
from purejaxppo.loop.validation import (
    check_fits,
    check_one_agent,
    is_trained,
    static,
    warn_if_finished,
    warn_if_other_params,
)
from purejaxppo.util.keys import as_key, from_key_data
from purejaxppo.util.platforms import for_each_platform
from purejaxppo.util.replicas import replica_key, replica_rows, scan

_NAN_IF_MISSING = (
    *("approx_kl", "clip_fraction", "entropy"),
    *("explained_variance", "policy_loss", "value_loss"),
)


class Trainer:
    """A trainer has the pieces of `make_train`, to train in chunks, evaluate and act.

    Build it with `make_trainer`. Every method is pure and handles one agent, so apply `jax.jit` and
    `jax.vmap` yourself. `trainer.config` is its `Config`.

    Examples:
        >>> run = jax.jit(trainer.run, static_argnames="num_updates")
        >>> state, metrics = run(jax.jit(trainer.init)(key), num_updates=1)
        >>> trainer.evaluate(state, key, num_episodes=8).returns.shape
        (8,)
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self._env = make_env(
            config.env,
            config.env_params,
            config.env_kwargs,
            needs_final_obs=config._is_on("bootstrap_truncation"),
            squash_actions=config.squash_actions,
        )
        spaces = self._env.observations, self._env.default_actions
        self._network = make_network(config, *spaces)
        self._backends = choose_backends(config, self._network, *spaces)
        self._algorithm = algorithm_of(config)(config, self._env, self._backends)
        self._stage = Stage() if config.reward is None else config.reward._stage(config, self._env)

    def init(
        self,
        key: Array,
        hparams: Mapping[str, Any] | None = None,
        env_params: Any = None,
        *,
        policy: Policy | None = None,
    ) -> TrainState:
        """Return the state before the first update. The overrides stay in it.

        Args:
            key: One random key, typed or a `PRNGKey`.
            hparams: Scalars in place of any of the config's traced numbers. The range of one that
                is being traced can't be checked.
            env_params: The environment's parameter object, or a dict of fields to override.
            policy: Parameters and normalisers to start from. A critic that it lacks starts afresh.
        """
        config = self.config
        hparams = resolve_hparams(config, hparams)
        env_params = self._env.params(env_params)
        key, params_key, reset_key = jax.random.split(as_key(key), 3)
        reset_keys = replica_rows(jax.random.split(reset_key, config.num_envs))
        envs, observations = self._env.reset(reset_keys, env_params), self._env.observations
        obs_moments = observations.moments(envs.obs) if config.normalize_obs else None
        inputs = network_inputs(tuple(rows[:1] for rows in envs.obs), obs_moments)
        params = self._network.init(params_key, inputs)
        if "log_std" in params["actor"]:
            params["actor"]["log_std"] += jnp.log(hparams["initial_std"])
        state = TrainState(
            params=params,
            hparams=hparams,
            env_params=env_params,
            obs_moments=obs_moments,
            return_moments=initial_moments(jnp.float32(0)) if config.normalize_reward else None,
            envs=envs,
            carry=repeated(self._network.initial_carry(), len(reset_keys)),
            episodes=empty_log(len(reset_keys)),
            opt_state=None,
            critic_opt_state=None,
            algorithm_state=None,
            reward_state=self._stage.init(stage_key(params_key), hparams, len(reset_keys)),
            key_data=jax.random.key_data(key),
            update_index=jnp.int32(0),
        )
        policy = self._stage.first_policy() if policy is None else policy
        if policy is not None:
            policy = started_from(policy, self.policy(state))
            state = state.replace(
                params=policy.params,
                obs_moments=policy.obs_moments,
                return_moments=policy.return_moments,
            )
        state = self._algorithm.init(state)
        if config.extra_critic_steps:
            state = state.replace(critic_opt_state=init_critic_optimizer(config, state))
        return jax.tree.map(jnp.copy, state)  # so that it can be donated without harm to others

    def run(self, state: TrainState, num_updates: int) -> TrainResult:
        """Train on, and return the new state with metrics of shape `[num_updates]`.

        Args:
            state: From `init`, `run` or a checkpoint.
            num_updates: How many more to take. It is static under `jit`.
        """
        check_one_agent(state)
        check_fits(state, self.config)
        num_updates = checks.count("num_updates", static("num_updates", num_updates))
        warn_if_finished(state, self.config, num_updates)
        hparams = resolve_hparams(self.config, state.hparams)
        state = state.replace(hparams=hparams, env_params=self._env.tidied(state.env_params))
        if is_trained(state):  # a new one has just been given its parameters, on purpose
            warn_if_other_params(state.env_params, self.config, self._env.default_params)

        def updates(state: TrainState) -> tuple[TrainState, Metrics]:
            return scan(lambda state, _: self._update(state), state, length=num_updates)

        return TrainResult(*for_each_platform(updates, state))

    def _update(self, state: TrainState) -> tuple[TrainState, Metrics]:
        """Collect a rollout, estimate its advantages, and learn from it."""
        key, *keys = jax.random.split(from_key_data(state.key_data), 3)
        rollout_key, update_key = map(replica_key, keys)
        hparams = annealed(state.hparams, state.update_index, self.config)
        algorithm, policy = self._algorithm, self._fast_policy(state)
        if self.config.precision == "bfloat16":
            policy = policy.replace(network=self._network.in_bfloat16())

        envs, carry, rollout = algorithm.collect(state, policy, rollout_key)
        state, rollout, of_rewards = prepare_rewards(
            self._stage, state, rollout, policy, hparams, update_key
        )
        targets = algorithm.estimate_advantages(state, policy, rollout, hparams)
        batch = make_batch(policy, rollout, targets)
        state, metrics = algorithm.learn(state, policy, batch, hparams, update_key)
        if self.config.extra_critic_steps:
            state, skipped = extra_critic_steps(
                algorithm, state, policy, batch, hparams, update_key
            )
            metrics["skipped_steps"] += skipped

        # These moments change last, so that the loss saw observations just as the rollout did.
        obs_moments, obs_spikes = updated_obs_moments(state.obs_moments, rollout.obs)
        state = state.replace(
            obs_moments=obs_moments,
            envs=envs,
            carry=carry,
            key_data=jax.random.key_data(key),
            update_index=state.update_index + 1,
        )
        if targets.value is not None:
            metrics["explained_variance"] = explained_variance(targets.value, targets.target)
        metrics = dict.fromkeys(_NAN_IF_MISSING, jnp.float32(jnp.nan)) | of_rewards | metrics
        metrics["spikes"] += obs_spikes
        return state, metrics | {"learning_rate": hparams["learning_rate"]}

    def evaluate(
        self,
        state: TrainState,
        key: Array,
        num_episodes: int = 128,
        greedy: bool = True,
        *,
        env_params: Any = None,
    ) -> EpisodeStats:
        """Play one whole episode in each of `num_episodes` environments.

        An episode is cut off after 100,000 steps, or at `max_steps_in_episode` if that is later.

        Args:
            state: The agent, and the `env_params` to play under.
            key: One random key.
            num_episodes: The length of both arrays of the result. It is static under `jit`.
            greedy: Whether to take the likeliest actions, or sample as in training. It is static.
            env_params: Overrides of the state's.
        """
        check_one_agent(state)
        stored = self._env.tidied(state.env_params)
        if env_params is None:
            warn_if_other_params(stored, self.config, self._env.default_params)
        state = state.replace(env_params=self._env.params(env_params, over=stored))
        num_episodes = checks.count("num_episodes", static("num_episodes", num_episodes))
        greedy = checks.switch("greedy", static("greedy", greedy))
        policy, key = self._fast_policy(state), as_key(key)
        return evaluate_policy(self._env, state.env_params, policy, key, num_episodes, greedy)

    def policy(self, state: TrainState) -> Policy:
        """Return the agent in `state`, with its normalisers and action bounds."""
        check_one_agent(state)
        return Policy(
            params=state.params,
            obs_moments=state.obs_moments,
            return_moments=state.return_moments,
            actions=self._env.actions(self._env.tidied(state.env_params)),
            observations=self._env.observations,
            network=self._network,
            epsilon=self._algorithm.epsilon(state),
        )

    def _fast_policy(self, state: TrainState) -> Policy:
        # Users get the plain network instead, which runs anywhere and can be exported.
        return self.policy(state).replace(network=self._backends.current.network(self._network))


class TrainFunction(Protocol):
    def __call__(
        self, key: Array, hparams: Mapping[str, Any] | None = None, env_params: Any = None
    ) -> TrainResult: ...


def make_trainer(config: Config | Mapping[str, Any]) -> Trainer:
    """Build a `Trainer`. A bad config or environment raises `ValueError` before training compiles.

    Args:
        config: A `Config`, or a mapping with its keys or PureJaxRL's.

    Examples:
        >>> make_trainer({"env": "Pendulum-v1", "num_envs": 4}).config.batch_size
        512
    """
    return Trainer(as_config(config))


def make_train(config: Config | Mapping[str, Any]) -> TrainFunction:
    """Build a whole training run as one pure function, to `jax.jit` and `jax.vmap`.

    Args:
        config: A `Config`, or a mapping with its keys or PureJaxRL's.

    Returns:
        `train(key, hparams=None, env_params=None)`, which has the arguments of `Trainer.init`.
            It gives a `TrainResult` whose metrics are `[config.num_updates]`.

    Examples:
        >>> train = jax.jit(jax.vmap(make_train(config)))
        >>> out = train(keys, {"learning_rate": jnp.logspace(-4, -2, 4)})
        >>> out.metrics["episode_return"].shape
        (4, 2)
    """
    trainer = make_trainer(config)

    def train(
        key: Array, hparams: Mapping[str, Any] | None = None, env_params: Any = None
    ) -> TrainResult:
        return whole_run(trainer, key, hparams, env_params)

    return train


def whole_run(
    trainer: Trainer, key: Array, hparams: Mapping[str, Any] | None, env_params: Any
) -> TrainResult:
    state = trainer.init(key, hparams, env_params)
    # Two things keep the last bits those of a chunked run. Under `vmap` its state has hparams
    # for each seed, so here they are tied to the key. And the barrier stops constant folding.
    always = state.key_data[0] == state.key_data[0]
    state = state.replace(hparams=optax.tree.where(always, state.hparams, state.hparams))
    return trainer.run(jax.lax.optimization_barrier(state), trainer.config.num_updates)
