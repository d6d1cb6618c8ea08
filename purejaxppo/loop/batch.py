"""What an update learns from: a rollout and its targets, as samples to draw minibatches from."""

from typing import Any, NamedTuple

import jax
from jax import Array

from purejaxppo.agent.policy import Policy, forward
from purejaxppo.core.types import ActorOutput, Flat, Outputs, Params, PyTree, Rollout


class Targets(NamedTuple):
    """What is estimated for each step of a rollout. Each is `[num_steps, num_envs]`."""

    advantage: Array
    target: Array  # for the critic
    value: Array | None = None  # the critic's, before the update
    weight: Array | None = None  # with mean 1, if the steps don't count alike


class Batch(NamedTuple):
    """Every array has the samples on its first axis, and stays fixed through an update's epochs.

    A sample is one step. For a recurrent network it is one environment's whole sequence, with the
    steps on the second axis. The compiler drops the arrays that a loss doesn't read.
    """

    obs: Flat
    action: Array
    log_prob: Array
    actor: ActorOutput  # that drew the action
    advantage: Array
    target: Array
    value: Array | None = None
    weight: Any = None
    ended: Array | None = None  # for sequences only, as is the next
    first_carry: PyTree = ()
    data: PyTree = None  # for the losses of extensions

    @property
    def size(self) -> int:
        return len(self.advantage)


def make_batch(policy: Policy, rollout: Rollout, targets: Targets, data: PyTree = None) -> Batch:
    steps = Batch(rollout.obs, rollout.action, rollout.log_prob, rollout.actor, *targets)
    steps = steps._replace(data=data)
    if policy.network.recurrent:
        return _swapped(steps._replace(ended=rollout.ended, first_carry=rollout.first_carry))
    batch: Batch = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), steps)
    return batch


def replay(policy: Policy, params: Params, batch: Batch) -> tuple[Outputs, Batch]:
    """Run the network with `params` on `batch`, and return its outputs beside the batch."""
    batch = as_replayed(policy, batch)
    return forward(policy.replace(params=params), batch.obs, batch.first_carry, batch.ended), batch


def as_replayed(policy: Policy, batch: Batch) -> Batch:
    """Lay `batch` out as the network's outputs are, which for sequences is time-major."""
    return _swapped(batch) if policy.network.recurrent else batch


def _swapped(batch: Batch) -> Batch:
    swapped: Batch = jax.tree.map(lambda x: x.swapaxes(0, 1), batch._replace(first_carry=()))
    return swapped._replace(first_carry=batch.first_carry)
