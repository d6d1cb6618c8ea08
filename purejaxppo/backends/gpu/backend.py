"""The back end for NVIDIA GPUs: the kernel for PPO's steps, and XLA for any others."""

from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

from purejaxppo.agent.distributions import Actions, MultiDiscreteActions
from purejaxppo.agent.observations import Observations
from purejaxppo.backends.base import Loss, Optimized, PPOLoss
from purejaxppo.backends.edits import loss_is_edited, network_is_edited
from purejaxppo.backends.gpu.plan import make_plan, size_obstacle
from purejaxppo.backends.gpu.primitive import say_why_not, take_steps
from purejaxppo.backends.gpu.update import Update
from purejaxppo.backends.update import Inputs
from purejaxppo.backends.xla import XLABackend
from purejaxppo.config import Config
from purejaxppo.core.types import Hparams, Params, PyTree
from purejaxppo.util.platforms import default_platform
from purejaxppo.util.replicas import replica_count


@dataclass(frozen=True)
class GPUBackend(XLABackend):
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
        if gradient_at is not None:
            described_by = None
        if not (described_by and minibatches is not None and _suits_kernel()):
            return super().minibatch_steps(
                loss, params, opt_state, batch, minibatches, hparams, gradient_at=gradient_at
            )
        policy, clip_value, function = described_by
        network: Any = policy.network
        precision = jax.config.jax_default_matmul_precision
        update = Update(make_plan(network, params, clip_value, precision), function, precision)
        inputs = Inputs(params, opt_state, minibatches, hparams, policy.replace(params={}), batch)
        return take_steps(update, inputs).optimized()


def _suits_kernel() -> bool:
    """Look for the obstacles that show only while an update is traced."""
    if replica_count() > 1:
        obstacle = "the GPU kernel can't average gradients across devices"
    elif loss_is_edited():
        obstacle = "PPO's update has been edited, and the GPU kernel has a copy of the original"
    else:
        return True
    if default_platform() == "gpu":  # a run on a CPU traces this shape too
        say_why_not(obstacle)
    return False


def obstacle_to_gpu(config: Config, observations: Observations, actions: Actions) -> str | None:
    """Say why the kernel can't train `config`, as a clause that can follow "because"."""
    if not isinstance(config.algorithm, str) or config.algorithm != "ppo":
        return "the GPU kernel is for algorithm='ppo'"
    if callable(config.optimizer):
        return "the GPU kernel is for optimizer='adam'"
    if not isinstance(config.network, str) or config.network != "mlp" or config.layer_norm:
        return "the GPU kernel is for network='mlp' without layer_norm"
    if config.activation not in ("tanh", "relu"):
        return f"the GPU kernel has tanh and relu, not {config.activation}"
    if config.precision != "float32":
        return "the GPU kernel is for precision='float32'"
    if observations.has_privileged:
        return "the GPU kernel gives actor and critic one input, and some of it is privileged"
    if isinstance(actions, MultiDiscreteActions) or getattr(actions, "squashed", False):
        return "the GPU kernel has no multi-discrete or squashed actions"
    if network_is_edited():
        return "the built-in networks or Adam have been edited, and the kernel has the originals"
    inputs = sum(x.categories or x.size for x in observations.fields if not x.is_mask)
    return size_obstacle(inputs, config.hidden_sizes, actions.size)
