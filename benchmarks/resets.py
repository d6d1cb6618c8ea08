"""What resetting only where an episode ended gains on Craftax: `python -m benchmarks.resets`."""

import statistics
import time
from pathlib import Path
from typing import Any

import jax
import tyro
from craftax.craftax_env import make_craftax_env_from_name

from benchmarks import counts, machine
from purejaxppo import Config, make_train


class ResetsEveryStep:
    """Craftax's own automatic reset, which builds a world for each environment at each step."""

    def __init__(self, name: str) -> None:
        env = self._env = make_craftax_env_from_name(name, auto_reset=True)
        self.default_params, self.reset = env.default_params, env.reset
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def step(self, *arguments: Any) -> tuple[Any, ...]:
        obs, state, reward, done, _ = self._env.step(*arguments)
        return obs, state, reward, done, False, {"final_observation": obs}


def print_counts(name: str, num_envs: int = 256) -> None:
    env = make_craftax_env_from_name(name, auto_reset=False)
    reset = jax.vmap(lambda key: env.reset(key, env.default_params))
    program = counts.compile_for_h100(reset, jax.random.split(jax.random.key(0), num_envs))
    launches, written, _ = counts.count(program.as_text())
    print(f"{name}: {launches:,.0f} launches, {written / num_envs / 1e6:.2f} MB an environment")


def main(
    name: str = "Craftax-Classic-Symbolic-v1",
    seeds: int = 2,
    num_envs: int = 32,
    num_updates: int = 8,
    count: bool = False,
    out: Path = machine.OUTPUT_FOLDER / "resets.json",
) -> None:
    """Time whole training runs in turn, three times each. Needs the craftax extra.

    Args:
        count: Count a reset on an H100 instead. It needs the cuda extra, and JAX_PLATFORMS=cpu.
    """
    if count:
        for game in ("Craftax-Classic-Symbolic-v1", "Craftax-Symbolic-v1"):
            print_counts(game)
        return
    keys = jax.random.split(jax.random.key(0), seeds)
    steps = num_envs * 64 * num_updates
    programs = {}
    for way, env in (("where ended", f"craftax/{name}"), ("every step", ResetsEveryStep(name))):
        config = Config(env=env, num_envs=num_envs, num_steps=64, total_timesteps=steps)
        programs[way] = jax.jit(jax.vmap(make_train(config))).lower(keys).compile()

    seconds: dict[str, list[float]] = {way: [] for way in programs}
    episodes = {}
    for _ in range(3):
        for way, program in programs.items():
            started = time.perf_counter()
            episodes[way] = int(program(keys).metrics["episodes"].sum())
            seconds[way].append(time.perf_counter() - started)

    speeds = {way: seeds * steps / statistics.median(times) for way, times in seconds.items()}
    for way, speed in speeds.items():
        print(f"Resets {way}: {speed:,.0f} steps per second, {episodes[way]} episodes")
    print(f"Ratio {speeds['where ended'] / speeds['every step']:.1f}; {machine.caption()}")
    machine.write_json(out, {"env": name, "seconds": seconds, "steps_per_second": speeds})


if __name__ == "__main__":
    tyro.cli(main)
