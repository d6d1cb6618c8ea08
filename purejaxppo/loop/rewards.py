"""From the environment's rewards to those that an update learns from."""

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.policy import Policy
from purejaxppo.core.normalize import reward_scale, update_moments
from purejaxppo.core.spikes import without_spikes
from purejaxppo.core.types import Hparams, Metrics, Rollout, StageState, TrainState
from purejaxppo.loop.episodes import track_episodes

Rewritten = tuple[Array, StageState, Metrics]


class Stage:
    """A stage rewrites a rollout's rewards before anything learns from them.

    This base class keeps the environment's rewards, and `Config.reward` builds the others.
    """

    def first_policy(self) -> Policy | None:
        """Return a policy to start from, unless `Trainer.init` is given one."""
        return None

    def init(self, key: Array, hparams: Hparams, num_envs: int) -> StageState:
        return StageState()

    def rewrite(
        self, state: StageState, rollout: Rollout, policy: Policy, hparams: Hparams, key: Array
    ) -> Rewritten:
        """Return the rewards to learn from, the stage's next state, and any metrics of its own."""
        return rollout.reward, state, {}


def prepare_rewards(
    stage: Stage, state: TrainState, rollout: Rollout, policy: Policy, hparams: Hparams, key: Array
) -> tuple[TrainState, Rollout, Metrics]:
    """Pass the rewards through the stage, cut their spikes, log episodes, and normalise."""
    rewards, reward_state, of_stage = stage.rewrite(
        state.reward_state, rollout, policy, hparams, stage_key(key)
    )
    moments, spikes = state.return_moments, jnp.int32(0)
    if moments is not None:
        rewards, spikes = without_spikes(rewards, moments)
    log, returns, of_episodes = track_episodes(state.episodes, rollout, rewards, hparams["gamma"])
    if moments is not None:
        moments = update_moments(moments, returns)
    state = state.replace(reward_state=reward_state, episodes=log, return_moments=moments)
    rollout = rollout._replace(reward=rewards / reward_scale(moments))
    return state, rollout, {**of_episodes, **of_stage, "spikes": spikes}


def stage_key(key: Array) -> Array:
    """No split of `key` gives this one, so a stage leaves the other random numbers as they were."""
    return jax.random.fold_in(key, 2**31 - 1)
