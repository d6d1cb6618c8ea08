"""PPO's loss with another objective in the place of the clipped one."""

from abc import abstractmethod

from jax import Array

from purejaxppo.agent.policy import Policy
from purejaxppo.algorithms.ppo import PPO
from purejaxppo.core.losses import approx_kl
from purejaxppo.core.types import Hparams, Metrics, Params
from purejaxppo.loop.batch import Batch, replay
from purejaxppo.loop.steps import Steps


class Surrogate(PPO):
    """A subclass writes `objective`, and keeps PPO's advantages, epochs, value loss and entropy."""

    @abstractmethod
    def objective(self, steps: Steps, hparams: Hparams) -> Array:
        """Return what to maximise at each step."""

    def loss(
        self, policy: Policy, hparams: Hparams, params: Params, minibatch: Batch
    ) -> tuple[Array, Metrics]:
        new, old = replay(policy, params, minibatch)
        steps = Steps(policy.actions, new.actor, old)
        loss = policy_loss = -self.objective(steps, hparams)
        metrics = {"policy_loss": policy_loss}
        if old.value is not None:
            metrics["value_loss"] = self.value_loss(new.value, old, hparams)
            loss += hparams["vf_coef"] * metrics["value_loss"]
        metrics["entropy"] = steps.entropy
        if "target_kl" not in self.config._ignored:
            metrics["approx_kl"] = approx_kl(steps.log_ratio)
        return loss - hparams["ent_coef"] * steps.entropy, metrics
