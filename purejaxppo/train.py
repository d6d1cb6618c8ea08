"""Training: `Trainer.init`, then a scan of `Trainer._update`, whole or in chunks."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxppo.agent.fitting import playing_in
from purejaxppo.agent.observations import updated_obs_moments
from purejaxppo.agent.policy import Policy
from purejaxppo.algorithms import algorithm_class
from purejaxppo.algorithms.critic import extra_critic_steps, init_critic_optimizer
from purejaxppo.algorithms.recompute import learn_with_fresh_advantages
from purejaxppo.config import Config, as_config, checks
from purejaxppo.core.advantages import explained_variance
from purejaxppo.core.optimizers import with_weight_decay
from purejaxppo.core.types import OPTIONAL_METRICS, EpisodeStats, Metrics, TrainResult, TrainState
from purejaxppo.extensions.builtin import with_best_policy
from purejaxppo.extensions.chain import Extensions, Hooks
from purejaxppo.loop.evaluation import evaluate_policy
from purejaxppo.loop.matches import evaluation_env, play_match
from purejaxppo.loop.progress import scan_with_progress
from purejaxppo.loop.resets import cut_episodes, drop_lost_episodes
from purejaxppo.loop.rollout import make_batch, normalize_rewards
from purejaxppo.loop.setup import Setup
from purejaxppo.loop.validation import check_can_run, check_same_parts, static
from purejaxppo.util.keys import as_key, from_key_data
from purejaxppo.util.platforms import for_each_platform, tracing_for
from purejaxppo.util.replicas import replica_key, scan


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
        algorithm = algorithm_class(config)
        self.config = config
        self.setup = Setup(config, algorithm.epsilon)
        self.env, self.network, self.backend = (
            self.setup.env,
            self.setup.network,
            self.setup.backend,
        )
        self.extensions = Extensions(self.setup)
        self.algorithm = algorithm(self.setup, self.extensions)
        if config.extensions or config.log_info:  # their mistakes only show in an update
            with tracing_for("cpu"):
                after, _ = jax.eval_shape(lambda: self._update(self.init(jax.random.key(0))))
            self.setup.keep_fields_of(after)

    def init(
        self,
        key: Array,
        hparams: Mapping[str, Any] | None = None,
        env_params: Any = None,
        *,
        policy: Policy | None = None,
    ) -> TrainState:
        """Initialise the network, the optimiser and the environments.

        Args:
            key: One random key, typed or a `PRNGKey`.
            hparams: Scalars that replace any of the config's traced numbers. A value that is itself
                being traced can't be checked against its range.
            env_params: The environment's parameter object, or a dict of fields to override.
            policy: Parameters and normalisers to start from. A missing critic starts afresh.

        Returns:
            The state before the first update. The overrides stay in it.
        """
        state, params_key = self.setup.initial_state(as_key(key), hparams, env_params, policy)
        state = self.extensions.init(state, params_key, keeps_policy=policy is not None)
        state = self.algorithm.init(state)
        if self.config.extra_critic_steps:
            state = state.replace(critic_opt_state=init_critic_optimizer(self.algorithm, state))
        return jax.tree.map(jnp.copy, state)  # so that donating it can't delete a caller's arrays

    def run(self, state: TrainState, num_updates: int) -> TrainResult:
        """Train for more updates.

        Args:
            state: From `init`, `run` or a checkpoint. If it was made with another config, each
                hyperparameter or field of `env_params` that differs between the two configs takes
                this config's value. The others keep the state's.
            num_updates: How many to take. It is static under `jit`.

        Returns:
            The new state, and metrics of shape `[num_updates]`.
        """
        num_updates = checks.count("num_updates", static("num_updates", num_updates))
        check_can_run(state, self.config, self.env.agents, num_updates)
        try:
            return self._scan_updates(self.setup.ready_to_train(state), num_updates)
        except (AttributeError, TypeError, ValueError):
            check_same_parts(state, jax.eval_shape(self.init, jax.random.key(0)))
            raise

    def _scan_updates(self, state: TrainState, num_updates: int, bar: bool = False) -> TrainResult:
        def updates(state: TrainState) -> tuple[TrainState, Metrics]:
            if bar:
                return scan_with_progress(self._update, state, num_updates, self.config.batch_size)
            return scan(lambda state, _: self._update(state), state, length=num_updates)

        with self.env.original_errors():
            return TrainResult(*for_each_platform(updates, state))

    def _update(self, state: TrainState) -> tuple[TrainState, Metrics]:
        """Take one update. With no extensions, each call to `hooks` changes nothing."""
        config, algorithm = self.setup.config, self.algorithm
        next_key, rollout_key, update_key = jax.random.split(from_key_data(state.key_data), 3)
        rollout_key, learn_key = replica_key(rollout_key), replica_key(update_key)
        hooks = Hooks(self.extensions, state, update_key)
        state = drop_lost_episodes(self.setup, state)

        # 1. Schedule. The scheduled values hold for this update only.
        stored_hparams, stored_env_params = state.hparams, state.env_params
        if config.anneal_lr:
            left = jnp.maximum(config.num_updates - state.update_index, 0).astype(jnp.float32)
            annealed = state.hparams["learning_rate"] * (left / config.num_updates)
            state = state.replace(hparams=state.hparams | {"learning_rate": annealed})
        state = hooks.before_update(state)
        learning_rate = state.hparams["learning_rate"]

        # 2. Collect a rollout.
        policy = self.setup.training_policy(state)
        collected = algorithm.collect(state, policy, rollout_key)
        if config.stagger_resets or config.training_time_limit:
            collected = cut_episodes(self.setup, state, collected, rollout_key)
        rollout = collected.rollout

        # 3. Log its episodes, and normalise its rewards. In the rollouts after an outlier reward,
        # this may also set `ent_coef` to 0 for this update: see `core/spikes.py`.
        state, rewards = hooks.after_rollout(state, rollout)
        state, rollout, metrics = normalize_rewards(state, rollout, rewards, self.env.agents)

        # 4. Estimate the advantages, and the critic's targets.
        targets = algorithm.estimate_advantages(state, policy, rollout)

        # 5. Flatten the steps into a batch of samples.
        batch = make_batch(policy, rollout, targets)
        state, batch = hooks.after_advantages(state, policy, targets, batch)

        # 6. Learn: take epochs of minibatch gradient steps.
        learn = algorithm.learn
        if config.recompute_advantages:
            learn = partial(learn_with_fresh_advantages, algorithm, hooks, rollout, targets)
        state, losses = learn(state, policy, batch, learn_key)
        if config.extra_critic_steps:
            state, losses = extra_critic_steps(algorithm, state, policy, batch, losses, learn_key)
        if config.weight_decay:
            state = state.replace(params=with_weight_decay(config, state.params, learning_rate))
        # These moments change last, so that the loss saw observations just as the rollout did.
        obs_moments, obs_spikes = updated_obs_moments(state.obs_moments, rollout.obs)
        state = state.replace(obs_moments=obs_moments, envs=collected.envs, carry=collected.carry)

        # 7. Report the metrics.
        metrics = dict.fromkeys(OPTIONAL_METRICS, jnp.float32(jnp.nan)) | metrics | losses
        metrics["learning_rate"] = learning_rate
        metrics["spikes"] += obs_spikes
        if targets.value is not None:
            metrics["explained_variance"] = explained_variance(targets.value, targets.target)

        state = state.replace(hparams=stored_hparams, env_params=stored_env_params)
        state, metrics = hooks.after_update(state, metrics)
        key_data = jax.random.key_data(next_key)
        return state.replace(key_data=key_data, update_index=state.update_index + 1), metrics

    def evaluate(
        self,
        state: TrainState | Policy,
        key: Array,
        num_episodes: int = 128,
        greedy: bool | None = None,
        *,
        env_params: Any = None,
        opponent: Policy | None = None,
        team: str | None = None,
    ) -> EpisodeStats:
        """Play one whole episode in each of `num_episodes` environments.

        An episode is cut off after 100,000 steps, or at its time limit if that is later. In
        Gymnasium, one with no time limit may be cut off sooner, and a warning says how many were.
        With several agents the return is their mean, and a game is played against random moves.

        Args:
            state: The agent, and the `env_params` to play under. A `Policy` gets the config's.
            key: One random key.
            num_episodes: How many to play. It is static under `jit`.
            greedy: Whether to take the likeliest actions, or sample as in training. It is static.
                By default it is true, unless there is an `opponent`.
            env_params: Overrides of the state's. The fields that it names are not randomised.
            opponent: A policy to play against, from both seats. In a game, the agent moves first in
                the even episodes. With two teams, each episode is played both ways round from one
                start, and its return is the agent's two returns less the opponent's two.
            team: Give this team's return instead, with any `opponent` playing all the others.

        Returns:
            The return and the length of each episode.
        """
        num_episodes = checks.episodes("num_episodes", static("num_episodes", num_episodes))
        greedy = opponent is None if greedy is None else greedy
        greedy = checks.switch("greedy", static("greedy", greedy))
        opponent = None if opponent is None else self.setup.players.as_opponent(opponent)
        network = state.network if isinstance(state, Policy) else self.network
        env = evaluation_env(self.env, network, env_params)
        if isinstance(state, Policy):
            env_params = env.params(env_params)
            agent = playing_in(state, self.env.observations, self.env.actions(env_params))
        else:
            state = self.setup.with_config_changes(state)
            env_params = env.params(env_params, over=state.env_params)
            agent = self.setup.policy(state.replace(env_params=env_params))

        def play(key: Array) -> EpisodeStats:
            # A user's `Policy` always acts in plain JAX.
            policy = agent if isinstance(state, Policy) else self.backend.fastest(agent)
            if opponent or team is not None:
                players = policy, opponent
                return play_match(self.setup, env_params, players, team, key, num_episodes, greedy)
            return evaluate_policy(env, env_params, policy, key, num_episodes, greedy)

        with env.original_errors():
            stats: EpisodeStats = for_each_platform(play, as_key(key))
        return stats

    def policy(self, state: TrainState, *, best: bool = False) -> Policy:
        """Take the agent out of a state, to act with it, save it or export it.

        Args:
            state: One agent's state.
            best: Whether to take the policy with the best `eval_return`, and not the last.

        Returns:
            The network and its parameters, with the normalisers and the action bounds.
        """
        state = self.setup.with_config_changes(state)
        return self.setup.policy(with_best_policy(state) if best else state)


class TrainFunction(Protocol):
    def __call__(
        self, key: Array, hparams: Mapping[str, Any] | None = None, env_params: Any = None
    ) -> TrainResult: ...


def make_trainer(config: Config | Mapping[str, Any]) -> Trainer:
    """Build a `Trainer`. A bad config or environment raises `ValueError` before training compiles.

    Args:
        config: A `Config`, or a mapping with its keys or PureJaxRL's.

    Returns:
        The trainer, whose methods are pure functions of a key or a state.

    Examples:
        >>> make_trainer({"env": "Pendulum-v1", "num_envs": 4}).config.batch_size
        512
    """
    return Trainer(as_config(config))


def make_train(config: Config | Mapping[str, Any], *, progress: bool = False) -> TrainFunction:
    """Build a whole training run as one pure function, to `jax.jit` and `jax.vmap`.

    Args:
        config: A `Config`, or a mapping with its keys or PureJaxRL's.
        progress: Whether to show one bar for all the agents, in a terminal or a notebook. The
            program then calls back to Python, at most 51 times.

    Returns:
        `train(key, hparams=None, env_params=None)`, whose arguments mean what they do in
            `Trainer.init`. It gives a `TrainResult` whose metrics are `[config.num_updates]`.

    Examples:
        >>> train = jax.jit(jax.vmap(make_train(config)))
        >>> out = train(keys, {"learning_rate": jnp.logspace(-4, -2, 4)})
        >>> out.metrics["episode_return"].shape
        (4, 2)
    """
    trainer, progress = make_trainer(config), checks.switch("progress", progress)

    def train(
        key: Array, hparams: Mapping[str, Any] | None = None, env_params: Any = None
    ) -> TrainResult:
        return whole_run(trainer, key, hparams, env_params, progress)

    return train


def whole_run(
    trainer: Trainer,
    key: Array,
    hparams: Mapping[str, Any] | None,
    env_params: Any,
    progress: bool = False,
) -> TrainResult:
    """Run `init` and all the updates, with the same bits as a run in chunks."""
    state = trainer.init(key, hparams, env_params)
    # The no-op `where` makes `vmap` batch the hparams, as they are in a chunked run's state. The
    # barrier stops XLA from folding them into constants.
    always = state.key_data[0] == state.key_data[0]
    state = state.replace(hparams=optax.tree.where(always, state.hparams, state.hparams))
    state = jax.lax.optimization_barrier(state)
    return trainer._scan_updates(state, trainer.config.num_updates, progress)
