"""Recording a policy's episodes as demonstrations, and behaviour cloning from demonstrations."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent import history
from purejaxppo.agent.fitting import obeying_mask
from purejaxppo.agent.mixed import Actions
from purejaxppo.agent.policy import Policy, forward
from purejaxppo.config import Config, as_config, checks
from purejaxppo.config.records import ONLY_IN_TRAINING
from purejaxppo.core.carries import repeated
from purejaxppo.core.types import Flat, Metrics, Params, PyTree
from purejaxppo.envs import env_of
from purejaxppo.loop.rollout import Decision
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
from purejaxppo.rewards.validation import action_fields, check_suits
from purejaxppo.train import make_trainer
from purejaxppo.util.keys import as_key
from purejaxppo.util.replicas import scan

_MIN_SEQUENCES = 4  # in a recurrent network's minibatch


def record(
    config: Config | Mapping[str, Any],
    policy: Policy | Callable[[PyTree, Array], PyTree],
    key: Array,
    num_episodes: int = 10,
    *,
    greedy: bool = True,
    max_steps: int | None = None,
) -> Trajectories:
    """Play episodes with a policy, and keep every step.

    Args:
        config: A `Config` or a mapping, which gives the environment.
        policy: A `Policy`, or a function `(obs, key) -> action` of one raw observation.
        key: One random key.
        num_episodes: The number of episodes.
        greedy: Whether a `Policy` takes its most likely actions, instead of sampling.
        max_steps: The length that episodes are cut off at and padded to. By default it is the
            environment's time limit.

    Returns:
        `Trajectories`, with `terminated` and the true `returns`.

    Examples:
        >>> rewards.record(config, policy, key, num_episodes=3, max_steps=20).obs.shape
        (3, 21, 4)
    """
    config = as_config(config)
    env = env_of(config)
    if env.agents > 1 or env.is_game:
        raise ValueError("A demonstration is of one agent, and this environment has several.")
    env = env.for_evaluation()
    count = checks.episodes("num_episodes", static("num_episodes", num_episodes))
    greedy = checks.switch("greedy", static("greedy", greedy))
    max_steps = checks.optional(checks.episodes)("max_steps", static("max_steps", max_steps))
    if (steps := max_steps or env.time_limit) is None:
        raise ValueError("This environment declares no time limit, so set max_steps.")
    if not isinstance(policy, Policy) and not callable(policy):
        raise ValueError(f"policy must be a Policy or a function (obs, key), not {type(policy)}.")
    if isinstance(policy, Policy):
        # A `MultiDiscrete` action is recorded as a tuple, which is how the adapter takes it.
        policy = obeying_mask(policy, env.observations).replace(action_array=None)
    params = env.params(None)

    def act(flat: Flat, carry: PyTree, key: Array) -> Decision:
        # The policy may come from a similar environment, so it is shown raw observations.
        obs = env.unwrapped.observations.unflatten(history.frame_at(env.observations, flat, -1))
        if isinstance(policy, Policy):
            action, carry = policy.step(obs, carry, None if greedy else key)
        else:
            keys = jax.random.key_data(jax.random.split(key, count))
            action = jax.vmap(policy)(obs, jax.random.wrap_key_data(keys, impl="threefry2x32"))
        _check_shapes(action, env.default_actions)
        return Decision(action, carry)

    def step(loop: PyTree, key: Array) -> tuple[PyTree, PyTree]:
        envs, carry, running = loop
        action_key, env_key = jax.random.split(key)
        keys = jax.random.split(env_key, count)
        decision = act(envs.obs, carry, action_key)
        envs, outcome = env.step(keys, envs, decision.env_action, params, restart=False)
        next_obs = env.observations.unflatten(_where(outcome.ended, outcome.next_obs, envs.obs))
        kept = next_obs, decision.env_action, running, outcome.terminated, outcome.reward
        padding = jax.tree.map(jnp.zeros_like, kept)
        return (envs, decision.carry, running & ~outcome.ended), _where(running, kept, padding)

    reset_key, steps_key = jax.random.split(as_key(key))
    envs = env.reset(jax.random.split(reset_key, count), params)
    carry = policy.initial_carry() if isinstance(policy, Policy) else ()
    start = envs, repeated(carry, count), jnp.ones(count, bool)
    kept = scan(step, start, jax.random.split(steps_key, steps))[1]
    later, actions, running, terminated, rewards = jax.tree.map(lambda x: x.swapaxes(0, 1), kept)
    first = env.observations.unflatten(envs.obs)
    obs = jax.tree.map(lambda x, rest: jnp.concatenate([x[:, None], rest], 1), first, later)
    return Trajectories(obs, actions, running.sum(1, jnp.int32), terminated.any(1), rewards.sum(1))


def _check_shapes(action: PyTree, actions: Actions) -> None:
    expected = jax.tree.map(lambda field: list(field.shape), action_fields(actions, ()))
    if (got := jax.tree.map(lambda x: list(x.shape[1:]), action)) != expected:
        raise ValueError(
            f"The policy gives an action of shape {got}, but this environment takes {expected}."
        )


def _where(chosen: Array, first: PyTree, second: PyTree) -> PyTree:
    """Take each row from `first` where `chosen` is true, and otherwise from `second`."""
    return jax.tree.map(lambda x, y: jax.vmap(jnp.where)(chosen, x, y), first, second)


def clone(
    config: Config | Mapping[str, Any],
    demonstrations: Trajectories,
    key: Array,
    *,
    steps: int = 2000,
    batch_size: int = 256,
    learning_rate: float = 3e-3,
) -> tuple[Policy, Metrics]:
    """Fit a policy to demonstrated actions by maximum likelihood: behaviour cloning.

    Args:
        config: A `Config` or a mapping, which gives the environment and the network.
        demonstrations: The `Trajectories` to imitate.
        key: One random key.
        steps: The number of gradient steps, with Adam.
        batch_size: The number of demonstrated actions in each step.
        learning_rate: The initial learning rate, which falls linearly to 0.

    Returns:
        `(policy, metrics)`: the `Policy`, whose critic is untrained, and a dict with `loss`, the
        negative log-likelihood at each step, of shape `[steps]`.

    Examples:
        >>> copy, metrics = rewards.clone(config, demonstrations, key, steps=20)
        >>> metrics["loss"].shape
        (20,)
    """
    trainer = make_trainer(as_config(config).replace(**ONLY_IN_TRAINING))
    batch_size = checks.count("batch_size", static("batch_size", batch_size))
    check_suits(demonstrations, trainer.env)
    data, (init_key, fit_key) = on_device(demonstrations), jax.random.split(as_key(key))
    policy = trainer.policy(trainer.init(init_key))
    if policy.epsilon is not None:
        raise ValueError("Cloning fits probabilities, and algorithm='q_learning' has none to fit.")
    if policy.obs_moments is not None:
        every, valid = time_major(data)
        policy = policy.replace(obs_moments=moments_of(policy.observations, every["obs"], valid))

    network = trainer.backend.fastest(policy).network

    def loss(params: Params, key: Array) -> Array:
        fitted = policy.replace(params=params, network=network)
        if not policy.network.recurrent:
            drawn = transitions_at(data, *random_steps(data, key, batch_size))
            return -log_probs(fitted, drawn).mean()
        count = max(math.ceil(batch_size / padded_length(data)), _MIN_SEQUENCES)
        drawn, valid = time_major(data, jax.random.randint(key, (count,), 0, len(data.lengths)))
        return -log_probs(fitted, drawn).mean(where=valid)

    params, losses = minimise(loss, policy.params, fit_key, steps, learning_rate)
    return policy.replace(params=params), {"loss": losses}


def log_probs(policy: Policy, transitions: Transitions) -> Array:
    """Return `log pi(a|s)`. A recurrent policy needs whole trajectories, from `time_major`."""
    obs = policy.observations.flatten(transitions["obs"], needs_privileged=False)
    ended = transitions["ended"] if policy.network.recurrent else None
    carry = repeated(policy.network.initial_carry(), obs[0].shape[-2])
    actor = forward(policy, obs, carry, ended).actor
    return policy.actions.log_prob_in_env(actor, transitions["action"])
