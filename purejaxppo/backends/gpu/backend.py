"""The back end for NVIDIA GPUs: the kernel for PPO's steps, and XLA for any others."""

from dataclasses import dataclass
from typing import Any

import jax

from purejaxppo.agent.distributions import MultiDiscreteActions
from purejaxppo.agent.families import AnyActions
from purejaxppo.agent.observations import Observations
from purejaxppo.backends.base import PPOLoss
from purejaxppo.backends.edits import loss_is_edited, network_is_edited
from purejaxppo.backends.gpu.plan import make_plan, size_obstacle
from purejaxppo.backends.gpu.primitive import say_why_not, take_steps
from purejaxppo.backends.gpu.update import Update
from purejaxppo.backends.update import Inputs, KernelBackend, Results, own_loss
from purejaxppo.config import Config
from purejaxppo.util.platforms import default_platform
from purejaxppo.util.replicas import replica_count


@dataclass(frozen=True)
class GPUBackend(KernelBackend):
    def _take_whole(self, loss: PPOLoss, inputs: Inputs) -> Results:
        network: Any = loss.policy.network
        precision = jax.config.jax_default_matmul_precision
        plan = make_plan(network, inputs.params, loss.clip_value, precision)
        return take_steps(Update(plan, loss.function, precision), inputs)

    def _suits_kernel(self, loss: PPOLoss) -> bool:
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


def obstacle_to_gpu(config: Config, observations: Observations, actions: AnyActions) -> str | None:
    """Say why the kernel can't train `config`, as a clause that can follow "because"."""
    if not isinstance(config.algorithm, str) or config.algorithm != "ppo":
        return "the GPU kernel is for algorithm='ppo'"
    if own := own_loss(config):
        return f"{own}, and the GPU kernel has only PPO's loss"
    if config.optimizer != "adam":
        return "the GPU kernel is for optimizer='adam'"
    if not isinstance(config.network, str) or config.network != "mlp" or config.layer_norm:
        return "the GPU kernel is for network='mlp' without layer_norm"
    if config.activation not in ("tanh", "relu"):
        return f"the GPU kernel has tanh and relu, not {config.activation}"
    if config.precision != "float32":
        return "the GPU kernel is for precision='float32'"
    if config.critic_hidden_sizes is not None:
        return "the GPU kernel gives actor and critic the same hidden_sizes"
    if observations.has_privileged:
        return "the GPU kernel gives actor and critic one input, and some of it is privileged"
    if isinstance(actions, MultiDiscreteActions) or getattr(actions, "squashed", False):
        return "the GPU kernel has no multi-discrete or squashed actions"
    if network_is_edited():
        return "the built-in networks or Adam have been edited, and the kernel has the originals"
    inputs = sum(x.categories or x.size for x in observations.fields if not x.is_mask)
    return size_obstacle(inputs, config.hidden_sizes, actions.size)
