"""Checks of an environment against the gymnax 1.x interface, by tracing and not compiling."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.distributions import Actions, BoxActions
from purejaxppo.agent.observations import Observations
from purejaxppo.core.types import ActorOutput, EnvBatch, PyTree
from purejaxppo.envs.spaces import read_actions
from purejaxppo.util.errors import summarize

_RESET = "reset(key, params)"
_STEP = "step(key, state, action, params)"
_STEP_RESULT = ("obs", "state", "reward", "terminated", "truncated", "info")
_NEEDS_CONCRETE_VALUE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


class InterfaceError(ValueError):
    """An environment doesn't do what the trainer needs, in the way that `problem` says."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, problem)
        self.name, self.problem = name, problem.rstrip(".")

    def __str__(self) -> str:
        return f"{self.name} does not follow the gymnax 1.x interface: {self.problem}."


class FiveValuesError(Exception):
    """The environment's `step` is in the older style, and needs an adapter."""


def check_methods(env: Any) -> None:
    for name in ("reset", "step", "observation_space", "action_space"):
        if not callable(getattr(env, name, None)):
            raise _broken(env, f"it has no {name} method")


def call(env: Any, signature: str, function: Callable[..., Any], *args: Any) -> Any:
    """Call into the user's code, and name the method if it fails."""
    try:
        return function(*args)
    except Exception as error:
        raise _broken(env, f"{signature} raised {summarize(error)}") from error


def check_bounds(env: Any, actions: Actions) -> None:
    if isinstance(actions, BoxActions) and not (actions.low <= actions.high).all():
        raise _broken(env, f"the action bounds low={actions.low}, high={actions.high} are empty")


def has_traceable_actions(env: Any, params: PyTree) -> bool:
    try:
        jax.eval_shape(lambda params: read_actions(env.action_space(params)), params)
    except _NEEDS_CONCRETE_VALUE:
        return False
    return True


def check_transitions(
    env: Any,
    key: Array,
    params: PyTree,
    observations: Observations,
    actions: Actions,
    needs_final_obs: bool,
) -> EnvBatch:
    """Trace `reset` and `step`, and return the dtypes that observation and state settle on."""
    action = any_action(actions)

    first = call(env, _RESET, jax.eval_shape, lambda *args: env.reset(*args), key, params)
    first_obs, first_state = _unpack(env, _RESET, first, ("obs", "state"))
    first_obs = _fields(env, "reset", first_obs, observations)

    def step(state: PyTree) -> Any:
        arguments = (key, state, action, params)
        result = call(env, _STEP, jax.eval_shape, lambda *args: env.step(*args), *arguments)
        if isinstance(result, tuple | list) and len(result) == 5:
            raise FiveValuesError
        obs, *rest = _unpack(env, _STEP, result, _STEP_RESULT)
        return _fields(env, "step", obs, observations), *rest

    obs, state, reward, terminated, truncated, info = step(first_state)
    _check_state(env, first_state, state)
    for name, value in (("reward", reward), ("terminated", terminated), ("truncated", truncated)):
        if getattr(value, "size", None) != 1:
            raise _broken(env, f"{name} must be a scalar, but is {_describe(value)}")
    if not isinstance(info, Mapping):
        raise _broken(env, f"info must be a dict, but is {_describe(info)}")
    if "final_observation" in info:
        _fields(env, "info['final_observation']", info["final_observation"], observations)
    elif needs_final_obs and resets_itself(env):
        raise _broken(
            env,
            "info has no 'final_observation'. If step leaves the next episode to the trainer, give "
            "the class auto_reset = False. If it starts that itself, add the observation from "
            "before the reset, which time limits bootstrap from, or set bootstrap_truncation=False",
        )

    # A reset often leaves a Python 0 that becomes a float only after a step, or after several.
    settled, latest = EnvBatch(first_obs, first_state), EnvBatch(obs, state)
    while True:
        before, settled = settled, jax.tree.map(_promote, settled, latest)
        if dtypes_of(jax.tree.leaves(settled)) == dtypes_of(jax.tree.leaves(before)):
            return dtypes_of(settled)
        latest = EnvBatch(*step(settled.state)[:2])


def resets_itself(env: Any) -> bool:
    return bool(getattr(env, "auto_reset", True))


def dtypes_of(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.dtype, tree)


def any_action(actions: Actions) -> PyTree:
    """Return the shapes and dtypes of an action."""

    def greedy(actions: Actions) -> PyTree:
        zeros = jnp.zeros(actions.size)
        return actions.to_env(actions.sample(ActorOutput(zeros, zeros), 0.0))

    return jax.eval_shape(greedy, actions)


def _unpack(env: Any, signature: str, result: Any, names: tuple[str, ...]) -> Any:
    if isinstance(result, tuple | list) and len(result) == len(names):
        return result
    got = f"{len(result)} values" if isinstance(result, tuple | list) else _describe(result)
    raise _broken(env, f"{signature} must return ({', '.join(names)}), but returned {got}")


def _fields(env: Any, source: str, obs: Any, observations: Observations) -> tuple[Any, ...]:
    """Return the arrays of `obs`, which must be those of the observation space."""
    arrays = tuple(field.find(obs) for field in observations.fields)
    for field, array in zip(observations.fields, arrays, strict=True):
        if getattr(array, "shape", None) != field.shape:
            raise _broken(
                env,
                f"{field.name} from {source} is {_describe(array)}, but observation_space gives "
                f"it shape {field.shape}",
            )
    # A mask that the space doesn't declare would otherwise be ignored in silence.
    for path, leaf in jax.tree.leaves_with_path(obs):
        if not any(leaf is array for array in arrays):
            name = f"obs{jax.tree_util.keystr(path)}"
            raise _broken(env, f"{name} from {source} is not in observation_space")
    return arrays


def _check_state(env: Any, first: PyTree, second: PyTree) -> None:
    structures: list[Any] = [jax.tree.structure(state) for state in (first, second)]
    if structures[0] != structures[1]:
        raise _broken(
            env,
            "reset and step must return the same kind of state, but returned "
            f"{structures[0]} and {structures[1]}",
        )
    pairs = zip(jax.tree.leaves_with_path(first), jax.tree.leaves(second), strict=True)
    for (path, before), after in pairs:
        if before.shape != after.shape:
            raise _broken(
                env,
                f"state{jax.tree_util.keystr(path)} has shape {before.shape} after reset, "
                f"but {after.shape} after step",
            )


def _promote(first: Any, second: Any) -> Any:
    if first.dtype == second.dtype:
        return first
    return jax.ShapeDtypeStruct(first.shape, jnp.result_type(first, second))


def _describe(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"an array of shape {value.shape}"
    return "missing" if value is None else f"a {type(value).__name__}"


def _broken(env: Any, problem: str) -> ValueError:
    name = type(vars(env).get("wrapped", env) if hasattr(env, "__dict__") else env).__name__
    return InterfaceError(name, problem)
