"""An extension's `reset_optimizer`: making the optimiser forget what it knows of some weights."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from purejaxppo.config import Config
from purejaxppo.core import sgd
from purejaxppo.core.types import AdamState, Params, PyTree, TrainState
from purejaxppo.util.errors import unknown_name


def whole_mask(given: Any, params: PyTree, name: str = "reset_optimizer") -> PyTree:
    """Return a boolean for each entry of `params`.

    `given` is nested as they are. It may leave parts out, or have one mask for a whole part.
    """
    if isinstance(given, Mapping):
        if not isinstance(params, Mapping):
            raise ValueError(f"{name} must be an array of booleans, and not a dict.")
        if unknown := [key for key in given if key not in params]:
            raise unknown_name(f"key in {name}", unknown[0], params)
        return {
            key: whole_mask(given.get(key, False), part, f"{name}[{key!r}]")
            for key, part in params.items()
        }
    mask = jnp.asarray(given)
    if mask.dtype != jnp.bool:
        raise ValueError(f"{name} must be booleans, but it is {mask.dtype}.")

    def fitted(array: Array) -> Array:
        # Fewer axes would be aligned with the last, which for a square matrix may not be meant.
        sizes = zip(mask.shape, array.shape, strict=False)
        if mask.ndim not in (0, array.ndim) or any(own not in (1, size) for own, size in sizes):
            raise ValueError(
                f"{name} has the shape {mask.shape}, but the parameter has {array.shape}. Give "
                "it as many axes, each of that size or of size 1."
            )
        return jnp.broadcast_to(mask, array.shape)

    return jax.tree.map(fitted, params)


def with_optimizer_reset(config: Config, state: TrainState, mask: Params) -> TrainState:
    """Put the optimisers' state back to its first value, for the parameters under `mask`."""

    def reset(opt_state: PyTree, only_critic: bool) -> PyTree:
        params, chosen = (x["critic"] if only_critic else x for x in (state.params, mask))
        if opt_state is None:
            return None
        if isinstance(opt_state, AdamState):
            flat = ravel_pytree(chosen)[0]
            mean, square = (jnp.where(flat, 0, x) for x in (opt_state.mean, opt_state.mean_square))
            return opt_state.replace(mean=mean, mean_square=square)
        fresh = sgd.init_optimizer(config.optimizer, params, state.hparams["learning_rate"])
        return _optax_reset(opt_state, fresh, chosen)

    return state.replace(
        opt_state=reset(state.opt_state, config.traits.optimizes_only_critic),
        critic_opt_state=reset(state.critic_opt_state, only_critic=True),
    )


def _optax_reset(opt_state: PyTree, fresh: PyTree, mask: Params) -> PyTree:
    """Reset each array of optax's state whose path ends with the path of a parameter."""
    masks = jax.tree.leaves_with_path(mask)

    def choose(path: tuple[Any, ...], old: Array, first: Array) -> Array:
        for of_param, chosen in masks:
            if path[-len(of_param) :] == of_param:
                if old.shape != chosen.shape:
                    raise ValueError(
                        "reset_optimizer needs an optimiser with one number for each weight, but "
                        f"this one keeps {old.shape} for a parameter of shape {chosen.shape}."
                    )
                return jnp.where(chosen, first, old)
        return old

    return jax.tree.map_with_path(choose, opt_state, fresh)
