"""A `ShardedTrainer`'s methods, compiled, with their arguments placed on its devices."""

from functools import partial
from typing import Any

import jax

from purejaxppo.backends.choice import Plan
from purejaxppo.core.types import PyTree, TrainState
from purejaxppo.scaling import hosts
from purejaxppo.scaling.sharding import BY_AGENT, RESULT_SPECS, STATE_SPECS, ShardedTrainer, padded
from purejaxppo.util.platforms import compiler_options, shaped_for


class Programs:
    """They take up to `capacity` agents. Fewer are padded, so that each compiles once."""

    def __init__(self, trainer: ShardedTrainer, capacity: int) -> None:
        self.trainer, self.size = trainer, trainer._devices.padded_size(capacity)
        self.capacity = capacity
        self._init = jax.jit(trainer.init, out_shardings=self._shardings(STATE_SPECS))
        run = partial(trainer.run, num_updates=1)
        self._run = jax.jit(run, out_shardings=self._shardings(RESULT_SPECS))
        self._evaluate: Any = None
        self._update: Any = None

    def suits(self, count: int) -> bool:
        """Say whether padding, or a second batch, would cost less than another compile."""
        return self.size / 2 <= self.trainer._devices.padded_size(count) <= self.size * 2

    def start(
        self, keys: Any, hparams: PyTree = None, env_params: PyTree = None, policy: PyTree = None
    ) -> TrainState:
        *arguments, policy = self._placed((keys, hparams, env_params, policy), BY_AGENT)
        state: TrainState = self._init(*arguments, policy=policy)
        return state

    def preview(self, keys: Any, hparams: PyTree = None, env_params: PyTree = None) -> TrainState:
        """Return the shapes of what `start` returns. They take no memory, and serve to compile."""
        arguments = self._placed((keys, hparams, env_params), BY_AGENT)
        return self._init.eval_shape(*arguments, policy=None)

    def shapes(self) -> TrainState:
        """Return those of a state with the config's own numbers. `start` reuses the trace."""
        keys = jax.ShapeDtypeStruct((self.size,), jax.eval_shape(jax.random.key, 0).dtype)
        return self._init.eval_shape(keys, None, None, policy=None)

    def plan(self) -> Plan:
        """Say what a kernel computes. Compiling later reuses the trace that this takes."""
        backend = self.trainer._trainer._backend
        if backend.plan.kernel:
            with shaped_for(self.trainer._devices.platform):
                self._run.trace(self.shapes())
        return backend.plan

    def place(self, state: TrainState) -> TrainState:
        """Put a state from a checkpoint on this mesh."""
        return self._placed(state, STATE_SPECS)

    def compiled_update(self, state: TrainState) -> Any:
        if self._update is None:
            platform = self.trainer._devices.platform
            with shaped_for(platform):  # which saves tracing the other shape
                self._update = self._run.lower(state).compile(compiler_options(platform))
        return self._update

    def evaluator(self, state: TrainState, keys: Any, episodes: int, greedy: bool) -> Any:
        """Return a compiled function from such a state to its `EpisodeStats`, on the device."""
        keys = self._placed(keys, BY_AGENT)
        if self._evaluate is None:
            jitted = jax.jit(self.trainer.evaluate, static_argnums=(2, 3))
            self._evaluate = jitted.lower(state, keys, episodes, greedy).compile()
        return lambda state: self._evaluate(state, keys)

    def _shardings(self, specs: PyTree) -> PyTree:
        mesh = self.trainer.mesh
        return jax.tree.map(partial(jax.NamedSharding, mesh), specs) if mesh.size > 1 else None

    def _placed(self, tree: PyTree, specs: PyTree) -> PyTree:
        """Every process has all of `tree`, and hands its own devices their parts."""
        tree = padded(jax.device_get(tree), self.size)
        if (shardings := self._shardings(specs)) is None:
            return tree
        return jax.tree.map(
            lambda x, sharding: jax.make_array_from_callback(x.shape, sharding, x.__getitem__),
            tree,
            jax.tree.broadcast(shardings, tree),
        )


def fetch(tree: PyTree, count: int) -> PyTree:
    """Return the first `count` agents, on the host."""
    return jax.tree.map(lambda x: x[:count], hosts.gathered(tree))
