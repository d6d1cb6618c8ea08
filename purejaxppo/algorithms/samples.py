"""What a minibatch is drawn from: single steps, or whole sequences for a recurrent network."""

from typing import NamedTuple

import jax
from jax import Array

from purejaxppo.agent.policy import Policy, forward
from purejaxppo.core.types import Flat, Outputs, PyTree, Rollout


class Samples(NamedTuple):
    """Every array has the samples on its first axis. A sequence has its steps on the second."""

    obs: Flat
    facts: PyTree  # what the algorithm knows of each step
    ended: Array | None = None
    first_carry: PyTree = ()

    @property
    def total(self) -> int:
        return len(self.obs[0])


def as_samples(policy: Policy, rollout: Rollout, facts: PyTree) -> Samples:
    """`facts` has the rollout's leading axes."""
    if policy.network.recurrent:
        obs, facts, ended = _swapped((rollout.obs, facts, rollout.ended))
        return Samples(obs, facts, ended, rollout.first_carry)
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), Samples(rollout.obs, facts))


def replay(policy: Policy, samples: Samples) -> tuple[Outputs, PyTree]:
    """What `policy` now says at each step of `samples`, and the facts of those steps."""
    if not policy.network.recurrent:
        return forward(policy, samples.obs), samples.facts
    obs, ended = _swapped((samples.obs, samples.ended))
    return forward(policy, obs, samples.first_carry, ended), facts_of(policy, samples)


def facts_of(policy: Policy, samples: Samples) -> PyTree:
    """With the leading axes that `replay` gives its outputs."""
    return _swapped(samples.facts) if policy.network.recurrent else samples.facts


def _swapped(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)
