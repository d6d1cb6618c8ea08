"""The plan: which kernel runs, if any, and why no faster one does.

`_plan_for_cpu` and `_plan_for_gpu` list every reason that follows from the config. The others show
only when an update is traced, and are in `Backend`. `purejaxppo info`, a run's log and its record
all print the same `Plan`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
from jax import Array

from purejaxppo.agent.distributions import MultiDiscreteActions
from purejaxppo.agent.families import AnyActions
from purejaxppo.agent.mixed import MixedActions
from purejaxppo.agent.networks import Network
from purejaxppo.agent.networks.builtin import ActorCritic
from purejaxppo.agent.networks.teams import TeamNetwork, each_network
from purejaxppo.agent.policy import Policy
from purejaxppo.backends.agreement import layers_agree, update_agrees
from purejaxppo.backends.arrays import METRICS, Inputs, PPOLoss
from purejaxppo.backends.cpu import library
from purejaxppo.backends.cpu.library import KernelUnavailableError
from purejaxppo.backends.cpu.network import fused_network
from purejaxppo.backends.cpu.update import fused_adam, fused_update
from purejaxppo.backends.gpu import launch
from purejaxppo.backends.gpu.plan import why_too_large
from purejaxppo.backends.gpu.steps import say_why_not, take_steps
from purejaxppo.config import Config, Transformer, built_in_name
from purejaxppo.config.extensions import extension_name, having_hook
from purejaxppo.core.sgd import Loss, Optimized, Optimizer, StepMetrics
from purejaxppo.core.types import Batch, Params, TrainState
from purejaxppo.util.platforms import default_platform, on_accelerator
from purejaxppo.util.replicas import replica_count

# Wider layers outgrow the cache, and XLA's blocked products catch up.
MAX_AUTO_WIDTH = 512


class Plan(NamedTuple):
    """How much a kernel computes: all of PPO's steps, a network's passes, or nothing."""

    level: Literal["update", "layers", "none"]
    reason: str | None = None  # why not more, as a clause that can follow "because"
    kernel: str | None = None  # "triton", or the C++ kernel's instruction set
    is_unbuilt: bool = False  # whether a kernel would run, had it been built

    def __str__(self) -> str:
        if self.level == "none":
            return f"plain JAX, because {self.reason}"
        if self.level == "layers":
            network = f"C++ ({self.kernel}) for the network"
            return f"plain JAX for the loss and {network}, because {self.reason}"
        if self.kernel == "triton":
            return "the GPU kernel, where there are enough agents"
        return f"the fused kernel, with {self.kernel} instructions"


class Backend:
    """The kernels, behind three calls: `fastest`, `optimizer` and `fused_steps`.

    The config sets the most that a kernel may do. Code can be patched at any time, so each trace
    compares it with the kernel, and lowers the plan if they differ.
    """

    def __init__(self, config: Config, network: Network, actions: AnyActions) -> None:
        self._config, self._platform = config, "gpu" if default_platform() == "gpu" else "cpu"
        self._plans = {
            "cpu": _plan_for_cpu(config, network, actions),
            "gpu": _plan_for_gpu(config, network, actions),
        }
        if self._platform == "gpu" and self.plan.kernel and (reason := launch.why_unavailable()):
            raise _refusal(reason)
        self._adopt(self._platform, self.plan)
        if config.kernel == "fused" and self._plans["cpu"].kernel:  # so that a refusal comes now
            inputs = network.observations.batch_shapes(1)
            self._check_layers(network, jax.eval_shape(network.init, jax.random.key(0), inputs))

    @property
    def plan(self) -> Plan:
        """The default device's plan. An edit to the code shows once an update is traced."""
        return self._plans[self._platform]

    def fastest(self, policy: Policy) -> Policy:
        """Return `policy`, or one with the same outputs whose layers are the kernel's."""
        network, each = each_network(policy.network, policy.params)
        if on_accelerator() or not self._check_layers(network, each[0]):
            return policy
        if isinstance(policy.network, TeamNetwork):
            return policy.replace(network=replace(policy.network, member=fused_network(network)))
        return policy.replace(network=fused_network(network))

    def optimizer(self, params: Params) -> Optimizer:
        """Return the config's optimiser at `params`, with the kernel's Adam if the plan has it."""
        if not on_accelerator() and (kernel := self._plans["cpu"].kernel):
            return Optimizer(self._config.optimizer, params, partial(fused_adam, kernel))
        return Optimizer(self._config.optimizer, params)

    def fused_steps(
        self,
        loss: Loss,
        algorithm_loss: Callable[..., Any],
        policy: Policy,
        state: TrainState,
        batch: Batch,
        minibatches: Array | None,
    ) -> Optimized | None:
        """Do what `sgd.descend` would in one call to a kernel, or return None if none may run.

        Args:
            loss: What to minimise.
            algorithm_loss: The method that `loss` was made from, to check the kernel against.
            policy: Its network, action distribution and observation moments are used.
            state: Its parameters, optimiser's state and hparams are used.
            batch: The samples.
            minibatches: The indices of each step's samples.
        """
        platform = "gpu" if on_accelerator() else "cpu"
        if minibatches is None or self._plans[platform].level != "update":
            return None
        hparams, record = state.hparams, PPOLoss(algorithm_loss, self._config.clip_value)
        inputs = Inputs(
            state.params, state.opt_state, minibatches, hparams, policy.replace(params={}), batch
        )
        if replica_count() > 1:
            reason = "only XLA can average one agent's gradients across devices"
        elif batch.data is not None:
            reason = "the kernel's approx_kl would count an extension's more_samples"
        elif not (
            _is_partial(loss, algorithm_loss, policy, hparams)
            and update_agrees(record, inputs, platform)
        ):
            reason = "PPO's update has been edited, and the kernel has the original"
        else:
            kernel = take_steps if platform == "gpu" else fused_update
            results = kernel(record.function, record.clip_value, inputs)
            return Optimized(results.params, results.opt_state, StepMetrics(METRICS, results.rows))
        layers = self._plans["cpu"]._replace(level="layers", reason=reason)
        self._adopt(platform, layers if platform == "cpu" else Plan("none", reason))
        return None

    def _check_layers(self, network: Network, params: Params) -> bool:
        """Say whether the CPU kernel's layers may run, and lower the plan if they differ."""
        if self._plans["cpu"].kernel and not layers_agree(fused_network(network), params):
            reason = "the network or Adam has been edited, and the kernel has the original"
            self._adopt("cpu", Plan("none", reason))
        return self._plans["cpu"].level != "none"

    def _adopt(self, platform: str, plan: Plan) -> None:
        """Store a plan. If the user asked for the kernel and it can't run, raise or warn."""
        if self._config.kernel == "fused" and platform == self._platform and plan.level == "none":
            if platform == "cpu":
                raise _refusal(plan.reason)
            say_why_not(plan.reason)
        self._plans[platform] = plan


def _is_partial(loss: Loss, function: Callable[..., Any], *arguments: Any) -> bool:
    """Say whether `loss` is `partial(function, *arguments)`, with nothing wrapped around it."""
    if not isinstance(loss, partial) or loss.func != function or loss.keywords:
        return False
    return [id(x) for x in loss.args] == [id(x) for x in arguments]


def _plan_for_cpu(config: Config, network: Network, actions: AnyActions) -> Plan:
    if reason := _why_no_cpu_kernel(config, network):
        return Plan("none", reason)
    try:
        kernel = library.instruction_sets()[0]
    except KernelUnavailableError as error:
        return Plan("none", f"the fused kernel is not built: {error}", is_unbuilt=True)
    reason = _unlike_ppo(config, actions)
    if not reason and network.observations.has_pixels:
        reason = "the kernel would hold a whole rollout's pixels as floats"
    return Plan("layers" if reason else "update", reason, kernel)


def _plan_for_gpu(config: Config, network: Network, actions: AnyActions) -> Plan:
    if reason := why_no_gpu_kernel(config, network, actions):
        return Plan("none", reason)
    try:
        library.instruction_sets()
        jax.local_devices(backend="cpu")
    except (KernelUnavailableError, RuntimeError) as error:
        return Plan("none", f"the GPU kernel is checked through the CPU's, but {error}")
    return Plan("update", None, "triton")


def _unlike_ppo(config: Config, actions: AnyActions) -> str | None:
    """Say why neither kernel holds the update."""
    if built_in_name("algorithm", config.algorithm) != "ppo":
        return "the kernel's loss is for algorithm='ppo'"
    if with_loss := having_hook(config.extensions, "loss"):
        return f"the extension {extension_name(with_loss[0])} adds a loss"
    if isinstance(actions, MixedActions):
        return "the kernel's loss has no Dict or Tuple of mixed actions"
    if callable(config.distribution):
        return "the distribution is a custom one"
    return "the optimiser is a custom one" if callable(config.optimizer) else None


def _why_no_cpu_kernel(config: Config, network: Network) -> str | None:
    if config.kernel == "xla":
        return "kernel='xla'"
    if (platform := default_platform()) != "cpu":
        return f"the fused kernels are for a CPU or a GPU, and the device is a {platform.upper()}"
    if not isinstance(network, ActorCritic):
        return "the fused kernel is for the built-in networks"
    if isinstance(network.layers.cell, Transformer):
        return "the fused kernel has no transformer"
    if network.layers.residual:
        return "the fused kernel has no residual network"
    if config.precision != "float32":
        return "the fused kernel multiplies in float32"
    if config.shared_trunk and network.has_distinct_critic:
        return "the fused kernel has no privileged observations or critic's layers beside a trunk"
    if config.traits.needs_higher_derivatives:
        return f"algorithm={config.algorithm!r} needs second or forward-mode derivatives"
    widest = max(
        [*config.hidden_sizes, *(network.critic_sizes or ()), network.layers.memory_size or 0]
    )
    if config.kernel == "auto" and widest > MAX_AUTO_WIDTH:
        return f"the fused kernel falls behind for layers wider than {MAX_AUTO_WIDTH}"
    return None


def why_no_gpu_kernel(config: Config, network: Network, actions: AnyActions) -> str | None:
    if config.kernel != "fused":
        return "kernel='xla'" if config.kernel == "xla" else "the GPU kernel needs kernel='fused'"
    if reason := _unlike_ppo(config, actions):
        return reason
    if config.distribution != "gaussian" or getattr(actions, "squashed", False):
        return "the GPU kernel has no Beta distribution or squash_actions"
    if config.state_dependent_std:
        return "the GPU kernel has no state_dependent_std"
    if config.optimizer != "adam":
        return "the GPU kernel has only Adam"
    if not isinstance(config.network, str) or config.network != "mlp" or config.layer_norm:
        return "the GPU kernel is for network='mlp' without layer_norm"
    if config.activation not in ("tanh", "relu"):
        return f"the GPU kernel has tanh and relu, not {config.activation}"
    if config.precision != "float32":
        return "the GPU kernel is for precision='float32'"
    assert isinstance(network, ActorCritic)
    if network.has_distinct_critic:
        return "the GPU kernel has no privileged observations or critic_hidden_sizes"
    if isinstance(actions, MultiDiscreteActions):
        return "the GPU kernel has no multi-discrete actions"
    fields = [field for field in network.observations.fields if not field.is_mask]
    inputs = sum(field.size * (field.categories or 1) for field in fields)
    return why_too_large(inputs, config.hidden_sizes, actions.size)


def _refusal(reason: str | None) -> ValueError:
    return ValueError(f"kernel='fused' can't be used, because {reason}. Set kernel='xla'.")
