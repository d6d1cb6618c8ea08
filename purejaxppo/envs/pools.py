"""Pools of starts, from which training restarts the episodes of a task whose reset is costly.

An accelerator can't afford such a reset at every step, and to compute it only where an episode has
ended, the host would have to wait for the device. A pool costs the same in every update instead.
Each start in it is a true draw of the reset, with the params that `randomize` drew for it.

A suite's adapter asks for a pool in `Traits.pool`. Evaluation and recording never use one.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from purejaxppo.core.types import EnvBatch, PyTree
from purejaxppo.envs.check import abstract_key
from purejaxppo.envs.model_params import named_in
from purejaxppo.envs.settling import Carry, SlicedReset
from purejaxppo.envs.spec import EnvSpec, restart_lazily
from purejaxppo.util.keys import UNROLLED, from_key_data
from purejaxppo.util.platforms import full_precision, on_accelerator

# A drawn pool has a start for this many steps of each environment, as Craftax's own trainer has.
_STEPS_PER_START = 16
# A kept pool settles new starts for one of this many groups of environments at a time, and by
# default by one step for this many steps of the rollout. That is 1/64 of the rollout's simulation.
_GROUPS, _STEPS_PER_SETTLING_STEP = 2, 32


@dataclass(frozen=True)
class Pool(ABC):
    """The source of an environment's starts in training.

    Attributes:
        env: The environment.
        num_steps: The length of a rollout.
    """

    env: EnvSpec
    num_steps: int

    @abstractmethod
    def open(self, envs: EnvBatch, params: PyTree, key: Array) -> tuple[EnvSpec, EnvBatch]:
        """Return a spec that restarts episodes from the pool, and the batch to begin a rollout."""

    def under(self, params: PyTree) -> "Pool":
        """Return the pool to use in an update with these params."""
        return self

    def stored(self, first: EnvBatch) -> PyTree:
        """Return what a state keeps in `EnvBatch.pool`, given a new start for each environment."""
        return None

    def refreshed(self, stored: PyTree, params: PyTree, key: Array, update_index: Array) -> PyTree:
        """Return what a state keeps after one more update."""
        return stored


@dataclass(frozen=True)
class DrawnPool(Pool):
    """A pool that is drawn anew in each update, under that update's params, and is never stored.

    The environments share it, and take its starts in the order in which their episodes end. A start
    serves twice only if more episodes end in one rollout than the pool has starts.
    """

    def open(self, envs: EnvBatch, params: PyTree, key: Array) -> tuple[EnvSpec, EnvBatch]:
        count = len(envs.obs[0])
        episode = max(min(_STEPS_PER_START, self.env.time_limit or _STEPS_PER_START), 1)
        size = count * math.ceil(self.num_steps / episode)

        def draw(numbers: Array) -> EnvBatch:
            return self.env.reset(jax.vmap(jax.random.fold_in, (None, 0))(key, numbers), params)

        # A start is defined by its number, so a CPU can compute only those that are taken. That
        # is worth a loop in each step only for a costly reset.
        ahead = None
        if on_accelerator() or not self.env.traits.has_costly_reset:
            # In blocks, since a reset needs more memory than its result.
            blocks = jax.lax.map(draw, jnp.arange(size, dtype=jnp.int32).reshape(-1, count))
            ahead = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), blocks)

        def restart(envs: EnvBatch, ended: Array) -> EnvBatch:
            taken, envs = envs.pool, envs._replace(pool=None)
            numbers = (taken + ended.cumsum(dtype=jnp.int32) - 1) % size
            if ahead is None:
                envs = restart_lazily(envs, ended, lambda rows: draw(numbers[rows]), (key, params))
            else:
                envs = _where(ended, jax.tree.map(lambda x: x[numbers], ahead), envs)
            return envs._replace(pool=taken + ended.sum(dtype=jnp.int32))

        return replace(self.env, restart=restart), envs._replace(pool=jnp.int32(0))


class KeptStarts(struct.PyTreeNode):
    """The state of a `KeptPool`. Every array has a row for each environment."""

    ready: EnvBatch  # where the environment's next episode starts
    key_data: Array  # of the draw that is to replace it
    progress: Array  # the simulator steps that this draw has settled for
    carry: Carry  # the simulator's state after them
    source: str = struct.field(pytree_node=False)  # as in `KeptPool`


@dataclass(frozen=True)
class KeptPool(Pool):
    """A pool with one start for each environment, which serves until its replacement is ready.

    It is for resets that let a simulator settle. Their cost is a long chain of steps, however few
    environments take part, so each update advances a few new draws by a few of those steps.

    Attributes:
        source: The settings that a start depends on. Starts from another source must be redrawn.
        lifetime: The config's `start_lifetime`.
    """

    source: str
    lifetime: int | None = None

    def under(self, params: PyTree) -> Pool:
        # A caller or a curriculum may name a field of the model, which the kept starts ignore.
        return DrawnPool(self.env, self.num_steps) if named_in(params) else self

    def open(self, envs: EnvBatch, params: PyTree, key: Array) -> tuple[EnvSpec, EnvBatch]:
        ready = envs.pool.ready
        spec = replace(self.env, restart=lambda envs, ended: _where(ended, ready, envs))
        return spec, envs._replace(pool=None)

    def stored(self, first: EnvBatch) -> KeptStarts:
        reset, count = _sliced_reset(self.env), len(first.obs[0])
        finished = jnp.zeros(2, jnp.uint32), jnp.int32(reset.length), reset.empty_carry()
        key_data, progress, carry = jax.tree.map(lambda x: jax.lax.broadcast(x, [count]), finished)
        return KeptStarts(first, key_data, progress, carry, self.source)

    def refreshed(
        self, stored: KeptStarts, params: PyTree, key: Array, update_index: Array
    ) -> KeptStarts:
        reset = _sliced_reset(self.env)
        groups, steps = self._pace(reset.length)

        def settle(row: KeptStarts, new_key: Array) -> KeptStarts:
            is_first = row.progress + steps > reset.length
            key_data = jnp.where(is_first, jax.random.key_data(new_key), row.key_data)
            progress = jnp.where(is_first, 0, row.progress) + steps
            start, carry = reset.advance(
                from_key_data(key_data), params, row.carry, is_first, steps
            )
            ready = optax.tree.where(progress == reset.length, start, row.ready)
            return KeptStarts(ready, key_data, progress, carry, row.source)

        # A group has its turn for as many updates as a draw takes.
        count = len(stored.progress)
        size = math.ceil(count / groups)
        group = update_index // (reset.length // steps) % math.ceil(count / size)
        first = jnp.minimum(group * size, count - size)
        rows = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, first, size), stored)
        with full_precision():
            rows = jax.vmap(settle)(rows, jax.random.split(key, size))
        put_back = partial(jax.lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
        refreshed: KeptStarts = jax.tree.map(put_back, stored, rows)
        return refreshed

    def _pace(self, length: int) -> tuple[int, int]:
        """Return the number of groups, and the settling steps in an update, of `length` in all."""
        divisors = [n for n in range(1, length + 1) if length % n == 0]
        if self.lifetime is None:
            most = math.ceil(self.num_steps / _STEPS_PER_SETTLING_STEP)
            return _GROUPS, max(n for n in divisors if n <= most)
        updates = self.lifetime // self.num_steps
        if updates < _GROUPS:
            return 1, length
        return _GROUPS, min(n for n in divisors if _GROUPS * length // n <= updates)


def pool_for(env: EnvSpec, num_steps: int, source: str, lifetime: int | None) -> Pool | None:
    """Return the pool that an environment's adapter asks for. The arguments are its attributes."""
    if env.traits.pool == "kept" and not named_in(env.default_params):
        reset = _sliced_reset(env)
        # The params may change at any update, and a start that read them would then be out of date.
        if reset.length and not reset.reads_params:
            return KeptPool(env, num_steps, source, lifetime)
    return DrawnPool(env, num_steps) if env.traits.pool else None


def _sliced_reset(env: EnvSpec) -> SlicedReset:
    with full_precision():
        return SlicedReset(env.reset_one, abstract_key(UNROLLED), env.params(None))


def _where(ended: Array, starts: EnvBatch, envs: EnvBatch) -> EnvBatch:
    chosen: EnvBatch = jax.vmap(optax.tree.where)(ended, starts, envs)
    return chosen
