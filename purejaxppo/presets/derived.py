"""Settings for a task that has no table: its suite's own, translated, or chosen by its spaces."""

import math
import tomllib
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import jax.numpy as jnp

from purejaxppo.agent.mixed import Actions, boxes_in
from purejaxppo.agent.observations import Field, Observations

TABLES = tomllib.loads((files(__package__) / "derived.toml").read_text("utf-8"))
_PIXELS_SIDE = 36  # the smallest side that the CNN's layers for pixels accept


def published_settings(env_name: str) -> dict[str, Any] | None:
    """Return a task's translated settings, if its suite has any. No environment is built."""
    suite, _, task = env_name.partition("/")
    if suite == "brax" and (theirs := TABLES["brax_notebook"].get(task)):
        return from_brax(theirs | {"num_envs": 2048, "normalize_observations": True})
    return _of_playground(task) if suite == "playground" else None


def _of_playground(task: str) -> dict[str, Any] | None:
    from purejaxppo.envs.suites import playground

    if (theirs := playground.ppo_arguments(task)) is None:
        return None
    return for_playground(task, theirs)


def for_playground(task: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Translate the arguments of Brax's PPO for one of Playground's tasks."""
    from purejaxppo.envs.suites import playground

    settings = from_brax(arguments, playground.action_repeat(task))
    settings |= TABLES["playground_changes"].get(task, {})
    return settings | {"randomize": True} if playground.randomizer(task) else settings


def from_brax(arguments: Mapping[str, Any], default_repeat: int = 1) -> dict[str, Any]:
    """Translate the arguments of Brax's PPO into our settings.

    Args:
        arguments: Keyword arguments of Brax's `ppo.train`. Those left out have Brax's defaults.
        default_repeat: How often our adapter repeats an action if `env_kwargs` doesn't say.
    """
    brax = TABLES["brax_defaults"] | dict(arguments)
    networks = TABLES["brax_networks"] | brax.get("network_factory", {})
    # Brax's batch_size is the sequences in one minibatch, and each environment unrolls several.
    unrolls = brax["batch_size"] * brax["num_minibatches"] // brax["num_envs"]
    repeat = brax["action_repeat"]
    num_steps = unrolls * brax["unroll_length"]
    batch_size = brax["num_envs"] * num_steps
    # Brax counts each repeat as a step. It trains in equal rounds, each of whole updates.
    rounds = max(brax["num_evals"] - 1, 1) * max(brax["num_resets_per_eval"], 1)
    updates = rounds * math.ceil(brax["num_timesteps"] / (rounds * batch_size * repeat))
    settings = {
        "total_timesteps": updates * batch_size,
        "num_envs": brax["num_envs"],
        "num_steps": num_steps,
        "num_minibatches": brax["num_minibatches"],
        "update_epochs": brax["num_updates_per_batch"],
        "learning_rate": brax["learning_rate"],
        "anneal_lr": False,
        "gamma": brax["discounting"],
        "gae_lambda": _lambda_with_braxs_horizon(brax, num_steps),
        "clip_eps": brax["clipping_epsilon"],
        "ent_coef": brax["entropy_cost"],
        "vf_coef": brax["vf_loss_coefficient"] / 2,  # Brax halves the squared error too
        # Brax may have none. But it normalises each minibatch's advantages, which bounds a step.
        "max_grad_norm": brax.get("max_grad_norm") or 1.0,
        "normalize_advantages": brax["normalize_advantage"],
        "recompute_advantages": True,  # Brax does, in every minibatch
        "normalize_obs": brax["normalize_observations"],
        "normalize_reward": True,  # in place of a reward_scaling that is chosen for each task
        "hidden_sizes": tuple(networks["policy_hidden_layer_sizes"]),
        "critic_hidden_sizes": tuple(networks["value_hidden_layer_sizes"]),
        "activation": "swish",
        "squash_actions": True,
        "state_dependent_std": True,
        "initial_std": math.log(2),  # the softplus of 0
        "stagger_resets": True,  # Brax has none, but it only spreads the episodes out
    }
    if brax["num_resets_per_eval"]:  # then each round cuts every episode, and draws new starts
        settings["start_lifetime"] = steps = updates // rounds * num_steps
        if steps * repeat < brax["episode_length"]:
            settings["training_time_limit"] = steps
    if repeat != default_repeat:
        settings["env_kwargs"] = {"action_repeat": repeat}
    return settings


def _lambda_with_braxs_horizon(brax: Mapping[str, Any], num_steps: int) -> float:
    """Return the lambda with which GAE looks as far ahead in our rollout as in Brax's unrolls.

    Brax ends GAE at each unroll. Over a rollout of many unrolls, its lambda would weigh more future
    rewards, and give noisier advantages.
    """
    from scipy.optimize import brentq

    def horizon(gae_lambda: float, length: int) -> float:
        """Sum the weights of the TD errors in one step's estimate, averaged over `length` steps."""
        decay = brax["discounting"] * gae_lambda
        return sum(decay**ahead * (length - ahead) for ahead in range(length)) / length

    theirs = horizon(brax["gae_lambda"], brax["unroll_length"])
    found = brentq(lambda ours: horizon(ours, num_steps) - theirs, 0, brax["gae_lambda"])
    return round(float(found), 3)


def settings_for_spaces(observations: Observations, actions: Actions) -> tuple[str, dict[str, Any]]:
    """Return a description of the spaces, such as "grids and discrete actions", and settings."""
    fields = [field for field in observations.fields if field.is_quantity]
    of_actor = [field for field in fields if not field.is_privileged]
    if any(map(_is_picture, of_actor)):
        seen = "pixels"
    else:
        seen = "grids" if any(len(field.shape) > 1 for field in of_actor) else "vectors"
    settings = TABLES["observations"][seen] | {
        "normalize_obs": seen != "pixels" and any(map(_needs_normalising, fields))
    }
    if boxes_in(actions):
        return f"{seen} and continuous actions", settings
    return f"{seen} and discrete actions", TABLES["discrete_actions"] | settings


def _is_picture(field: Field) -> bool:
    return len(field.shape) in (2, 3) and min(field.shape[:2]) >= _PIXELS_SIDE


def _needs_normalising(field: Field) -> bool:
    """Say whether to normalise a field. Grids of floats or booleans are mostly ones and zeros."""
    return len(field.shape) < 2 or bool(jnp.issubdtype(field.dtype, jnp.integer))
