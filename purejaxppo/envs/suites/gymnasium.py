"""Gymnasium. Its environments aren't JAX, so `envs/host.py` steps them on the host."""

import copy
import inspect
import pickle
import weakref
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from functools import partial
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium import spaces, wrappers
from gymnasium.utils import EzPickle

from purejaxppo.agent.distributions import ActionArray
from purejaxppo.agent.observations import MASK, Field
from purejaxppo.core.types import PyTree
from purejaxppo.envs.protocol import Environment
from purejaxppo.envs.spaces import Box, ChoiceArray, Discrete, read_observations
from purejaxppo.util.errors import refuse_if_new

USE_A_FACTORY = "Pass a function that builds a new one each time: env=lambda: gymnasium.make(...)."
_ARRAY_OF_CHOICES = spaces.MultiDiscrete | spaces.MultiBinary
_NORMALIZERS = {
    wrappers.NormalizeObservation: "normalize_obs",
    wrappers.NormalizeReward: "normalize_reward",
}


def names() -> list[str]:
    return list(gymnasium.registry)


def build(name: str, **kwargs: Any) -> Any:
    try:
        return gymnasium.make(name, **kwargs)
    except (gymnasium.error.Error, ImportError) as error:  # which say what to install
        raise ValueError(str(error)) from error


class GymnasiumAdapter:
    """Builds and steps single Gymnasium environments for `HostSpec`, and describes their spaces.

    This is not an `Environment`, as its `reset` and `step` take a Python object in place of a key
    and a state. It has those of `Environment`'s attributes that `EnvSpec` passes on.

    Args:
        env: An example of the environment.
        make: Builds another environment like `env`. If it is None, `env` is copied.
    """

    auto_reset = is_game = hides_information = False
    traits = Environment.traits
    info_reduction = Environment.info_reduction
    action_array: ActionArray | None = None

    def __init__(self, env: Any, make: Callable[[], Any] | None) -> None:
        if not isinstance(env, gymnasium.Env):
            raise ValueError(
                f"env is a {type(env).__name__}, but the trainer batches environments itself. Pass "
                "a function that makes one."
            )
        self.example, self.name, layers = env, type(env.unwrapped).__name__, _layers(env)
        _refuse_running_statistics(layers)
        self.wrappers = [type(x).__name__ for x in layers[:-1]]
        limits = [x._max_episode_steps for x in layers if isinstance(x, wrappers.TimeLimit)]
        self.time_limit = min(limits, default=env.spec and env.spec.max_episode_steps)
        self.copies_may_differ = make is None and any(map(_is_hard_to_copy, layers))
        self._make = make or partial(_copied, env)
        self._in_use = weakref.WeakValueDictionary({id(x): x for x in layers})

        self._space = space = env.action_space
        if isinstance(space, _ARRAY_OF_CHOICES):
            self.action_array = _as_choices(space).array
        fields = read_observations(self.observation_space(None)).fields
        observes_mask = any(field.is_mask for field in fields)
        self._may_add_mask = not observes_mask and not isinstance(space, spaces.Box)
        self._has_mask_method = any(map(_has_masks, layers))
        self.mask = self._all_legal = None
        with closing(self.make()) as other:  # only a reset shows whether there is a mask
            if (first := self._mask_of(other, other.reset(seed=0)[1], False)) is not None:
                self._may_add_mask = _mask_is_of_outer_actions(layers)
            if first is not None and self._may_add_mask:
                self.mask = _mask_fields(first, (MASK,))
                self._all_legal = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), self.mask)

    def observation_space(self, params: None) -> PyTree:
        return _observed(self.example.observation_space)

    def action_space(self, params: None) -> Any:
        space = _acted_in(self._space)
        return space.choices if isinstance(space, ChoiceArray) else space

    def make(self) -> Any:
        """Build an environment that shares no layer with another."""
        env = self._make()
        for layer in _layers(env):
            if id(layer) in self._in_use:
                raise ValueError(
                    f"env gives the same {type(layer).__name__} each time, so all the parallel "
                    f"environments would step one simulator. {USE_A_FACTORY}"
                )
            self._in_use[id(layer)] = layer
        return env

    def reset(self, env: Any, seed: int | None = None) -> tuple[PyTree, Mapping[str, Any]]:
        """Reset `env`. Return its observation, with any action mask added, and its `info`."""
        obs, info = env.reset(seed=seed, options=None)
        return self._with_mask(obs, self._mask_of(env, info, False)), info

    def step(self, env: Any, action: Any) -> tuple[PyTree, Any, Any, Any, Mapping[str, Any]]:
        """Return what `env.step` does, with any action mask added to the observation."""
        obs, reward, terminated, truncated, info = env.step(action)
        obs = self._with_mask(obs, self._mask_of(env, info, terminated))
        return obs, reward, terminated, truncated, info

    def split_actions(self, actions: PyTree) -> Any:
        """Split a batch of actions into one for each environment, in the form of its space."""
        if self.action_array:
            actions = np.stack(actions, axis=-1).reshape(-1, *self._space.shape)
        return _split(self._space, actions)

    def _with_mask(self, obs: PyTree, mask: Any) -> PyTree:
        if self.mask is not None:  # an episode's last step often has none
            return {"obs": obs, MASK: self._all_legal if mask is None else mask}
        if mask is not None:
            raise ValueError(
                f"{self.name} has an action mask at some steps, but had none at its first reset. "
                f"Return info[{MASK!r}] from every reset too."
            )
        return obs

    def _mask_of(self, env: Any, info: Mapping[str, Any], terminated: Any) -> Any:
        """Return the mask from sb3-contrib's `action_masks()` or else from `info`, if any."""
        if not self._may_add_mask:
            return None
        if self._has_mask_method:  # it needn't work after a termination
            found = None if terminated else env.get_wrapper_attr("action_masks")
            return found() if callable(found) else found
        return info.get(MASK) if info else None


def _acted_in(space: Any) -> PyTree:
    """Convert an action space to those that `read_actions` knows."""
    if isinstance(space, spaces.Dict):
        return {name: _acted_in(part) for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_acted_in, space))
    return _as_choices(space) if isinstance(space, _ARRAY_OF_CHOICES) else space


def _as_choices(space: Any) -> ChoiceArray:
    sizes, starts = (
        np.broadcast_to(getattr(space, name, binary), space.shape).ravel().tolist()
        for name, binary in (("nvec", 2), ("start", 0))
    )
    choices = tuple(Discrete(n, start=start) for n, start in zip(sizes, starts, strict=True))
    dtype = jax.dtypes.canonicalize_dtype(space.dtype)
    return ChoiceArray(choices, ActionArray(space.shape, dtype.name))


def _split(space: Any, actions: PyTree) -> Any:
    if isinstance(space, spaces.Dict):
        columns = [_split(part, actions[name]) for name, part in space.items()]
        return [dict(zip(space.keys(), row, strict=True)) for row in zip(*columns, strict=True)]
    if isinstance(space, spaces.Tuple):
        return list(zip(*map(_split, space, actions), strict=True))
    if isinstance(space, spaces.Box) and space.dtype == np.float64:
        return actions.clip(space.low, space.high)  # narrow bounds may have no float32 in them
    return actions.astype(space.dtype)


def _layers(env: Any) -> list[Any]:
    """List `env` and the environments inside it, outermost first."""
    found = [env]
    for layer in found:
        inner = [x for x in vars(layer).values() if isinstance(x, gymnasium.Env)]
        found += [x for x in inner if not any(x is known for known in found)]
    return found


def _has_masks(layer: Any) -> bool:
    return inspect.getattr_static(layer, "action_masks", None) is not None


def _mask_is_of_outer_actions(layers: list[Any]) -> bool:
    """Say whether no `ActionWrapper` lies outside the layer that gives the mask. Refuse one."""
    for layer in layers:
        if _has_masks(layer):
            break
        if isinstance(layer, gymnasium.ActionWrapper):
            refuse_if_new(
                f"{type(layer).__name__} changes the actions, so the mask from inside it doesn't "
                "describe them. Give it a method action_masks() that does."
            )
            return False
    return True


def _refuse_running_statistics(layers: list[Any]) -> None:
    """Refuse Gymnasium's normalising wrappers, unless their statistics are frozen."""
    for layer in layers:
        for kind, setting in _NORMALIZERS.items():
            if isinstance(layer, kind) and layer.update_running_mean:
                refuse_if_new(
                    f"{kind.__name__} keeps statistics in each environment, which evaluation and "
                    f"a saved policy wouldn't have. Leave it off, and set {setting}=True."
                )


def _copied(env: Any) -> Any:
    """Deep-copy `env` with the user's edits, which `deepcopy` alone loses in an `EzPickle`."""
    rebuilt = [x for x in _layers(env) if isinstance(x, EzPickle)]
    twins = {id(x): object.__new__(type(x)) for x in rebuilt}
    try:
        for layer in rebuilt:
            twin, attributes = twins[id(layer)], _copyable(layer)
            if len(attributes) < len(vars(layer)):  # its constructor supplies the rest
                twin.__init__(*layer._ezpickle_args, **layer._ezpickle_kwargs)
            vars(twin).update(copy.deepcopy(attributes, twins))
        return copy.deepcopy(env, twins)
    except (TypeError, pickle.PickleError, copy.Error) as error:
        raise ValueError(f"env can't be copied ({error}). {USE_A_FACTORY}") from error


def _copyable(layer: Any) -> dict[str, Any]:
    """Return a layer's attributes, except those that can't be pickled, such as a Box2D world."""
    found = {}
    for name, value in vars(layer).items():
        with suppress(TypeError, AttributeError, ValueError, pickle.PickleError):
            if not inspect.isfunction(value):
                pickle.dumps(value)  # a failed `deepcopy` would leave half an object behind
            found[name] = value
    return found


def _is_hard_to_copy(layer: Any) -> bool:
    """Say whether a copy would lack an attribute, or hold a closure over the original."""
    for function in filter(inspect.isfunction, vars(layer).values()):
        read = inspect.getclosurevars(function)
        values = [*read.nonlocals.values(), *read.globals.values()]
        if any(isinstance(getattr(x, "__self__", x), gymnasium.Env) for x in values):
            return True
    return isinstance(layer, EzPickle) and len(_copyable(layer)) < len(vars(layer))


def _mask_fields(mask: Any, path: tuple[Any, ...]) -> PyTree:
    """Return the `Field` for a mask, or nested ones if it has an array for each action part."""
    if mask is None:  # as Gymnasium's `sample` takes for a `Box`
        return None
    if isinstance(mask, Mapping):
        return {name: _mask_fields(part, (*path, name)) for name, part in mask.items()}
    if isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)):
        return tuple(_mask_fields(part, (*path, index)) for index, part in enumerate(mask))
    return Field(path, np.shape(mask), jax.dtypes.canonicalize_dtype(np.asarray(mask).dtype))


def _observed(space: Any) -> PyTree:
    """Convert an observation space to those that `read_observations` knows."""
    if isinstance(space, spaces.Dict):
        return {name: _observed(part) for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_observed, space))
    if isinstance(space, _ARRAY_OF_CHOICES):
        return Box(0, getattr(space, "nvec", 2) - 1, space.shape, space.dtype)
    return space
