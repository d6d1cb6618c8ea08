"""Agents that never see the reward: `python -m benchmarks.learned_rewards`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnax
import jax
import numpy as np
import tyro
from rich.console import Console
from rich.table import Table

from benchmarks import machine
from purejaxppo import Config, Policy, make_train, make_trainer, preset, rewards
from purejaxppo.util.intervals import interquartile_mean

LEARNERS = {
    "CartPole-v1": {"total_timesteps": 200_000},
    "Pendulum-v1": {"learning_rate": 0.002},
}
DEMONSTRATIONS, EPISODES = 10, 128
PAIRS, SEGMENT, NOISE = 2000, 25, 5.0

Returns = dict[str, jax.Array]


def trained(config: Config, key: jax.Array) -> Policy:
    return make_trainer(config).policy(make_train(config)(key).state)


def true_return(config: Config, policy: Any, key: jax.Array) -> jax.Array:
    return rewards.record(config, policy, key, EPISODES).returns.mean()


def at_random(config: Config) -> Callable[[Any, jax.Array], jax.Array]:
    env, params = gymnax.make(config.env)
    return lambda obs, key: env.action_space(params).sample(key)


def from_demonstrations(config: Config, key: jax.Array) -> Returns:
    """The whole pipeline for one seed, which has an expert and demonstrations of its own."""
    expert_key, record_key, learner_key, fresh_key, test_key = jax.random.split(key, 5)
    agents = {"random": at_random(config), "expert": trained(config, expert_key)}
    played = rewards.record(config, agents["expert"], record_key, DEMONSTRATIONS)
    agents["cloning"] = rewards.clone(config, played, learner_key)[0]
    for method in (rewards.GAIL, rewards.AIRL):
        learner = config.replace(reward=method(played), **LEARNERS[config.env])
        agents[method.__name__], reward, _ = rewards.imitate(learner, learner_key)
    agents["AIRL's frozen reward"] = trained(config.replace(reward=reward), fresh_key)
    return {name: true_return(config, agent, test_key) for name, agent in agents.items()}


def from_preferences(config: Config, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Short pieces of random play are cloned and ranked, and the clone is then tuned."""
    record_key, label_key, clone_key, model_key, tune_key, test_key = jax.random.split(key, 6)
    pieces = rewards.record(config, at_random(config), record_key, 2 * PAIRS, max_steps=SEGMENT)
    preferences = rewards.simulate_preferences(pieces, label_key, NOISE)
    reference, _ = rewards.clone(config, pieces, clone_key, steps=200)
    model, metrics = rewards.fit_reward_model(config, preferences, model_key)
    tuned = trained(config.replace(reward=rewards.KLPenalty(reference, model, beta=0.01)), tune_key)
    return true_return(config, tuned, test_key), metrics["held_out_accuracy"]


def main(
    seeds: int = 8, seed: int = 2031, out: Path = machine.OUTPUT_FOLDER / "learned_rewards.json"
) -> None:
    """Each pipeline is one `jit` of a `vmap` over seeds. The settings were chosen on seed 0."""
    keys = jax.random.split(jax.random.key(seed), seeds)
    results = {
        env: jax.jit(jax.vmap(partial(from_demonstrations, preset(env))))(keys) for env in LEARNERS
    }
    pendulum = partial(from_preferences, preset("Pendulum-v1"))
    results["Pendulum-v1"]["preferences"], accuracy = jax.jit(jax.vmap(pendulum))(keys)

    table = Table("env", "agent", "return", "of the way to the expert", "worst seed's way")
    table.caption = (
        f"Held-out accuracy: {accuracy.mean():.3f}. Interquartile means of {seeds} seeds"
    )
    for env, rows in results.items():
        for name, returns in rows.items():
            way = np.asarray((returns - rows["random"]) / (rows["expert"] - rows["random"]))
            score = interquartile_mean(np.asarray(returns))
            table.add_row(
                env, name, f"{score:.1f}", f"{interquartile_mean(way):.1%}", f"{way.min():.1%}"
            )
    machine.write_json(out, jax.tree.map(lambda x: x.tolist(), results | {"accuracy": accuracy}))
    Console(width=100).print(table)


if __name__ == "__main__":
    tyro.cli(main)
