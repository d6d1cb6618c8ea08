"""The trainer: `init`, one update, and `run`, which scans it."""

from collections.abc import Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxppo.agent.families import check_distribution, with_distribution
from purejaxppo.agent.networks.builtin import make_network
from purejaxppo.agent.observations import network_inputs, updated_obs_moments
from purejaxppo.agent.policy import Policy, playing_in, started_from
from purejaxppo.algorithms import algorithm_of
from purejaxppo.algorithms.critic import extra_critic_steps, init_critic_optimizer
from purejaxppo.backends.choice import Backend
from purejaxppo.backends.optimizer import decayed
from purejaxppo.config import Config, as_config, checks
from purejaxppo.core.advantages import explained_variance
from purejaxppo.core.carries import repeated
from purejaxppo.core.normalize import initial_moments, no_peak
from purejaxppo.core.types import (
    Configured,
    EpisodeStats,
    ExtensionStates,
    Metrics,
    TrainResult,
    TrainState,
)
from purejaxppo.envs import env_of
from purejaxppo.extensions.builtin import at_its_best
from purejaxppo.extensions.chain import Extensions
from purejaxppo.extensions.changes import with_policy
from purejaxppo.extensions.contract import MAY_BE_NAN
from purejaxppo.extensions.update import Setup, Snapshot
from purejaxppo.loop.evaluation import evaluate_policy
from purejaxppo.loop.hparams import meaning_of_params, resolve_hparams, with_changes
from purejaxppo.loop.rewards import empty_log, prepare_rewards
from purejaxppo.loop.rollout import resumed, staggered
from purejaxppo.loop.validation import (
    check_fits,
    check_one_agent,
    check_same_parts,
    check_suits_env,
    static,
    warn_if_finished,
)
from purejaxppo.util.keys import as_key, from_key_data
from purejaxppo.util.platforms import for_each_platform, shaped_for
from purejaxppo.util.replicas import replica_key, replica_rows, scan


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
        self.env = env_of(config, needs_final_obs=config.effective.bootstrap_truncation)
        actions = with_distribution(self.env.default_actions, config.distribution)
        check_distribution(actions, self.env.observations, config)
        spaces = self.env.observations, actions
        self.network = make_network(config, *spaces)
        check_suits_env(config, self.env, self.network.recurrent)
        self.backend = Backend(config, self.network, actions)
        self._meaning = meaning_of_params(config)
        self._extensions = Extensions(Setup(config, self.env, self._policy, self._fast_policy))
        self.algorithm = algorithm_of(config)(config, self.env, self.backend, self._extensions)
        if config.extensions or config.log_info:  # whose mistakes show only in an update
            with shaped_for("cpu"):
                jax.eval_shape(lambda: self._update(self.init(jax.random.key(0))))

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
        env_params = self.env.params(env_params)
        key, params_key, reset_key = jax.random.split(as_key(key), 3)
        reset_keys = replica_rows(jax.random.split(reset_key, config.num_envs * self.env.agents))
        envs, observations = self.env.reset(reset_keys, env_params), self.env.observations
        obs_moments = observations.moments(envs.obs) if config.normalize_obs else None
        inputs = network_inputs(tuple(rows[:1] for rows in envs.obs), obs_moments)
        params = self.network.init(params_key, inputs)
        if "log_std" in params["actor"]:
            params["actor"]["log_std"] += jnp.log(hparams["initial_std"])
        state = TrainState(
            params=params,
            hparams=hparams,
            env_params=env_params,
            obs_moments=obs_moments,
            return_moments=initial_moments(jnp.float32(0)) if config.normalize_reward else None,
            reward_peak=no_peak() if config.normalize_reward else None,
            envs=envs,
            carry=repeated(self.network.initial_carry(), len(reset_keys)),
            episodes=empty_log(len(reset_keys)),
            opt_state=None,
            critic_opt_state=None,
            algorithm_state=None,
            extensions=ExtensionStates({}, {}),
            configured=self.configured(),
            key_data=jax.random.key_data(key),
            update_index=jnp.int32(0),
        )
        if policy is not None:
            state = with_policy(state, started_from(policy, self._policy(state)))
        state = self._extensions.init(state, params_key, keeps_policy=policy is not None)
        state = self.algorithm.init(state)
        if config.extra_critic_steps:
            state = state.replace(critic_opt_state=init_critic_optimizer(config, state))
        return jax.tree.map(jnp.copy, state)  # so that it can be donated without harm to others

    def run(self, state: TrainState, num_updates: int) -> TrainResult:
        """Train on, and return the new state with metrics of shape `[num_updates]`.

        Args:
            state: From `init`, `run` or a checkpoint. If it began under another config, the
                numbers and `env_params` that differ between the two configs become this one's.
            num_updates: How many more to take. It is static under `jit`.
        """
        check_one_agent(state)
        check_fits(state, self.config, self.env.agents)
        num_updates = checks.count("num_updates", static("num_updates", num_updates))
        warn_if_finished(state, self.config, num_updates)
        state = state.replace(hparams=resolve_hparams(self.config, state.hparams))
        try:
            return self._run(self._under_config(state), num_updates)
        except (AttributeError, TypeError, ValueError):
            check_same_parts(state, jax.eval_shape(self.init, jax.random.key(0)))
            raise

    def configured(self) -> Configured:
        return Configured(resolve_hparams(self.config, None), self.env.params(None), self._meaning)

    def _under_config(self, state: TrainState) -> TrainState:
        """Check a caller's state, and apply what this config changes."""
        check_one_agent(state)
        state = state.replace(env_params=self.env.normalized_params(state.env_params))
        return with_changes(state, self.configured())

    def _run(self, state: TrainState, num_updates: int) -> TrainResult:
        def updates(state: TrainState) -> tuple[TrainState, Metrics]:
            return scan(lambda state, _: self._update(state), state, length=num_updates)

        with self.env.original_errors():
            return TrainResult(*for_each_platform(updates, state))

    def _update(self, state: TrainState) -> tuple[TrainState, Metrics]:
        """Take one update, with the extensions' changes before and after it."""
        key, rollout_key, update_key = jax.random.split(from_key_data(state.key_data), 3)
        state = resumed(state, self.env, self.network.initial_carry())
        now = self._extensions.call("before_update", Snapshot(state, update_key, {}, {}))
        now = self._collect_and_learn(now, *map(replica_key, (rollout_key, update_key)))
        # What changed before the update, as by a schedule, held for that update alone.
        stored = now.state.replace(hparams=state.hparams, env_params=state.env_params)
        now = now._replace(state=stored, scheduled=now.state.hparams)
        state, _, metrics, *_ = self._extensions.call("after_update", now)
        done = state.update_index + 1
        return state.replace(key_data=jax.random.key_data(key), update_index=done), metrics

    def _collect_and_learn(self, now: Snapshot, rollout_key: Array, key: Array) -> Snapshot:
        """Collect a rollout, estimate its advantages, and learn from it."""
        algorithm, hparams = self.algorithm, now.state.hparams
        policy = self._fast_policy(now.state)
        if self.config.precision == "bfloat16":
            policy = policy.replace(network=self.network.in_bfloat16())

        envs, carry, rollout = algorithm.collect(now.state, policy, rollout_key)
        if self.config.effective.stagger_resets:
            envs, carry, rollout = staggered(
                self.config, self.env, now.state, policy, (envs, carry, rollout), rollout_key
            )
        now = self._extensions.call("after_rollout", now._replace(rollout=rollout))
        assert now.rollout
        state, rollout, of_rewards = prepare_rewards(now.state, rollout, now.rollout.reward)
        targets = algorithm.estimate_advantages(state, policy, rollout, hparams)
        now, batch = self._extensions.make_batch(now._replace(state=state, targets=targets), policy)
        state, metrics = algorithm.learn(now.state, policy, batch, state.hparams, key)
        if self.config.extra_critic_steps:
            state, skipped = extra_critic_steps(algorithm, state, policy, batch, hparams, key)
            metrics["skipped_steps"] += skipped
        if self.config.effective.weight_decay:
            rate = hparams["learning_rate"]
            state = state.replace(params=decayed(self.config, state.params, rate))

        # These moments change last, so that the loss saw observations just as the rollout did.
        obs_moments, obs_spikes = updated_obs_moments(state.obs_moments, rollout.obs)
        state = state.replace(obs_moments=obs_moments, envs=envs, carry=carry)
        if targets.value is not None:
            metrics["explained_variance"] = explained_variance(targets.value, targets.target)
        if twice := metrics.keys() & now.metrics.keys():
            raise ValueError(f"An extension's loss needs another name for {min(twice)!r}.")
        metrics = dict.fromkeys(MAY_BE_NAN, jnp.float32(jnp.nan)) | of_rewards | metrics
        metrics["spikes"] += obs_spikes
        if self.env.agents > 1:
            metrics["episodes"] //= self.env.agents
        for name in ("learning_rate", *(self.config.schedules or ())):
            metrics[name] = hparams[name]
        return now._replace(state=state, metrics=now.metrics | metrics)

    def evaluate(
        self,
        state: TrainState | Policy,
        key: Array,
        num_episodes: int = 128,
        greedy: bool = True,
        *,
        env_params: Any = None,
    ) -> EpisodeStats:
        """Play one whole episode in each of `num_episodes` environments.

        An episode is cut off after 100,000 steps, or at its time limit if that is later. In
        Gymnasium, one with no time limit may be cut off sooner, and a warning says how many were.
        Its return is the mean of its agents', and a game is played against random moves.

        Args:
            state: The agent, and the `env_params` to play under. A `Policy` gets the config's.
            key: One random key.
            num_episodes: The length of both arrays of the result. It is static under `jit`.
            greedy: Whether to take the likeliest actions, or sample as in training. It is static.
            env_params: Overrides of the state's. Those that it names are not randomised.
        """
        num_episodes = checks.count("num_episodes", static("num_episodes", num_episodes))
        greedy = checks.switch("greedy", static("greedy", greedy))
        env = self.env.for_evaluation(env_params)
        if isinstance(state, Policy):
            env_params = env.params(env_params)
            policy = playing_in(state, self.env.observations, self.env.actions(env_params))
        else:
            state = self._under_config(state)
            env_params = env.params(env_params, over=state.env_params)
            policy = self._fast_policy(state.replace(env_params=env_params))
        with env.original_errors():
            return evaluate_policy(env, env_params, policy, as_key(key), num_episodes, greedy)

    def policy(self, state: TrainState, *, best: bool = False) -> Policy:
        """Return the agent in `state`, with its normalisers and action bounds.

        Args:
            state: One agent's.
            best: Whether to take the policy with the best `eval_return`, and not the last.
        """
        state = self._under_config(state)
        return self._policy(at_its_best(state) if best else state)

    def _policy(self, state: TrainState) -> Policy:
        actions = self.env.actions(state.env_params)
        return Policy(
            params={part: x for part, x in state.params.items() if part != "extensions"},
            obs_moments=state.obs_moments,
            return_moments=state.return_moments,
            actions=with_distribution(actions, self.config.distribution),
            observations=self.env.observations,
            network=self.network,
            epsilon=self.algorithm.epsilon(state),
            action_array=self.env.action_array,
        )

    def _fast_policy(self, state: TrainState) -> Policy:
        # Users get the plain network instead, which runs anywhere and can be exported.
        return self.backend.fastest(self._policy(state))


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
    return trainer._run(jax.lax.optimization_barrier(state), trainer.config.num_updates)
