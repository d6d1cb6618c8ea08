"""The seam for learned rewards: a stage that rewrites a rollout's, before all else reads them."""

from jax import Array

from purejaxppo.agent.policy import Policy
from purejaxppo.core.types import Hparams, Metrics, Rollout, StageState

Rewritten = tuple[Array, StageState, Metrics]


class Stage:
    """This one keeps the environment's rewards. `Config.reward` builds the others."""

    def first_policy(self) -> Policy | None:
        """To start from, unless `Trainer.init` is given one."""
        return None

    def init(self, key: Array, hparams: Hparams, num_envs: int) -> StageState:
        return StageState()

    def rewrite(
        self, state: StageState, rollout: Rollout, policy: Policy, hparams: Hparams, key: Array
    ) -> Rewritten:
        """The rewards to learn from, the stage's next state, and any metrics of its own."""
        return rollout.reward, state, {}
