"""The seam between an algorithm and whatever takes its gradient steps."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.networks import Network
from purejaxppo.agent.policy import Policy
from purejaxppo.core.types import Hparams, Metrics, Params, PyTree

# From parameters and a minibatch to the loss and the metrics of each sample.
Loss = Callable[[Params, PyTree], tuple[Array, Metrics]]


class PPOLoss(NamedTuple):
    """It says that a loss is exactly `PPO.loss`, and that its batch is a `Batch`.

    A kernel can't call a Python function, but with this record and `hparams` it needn't.
    """

    policy: Policy  # for its network, action distribution, masks and observation moments
    clip_value: bool
    function: Callable[..., tuple[Array, Metrics]]  # `PPO.loss`, to check a kernel against


class StepMetrics(NamedTuple):
    """What each gradient step measured, before it was taken."""

    names: tuple[str, ...]  # those of the loss, and "grad_norm"
    rows: Array  # `[steps, names]`, of means over each minibatch
    taken: Array  # `[steps]`
    skipped: Array  # `[steps]`, of those that were dropped because they were not finite

    def summary(self) -> Metrics:
        """Average each metric over the steps that were taken, and count those that were skipped."""
        means = self.rows.mean(axis=0, where=self.taken[:, None] > 0)
        skipped = self.skipped.sum().astype(jnp.int32)
        return dict(zip(self.names, means, strict=True)) | {"skipped_steps": skipped}


class Optimized(NamedTuple):
    params: Params
    opt_state: PyTree
    metrics: StepMetrics


class Backend(Protocol):
    """Every back end computes the same numbers, up to rounding, from the same state."""

    def network(self, network: Network) -> Network:
        """Return `network`, or a faster one with the same parameters and outputs."""

    def minibatch_steps(
        self,
        loss: Loss,
        params: Params,
        opt_state: PyTree,
        batch: PyTree,
        minibatches: Array | None,
        hparams: Hparams,
        *,
        described_by: PPOLoss | None = None,
        gradient_at: Params | None = None,
    ) -> Optimized:
        """Take all of an update's gradient steps on the mean of `loss`.

        Each step clips the gradient to `max_grad_norm`, and applies the optimiser. A step that is
        not finite is dropped. Once a loss's `approx_kl` passes `target_kl`, so are its step and
        all later ones. Replicas average their gradients and metrics first, so they decide alike.

        Args:
            loss: What to minimise.
            params: Where to start.
            opt_state: From `init_optimizer`, or from the last call.
            batch: Arrays with the samples on their first axis.
            minibatches: `[steps, size]` indices of samples, or None for one step on all of them.
            hparams: The update's numbers, with `learning_rate` already annealed.
            described_by: What `loss` is, if a kernel may compute it without calling it.
            gradient_at: Stale parameters to differentiate at, in place of the current ones.
        """
