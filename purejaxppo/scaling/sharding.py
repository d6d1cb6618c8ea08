"""A batch of agents on several devices: `Trainer` under `vmap`, under `shard_map`."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxppo.agent.policy import Policy
from purejaxppo.backends.choice import Plan
from purejaxppo.config import Config, as_config
from purejaxppo.core.types import (
    EpisodeLog,
    EpisodeStats,
    ExtensionStates,
    PyTree,
    TrainResult,
    TrainState,
)
from purejaxppo.loop.validation import check_is_state
from purejaxppo.scaling import hosts
from purejaxppo.scaling.devices import ENVS, SEEDS, Devices, take_devices
from purejaxppo.train import Trainer, whole_run
from purejaxppo.util import replicas
from purejaxppo.util.platforms import compiler_options, shaped_for

BY_AGENT, BY_ENV = jax.P(SEEDS), jax.P(SEEDS, ENVS)
# The shapes are those of one device, so a state moves freely between meshes.
_BY_AGENT_ALONE: dict[str, Any] = {field.name: BY_AGENT for field in dataclasses.fields(TrainState)}
STATE_SPECS = TrainState(**_BY_AGENT_ALONE).replace(
    extensions=ExtensionStates(BY_AGENT, BY_ENV),
    envs=BY_ENV,
    carry=BY_ENV,
    episodes=EpisodeLog._make([BY_ENV] * 3 + [BY_AGENT] * 2),
)
RESULT_SPECS = TrainResult._make((STATE_SPECS, BY_AGENT))


class ShardedTrainer:
    """A sharded trainer is a `Trainer` for a batch of agents on several devices.

    Build it with `make_sharded_trainer`. Every array, given or returned, has the agents on its
    first axis, as under `jax.vmap`. The methods are pure, so apply `jax.jit` yourself. It has the
    attributes `config` and `mesh`.

    Examples:
        >>> out = jax.jit(make_sharded_trainer(config).train)(keys)
        >>> out.metrics["episode_return"].shape
        (4, 2)
    """

    def __init__(self, config: Config, devices: Devices) -> None:
        self.config, self.mesh = config, devices.mesh
        self.devices, self.unsharded = devices, Trainer(config)
        if self.mesh.size > 1 and self.unsharded.env.on_host:
            raise ValueError(
                "Gymnasium steps on the host, so it trains on one device. Set devices=1."
            )
        _check_shares(config, self.devices.per_agent, self.unsharded.network.recurrent)

    def train(
        self, keys: Array, hparams: Mapping[str, Any] | None = None, env_params: Any = None
    ) -> TrainResult:
        """Train the whole run, as `jax.vmap(make_train(config))` does."""
        train = partial(whole_run, self.unsharded)
        return self._spread(train, BY_AGENT, RESULT_SPECS, keys, hparams, env_params)

    def init(
        self,
        keys: Array,
        hparams: Mapping[str, Any] | None = None,
        env_params: Any = None,
        *,
        policy: Policy | None = None,
    ) -> TrainState:
        """Return the state before the first update, as `Trainer.init` does for each of `keys`."""

        def start(key: Array, hparams: Any, env_params: Any, policy: Any) -> TrainState:
            return self.unsharded.init(key, hparams, env_params, policy=policy)

        return self._spread(start, BY_AGENT, STATE_SPECS, keys, hparams, env_params, policy)

    def run(self, state: TrainState, num_updates: int) -> TrainResult:
        """Train for `num_updates` more updates, as `Trainer.run` does."""
        check_is_state(state)
        run = partial(self.unsharded.run, num_updates=num_updates)
        return self._spread(run, (STATE_SPECS,), RESULT_SPECS, state)

    def evaluate(
        self,
        state: TrainState,
        keys: Array,
        num_episodes: int = 128,
        greedy: bool = True,
        *,
        env_params: Any = None,
    ) -> EpisodeStats:
        """Play whole episodes with each agent, as `Trainer.evaluate` does."""
        check_is_state(state)

        def play(state: TrainState, key: Array, env_params: Any) -> EpisodeStats:
            return self.unsharded.evaluate(state, key, num_episodes, greedy, env_params=env_params)

        specs = (STATE_SPECS, BY_AGENT, BY_AGENT)
        return self._spread(play, specs, BY_AGENT, state, keys, env_params)

    def _spread(
        self, function: Callable[..., Any], in_specs: PyTree, out_specs: PyTree, *arguments: Any
    ) -> Any:
        as_replica = replicas.along(ENVS if self.devices.per_agent > 1 else None)
        count, mapped = _count_agents(arguments), jax.vmap(as_replica(function))
        if self.mesh.size == 1:
            return mapped(*arguments)
        # Unchecked, as the check would ask every loop in an environment to declare its axes.
        on_devices = jax.shard_map(
            lambda *shards: mapped(*_with_new_empties(shards)),
            mesh=self.mesh,
            in_specs=in_specs,
            out_specs=out_specs,
            check_vma=False,
        )
        sharded = jax.jit(lambda *arguments: _with_new_empties(on_devices(*arguments)))
        size = self.devices.padded_size(count)
        if size == count:
            return sharded(*arguments)
        return jax.tree.map(lambda x: x[:count], sharded(*padded(arguments, size)))


def make_sharded_trainer(
    config: Config | Mapping[str, Any], devices: int | None = None, devices_per_agent: int = 1
) -> ShardedTrainer:
    """Build a `ShardedTrainer`, which spreads a batch of agents over devices.

    Args:
        config: As for `make_train`.
        devices: How many to use, by default all. A CPU is split to suit, if JAX has not started.
        devices_per_agent: So many of them share out each agent's environments.

    Examples:
        >>> make_sharded_trainer(config, devices=1).mesh.axis_names
        ('seeds', 'envs')
    """
    return ShardedTrainer(as_config(config), take_devices(devices, devices_per_agent))


def padded(tree: PyTree, size: int) -> PyTree:
    """Repeat the agents of `tree` until there are `size`."""
    return jax.tree.map(lambda x: x if len(x) == size else x[np.arange(size) % len(x)], tree)


def _count_agents(arguments: PyTree) -> int:
    lengths = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(arguments)}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        found = ", ".join(str(length[0]) if length else "a scalar" for length in sorted(lengths))
        raise ValueError(
            f"Every array must have one entry for each agent on its first axis, but got: {found}. "
            "Keys come from jax.random.split(key, agents), and lists must be made arrays."
        )
    return int(lengths.pop()[0])


def _check_shares(config: Config, per_agent: int, recurrent: bool) -> None:
    if config.num_envs % per_agent:
        raise ValueError(
            f"devices_per_agent={per_agent} does not divide num_envs={config.num_envs}. The next "
            f"num_envs that it does is {config.num_envs + -config.num_envs % per_agent}."
        )
    workers = getattr(config.traits, "workers", 1)
    if config.num_envs % (workers * per_agent):
        raise ValueError(
            f"Each of {workers} workers needs environments on all of "
            f"devices_per_agent={per_agent}, so num_envs={config.num_envs} must be a multiple of "
            f"{workers * per_agent}."
        )
    size = (config.num_envs if recurrent else config.batch_size) // config.effective_minibatches
    if size % per_agent:
        raise ValueError(
            f"devices_per_agent={per_agent} does not divide the {size} "
            f"{'sequences' if recurrent else 'samples'} of a minibatch. Lower "
            f"num_minibatches={config.num_minibatches}, or raise num_envs={config.num_envs}."
        )


class Programs:
    """They take up to `capacity` agents. Fewer are padded, so that each compiles once."""

    def __init__(self, trainer: ShardedTrainer, capacity: int) -> None:
        self.config, self.devices, self.trainer = trainer.config, trainer.devices, trainer.unsharded
        self.capacity, self.size = capacity, trainer.devices.padded_size(capacity)
        self._init = jax.jit(trainer.init, out_shardings=self._shardings(STATE_SPECS))
        run = partial(trainer.run, num_updates=1)
        self._run = jax.jit(run, out_shardings=self._shardings(RESULT_SPECS))
        self._evaluate = jax.jit(trainer.evaluate, static_argnums=(2, 3))
        self._evaluation: Any = None
        self._update: Any = None

    def suits(self, count: int) -> bool:
        """Say whether padding, or a second batch, would cost less than another compile."""
        return self.size / 2 <= self.devices.padded_size(count) <= self.size * 2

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
        backend = self.trainer.backend
        if backend.plan.kernel:
            with shaped_for(self.devices.platform):
                self._run.trace(self.shapes())
        return backend.plan

    def place(self, state: TrainState) -> TrainState:
        """Put a state from a checkpoint on this mesh."""
        return self._placed(state, STATE_SPECS)

    def compiled_update(self, state: TrainState) -> Any:
        if self._update is None:
            platform = self.devices.platform
            with shaped_for(platform):  # which saves tracing the other shape
                self._update = self._run.lower(state).compile(compiler_options(platform))
        return self._update

    def evaluator(self, state: TrainState, keys: Any, episodes: int, greedy: bool) -> Any:
        """Return a compiled function from such a state to its `EpisodeStats`, on the device."""
        keys = self._placed(keys, BY_AGENT)
        if self._evaluation is None:
            self._evaluation = self._evaluate.lower(state, keys, episodes, greedy).compile()
        return lambda state: self._evaluation(state, keys)

    def _shardings(self, specs: PyTree) -> PyTree:
        mesh = self.devices.mesh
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


def _with_new_empties(tree: PyTree) -> PyTree:
    """XLA crashes on an empty array that crosses a shard_map's edge, and MJX's data has many."""
    return jax.tree.map(lambda x: x if x.size else jnp.zeros(x.shape, x.dtype), tree)
