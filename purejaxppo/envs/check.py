"""Checks of an environment against the gymnax 1.x interface. They trace, and compile nothing."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.mixed import Actions, boxes_in
from purejaxppo.agent.observations import Observations
from purejaxppo.core.types import ActorOutput, EnvBatch, PyTree
from purejaxppo.envs.params import as_arrays, override_params
from purejaxppo.envs.protocol import Environment
from purejaxppo.envs.spaces import check_mask, read_actions, read_observations
from purejaxppo.util.errors import summarize
from purejaxppo.util.platforms import full_precision

FINAL_OBS = "final_observation"  # the entry of `info` with the observation from before a reset
_RESET = "reset(key, params)"
_STEP = "step(key, state, action, params)"
_STEP_RESULT = ("obs", "state", "reward", "terminated", "truncated", "info")


class InterfaceError(ValueError):
    """The environment called `name` breaks the interface, in the way that `problem` says."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, problem)
        self.name, self.problem = name, problem.rstrip(".")

    def __str__(self) -> str:
        return f"{self.name} does not follow the gymnax 1.x interface: {self.problem}."


class Description(NamedTuple):
    """What can be known of an environment without stepping it."""

    base_params: PyTree  # the environment's defaults
    params: PyTree  # those with the config's `env_params` applied
    arrays: PyTree  # `params`, with every leaf an array
    observations: Observations
    actions: Actions


def check_methods(env: Any) -> None:
    """Raise `InterfaceError` if `env` lacks a required method."""
    for method in ("reset", "step", "observation_space", "action_space"):
        if not callable(getattr(env, method, None)):
            raise InterfaceError(type(env).__name__, f"it has no {method} method")


def call(name: str, signature: str, function: Callable[..., Any], *args: Any) -> Any:
    """Call a function of the environment `name`. If it fails, say which method raised what."""
    try:
        return function(*args)
    except Exception as error:
        raise InterfaceError(name, f"{signature} raised {summarize(error)}") from error


def describe(env: Environment, base_params: PyTree, env_params: Any, squash: bool) -> Description:
    """Read and check an environment's params and spaces.

    Args:
        env: The environment.
        base_params: Params to use in place of its `default_params`, or None.
        env_params: The config's overrides.
        squash: Whether `Box` actions pass through tanh.
    """
    # Spaces must be concrete even when the caller builds the trainer inside `jit`.
    with jax.ensure_compile_time_eval():
        base_params = env.default_params if base_params is None else base_params
        params = override_params(base_params, env_params)
        arrays = as_arrays(params)
        obs_space = call(env.name, "observation_space(params)", env.observation_space, params)
        action_space = call(env.name, "action_space(params)", env.action_space, params)
        observations, actions = read_observations(obs_space), read_actions(action_space, squash)
        for box in boxes_in(actions):
            if not (box.low <= box.high).all():
                raise InterfaceError(
                    env.name, f"the action bounds low={box.low}, high={box.high} are empty"
                )
    check_mask(observations, actions)
    return Description(base_params, params, arrays, observations, actions)


def has_traceable_actions(env: Environment, params: PyTree) -> bool:
    """Say whether `action_space` accepts traced params, so that its bounds can follow a sweep."""
    try:
        jax.eval_shape(lambda params: read_actions(env.action_space(params)), params)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # it needs a concrete value
        return False
    return True


def count_step_values(env: Any, description: Description) -> int:
    """Return how many values an object's `step` returns. Raise `InterfaceError` if it fails."""
    name, params = type(env).__name__, description.arrays
    key, action = abstract_key("threefry2x32"), any_action(description.actions)
    first = _trace(name, _RESET, env.reset, key, params)
    _, state = _unpack(name, _RESET, first, ("obs", "state"))
    result = _trace(name, _STEP, env.step, key, state, action, params)
    return len(result) if isinstance(result, tuple | list) else 1


def check_transitions(
    env: Environment, key: Array, params: PyTree, description: Description, needs_final_obs: bool
) -> EnvBatch:
    """Trace `reset` and `step`, and raise `InterfaceError` if a result is not as it should be.

    Returns:
        The dtypes in which to keep the observation and the state, so that no step changes them.
    """
    name, observations = env.name, description.observations
    action = any_action(description.actions)

    first = _trace(name, _RESET, env.reset, key, params)
    first_obs, first_state = _unpack(name, _RESET, first, ("obs", "state"))
    first_obs = _obs_arrays(name, "reset", first_obs, observations)

    def step(state: PyTree) -> Any:
        result = _trace(name, _STEP, env.step, key, state, action, params)
        obs, *rest = _unpack(name, _STEP, result, _STEP_RESULT)
        return _obs_arrays(name, "step", obs, observations), *rest

    obs, state, reward, terminated, truncated, info = step(first_state)
    _check_state(name, first_state, state)
    for what, value in (("reward", reward), ("terminated", terminated), ("truncated", truncated)):
        if getattr(value, "size", None) != 1:
            raise InterfaceError(name, f"{what} must be a scalar, but is {_in_words(value)}")
    if not isinstance(info, Mapping):
        raise InterfaceError(name, f"info must be a dict, but is {_in_words(info)}")
    if FINAL_OBS in info:
        _obs_arrays(name, f"info[{FINAL_OBS!r}]", info[FINAL_OBS], observations)
    elif needs_final_obs and env.auto_reset:
        raise InterfaceError(
            name,
            f"info has no {FINAL_OBS!r}. If step leaves the next episode to the trainer, give "
            "the class auto_reset = False. If it starts that itself, add the observation from "
            "before the reset, which time limits bootstrap from, or set bootstrap_truncation=False",
        )

    # A reset often returns a Python 0 that becomes a float only after one step, or after several.
    # So step with the promoted dtypes until they stop changing.
    settled = EnvBatch(first_obs, first_state)
    while True:
        promoted = jax.tree.map(_promote, settled, EnvBatch(obs, state))
        if dtypes_of(jax.tree.leaves(promoted)) == dtypes_of(jax.tree.leaves(settled)):
            return dtypes_of(promoted)
        settled = promoted
        obs, state, *_ = step(settled.state)


def dtypes_of(tree: PyTree) -> PyTree:
    """Return `tree` with each leaf replaced by its dtype."""
    return jax.tree.map(lambda leaf: leaf.dtype, tree)


def abstract_key(impl: Any) -> Any:
    """Return the shape and dtype of a PRNG key of this implementation, to trace with."""
    return jax.eval_shape(lambda: jax.random.key(0, impl=impl))


def any_action(actions: Actions) -> PyTree:
    """Return the shapes and dtypes of an action as the environment takes it, to trace with."""

    def greedy(actions: Actions) -> PyTree:
        zeros = jnp.zeros(actions.size)
        return actions.to_env(actions.sample(ActorOutput(zeros, zeros), 0.0))

    return jax.eval_shape(greedy, actions)


def _trace(name: str, signature: str, method: Callable[..., Any], *args: Any) -> Any:
    """Return the shapes of a method's result. The lambda spares JAX from hashing its object."""
    with full_precision():  # as in training, which then finds these traces in JAX's cache
        return call(name, signature, jax.eval_shape, lambda *args: method(*args), *args)


def _unpack(name: str, signature: str, result: Any, expected: tuple[str, ...]) -> Any:
    if isinstance(result, tuple | list) and len(result) == len(expected):
        return result
    got = f"{len(result)} values" if isinstance(result, tuple | list) else _in_words(result)
    raise InterfaceError(
        name, f"{signature} must return ({', '.join(expected)}), but returned {got}"
    )


def _obs_arrays(name: str, source: str, obs: Any, observations: Observations) -> tuple[Any, ...]:
    """Return the arrays of `obs`, which must be exactly those of the observation space."""
    arrays = tuple(field.find(obs) for field in observations.fields)
    for field, array in zip(observations.fields, arrays, strict=True):
        if getattr(array, "shape", None) != field.shape:
            raise InterfaceError(
                name,
                f"{field.name} from {source} is {_in_words(array)}, but observation_space gives "
                f"it shape {field.shape}",
            )
    # A mask that the space doesn't declare would otherwise be silently ignored.
    for path, leaf in jax.tree.leaves_with_path(obs):
        if not any(leaf is array for array in arrays):
            where = f"obs{jax.tree_util.keystr(path)}"
            raise InterfaceError(name, f"{where} from {source} is not in observation_space")
    return arrays


def _check_state(name: str, first: PyTree, second: PyTree) -> None:
    structures: list[Any] = [jax.tree.structure(state) for state in (first, second)]
    if structures[0] != structures[1]:
        raise InterfaceError(
            name,
            "reset and step must return the same kind of state, but returned "
            f"{structures[0]} and {structures[1]}",
        )
    pairs = zip(jax.tree.leaves_with_path(first), jax.tree.leaves(second), strict=True)
    for (path, before), after in pairs:
        if before.shape != after.shape:
            raise InterfaceError(
                name,
                f"state{jax.tree_util.keystr(path)} has shape {before.shape} after reset, "
                f"but {after.shape} after step",
            )


def _promote(first: Any, second: Any) -> Any:
    if first.dtype == second.dtype:
        return first
    return jax.ShapeDtypeStruct(first.shape, jnp.result_type(first, second))


def _in_words(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"an array of shape {value.shape}"
    return "missing" if value is None else f"a {type(value).__name__}"
