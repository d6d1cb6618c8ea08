"""What an update learns from: its samples, their minibatches, and how users see one."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.families import AnyActions
from purejaxppo.agent.policy import Policy, forward
from purejaxppo.core.types import ActorOutput, Flat, Outputs, Params, PyTree, Rollout

_ROUNDS = 3
_MIN_HEIGHT = 4  # a flatter grid, as of a prime, is little more than rotated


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


def minibatch_indices(key: Array, num_epochs: int, num_minibatches: int, size: int) -> Array:
    """Return `[num_epochs * num_minibatches, size]` indices, with each once in an epoch.

    The batch is laid out as a grid. Rotating every row, then every column, by its own random
    amount is a bijection (a Feistel round), and a few rounds mix the grid well.
    `jax.random.permutation` sorts, which is many times slower.
    """
    total = num_minibatches * size
    height = next(rows for rows in range(math.isqrt(total), 0, -1) if total % rows == 0)
    width = total // height
    if height < _MIN_HEIGHT:
        shuffle = jax.vmap(lambda key: jax.random.permutation(key, total))
        return shuffle(jax.random.split(key, num_epochs)).reshape(-1, size)

    salts = jax.random.bits(key, (_ROUNDS, 2, num_epochs, 1, 1), jnp.uint32)
    row, column = jnp.indices((height, width), jnp.uint32)
    for row_salt, column_salt in salts:
        column = (column + _hash(row ^ row_salt)) % width
        row = (row + _hash(column ^ column_salt)) % height
    return (row * width + column).astype(jnp.int32).reshape(-1, size)


def _hash(x: Array) -> Array:
    """This is MurmurHash3's finaliser, less one bit so that adding an index can't overflow."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return (x ^ (x >> 16)) >> 1


class Steps:
    """These are the steps of a minibatch, as your own objective sees them.

    Every attribute is `[minibatch]`, or `[num_steps, sequences]` with a recurrent network. The
    objective returns that shape too, and is maximised.

    Examples:
        >>> class Unclipped:
        ...     def objective(self, steps):
        ...         return steps.ratio * steps.advantage - 3 * steps.kl
        >>> train = make_train(config.replace(algorithm=Unclipped()))
    """

    def __init__(self, actions: AnyActions, actor: ActorOutput, old: Batch) -> None:
        self._actions, self._new, self._old = actions, actor, old

    @property
    def _actor(self) -> ActorOutput:
        return self._new

    @property
    def advantage(self) -> Array:
        """It is each action's advantage, normalised if `normalize_advantages` is on."""
        return self._old.advantage

    @cached_property
    def log_prob(self) -> Array:
        """It is each action's log-probability, under the policy being trained."""
        return self._actions.log_prob(self._actor, self._old.action)

    @cached_property
    def log_ratio(self) -> Array:
        """It is `log_prob`, less that under the policy that took the action."""
        return self.log_prob - self._old.log_prob

    @cached_property
    def ratio(self) -> Array:
        """It is each action's probability now, over that when it was taken."""
        return jnp.exp(self.log_ratio)

    @cached_property
    def kl(self) -> Array:
        """It is the exact KL(old, new) of the two action distributions."""
        return self._actions.kl(self._old.actor, self._actor)

    @cached_property
    def entropy(self) -> Array:
        """It is the new policy's entropy, which `ent_coef` already adds to the objective."""
        return self._actions.entropy(self._actor)
