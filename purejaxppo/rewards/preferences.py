"""A Bradley-Terry reward model: `P(first is better) = sigmoid(score(first) - score(second))`."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxppo.config import Config, as_config, checks
from purejaxppo.core.types import Metrics, Params
from purejaxppo.envs import env_of
from purejaxppo.loop.validation import static
from purejaxppo.rewards.data import Preferences, Trajectories, on_device, time_major
from purejaxppo.rewards.model import RewardModel, trajectory_scores
from purejaxppo.rewards.networks import (
    NetworkBuilder,
    check_inputs,
    check_reward_network,
    check_unless_traced,
    minimise,
)
from purejaxppo.rewards.validation import check_pairs, check_suits, check_trajectories
from purejaxppo.util.keys import as_key


def fit_reward_model(
    config: Config | Mapping[str, Any],
    preferences: Preferences,
    key: Array,
    *,
    inputs: Sequence[str] = ("obs", "action"),
    final_only: bool = False,
    network: Any = "mlp",
    hidden_sizes: Sequence[int] = (64, 64),
    held_out: float = 0.2,
    steps: int = 1000,
    batch_size: int = 64,
    learning_rate: float = 3e-3,
    weight_decay: float = 0.1,
) -> tuple[RewardModel, Metrics]:
    """Fit a Bradley-Terry reward model to preferences, with AdamW.

    The model is `P(first is better) = sigmoid(score(first) - score(second))`.

    Args:
        config: A `Config` or a mapping, which gives the environment's spaces.
        preferences: The `Preferences` to fit.
        key: One random key.
        inputs: What the reward depends on, from `"obs"`, `"action"` and `"next_obs"`. It never
            reads action masks or privileged observations.
        final_only: Whether a trajectory's score is the reward of its last step, instead of the sum
            over its steps. An agent is then rewarded only when its episode ends.
        network: `"mlp"`, `"cnn"`, `CNN(...)` or a custom module.
        hidden_sizes: The sizes of a built-in network's hidden layers.
        held_out: The fraction of pairs kept out of training. A trajectory may be in both a
            training pair and a held-out pair.
        steps: The number of gradient steps.
        batch_size: The number of pairs in each step.
        learning_rate: The initial learning rate, which falls linearly to 0.
        weight_decay: AdamW's weight decay.

    Returns:
        `(model, metrics)`: the `RewardModel`, and a dict with `loss`, of shape `[steps]`, and the
        scalars `training_accuracy` and `held_out_accuracy`. The accuracies leave out ties.

    Examples:
        >>> model, metrics = rewards.fit_reward_model(config, preferences, key, steps=20)
        >>> metrics["loss"].shape
        (20,)
    """
    config = as_config(config)
    env = env_of(config)
    if not isinstance(preferences, Preferences):
        raise ValueError(f"Expected Preferences, from load_preferences, not {type(preferences)}.")
    check_suits(preferences.trajectories, env)
    check_pairs(preferences)
    inputs, network = check_inputs("inputs", inputs), check_reward_network("network", network)
    builder = NetworkBuilder(
        config, env, inputs, network, checks.counts("hidden_sizes", hidden_sizes)
    )
    batch_size = checks.count("batch_size", static("batch_size", batch_size))
    num_held_out = _count_held_out(held_out, len(preferences.pairs))

    split_key, init_key, fit_key = jax.random.split(as_key(key), 3)
    data = on_device(preferences.trajectories)
    order = jax.random.permutation(split_key, len(preferences.pairs))  # the held-out pairs first
    pairs = jnp.asarray(preferences.pairs, jnp.int32)[order]
    labels = jnp.asarray(preferences.labels, jnp.float32)[order]
    transitions, valid = time_major(data)
    final_only = checks.switch("final_only", static("final_only", final_only))
    net = builder.build(
        init_key, transitions, valid & transitions["ended"] if final_only else valid
    )

    def model_with(params: Params) -> RewardModel:
        return RewardModel(net.replace(params=params), jnp.float32(0), final_only)

    def loss(params: Params, key: Array) -> Array:
        drawn = jax.random.randint(key, (batch_size,), num_held_out, len(pairs))
        scores = trajectory_scores(model_with(params), data, pairs[drawn].T.ravel())
        first, second = scores.reshape(2, -1)
        return jnp.mean(optax.sigmoid_binary_cross_entropy(first - second, labels[drawn]))

    params, losses = minimise(loss, net.params, fit_key, steps, learning_rate, weight_decay)
    first, second = model_with(params).score(data)[pairs.T]
    agreement = (1 + jnp.sign(first - second) * jnp.sign(labels - 0.5)) / 2
    is_held_out, is_decided = jnp.arange(len(pairs)) < num_held_out, labels != 0.5
    return model_with(params), {
        "loss": losses,
        "held_out_accuracy": agreement.mean(where=is_decided & is_held_out),
        "training_accuracy": agreement.mean(where=is_decided & ~is_held_out),
    }


def simulate_preferences(trajectories: Trajectories, key: Array, noise: float = 1.0) -> Preferences:
    """Pair each trajectory with its neighbour, and label the pairs from their true returns.

    Args:
        trajectories: `N` trajectories, which must have `returns`.
        key: One random key.
        noise: The labeller's noise. The first of a pair wins with probability
            `sigmoid(difference of returns / noise)`, so at 0 the better one always wins.

    Returns:
        `Preferences` with `N // 2` pairs.

    Examples:
        >>> rewards.simulate_preferences(demonstrations, key).labels.shape
        (5,)
    """
    check_trajectories(trajectories)
    if trajectories.returns is None or len(trajectories.lengths) < 2:
        raise ValueError("simulate_preferences needs two or more trajectories, with returns.")
    pairs = jnp.arange(len(trajectories.lengths) // 2 * 2).reshape(-1, 2)
    first, second = jnp.asarray(trajectories.returns)[pairs.T]
    error = check_unless_traced("noise", noise, checks.number(0)) * jax.random.logistic(
        as_key(key), first.shape
    )
    return Preferences(trajectories, pairs, (1 + jnp.sign(first - second + error)) / 2)


def _count_held_out(share: float, pairs: int) -> int:
    share = checks.number(0, 1)("held_out", static("held_out", share))
    count = max(round(share * pairs), 1) if share else 0
    if count >= pairs:
        raise ValueError(f"held_out={share} leaves none of the {pairs} pairs to train on.")
    return int(count)
