"""What our own settings cost in time and memory. `python -m benchmarks.speed` runs these."""

import json
import math
import multiprocessing
import os
import re
import resource
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from subprocess import PIPE
from typing import Any

import jax
import numpy as np

from benchmarks.harness import Experiment, Options, all_seconds, time_alternately, timed
from benchmarks.pages import ROOT, Row
from benchmarks.workloads import FEATURED, OTHERS, STANDARD, Workload, shortened
from purejaxppo import Config, make_sharded_trainer, make_train, make_trainer, runs

RELEASE = "ae5c4e0"  # version 0.1.0
# Trains once for each line that it reads, with the package in its working directory.
_TRAINER = """
import json, sys, jax, purejaxppo
train, seeds = purejaxppo.make_train(json.loads(sys.argv[1])), int(sys.argv[2])
keys = jax.random.split(jax.random.key(0), seeds)
train, keys = (train, keys[0]) if seeds == 1 else (jax.vmap(train), keys)
program = jax.jit(train).lower(keys).compile()
for _ in sys.stdin:
    jax.block_until_ready(program(keys))
    print(flush=True)
"""

STARTS = {"`purejaxppo train CartPole-v1 --seeds 8`": ("train", "CartPole-v1", "--seeds", "8")}

SCALING_BASE = Workload("CartPole-v1", 4, 128, 4, "tanh", seeds=2, num_updates=50)
SCALING = {
    "seeds": replace(SCALING_BASE, seeds=20),
    "environments": replace(SCALING_BASE, num_envs=40),
    "rollout steps": replace(SCALING_BASE, num_steps=1280),
    "total steps": replace(SCALING_BASE, num_updates=500),
}

FEATURES = {
    "schedules": {"schedules": {"ent_coef": "cosine", "learning_rate": "adaptive"}},
    "log_info": {"log_info": ["discount"]},
    "eval_every=10": {"eval_every": 10},
    "distribution=beta": {"distribution": "beta"},
    "progress": {"progress": True},
}

# The workload, its `kernel`, and the number of devices that share one agent.
DEVICES = {
    "32 seeds": (STANDARD["seeds"], "auto", 1),
    "32 seeds, in plain JAX": (STANDARD["seeds"], "xla", 1),
    "one agent's 1,024 environments": (STANDARD["wide"], "auto", 2),
    "one agent's 4 environments": (STANDARD["single"], "auto", 2),
}

SWEEP_SPACE = {
    "learning_rate": np.logspace(-4, -2, 8),
    "gae_lambda": [0.8, 0.9, 0.95, 0.99],
    "env_params.gravity": [9.8, 15.0],
}

# The column for each of the kernel's two custom calls.
_KERNEL_CALLS = {"update": "Gradient steps", "forward": "Acting and values"}


def beside_release(case: tuple[Workload, dict[str, Any]], options: Options) -> Row:
    """Time this checkout and the commit `RELEASE` in turns, each in a process of its own."""
    workload, changes = case[0].shortened(options.length), case[1]
    command = [sys.executable, "-c", _TRAINER, json.dumps(workload.settings() | changes)]
    command.append(str(workload.seeds))

    def train(process: Any) -> None:
        print(file=process.stdin, flush=True)
        if not process.stdout.readline():
            sys.exit("Training failed.")

    with tempfile.TemporaryDirectory() as folder, ExitStack() as processes:
        archive = subprocess.check_output(["git", "archive", RELEASE, "purejaxppo"], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        calls = {}
        for name, cwd in {"0.1.0": folder, "This version": ROOT}.items():
            process = subprocess.Popen(command, cwd=cwd, stdin=PIPE, stdout=PIPE, text=True)
            calls[name] = partial(train, processes.enter_context(process))
        time_alternately(calls, 1)  # waits for the compilers
        return _speed_ratio(calls, workload.steps, options)


def start(arguments: tuple[str, ...], options: Options) -> Row:
    """Time a whole process of the command line, first with empty caches and then with warm ones."""
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | {
            "XDG_CACHE_HOME": f"{folder}/cache",
            "PYTHONPYCACHEPREFIX": f"{folder}/bytecode",
            "PYTHONDONTWRITEBYTECODE": "",
        }

        def python(*words: str) -> None:
            command = [sys.executable, *words]
            subprocess.run(command, cwd=folder, env=variables, check=True, capture_output=True)

        command, new_seeds = partial(python, "-m", "purejaxppo", *arguments), iter(range(1, 10**6))
        cold, _ = timed(command)
        calls = {
            "Warm": command,
            "Warm, with a new seed": lambda: command("--seed", str(next(new_seeds))),
            "The imports alone": partial(python, "-c", "import jax, flax, optax"),
        }
        timings = time_alternately(calls, options.repeats)
    return {
        "Cold, s": cold,
        **{f"{name}, s": timing.median for name, timing in timings.items()},
        "Warm over imports": timings["Warm"].median / timings["The imports alone"].median,
        "raw": {"seconds": all_seconds(timings)},
    }


def scaling(workload: Workload, options: Options) -> Row:
    """Compare the time and the buffers of `workload` with those of `SCALING_BASE`."""
    calls, peak_bytes, result_bytes = {}, {}, {}
    for name, whole in {"base": SCALING_BASE, "larger": workload}.items():
        case = whole.shortened(options.length)
        program = case.compiled(make_train(case.config()))
        calls[name] = partial(program, case.keys())
        buffers = program.memory_analysis()
        result_bytes[name] = buffers.output_size_in_bytes
        peak_bytes[name] = buffers.output_size_in_bytes + buffers.temp_size_in_bytes
    timings = time_alternately(calls, options.repeats)
    return {
        "Time": timings["larger"].median / timings["base"].median,
        "Peak memory": peak_bytes["larger"] / peak_bytes["base"],
        "Size of the results": result_bytes["larger"] / result_bytes["base"],
        "raw": {"seconds": all_seconds(timings), "peak_bytes": peak_bytes},
    }


def many_seeds(seeds: int, options: Options) -> Row:
    """Measure speed and memory in a new process, whose peak is then that of this one size."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_many_seeds, seeds, options).result()


def _many_seeds(seeds: int, options: Options) -> Row:
    config = Config(env="CartPole-v1")
    updates = max(round(512 * options.length / seeds), 2)
    config = config.replace(total_timesteps=updates * config.batch_size)
    timings = time_alternately({"train": _over_seeds(config, seeds)}, options.repeats)
    unit = 1 if sys.platform == "darwin" else 1024
    return {
        "Steps/s": int(round(seeds * config.total_timesteps / timings["train"].median, -3)),
        "Peak memory, GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9,
        "raw": {"seconds": all_seconds(timings)},
    }


def feature(changes: dict[str, Any], options: Options) -> Row:
    """Compare the speed of 4 seeds of Pendulum with a feature and without it."""
    config = shortened(Config(env="Pendulum-v1", total_timesteps=200_000), options.length)
    settings = {name: value for name, value in changes.items() if name != "progress"}
    changed = _over_seeds(config.replace(**settings), 4, progress="progress" in changes)
    calls = {"Without": _over_seeds(config, 4), "With": changed}
    return _speed_ratio(calls, 4 * config.num_updates * config.batch_size, options)


def devices(case: tuple[Workload, str, int], options: Options) -> Row:
    """Compare one device with two. A CPU is split into two, which share its cores."""
    workload, kernel, devices_per_agent = case
    workload = workload.shortened(options.length)
    if jax.config.jax_num_cpu_devices != 2:  # JAX takes this only before it starts
        jax.config.update("jax_num_cpu_devices", 2)
    config = workload.config(kernel=kernel)
    keys = jax.random.split(jax.random.key(0), workload.seeds)
    trainers = {
        "One": make_sharded_trainer(config, 1),
        "Two": make_sharded_trainer(config, 2, devices_per_agent),
    }
    calls = {
        name: partial(jax.jit(trainer.train).lower(keys).compile(), keys)
        for name, trainer in trainers.items()
    }
    return _speed_ratio(calls, workload.steps, options)


def sweep(config: Config, options: Options) -> Row:
    """Compare a sweep of 256 agents with 256 plain seeds, from the config to the scores."""
    config = shortened(config, options.length)
    trainer = make_trainer(config)  # the imports and the kernel's build are not timed

    def plain() -> Any:
        keys = jax.random.split(jax.random.key(0), 256)
        state = jax.jit(jax.vmap(make_train(config)))(keys).state
        return jax.jit(jax.vmap(partial(trainer.evaluate, num_episodes=32)))(state, keys)

    def swept() -> None:
        with tempfile.TemporaryDirectory() as folder:
            runs.sweep(config, SWEEP_SPACE, folder, seeds=4, fresh_seeds=0, num_episodes=32)

    steps = 256 * config.num_updates * config.batch_size
    return _speed_ratio({"Plain seeds": plain, "The sweep": swept}, steps, options)


class ResetsEveryStep:
    """Craftax with its own automatic reset, which builds a world at every step."""

    def __init__(self, name: str) -> None:
        from craftax.craftax_env import make_craftax_env_from_name

        env = self._env = make_craftax_env_from_name(name, auto_reset=True)
        self.default_params, self.reset = env.default_params, env.reset
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def step(self, *arguments: Any) -> tuple[Any, ...]:
        obs, state, reward, done, _ = self._env.step(*arguments)
        return obs, state, reward, done, False, {"final_observation": obs}


def resets(name: str, options: Options) -> Row:
    """Compare Craftax's own automatic reset with ours, which runs only where an episode ended."""
    config = Config(env=f"craftax/{name}", num_envs=32, num_steps=64, total_timesteps=16_384)
    config = shortened(config, options.length)
    calls = {
        "At every step": _over_seeds(config.replace(env=ResetsEveryStep(name)), 2),
        "Where an episode ended": _over_seeds(config, 2),
    }
    return _speed_ratio(calls, 2 * config.num_updates * config.batch_size, options)


def _over_seeds(config: Config, seeds: int, progress: bool = False) -> Any:
    """Compile training under `vmap`, and return a call of it that takes no arguments."""
    keys = jax.random.split(jax.random.key(0), seeds)
    train = make_train(config, progress=progress)
    return partial(jax.jit(jax.vmap(train)).lower(keys).compile(), keys)


def _speed_ratio(calls: dict[str, Any], steps: int, options: Options) -> Row:
    """Return the speed of the first of two calls, and the second's as a multiple of it."""
    timings = time_alternately(calls, options.repeats)
    base, other = calls
    return {
        f"{base}, steps/s": int(round(steps / timings[base].median, -1)),
        f"{other}, as a ratio": timings[base].median / timings[other].median,
        "raw": {"steps": steps, "seconds": all_seconds(timings)},
    }


def breakdown(workload: Workload, options: Options) -> Row:
    """Return the share of the time in each of the kernel's calls, and that of the FMA peak.

    The calls' shares are of a profiled run's time, and the peak's is of an unprofiled one's.
    """
    workload = workload.shortened(options.length)
    config = workload.config(kernel="fused")
    program = workload.compiled(make_train(config))
    call = partial(program, workload.keys())
    timing = time_alternately({"train": call}, options.repeats)["train"]
    profiles = [_profile(call, program.as_text()) for _ in range(options.repeats)]
    shares = {part: np.mean([x[part] for x in profiles]) for part in _KERNEL_CALLS.values()}
    shares["The rest"] = 1 - sum(shares.values())
    row = {part: f"{share:.0%}" for part, share in shares.items()}
    if "MinAtar" not in workload.env:  # whose zeros are skipped, so that its nominal work misleads
        leaves = jax.tree.leaves_with_path(timing.result.state.params)
        weights = sum(math.prod(x.shape[-2:]) for path, x in leaves if path[-1].key == "kernel")
        # One forward pass to act, and in each epoch a forward pass and a backward one of twice that
        flops = 2 * weights * (1 + 3 * config.update_epochs) * workload.steps / timing.median
        row["Share of the FMA peak"] = (
            f"{flops / _fma_peak():.0%} of {_fma_peak() / 1e9:.0f} GFLOP/s"
        )
    return row


def _profile(call: Any, hlo: str) -> dict[str, float]:
    """Return the share of its time that one run of `call` spends in each of the kernel's calls."""
    pattern = r'%([\w.]+) = .*? custom-call\(.*custom_call_target="purejaxppo_(\w+)"'
    parts = {name: _KERNEL_CALLS[target] for name, target in re.findall(pattern, hlo)}
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            total, _ = timed(call)
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    seconds: Counter[str] = Counter()
    for plane in trace.planes:
        for line in plane.lines:
            for event in line.events:
                if event.name in parts:
                    seconds[parts[event.name]] += event.duration_ns / 1e9
    return {part: seconds[part] / total for part in _KERNEL_CALLS.values()}


@cache
def _fma_peak() -> float:
    """Return the FLOP/s of multiply-adds alone, in the widest vectors, on every core."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("fma_peak.cc"), f"{folder}/peak"
        flags = ["-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-pthread"]
        subprocess.run(["c++", *flags, source, "-o", program], check=True)
        return 1e9 * float(subprocess.check_output([program, str(os.cpu_count())]))


_SWEPT = {"CartPole-v1": Config(env="CartPole-v1", total_timesteps=32_768)}
_CRAFTAX = "Craftax-Classic-Symbolic-v1"
EXPERIMENTS = {
    "release": Experiment("Workload", {x: (y, {}) for x, y in STANDARD.items()}, beside_release),
    "release-features": Experiment("Workload", FEATURED, beside_release),
    "start": Experiment("Command", STARTS, start),
    "breakdown": Experiment("Workload", STANDARD | {"asterix": OTHERS["asterix"]}, breakdown),
    "scaling": Experiment("Ten times the", SCALING, scaling),
    "seeds": Experiment("Seeds", {str(n): n for n in (4, 16, 128, 512, 2048)}, many_seeds),
    "features": Experiment("Feature", FEATURES, feature),
    "devices": Experiment("What is spread", DEVICES, devices),
    "sweep": Experiment("Environment", _SWEPT, sweep),
    "resets": Experiment("Environment", {_CRAFTAX: _CRAFTAX}, resets),
}
