"""Steps per second beside Brax's PPO, on MuJoCo Playground: `python -m benchmarks.playground`."""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
import tyro
from brax.training.agents.ppo import networks, train
from mujoco_playground import wrapper
from rich.console import Console
from rich.table import Table

from benchmarks import machine
from benchmarks.workloads import EPOCHS, Workload
from purejaxppo import Config, make_trainer
from purejaxppo.envs.suites import playground

# Each timing is longer than an episode's 1,000 steps, so that it includes the resets.
TASKS = {
    "CartpoleSwingup": Workload("playground/CartpoleSwingup", 256, 32, 8, "tanh", 1, 32),
    "CheetahRun": Workload("playground/CheetahRun", 64, 32, 4, "tanh", 1, 32),
}
EPISODE = 1000
WARM_UP = 2  # rounds that aren't counted, since Brax compiles in both


def measure(name: str, repeats: int) -> dict[str, Any]:
    """Brax owns the loop. Between two of its timings, it calls back to time the others."""
    workload, env = TASKS[name], playground.build(name)
    trainer = make_trainer(workload.config().replace(normalize_obs=True))
    state = jax.jit(trainer.init)(jax.random.key(0))
    run = jax.jit(partial(trainer.run, num_updates=workload.num_updates))
    others = {
        "purejaxppo": (lambda state: run(state).state, state),
        "the simulator alone": simulator(env, workload),
    }
    speeds: dict[str, list[float]] = {library: [] for library in (*others, "brax")}

    def between_rounds(steps: int, metrics: dict[str, Any]) -> None:
        speeds["brax"].append(float(metrics["training/sps"]))
        if steps != workload.steps * len(speeds["brax"]):
            sys.exit(f"Brax took {steps:,} steps, and not as many as we do.")
        for library, (advance, state) in others.items():
            started = time.perf_counter()
            others[library] = advance, jax.block_until_ready(advance(state))
            speeds[library].append(workload.steps / (time.perf_counter() - started))

    params = brax_ppo(env, trainer.config, WARM_UP + repeats, between_rounds)
    if (theirs := optax.tree.size(params)) != optax.tree.size(state.params):
        sys.exit(f"Brax has {theirs:,} parameters, and not as many as we do.")
    return {
        library: {"rounds": rounds, "steps_per_second": statistics.median(rounds[WARM_UP:])}
        for library, rounds in speeds.items()
    }


def brax_ppo(env: Any, config: Config, rounds: int, callback: Callable[..., None]) -> Any:
    """Train for so many `rounds` of the config's steps, and return both networks' parameters."""
    if not hasattr(jax, "device_put_replicated"):  # Brax calls it, and newer JAX has dropped it
        jax.device_put_replicated = _for_one_device  # type: ignore[attr-defined]
    _, (_, *params), _ = train.train(
        env,
        num_timesteps=rounds * config.total_timesteps,
        max_devices_per_host=1,
        wrap_env_fn=wrapper.wrap_for_brax_training,
        episode_length=EPISODE,
        num_envs=config.num_envs,
        unroll_length=config.num_steps,
        batch_size=config.num_envs // config.num_minibatches,  # it counts sequences
        num_minibatches=config.num_minibatches,
        num_updates_per_batch=EPOCHS,
        learning_rate=config.learning_rate,
        entropy_cost=config.ent_coef,
        discounting=config.gamma,
        gae_lambda=config.gae_lambda,
        clipping_epsilon=config.clip_eps,
        clipping_epsilon_value=config.clip_eps,
        max_grad_norm=config.max_grad_norm,
        normalize_observations=config.normalize_obs,
        network_factory=partial(
            networks.make_ppo_networks,
            policy_hidden_layer_sizes=config.hidden_sizes,
            value_hidden_layer_sizes=config.hidden_sizes,
            activation=getattr(jax.nn, config.activation),
            distribution_type="normal",
            noise_std_type="log",
        ),
        num_evals=rounds + 1,
        run_evals=False,
        progress_fn=callback,
    )
    return params


def simulator(env: Any, workload: Workload) -> tuple[Callable[[Any], Any], Any]:
    """Return a function that takes the workload's steps with random actions, and its state."""
    batch = wrapper.wrap_for_brax_training(env, episode_length=EPISODE)
    shape = workload.num_updates * workload.num_steps, workload.num_envs, env.action_size
    actions = jnp.clip(jax.random.normal(jax.random.key(0), shape), -1, 1)

    @jax.jit
    def advance(state: Any) -> Any:
        return jax.lax.scan(lambda state, x: (batch.step(state, x), None), state, actions)[0]

    return advance, jax.jit(batch.reset)(jax.random.split(jax.random.PRNGKey(0), workload.num_envs))


def _for_one_device(tree: Any, devices: Any) -> Any:
    return jax.tree.map(lambda x: jnp.asarray(x)[None], tree)


def main(repeats: int = 3, out: Path = machine.OUTPUT_FOLDER / "playground.json") -> None:
    """It needs the playground extra. Run nothing else meanwhile."""
    if repeats < 1:
        sys.exit("--repeats must be 1 or more.")
    results = {name: measure(name, repeats) for name in TASKS}
    table = Table("task", "library", "steps/s", "of Brax's", caption=machine.caption())
    for name, rows in results.items():
        for library, row in rows.items():
            speed = row["steps_per_second"]
            ratio = speed / rows["brax"]["steps_per_second"]
            table.add_row(name, library, f"{speed:,.0f}", f"{ratio:.2f}")
    machine.write_json(out, {"results": results})
    Console().print(table)


if __name__ == "__main__":
    tyro.cli(main)
