"""The CPU's back end: PPO's whole update in C++, or for another loss, the network and Adam."""

from dataclasses import dataclass
from functools import partial

from purejaxppo.agent.distributions import Actions
from purejaxppo.agent.networks import Network
from purejaxppo.agent.networks.builtin import ActorCritic
from purejaxppo.backends.base import PPOLoss
from purejaxppo.backends.cpu.adam import fused_adam
from purejaxppo.backends.cpu.network import FusedNetwork
from purejaxppo.backends.cpu.update import fused_update
from purejaxppo.backends.edits import loss_is_edited, network_is_edited
from purejaxppo.backends.optimizer import Optimizer
from purejaxppo.backends.update import Inputs, KernelBackend, Results
from purejaxppo.config import Config
from purejaxppo.core.types import Params
from purejaxppo.util.platforms import default_platform
from purejaxppo.util.replicas import replica_count, shardable

# Wider layers outgrow the cache, and XLA's blocked products catch up.
MAX_AUTO_WIDTH = 512


@dataclass(frozen=True)
class CPUBackend(KernelBackend):
    instruction_set: str = "baseline"

    def network(self, network: Network) -> Network:
        return FusedNetwork(**vars(network), instruction_set=self.instruction_set)

    def _take_whole(self, loss: PPOLoss, inputs: Inputs) -> Results:
        results: Results = shardable(partial(fused_update, loss.function, loss.clip_value))(inputs)
        return results

    def _suits_kernel(self, loss: PPOLoss) -> bool:
        """Replicas must exchange gradients at every step, which only XLA can do."""
        actions = loss.policy.actions
        is_usual = isinstance(actions, Actions) and not getattr(actions, "squashed", False)
        is_known = is_usual and self.optimizer == "adam"
        return is_known and replica_count() == 1 and not loss_is_edited()

    def _optimizer(self, params: Params) -> Optimizer:
        return Optimizer(self.optimizer, params, partial(fused_adam, self.instruction_set))


def obstacle_to_cpu(config: Config, network: Network) -> str | None:
    """Say why this back end can't train `config`, as a clause that can follow "because"."""
    if (platform := default_platform()) != "cpu":
        return f"the fused kernels are for a CPU or a GPU, and the device is a {platform.upper()}"
    if not isinstance(network, ActorCritic):
        return "the fused kernel is for the built-in networks"
    if network.layers.cell:
        return "the fused kernel has no LSTM or transformer"
    if network_is_edited():
        return "the built-in networks or Adam have been edited, and the kernel has the originals"
    if config.precision != "float32":
        return "the fused kernel multiplies in float32"
    if config.shared_trunk and network.has_own_critic:
        return "the fused kernel has no privileged observations or critic's layers beside a trunk"
    if config._traits.needs_higher_derivatives:
        return f"algorithm={config.algorithm!r} needs second or forward-mode derivatives"
    widest = max(
        [*config.hidden_sizes, *(network.critic_sizes or ()), network.layers.memory_size or 0]
    )
    if config.kernel == "auto" and widest > MAX_AUTO_WIDTH:
        return f"the fused kernel falls behind for layers wider than {MAX_AUTO_WIDTH}"
    return None
