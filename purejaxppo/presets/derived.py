"""Settings for a task that has no table: its suite's own, translated, or chosen by its spaces."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from purejaxppo.agent.distributions import Actions, BoxActions
from purejaxppo.agent.observations import Field, Observations

# What `brax.training.agents.ppo.train` takes where a task says nothing.
BRAX_DEFAULTS: dict[str, Any] = {
    "action_repeat": 1,
    "clipping_epsilon": 0.3,
    "gae_lambda": 0.95,
    "max_grad_norm": None,
    "normalize_advantage": True,
    "vf_loss_coefficient": 0.5,
}
BRAX_NETWORKS = {"policy_hidden_layer_sizes": (32,) * 4, "value_hidden_layer_sizes": (256,) * 5}

# From Brax's training notebook, as its package has none. It trains hopper and walker2d with SAC.
_COLUMNS = (
    *("num_timesteps", "action_repeat", "unroll_length", "batch_size", "num_minibatches"),
    *("num_updates_per_batch", "discounting", "learning_rate", "entropy_cost"),
)
_NOTEBOOK = {
    "halfcheetah": (50_000_000, 1, 20, 512, 32, 8, 0.95, 3e-4, 1e-3),
    "humanoid": (50_000_000, 1, 10, 1024, 32, 8, 0.97, 3e-4, 1e-3),
    "humanoidstandup": (100_000_000, 1, 15, 1024, 32, 8, 0.97, 6e-4, 1e-2),
    "inverted_double_pendulum": (20_000_000, 1, 5, 1024, 32, 4, 0.97, 3e-4, 1e-2),
    "inverted_pendulum": (2_000_000, 1, 5, 1024, 32, 4, 0.97, 3e-4, 1e-2),
    "pusher": (50_000_000, 1, 30, 512, 16, 8, 0.95, 3e-4, 1e-2),
    "reacher": (50_000_000, 4, 50, 256, 32, 8, 0.95, 3e-4, 1e-3),
}
_PIXELS_SIDE = 36  # the least that the CNN's layers for pixels take

_BY_OBSERVATIONS: dict[str, dict[str, Any]] = {
    "pixels": {
        "network": "cnn",
        "hidden_sizes": (256,),
        "activation": "relu",
        "shared_trunk": True,
        "learning_rate": 3e-4,
    },
    "grids": {"activation": "relu"},
    "vectors": {},
}
# In the range of the tuned presets for discrete actions.
_DISCRETE = {"learning_rate": 3e-3, "gae_lambda": 0.9}
_BY_ALGORITHM: dict[str, dict[str, Any]] = {
    # With one step for each batch, or one for each worker, the batches must be small.
    "a2c": {"num_steps": 32},
    "a3c": {"num_steps": 32},
    "reinforce": {"num_envs": 4},
    # As in PQN (Gallici et al., 2024).
    "q_learning": {
        "num_steps": 32,
        "update_epochs": 2,
        "num_minibatches": 4,
        "learning_rate": 1e-3,
        "max_grad_norm": 10.0,
        "activation": "relu",
        "layer_norm": True,
    },
}


def published_settings(env_name: str) -> dict[str, Any] | None:
    """Return a task's translated settings, if its suite has any. No environment is built."""
    suite, _, task = env_name.partition("/")
    if suite == "brax" and task in _NOTEBOOK:
        theirs = dict(zip(_COLUMNS, _NOTEBOOK[task], strict=True))
        return from_brax(theirs | {"num_envs": 2048, "normalize_observations": True})
    return _of_playground(task) if suite == "playground" else None


def _of_playground(task: str) -> dict[str, Any] | None:
    from purejaxppo.envs.suites import playground

    if (theirs := playground.ppo_arguments(task)) is None:
        return None
    settings = from_brax(theirs, playground.action_repeat(task))
    return settings | {"randomize": True} if playground.has_randomizer(task) else settings


def from_brax(arguments: Mapping[str, Any], own_repeat: int = 1) -> dict[str, Any]:
    """Translate the arguments of Brax's PPO. Our adapter repeats an action `own_repeat` times."""
    brax = BRAX_DEFAULTS | dict(arguments)
    networks = BRAX_NETWORKS | brax.get("network_factory", {})
    # Brax's batch_size is the sequences in one minibatch, and each environment unrolls several.
    unrolls = brax["batch_size"] * brax["num_minibatches"] // brax["num_envs"]
    repeat = brax["action_repeat"]
    settings = {
        "total_timesteps": brax["num_timesteps"] // repeat,  # Brax counts each repeat as a step
        "num_envs": brax["num_envs"],
        "num_steps": unrolls * brax["unroll_length"],
        "num_minibatches": brax["num_minibatches"],
        "update_epochs": brax["num_updates_per_batch"],
        "learning_rate": brax["learning_rate"],
        "anneal_lr": False,
        "gamma": brax["discounting"],
        "gae_lambda": brax["gae_lambda"],
        "clip_eps": brax["clipping_epsilon"],
        "ent_coef": brax["entropy_cost"],
        "vf_coef": brax["vf_loss_coefficient"] / 2,  # Brax halves the squared error too
        "max_grad_norm": brax["max_grad_norm"] or math.inf,
        "normalize_advantages": brax["normalize_advantage"],
        "normalize_obs": brax["normalize_observations"],
        "normalize_reward": True,  # in place of a reward_scaling that is chosen for each task
        "hidden_sizes": tuple(networks["policy_hidden_layer_sizes"]),
        "critic_hidden_sizes": tuple(networks["value_hidden_layer_sizes"]),
        "activation": "swish",
        "squash_actions": True,
        "initial_std": math.log(2),  # the softplus of 0
        "stagger_resets": True,  # Brax has none, but it only spreads the episodes out
    }
    return (
        settings if repeat == own_repeat else settings | {"env_kwargs": {"action_repeat": repeat}}
    )


def settings_for_algorithm(name: str) -> dict[str, Any]:
    return _BY_ALGORITHM.get(name, {})


def settings_for_spaces(observations: Observations, actions: Actions) -> tuple[str, dict[str, Any]]:
    """Return the kind of spaces in words, and its settings."""
    fields = [field for field in observations.fields if field.is_quantity]
    of_actor = [field for field in fields if not field.is_privileged]
    has_grids = any(len(field.shape) > 1 for field in of_actor)
    seen = "pixels" if any(map(_is_picture, of_actor)) else "grids" if has_grids else "vectors"
    settings = _BY_OBSERVATIONS[seen] | {
        "normalize_obs": seen != "pixels" and any(map(_has_any_scale, fields))
    }
    if isinstance(actions, BoxActions):
        return f"{seen} and continuous actions", settings
    return f"{seen} and discrete actions", _DISCRETE | settings


def _is_picture(field: Field) -> bool:
    return len(field.shape) in (2, 3) and min(field.shape[:2]) >= _PIXELS_SIDE


def _has_any_scale(field: Field) -> bool:
    """Grids of floats or booleans are mostly ones and zeros, which are quicker left alone."""
    return len(field.shape) < 2 or bool(jnp.issubdtype(field.dtype, jnp.integer))
