"""Behaviour cloning: the policy under which the demonstrated actions are likeliest."""

import math
from collections.abc import Mapping
from typing import Any

import jax
from jax import Array

from purejaxppo.agent.policy import Policy, forward
from purejaxppo.config import Config, as_config, checks
from purejaxppo.config.records import ONLY_IN_TRAINING
from purejaxppo.core.carries import repeated
from purejaxppo.core.types import Metrics, Params
from purejaxppo.loop.validation import static
from purejaxppo.rewards.data import (
    Trajectories,
    Transitions,
    on_device,
    padded_length,
    random_steps,
    time_major,
    transitions_at,
)
from purejaxppo.rewards.networks import minimise, moments_of
from purejaxppo.rewards.validation import check_suits
from purejaxppo.train import make_trainer
from purejaxppo.util.keys import as_key

_MIN_SEQUENCES = 4


def clone(
    config: Config | Mapping[str, Any],
    demonstrations: Trajectories,
    key: Array,
    *,
    steps: int = 2000,
    batch_size: int = 256,
    learning_rate: float = 3e-3,
) -> tuple[Policy, Metrics]:
    """Fit a policy to demonstrated actions, and return it with a `loss` of shape `[steps]`.

    Args:
        config: It gives the environment and the network. The critic stays untrained.
        demonstrations: The `Trajectories` to copy.
        key: One random key.
        steps: How many steps of Adam.
        batch_size: The actions in each.
        learning_rate: The first rate, which falls to 0.

    Examples:
        >>> copy, metrics = rewards.clone(config, demonstrations, key, steps=20)
        >>> metrics["loss"].shape
        (20,)
    """
    trainer = make_trainer(as_config(config).replace(**ONLY_IN_TRAINING))
    batch_size = checks.count("batch_size", static("batch_size", batch_size))
    check_suits(demonstrations, trainer._env)
    data, (init_key, fit_key) = on_device(demonstrations), jax.random.split(as_key(key))
    policy = trainer.policy(trainer.init(init_key))
    if policy.epsilon is not None:
        raise ValueError("Cloning fits probabilities, and algorithm='q_learning' has none to fit.")
    if policy.obs_moments is not None:
        every, real = time_major(data)
        policy = policy.replace(obs_moments=moments_of(policy.observations, every["obs"], real))

    network = trainer._backend.fastest(policy).network

    def loss(params: Params, key: Array) -> Array:
        fitted = policy.replace(params=params, network=network)
        if not policy.network.recurrent:
            drawn = transitions_at(data, *random_steps(data, key, batch_size))
            return -log_probs(fitted, drawn).mean()
        count = max(math.ceil(batch_size / padded_length(data)), _MIN_SEQUENCES)
        drawn, real = time_major(data, jax.random.randint(key, (count,), 0, len(data.lengths)))
        return -log_probs(fitted, drawn).mean(where=real)

    params, losses = minimise(loss, policy.params, fit_key, steps, learning_rate)
    return policy.replace(params=params), {"loss": losses}


def log_probs(policy: Policy, transitions: Transitions) -> Array:
    """Score their actions. A recurrent policy needs whole trajectories, from `time_major`."""
    obs = policy.observations.flatten(transitions["obs"], needs_privileged=False)
    ended = transitions["ended"] if policy.network.recurrent else None
    carry = repeated(policy.initial_carry(), obs[0].shape[-2])
    actor = forward(policy, obs, carry, ended).actor
    return policy.actions.log_prob_in_env(actor, transitions["action"])
