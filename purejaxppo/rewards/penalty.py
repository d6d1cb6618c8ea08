"""Fine-tuning with a KL penalty to a frozen reference (Ziegler et al., 2019)."""

from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.policy import Policy, forward
from purejaxppo.config import Config, built_in_name, checks
from purejaxppo.config.parts import Settings, traced
from purejaxppo.core.carries import repeated, without_nan
from purejaxppo.core.normalize import settled
from purejaxppo.core.types import Hparams, PyTree, Rollout, StageState
from purejaxppo.envs import EnvSpec
from purejaxppo.loop.rewards import Rewritten, Stage
from purejaxppo.rewards.digests import digest_of
from purejaxppo.rewards.model import RewardModel
from purejaxppo.util.replicas import mean_across

_MAX_LOG_FACTOR = 7.0  # so that a long spell off target is soon undone


@dataclass(frozen=True, eq=False)
class KLPenalty(Settings):
    """As `Config.reward`, it starts from `reference`, and charges `beta * log(pi / reference)`.

    Args:
        reference: A `Policy` with the config's network.
        reward_model: The reward to charge it against. By default it is the environment's.
        beta: The penalty's first weight.
        desired_kl: The mean KL of a step that beta adapts to. Without it, beta stays.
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

    def _digest(self) -> str:
        return digest_of((self.reference, self.reward_model))

    def _stage(self, config: Config, env: EnvSpec) -> Stage:
        if (
            self.reference.epsilon is not None
            or built_in_name("algorithm", config.algorithm) == "q_learning"
        ):
            raise ValueError("KLPenalty compares probabilities, and Q-learning doesn't learn any.")
        expected, offered = (
            (observations, jax.tree.structure(actions))
            for observations, actions in (
                (self.reference.observations, self.reference.actions),
                (env.observations, env.default_actions),
            )
        )
        if expected != offered:
            raise ValueError(
                f"The reference has the spaces {expected}, but the config has {offered}."
            )
        inner = Stage() if self.reward_model is None else self.reward_model._stage(config, env)
        return _Penalised(self, config, inner)


class KLState(NamedTuple):
    reference: Policy
    inner: PyTree  # of the stage that gives the reward
    log_factor: Array  # on `reward.beta`, which so stays a hyperparameter


class _Penalised(Stage):
    """Its state for each environment is the reference's carry."""

    def __init__(self, settings: KLPenalty, config: Config, inner: Stage) -> None:
        self._reference, self._inner = settings.reference, inner
        is_scaled_alike = (self._reference.return_moments is not None) == config.normalize_reward
        self._keeps_critic = is_scaled_alike and settings.reward_model is None

    def first_policy(self) -> Policy:
        policy = self._reference
        if not self._keeps_critic:  # its values are of other rewards
            policy = policy.replace(network=policy.network.with_critic(False))
        if policy.obs_moments is None:
            return policy
        # New moments would move the policy from the reference, whatever the penalty.
        pairs = zip(policy.observations.fields, policy.obs_moments, strict=True)
        moments = (x if x is None or of.is_privileged else settled(x) for of, x in pairs)
        return policy.replace(obs_moments=tuple(moments))

    def init(self, key: Array, hparams: Hparams, num_envs: int) -> StageState:
        inner = self._inner.init(key, hparams, num_envs).common
        common = KLState(self._reference, inner, jnp.float32(0))
        return StageState(common, repeated(self._reference.initial_carry(), num_envs))

    def rewrite(
        self, state: StageState, rollout: Rollout, policy: Policy, hparams: Hparams, key: Array
    ) -> Rewritten:
        (reference, inner, log_factor), carry = state
        initial = reference.initial_carry()
        if rollout.counted is not None:  # every environment was reset
            carry = repeated(initial, rollout.ended.shape[1])
        ended = rollout.ended if reference.network.recurrent else None
        actor, _, carry = forward(reference, rollout.obs, carry, ended)
        # The sampled term, as the exact KL doesn't depend on the action and so blames none.
        log_ratio = rollout.log_prob - policy.actions.log_prob(actor, rollout.action)
        rewards, _, metrics = self._inner.rewrite(StageState(inner), rollout, policy, hparams, key)
        beta = hparams["reward.beta"] * jnp.exp(log_factor)

        kl = mean_across(policy.actions.kl(rollout.actor, actor).mean())
        excess = jnp.log(jnp.maximum(kl, 1e-30) / hparams["reward.desired_kl"])
        adapts = jnp.isfinite(hparams["reward.desired_kl"]) & jnp.isfinite(kl)
        log_factor += jnp.where(adapts, hparams["reward.adaptation_rate"] * excess.clip(-1, 1), 0)
        common = KLState(reference, inner, log_factor.clip(-_MAX_LOG_FACTOR, _MAX_LOG_FACTOR))
        state = StageState(common, without_nan(carry, initial))
        return rewards - beta * log_ratio, state, metrics | {"kl": kl, "beta": beta}
