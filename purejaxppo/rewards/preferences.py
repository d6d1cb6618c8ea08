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
from purejaxppo.rewards.model import RewardModel
from purejaxppo.rewards.networks import (
    Blueprint,
    check_inputs,
    check_reward_network,
    minimise,
    number,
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
    """Fit a `RewardModel` to preferences with AdamW, and return it with metrics.

    They are `loss`, `[steps]`, `held_out_accuracy` and `training_accuracy`. Ties don't count.

    Args:
        config: It gives the environment.
        preferences: What to fit.
        key: One random key.
        inputs: What the reward reads, of `"obs"`, `"action"` and `"next_obs"`. It never reads masks
            or privileged observations.
        final_only: Whether a trajectory's score is its last step's reward, and not the sum of all.
            The agent is then paid when its episode ends.
        network: `"mlp"`, `"cnn"`, `CNN(...)` or your own module.
        hidden_sizes: The hidden layers of a built-in one.
        held_out: The share of pairs kept out of training. A trajectory may be on both sides.
        steps: How many gradient steps.
        batch_size: The pairs in each.
        learning_rate: The first rate, which falls to 0.
        weight_decay: AdamW's.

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
    blueprint = Blueprint(config, env, inputs, network, checks.counts("hidden_sizes", hidden_sizes))
    batch_size = checks.count("batch_size", static("batch_size", batch_size))
    kept_back = _count_held_out(held_out, len(preferences.pairs))

    split_key, init_key, fit_key = jax.random.split(as_key(key), 3)
    data, order = (
        on_device(preferences.trajectories),
        jax.random.permutation(split_key, len(preferences.pairs)),
    )
    pairs = jnp.asarray(preferences.pairs, jnp.int32)[order]
    labels = jnp.asarray(preferences.labels, jnp.float32)[order]
    transitions, real = time_major(data)
    final_only = checks.switch("final_only", static("final_only", final_only))
    net = blueprint.build(
        init_key, transitions, real & transitions["ended"] if final_only else real
    )

    def model_with(params: Params) -> RewardModel:
        return RewardModel(net.replace(params=params), jnp.float32(0), final_only)

    def loss(params: Params, key: Array) -> Array:
        drawn = jax.random.randint(key, (batch_size,), kept_back, len(pairs))
        first, second = model_with(params)._scores(data, pairs[drawn].T.ravel()).reshape(2, -1)
        return jnp.mean(optax.sigmoid_binary_cross_entropy(first - second, labels[drawn]))

    params, losses = minimise(loss, net.params, fit_key, steps, learning_rate, weight_decay)
    first, second = model_with(params).score(data)[pairs.T]
    agreement = (1 + jnp.sign(first - second) * jnp.sign(labels - 0.5)) / 2
    is_held_out, is_decided = jnp.arange(len(pairs)) < kept_back, labels != 0.5
    return model_with(params), {
        "loss": losses,
        "held_out_accuracy": agreement.mean(where=is_decided & is_held_out),
        "training_accuracy": agreement.mean(where=is_decided & ~is_held_out),
    }


def simulate_preferences(trajectories: Trajectories, key: Array, noise: float = 1.0) -> Preferences:
    """Pair each trajectory with its neighbour, and label the pairs from their true returns.

    Args:
        trajectories: `N` of them, with `returns`, which give `N // 2` pairs.
        key: One random key.
        noise: The first wins with chance `sigmoid(difference of returns / noise)`. At 0 the
            better always does.

    Examples:
        >>> rewards.simulate_preferences(demonstrations, key).labels.shape
        (5,)
    """
    check_trajectories(trajectories)
    if trajectories.returns is None or len(trajectories.lengths) < 2:
        raise ValueError(
            "To simulate preferences, there must be returns of two trajectories or more."
        )
    pairs = jnp.arange(len(trajectories.lengths) // 2 * 2).reshape(-1, 2)
    first, second = jnp.asarray(trajectories.returns)[pairs.T]
    error = number("noise", noise, checks.number(0)) * jax.random.logistic(as_key(key), first.shape)
    return Preferences(trajectories, pairs, (1 + jnp.sign(first - second + error)) / 2)


def _count_held_out(share: float, pairs: int) -> int:
    share = checks.number(0, 1)("held_out", static("held_out", share))
    if (count := max(round(share * pairs), share > 0)) >= pairs:
        raise ValueError(f"held_out={share} leaves none of the {pairs} pairs to train on.")
    return int(count)
