"""The trainer: `init`, one update, and `run`, which scans it."""

from collections.abc import Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxppo.agent.networks.build import make_network
from purejaxppo.agent.networks.builtin import ActorCritic
from purejaxppo.agent.observations import network_inputs, updated_obs_moments
from purejaxppo.agent.policy import Policy, started_from
from purejaxppo.algorithms import algorithm_of
from purejaxppo.backends.choice import choose_path
from purejaxppo.backends.cpu.network import FusedMLP
from purejaxppo.config import Config, as_config, checks
from purejaxppo.core.carries import repeated
from purejaxppo.core.normalize import initial_moments, reward_scale, update_moments
from purejaxppo.core.spikes import without_spikes
from purejaxppo.core.types import EpisodeStats, Metrics, TrainResult, TrainState
from purejaxppo.envs import make_env
from purejaxppo.loop.episodes import empty_log, track_episodes
from purejaxppo.loop.evaluation import evaluate_policy
from purejaxppo.loop.hparams import annealed, resolve_hparams
from purejaxppo.loop.reward_stage import Stage
from purejaxppo.loop.validation import (
    check_fits,
    check_one_agent,
    is_trained,
    static,
    warn_if_finished,
    warn_if_other_params,
)
from purejaxppo.util.keys import as_key, from_key_data
from purejaxppo.util.platforms import for_each_platform, on_accelerator
from purejaxppo.util.replicas import Axes, own_key, own_rows, replica_count
from purejaxppo.util.varying import vary_alike


class Trainer:
    """The pieces of `train`, to train in chunks, evaluate and act. Build it with `make_trainer`.

    Every method is pure and handles one agent: apply `jax.jit` and `jax.vmap` yourself.
    """

    def __init__(self, config: Config, _axes: Axes = ()) -> None:
        self.config = config
        self._axes = _axes  # of the mesh, if other devices have some of the environments
        bootstraps = config.bootstrap_truncation and "bootstrap_truncation" not in config._ignored
        self._env = make_env(
            config.env,
            config.env_params,
            config.env_kwargs,
            needs_final_obs=bootstraps,
            squash_actions=config.squash_actions,
        )
        observations = self._env.observations
        self._network = make_network(config, observations, self._env.default_actions)
        self._path = choose_path(config, observations.has_privileged)
        instruction_set = self._path.instruction_set
        self._algorithm = algorithm_of(config)(config, self._env, instruction_set, _axes)
        self._stage = (
            Stage() if config.reward is None else config.reward._stage(config, self._env, _axes)
        )
        self._cpu_network = self._network
        if instruction_set and isinstance(self._network, ActorCritic):
            self._cpu_network = FusedMLP(self._network, instruction_set)

    def init(
        self,
        key: Array,
        hparams: Mapping[str, Any] | None = None,
        env_params: Any = None,
        *,
        policy: Policy | None = None,
    ) -> TrainState:
        """The state before the first update.

        `hparams` and `env_params` override the config's, and stay in the state. `policy` gives
        the parameters and normalisers to start from.
        """
        config, axes = self.config, self._axes
        hparams = resolve_hparams(config, hparams)
        env_params = self._env.params(env_params)
        key, params_key, reset_key = jax.random.split(as_key(key), 3)
        reset_keys = own_rows(jax.random.split(reset_key, config.num_envs), axes)
        envs, observations = self._env.reset(reset_keys, env_params), self._env.observations
        obs_moments = observations.moments(envs.obs, axes) if config.normalize_obs else None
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
            algorithm_state=None,
            reward_state=self._stage.init(_for_stage(params_key), hparams, len(reset_keys)),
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
        state = state.replace(algorithm_state=self._algorithm.init(state.params, hparams))
        return jax.tree.map(jnp.copy, state)  # so that it can be donated without harm to others

    def run(self, state: TrainState, num_updates: int) -> TrainResult:
        """Train for `num_updates` more updates, a number that is static under `jit`."""
        check_one_agent(state)
        check_fits(state, self.config, replica_count(self._axes))
        num_updates = checks.count("num_updates", static("num_updates", num_updates))
        warn_if_finished(state, self.config, num_updates)
        hparams = resolve_hparams(self.config, state.hparams)
        state = state.replace(hparams=hparams, env_params=self._env.tidied(state.env_params))
        if is_trained(state):  # a new one has just been given its parameters, on purpose
            warn_if_other_params(state.env_params, self.config, self._env.default_params)
        state = vary_alike(state)

        def scan(state: TrainState) -> tuple[TrainState, Metrics]:
            return jax.lax.scan(lambda s, _: self._update(s), state, length=num_updates)

        return TrainResult(*for_each_platform(scan, state))

    def _update(self, state: TrainState) -> tuple[TrainState, Metrics]:
        key, rollout_key, update_key = jax.random.split(from_key_data(state.key_data), 3)
        rollout_key, update_key = own_key(rollout_key, self._axes), own_key(update_key, self._axes)
        hparams = annealed(state.hparams, state.update_index, self.config)
        policy = self._fast_policy(state)
        if self.config.precision == "bfloat16":
            policy = policy.replace(network=self._network.in_bfloat16())

        envs, carry, rollout = self._algorithm.collect(state, policy, rollout_key)
        rewards, reward_state, reward_metrics = self._stage.rewrite(
            state.reward_state, rollout, policy, hparams, _for_stage(update_key)
        )
        return_moments, spikes = state.return_moments, jnp.int32(0)
        if return_moments is not None:
            rewards, spikes = without_spikes(rewards, return_moments, self._axes)
        episodes, discounted_returns, episode_metrics = track_episodes(
            state.episodes, rollout, rewards, hparams["gamma"], self._axes
        )
        if return_moments is not None:
            return_moments = update_moments(return_moments, discounted_returns, self._axes)
        rollout = rollout._replace(reward=rewards / reward_scale(return_moments))

        params, algorithm_state, metrics = self._algorithm.update(
            policy, state.algorithm_state, rollout, hparams, update_key
        )

        # Last, so that the loss saw observations exactly as the rollout did.
        obs_moments, obs_spikes = updated_obs_moments(state.obs_moments, rollout.obs, self._axes)

        state = state.replace(
            params=params,
            obs_moments=obs_moments,
            return_moments=return_moments,
            envs=envs,
            carry=carry,
            episodes=episodes,
            algorithm_state=algorithm_state,
            reward_state=reward_state,
            key_data=jax.random.key_data(key),
            update_index=state.update_index + 1,
        )
        metrics = {**episode_metrics, **reward_metrics, **metrics, "spikes": spikes + obs_spikes}
        return state, {**metrics, "learning_rate": hparams["learning_rate"]}

    def evaluate(
        self,
        state: TrainState,
        key: Array,
        num_episodes: int = 128,
        greedy: bool = True,
        *,
        env_params: Any = None,
    ) -> EpisodeStats:
        """Play whole episodes under the state's `env_params`, overridden by those given here.

        `num_episodes` and `greedy` are static.
        """
        check_one_agent(state)
        own = self._env.tidied(state.env_params)
        if env_params is None:
            warn_if_other_params(own, self.config, self._env.default_params)
        state = state.replace(env_params=self._env.params(env_params, over=own))
        num_episodes = checks.count("num_episodes", static("num_episodes", num_episodes))
        greedy = checks.switch("greedy", static("greedy", greedy))
        policy, key = self._fast_policy(state), as_key(key)
        return evaluate_policy(self._env, state.env_params, policy, key, num_episodes, greedy)

    def policy(self, state: TrainState) -> Policy:
        """The agent in `state`, with its normalisers and action bounds."""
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
        policy = self.policy(state)
        return policy if on_accelerator() else policy.replace(network=self._cpu_network)


def _for_stage(key: Array) -> Array:
    """No split of `key` gives this one, so a stage leaves the other random numbers as they were."""
    return jax.random.fold_in(key, 2**31 - 1)


class TrainFunction(Protocol):
    def __call__(
        self, key: Array, hparams: Mapping[str, Any] | None = None, env_params: Any = None
    ) -> TrainResult: ...


def make_trainer(config: Config | Mapping[str, Any]) -> Trainer:
    """A `Trainer`. A bad config or environment raises `ValueError` here, before any compile."""
    return Trainer(as_config(config))


def make_train(config: Config | Mapping[str, Any]) -> TrainFunction:
    """The whole run as one pure function, `train(key, hparams=None, env_params=None)`."""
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
