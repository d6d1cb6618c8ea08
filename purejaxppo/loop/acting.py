"""One step of acting in a batch of environments. Training, evaluating and recording all take it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from purejaxppo.agent.policy import Policy, frozen_forward
from purejaxppo.core.types import ActorOutput, EnvBatch, Flat, PyTree
from purejaxppo.envs.spec import EnvSpec, Outcome


class Decision(NamedTuple):
    env_action: PyTree  # as the environment receives it
    carry: PyTree  # the network's memory afterwards
    action: Array | None = None  # as it was sampled, before it was fitted to the bounds
    actor: ActorOutput | None = None  # what it was sampled from


Act = Callable[[Flat, PyTree, Any], Decision]  # from observations, a carry and noise


def act_with(policy: Policy) -> Act:
    """Call this before the loop. Noise comes from `policy.actions.noise`, or is 0 to be greedy."""
    forward = frozen_forward(policy)

    def act(obs: Flat, carry: PyTree, noise: Array | float) -> Decision:
        actor, _, carry, _ = forward(obs, carry)
        # To a meta-gradient the data is fixed, whether actions are discrete or continuous.
        action = jax.lax.stop_gradient(policy.actions.sample(actor, noise))
        return Decision(policy.actions.to_env(action), carry, action, actor)

    return act


def act_and_step(
    act: Act,
    env: EnvSpec,
    env_params: PyTree,
    envs: EnvBatch,
    carry: PyTree,
    noise: Any,
    keys: Array,
    *,
    restart: bool = False,
) -> tuple[EnvBatch, Decision, Outcome]:
    """Act in each environment. With `restart`, those whose episode ends start the next one."""
    decision = act(envs.obs, carry, noise)
    envs, outcome = env.step(keys, envs, decision.env_action, env_params, restart=restart)
    return envs, decision, outcome
