"""Fine-tuning with a KL penalty to a frozen reference (Ziegler et al., 2019)."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.families import with_distribution
from purejaxppo.agent.policy import Policy, forward
from purejaxppo.config import Config, checks
from purejaxppo.config.parts import Settings, traced
from purejaxppo.core.carries import repeated, without_nan
from purejaxppo.core.normalize import settled
from purejaxppo.envs import EnvSpec
from purejaxppo.extensions.update import Update
from purejaxppo.rewards.archives import digest_of
from purejaxppo.rewards.model import RewardModel, learned_rewards_of

_MAX_LOG_FACTOR = 7.0  # bounds beta, so that it recovers quickly from a long time off target


@dataclass(frozen=True, eq=False)
class KLPenalty(Settings):
    """Fine-tuning from a reference policy, with a penalty for moving away from it.

    As `Config.reward`, it starts training from `reference`, and subtracts
    `beta * log(pi(a|s) / reference(a|s))` from each step's reward.

    Args:
        reference: The `Policy` to start from and stay near. It must have the config's network.
        reward_model: The reward that the penalty is subtracted from. By default it is the
            environment's.
        beta: The weight of the penalty, or its initial weight if it adapts.
        desired_kl: The target for the mean KL divergence per step. Without it, beta is constant.
        adaptation_rate: Each update multiplies beta by `(kl / desired_kl) ** adaptation_rate`.

    Examples:
        >>> train = make_train(config.replace(reward=rewards.KLPenalty(policy, beta=0.01)))
    """

    part = "reward"

    reference: Policy = field(repr=False)
    reward_model: RewardModel | None = field(default=None, repr=False)
    _: KW_ONLY
    beta: float = traced(0.1, checks.number(0))
    desired_kl: float | None = traced(None, checks.optional(checks.number(0, above=True, inf=True)))
    adaptation_rate: float = traced(0.2, checks.number(0))

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.reference, Policy):
            raise ValueError(f"reference must be a Policy, not {type(self.reference)}.")
        if not isinstance(self.reward_model, RewardModel | None):
            raise ValueError(f"reward_model must be a RewardModel, not {type(self.reward_model)}.")

    def content_digest(self) -> str:
        return digest_of((self.reference, self.reward_model))

    def make_stage(self, config: Config, env: EnvSpec) -> "_KLStage":
        if self.reference.epsilon is not None or config.traits.has_q_values:
            raise ValueError("KLPenalty compares probabilities, and Q-learning doesn't learn any.")
        actions = with_distribution(env.default_actions, config.distribution)
        expected = self.reference.observations, jax.tree.structure(self.reference.actions)
        offered = env.observations, jax.tree.structure(actions)
        if expected != offered:
            raise ValueError(
                f"The reference has the spaces {expected}, but the config has {offered}."
            )
        if self.reward_model is not None:
            self.reward_model.make_stage(config, env)  # raises if the model is for other spaces
        return _KLStage(self, config)


class KLState(NamedTuple):
    reference: Policy
    inner: RewardModel | None  # the reward model, if there is one
    log_factor: Array  # the adaptive factor on beta, kept apart so that beta can still be swept


class _KLStage:
    """The extension that applies a `KLPenalty`. Its `per_env` state is the reference's carry."""

    def __init__(self, settings: KLPenalty, config: Config) -> None:
        self._reference, self._model = settings.reference, settings.reward_model
        self._resets_every_update = config.traits.resets_every_update
        is_scaled_alike = (self._reference.return_moments is not None) == config.normalize_reward
        self._keeps_critic = is_scaled_alike and settings.reward_model is None

    def _first_policy(self) -> Policy:
        policy = self._reference
        if not self._keeps_critic:  # it predicts the returns of a different reward
            policy = policy.replace(network=policy.network.with_critic(False))
        if policy.obs_moments is None:
            return policy
        # Freeze the normaliser: updating it would move the policy, whatever the penalty.
        pairs = zip(policy.observations.fields, policy.obs_moments, strict=True)
        moments = (x if x is None or of.is_privileged else settled(x) for of, x in pairs)
        return policy.replace(obs_moments=tuple(moments))

    def init(self, update: Update) -> dict[str, Any]:
        return {
            "state": KLState(self._reference, self._model, jnp.float32(0)),
            "per_env": repeated(self._reference.network.initial_carry(), update.num_envs),
            "policy": self._first_policy(),
        }

    def after_rollout(self, update: Update) -> dict[str, Any]:
        state, carry = update.state, update.per_env
        reference, model, log_factor = state.reference, state.inner, state.log_factor
        actions, hparams = update.policy.actions, update.hparams
        initial = reference.network.initial_carry()
        if self._resets_every_update:
            carry = repeated(initial, update.num_envs)
        ended = update.ended if reference.network.recurrent else None
        outputs = forward(reference, update.policy.observations.flatten(update.obs), carry, ended)
        actor, carry = outputs.actor, outputs.carry
        # Penalise the sampled log ratio. The exact KL is the same for every action in a state, so
        # it would give the policy gradient nothing to tell them apart by.
        log_ratio = update.log_prob - actions.log_prob(actor, update.action)
        learned: dict[str, Any] = {} if model is None else learned_rewards_of(model, update)
        beta = hparams["reward.beta"] * jnp.exp(log_factor)

        kl = update.mean(actions.kl(update.action_distribution, actor))
        excess = jnp.log(jnp.maximum(kl, 1e-30) / hparams["reward.desired_kl"])
        adapts = jnp.isfinite(hparams["reward.desired_kl"]) & jnp.isfinite(kl)
        log_factor += jnp.where(adapts, hparams["reward.adaptation_rate"] * excess.clip(-1, 1), 0)
        return {
            "reward": learned.get("reward", update.reward) - beta * log_ratio,
            "state": KLState(reference, model, log_factor.clip(-_MAX_LOG_FACTOR, _MAX_LOG_FACTOR)),
            "per_env": without_nan(carry, initial),
            "metrics": {**learned.get("metrics", {}), "kl": kl, "beta": beta},
        }
