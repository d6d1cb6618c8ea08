"""What stays fixed through a run, and the states and policies that are made from it."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.families import check_distribution, with_distribution
from purejaxppo.agent.fitting import started_from
from purejaxppo.agent.networks import deviations
from purejaxppo.agent.networks.builtin import make_network
from purejaxppo.agent.networks.teams import each_network
from purejaxppo.agent.observations import network_inputs
from purejaxppo.agent.policy import Policy
from purejaxppo.backends.choice import Backend
from purejaxppo.config import Config
from purejaxppo.core.carries import repeated
from purejaxppo.core.normalize import initial_moments
from purejaxppo.core.spikes import no_peak
from purejaxppo.core.types import Configured, ExtensionStates, PyTree, TrainState
from purejaxppo.envs import env_of
from purejaxppo.envs.model_params import named_in, naming
from purejaxppo.envs.pools import KeptPool, KeptStarts, pool_for
from purejaxppo.loop.facts import facts_of
from purejaxppo.loop.hparams import (
    meaning_of_params,
    resolve_hparams,
    source_of_starts,
    with_changes,
)
from purejaxppo.loop.players import Players
from purejaxppo.loop.rollout import empty_log
from purejaxppo.loop.validation import check_one_agent, check_suits_env
from purejaxppo.util.keys import from_key_data
from purejaxppo.util.replicas import replica_rows


class Setup:
    """A run's config, environment, network and backend. It knows no algorithm or extension.

    Args:
        config: The user's config. In `self.config`, each switch that the algorithm ignores is off.
        epsilon: The algorithm's `Algorithm.epsilon`, which a `Policy` needs to explore.
    """

    def __init__(
        self, config: Config, epsilon: Callable[[Config, TrainState], Array | None]
    ) -> None:
        self.config = config.effective
        env = env_of(config, needs_final_obs=self.config.bootstrap_truncation)
        self.pool = pool_for(
            env.unwrapped, self.config.num_steps, source_of_starts(config), config.start_lifetime
        )
        actions = with_distribution(env.default_actions, config.distribution)
        check_distribution(actions, env.observations, config)
        network = make_network(config, env.observations, actions)
        self.players = Players(self.config, env)
        self.network = self.players.network(network)
        self.env = self.players.environment(self.network)
        check_suits_env(self.config, self.env, self.network.recurrent)
        self.backend = Backend(config, network, actions)
        self._epsilon, self._policy_settings = epsilon, meaning_of_params(config)
        self.facts = facts_of(config)
        self._model_fields: list[str] = []

    @property
    def time_limit(self) -> int | None:
        """The time limit of a training episode, if there is one."""
        limits = self.env.time_limit, self.config.training_time_limit
        return min(filter(None, limits), default=None)

    def initial_state(
        self, key: Array, hparams: Mapping[str, Any] | None, env_params: Any, policy: Policy | None
    ) -> tuple[TrainState, Array]:
        """Reset the environments and initialise the network. The arguments are `Trainer.init`'s.

        Returns:
            A state that still lacks the optimiser's and the extensions' parts, and the key that
            the network was initialised with.
        """
        config, env = self.config, self.env
        hparams, env_params = resolve_hparams(config, hparams), self._env_params(env_params)
        key, params_key, reset_key = jax.random.split(key, 3)
        reset_keys = replica_rows(jax.random.split(reset_key, config.num_envs * env.agents))
        first = env.unwrapped.reset(reset_keys, env_params)
        envs = env.started(first, reset_keys, env_params)
        if self.pool:
            envs = envs._replace(pool=self.pool.stored(first))
        obs_moments = env.observations.moments(envs.obs) if config.normalize_obs else None
        inputs = network_inputs(tuple(rows[:1] for rows in envs.obs), obs_moments)
        params = self.network.init(params_key, inputs)
        member, of_teams = each_network(self.network, params)
        for own in of_teams:
            deviations.start_at(member, own["actor"], hparams["initial_std"])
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
            state = with_policy(state, started_from(policy, self.policy(state)))
        return state, params_key

    def configured(self) -> Configured:
        """Return the config's own values, before any override."""
        hparams, facts = resolve_hparams(self.config, None), jnp.asarray(self.facts)
        return Configured(hparams, self._env_params(None), self._policy_settings, facts)

    def keep_fields_of(self, state: TrainState) -> None:
        """Have every state hold the fields of a model that `state` does, for a curriculum."""
        self._model_fields = named_in(state.env_params)

    def _env_params(self, given: Any) -> PyTree:
        return naming(self.env.params(given), self._model_fields)

    def with_config_changes(self, state: TrainState) -> TrainState:
        """Give a caller's state the values in which this config differs from the state's own."""
        check_one_agent(state)
        state = state.replace(env_params=self.env.normalized_params(state.env_params))
        return with_changes(state, self.configured())

    def ready_to_train(self, state: TrainState) -> TrainState:
        """Do as `with_config_changes`, after checking any hparams that the caller has put in.

        Starts that were kept under other settings are drawn again.
        """
        state = state.replace(hparams=resolve_hparams(self.config, state.hparams))
        state = self.with_config_changes(state)
        source = self.pool.source if isinstance(self.pool, KeptPool) else None
        if source == (state.envs.pool and state.envs.pool.source):
            return state
        return state.replace(envs=state.envs._replace(pool=self.new_starts(state.key_data)))

    def new_starts(self, key_data: Array) -> KeptStarts | None:
        """Draw the starts to keep, for a state with this key whose own are missing or outdated."""
        if not isinstance(self.pool, KeptPool):
            return None
        # The large constant keeps this key apart from the update's splits.
        key = jax.random.fold_in(from_key_data(key_data), 2**31 - 1)
        keys = replica_rows(jax.random.split(key, self.config.num_envs))
        return self.pool.stored(self.pool.env.reset(keys, self.env.params(None)))

    def policy(self, state: TrainState) -> Policy:
        """Return the state's policy in plain JAX, which runs anywhere and can be exported."""
        actions = self.env.actions(state.env_params)
        return Policy(
            params={part: x for part, x in state.params.items() if part != "extensions"},
            obs_moments=state.obs_moments,
            return_moments=state.return_moments,
            actions=with_distribution(actions, self.config.distribution),
            observations=self.env.observations,
            network=self.network,
            epsilon=self._epsilon(self.config, state),
            action_array=self.env.action_array,
        )

    def fast_policy(self, state: TrainState) -> Policy:
        """Return the state's policy, on the kernel's layers where the plan allows it."""
        return self.backend.fastest(self.policy(state))

    def training_policy(self, state: TrainState) -> Policy:
        """Return `fast_policy`, in the precision that the config trains in."""
        policy = self.fast_policy(state)
        if self.config.precision == "bfloat16":
            return policy.replace(network=self.network.in_bfloat16())
        return policy


def with_policy(state: TrainState, policy: Policy) -> TrainState:
    """Put a policy's parameters and normalisers into a state."""
    return state.replace(
        params=state.params | policy.params,
        obs_moments=policy.obs_moments,
        return_moments=policy.return_moments,
    )
