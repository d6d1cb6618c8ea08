"""Training a batch of agents on several devices: `Trainer` under `vmap`, under `shard_map`."""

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
from purejaxppo.util.platforms import compiler_options, tracing_for

BY_AGENT: Any = jax.P(SEEDS)
BY_ENV: Any = jax.P(SEEDS, ENVS)
# A state has the same shapes on every mesh, so a checkpoint opens on any number of devices.
STATE_SPECS = TrainState(**{x.name: BY_AGENT for x in dataclasses.fields(TrainState)}).replace(
    extensions=ExtensionStates(common=BY_AGENT, by_env=BY_ENV),
    envs=BY_ENV,
    carry=BY_ENV,
    episodes=EpisodeLog(
        returns=BY_ENV,
        discounted_returns=BY_ENV,
        lengths=BY_ENV,
        mean_return=BY_AGENT,
        mean_length=BY_AGENT,
    ),
)
RESULT_SPECS = TrainResult(state=STATE_SPECS, metrics=BY_AGENT)


class ShardedTrainer:
    """A `Trainer` for a batch of agents on several devices.

    Build one with `make_sharded_trainer`. Every array that a method takes or returns has the
    agents on its first axis, as under `jax.vmap`. The methods are pure, so apply `jax.jit`
    yourself.

    Attributes:
        config: The `Config`.
        mesh: The `jax.sharding.Mesh`, with the axes `"seeds"` and `"envs"`.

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
        _check_divisible(config, self.devices.per_agent, self.unsharded.network.recurrent)

    def train(
        self, keys: Array, hparams: Mapping[str, Any] | None = None, env_params: Any = None
    ) -> TrainResult:
        """Train every agent for the whole run, as `jax.vmap(make_train(config))` does.

        Args:
            keys: A random key for each agent.
            hparams: Overrides of the config's traced numbers, each with a value for each agent.
            env_params: The environment's parameters, or a dict of fields to override, likewise.

        Returns:
            A `TrainResult` whose metrics have the shape `[agents, config.num_updates]`.
        """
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
        """Initialise every agent, as `Trainer.init` does for one.

        Args:
            keys: A random key for each agent.
            hparams: Overrides of the config's traced numbers, each with a value for each agent.
            env_params: The environment's parameters, or a dict of fields to override, likewise.
            policy: A batch of policies to start from, one for each agent.

        Returns:
            The `TrainState` before the first update.
        """

        def start(key: Array, hparams: Any, env_params: Any, policy: Any) -> TrainState:
            return self.unsharded.init(key, hparams, env_params, policy=policy)

        return self._spread(start, BY_AGENT, STATE_SPECS, keys, hparams, env_params, policy)

    def run(self, state: TrainState, num_updates: int) -> TrainResult:
        """Continue training every agent, as `Trainer.run` does for one.

        Args:
            state: A batch of states, from `init`, `run` or a checkpoint.
            num_updates: The number of further updates. It is static under `jit`.

        Returns:
            A `TrainResult` whose metrics have the shape `[agents, num_updates]`.
        """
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
        """Play whole episodes with every agent, as `Trainer.evaluate` does with one.

        Args:
            state: A batch of states.
            keys: A random key for each agent.
            num_episodes: The number of episodes for each agent. It is static under `jit`.
            greedy: Whether to take the most likely actions, instead of sampling. It is static.
            env_params: Overrides of the state's, each with a value for each agent.

        Returns:
            `EpisodeStats`, whose `returns` and `lengths` have the shape `[agents, num_episodes]`.
        """
        check_is_state(state)

        def play(state: TrainState, key: Array, env_params: Any) -> EpisodeStats:
            return self.unsharded.evaluate(state, key, num_episodes, greedy, env_params=env_params)

        specs = (STATE_SPECS, BY_AGENT, BY_AGENT)
        return self._spread(play, specs, BY_AGENT, state, keys, env_params)

    def _spread(
        self, function: Callable[..., Any], in_specs: PyTree, out_specs: PyTree, *arguments: Any
    ) -> Any:
        """Call a function of one agent on a batch, padded so that every mesh row gets as many."""
        as_replica = replicas.along(ENVS if self.devices.per_agent > 1 else None)
        count, mapped = _count_agents(arguments), jax.vmap(as_replica(function))
        if self.mesh.size == 1:
            return mapped(*arguments)
        # `check_vma` would require every loop in an environment to declare its varying axes.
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
    """Build a trainer that spreads a batch of agents over several devices.

    Args:
        config: A `Config`, or a mapping with its keys or PureJaxRL's.
        devices: The number of devices to use. By default, all of them. A CPU is split into this
            many, provided that JAX has not yet run anything.
        devices_per_agent: The number of devices that split each agent's environments.

    Returns:
        A `ShardedTrainer`.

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


def _check_divisible(config: Config, per_agent: int, recurrent: bool) -> None:
    """Check that the environments and the minibatches split evenly over an agent's devices."""
    if config.num_envs % per_agent:
        raise ValueError(
            f"devices_per_agent={per_agent} does not divide num_envs={config.num_envs}. The next "
            f"num_envs that it divides is {config.num_envs + -config.num_envs % per_agent}."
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
    """A sharded trainer's jitted `init`, single update and evaluation, for runs and sweeps.

    Each program is compiled once, for a batch of `size` agents: `capacity`, rounded up to fill the
    mesh. A smaller batch is padded with repeats, which `fetch` drops again. `trainer` is the plain
    `Trainer` of one agent.
    """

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
        """Say whether reusing these programs for `count` agents is cheaper than compiling again."""
        return self.size / 2 <= self.devices.padded_size(count) <= self.size * 2

    def start(
        self, keys: Any, hparams: PyTree = None, env_params: PyTree = None, policy: PyTree = None
    ) -> TrainState:
        """Initialise the agents on the devices. The arguments are `ShardedTrainer.init`'s."""
        *arguments, policy = self._placed((keys, hparams, env_params, policy), BY_AGENT)
        state: TrainState = self._init(*arguments, policy=policy)
        return state

    def preview(self, keys: Any, hparams: PyTree = None, env_params: PyTree = None) -> TrainState:
        """Return the shapes of what `start` would return, to compile with before allocating."""
        arguments = self._placed((keys, hparams, env_params), BY_AGENT)
        return self._init.eval_shape(*arguments, policy=None)

    def shapes(self) -> TrainState:
        """Return the shapes of a state that has no overrides. `start` reuses the trace."""
        keys = jax.ShapeDtypeStruct((self.size,), jax.eval_shape(jax.random.key, 0).dtype)
        return self._init.eval_shape(keys, None, None, policy=None)

    def plan(self) -> Plan:
        """Say what a kernel computes. Compiling later reuses the trace that this takes."""
        backend = self.trainer.backend
        if backend.plan.kernel:
            shapes = self.shapes()
            with tracing_for(self.devices.platform):
                self._run.trace(shapes)
        return backend.plan

    def place(self, state: TrainState) -> TrainState:
        """Put a state from a checkpoint on this mesh."""
        return self._placed(state, STATE_SPECS)

    def compiled_update(self, state: TrainState) -> Any:
        """Return the compiled function from a state to the `TrainResult` of one update."""
        if self._update is None:
            platform = self.devices.platform
            with tracing_for(platform):  # so that the other variant isn't traced
                self._update = self._run.lower(state).compile(compiler_options(platform))
        return self._update

    def evaluator(self, state: TrainState, keys: Any, episodes: int, greedy: bool) -> Any:
        """Return a compiled function from a state to its `EpisodeStats`, left on the device."""
        keys = self._placed(keys, BY_AGENT)
        if self._evaluation is None:
            with tracing_for(self.devices.platform):
                self._evaluation = self._evaluate.lower(state, keys, episodes, greedy).compile()
        return lambda state: self._evaluation(state, keys)

    def _shardings(self, specs: PyTree) -> PyTree:
        mesh = self.devices.mesh
        return jax.tree.map(partial(jax.NamedSharding, mesh), specs) if mesh.size > 1 else None

    def _placed(self, tree: PyTree, specs: PyTree) -> PyTree:
        """Pad `tree` and shard it. Each process has all of it, and fills only its own devices."""
        tree = padded(jax.device_get(tree), self.size)
        if (shardings := self._shardings(specs)) is None:
            return tree
        return jax.tree.map(
            lambda x, sharding: jax.make_array_from_callback(x.shape, sharding, x.__getitem__),
            tree,
            jax.tree.broadcast(shardings, tree),
        )


def fetch(tree: PyTree, count: int) -> PyTree:
    """Return the first `count` agents of a batch, in host memory."""
    return jax.tree.map(lambda x: x[:count], hosts.gathered(tree))


def _with_new_empties(tree: PyTree) -> PyTree:
    """Recreate empty arrays, of which MJX has many. XLA crashes if one crosses a `shard_map`."""
    return jax.tree.map(lambda x: x if x.size else jnp.zeros(x.shape, x.dtype), tree)
