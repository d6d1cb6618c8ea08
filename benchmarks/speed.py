"""Time training: `python -m benchmarks.speed [EXPERIMENT]`.

The comparisons with other libraries are here. Those between our own settings are in costs.py.
"""

import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import contenders, costs, harness, workloads
from benchmarks.contenders import Contender
from benchmarks.harness import Experiment, Options, all_seconds, joined, time_alternately, timed
from benchmarks.pages import Row
from benchmarks.workloads import Workload
from purejaxppo import Config, make_train, make_trainer, preset
from purejaxppo.util.intervals import interquartile_mean

# From configs/gymnax/cartpole.yaml in Rejax's repository. The rest are its defaults.
_REJAX_CARTPOLE = {
    "agent_kwargs": {"activation": "tanh"},
    "num_envs": 5,
    "num_steps": 100,
    "num_epochs": 5,
    "num_minibatches": 5,
    "learning_rate": 0.00075,
    "max_grad_norm": 0.5,
}
_REJAX_CARTPOLE_STEPS = 100_000
_BRAX_WARM_UP = 2  # rounds that aren't counted, because Brax compiles in both


def beside_rejax(workload: Workload, options: Options) -> Row:
    """Time the plain call of each of our paths, and of Rejax."""
    workload = workload.shortened(options.length)
    builders = {
        "Fused": contenders.purejaxppo,
        "Plain JAX": partial(contenders.purejaxppo, kernel="xla"),
    }
    if workload.network != "mlp":
        builders["Flax module"] = contenders.flax_module
    builders["Rejax"] = contenders.rejax

    def compiled(name: str) -> Any:
        return workload.compiled(builders[name](workload).train)

    libraries, calls, compile_seconds = {}, {}, {}
    for name, build in builders.items():
        libraries[name] = build(workload)  # untimed, as this first call pays for imports
        jax.clear_caches()
        compile_seconds[name], program = timed(partial(compiled, name))
        calls[name] = partial(program, workload.keys())
    timings = time_alternately(calls, options.repeats)

    returns = []
    for name, library in libraries.items():
        play = contenders.mean_returns(workload.env, library, episodes=64)
        returns.append(jax.jit(workload.over_seeds(play))(timings[name].result).mean())
    peer = timings["Rejax"].median
    return {
        "Rejax, steps/s": int(round(workload.steps / peer, -2)),
        **{name: peer / timing.median for name, timing in timings.items() if name != "Rejax"},
        "Compile, s": joined(compile_seconds.values(), ".1f"),
        "Final return": " / ".join(f"{x:.1f}" if abs(x) < 100 else f"{x:.0f}" for x in returns),
        "raw": {"steps": workload.steps, "seconds": all_seconds(timings)},
    }


def _our_cartpole(steps: int) -> tuple[Contender, Callable[[Any], Any], Callable[[Any], Any]]:
    """Return the preset's first `steps` with a greedy policy, and that run's `init` and `run`."""
    trainer = make_trainer(preset("CartPole-v1"))

    def run(state: Any) -> Any:
        return trainer.run(state, max(steps // trainer.config.batch_size, 1)).state

    def step(state: Any, obs: Any, carry: Any, key: Any) -> tuple[Any, Any]:
        return trainer.policy(state).act(obs), carry

    return Contender(lambda key: run(trainer.init(key)), step), trainer.init, run


def _rejax_cartpole(steps: int) -> tuple[Contender, Callable[[Any], Any], Callable[[Any], Any]]:
    """Return the same as `_our_cartpole`, for Rejax with the settings that it ships."""
    algorithm = contenders.rejax_ppo("CartPole-v1", steps, **_REJAX_CARTPOLE)

    def run(state: Any) -> Any:
        return algorithm.train(train_state=state)[0]

    def step(state: Any, obs: Any, carry: Any, key: Any) -> tuple[Any, Any]:
        policy = algorithm.actor.apply(state.actor_ts.params, obs[None], method="_action_dist")
        return policy.mode()[0], carry

    return Contender(lambda key: algorithm.train(key)[0], step), algorithm.init_state, run


def _greedy_scorer(contender: Contender) -> Callable[[Any], np.ndarray]:
    play = jax.jit(jax.vmap(contenders.mean_returns("CartPole-v1", contender, episodes=128)))
    return lambda states: np.asarray(play(states))


def _steps_to_reach(goal: float, build: Any, keys: Any, every: int, limit: int) -> int:
    """Return the first multiple of `every` steps at which these seeds' score reaches `goal`."""
    contender, init, run = build(every)
    advance, score = jax.jit(jax.vmap(run)), _greedy_scorer(contender)
    states = jax.jit(jax.vmap(init))(keys)
    for steps in range(every, limit + 1, every):
        states = advance(states)
        if interquartile_mean(score(states)) >= goal:
            return steps
    sys.exit(f"A library's score is still under {goal} after {limit:,} steps.")


def solve_cartpole(goal: float | None, options: Options) -> Row:
    """Time 16 seeds of each library's own CartPole settings, whole or until they reach `goal`."""
    config, keys = preset("CartPole-v1"), jax.random.split(jax.random.key(2027), 16)
    libraries = {  # how to build it, the steps between checks, and the whole run's steps
        "Ours": (_our_cartpole, config.batch_size, config.total_timesteps),
        "Rejax": (_rejax_cartpole, 2_000, _REJAX_CARTPOLE_STEPS),
    }
    steps, built, calls, compile_seconds = {}, {}, {}, {}
    for name, (build, every, whole) in libraries.items():
        steps[name] = round(whole * options.length)
        if goal is not None:
            steps[name] = _steps_to_reach(goal, build, keys, every, steps[name])
        built[name], _, _ = build(steps[name])
        train = jax.jit(jax.vmap(built[name].train))
        jax.clear_caches()
        compile_seconds[name], program = timed(lambda train=train: train.lower(keys).compile())
        calls[name] = partial(program, keys)
    timings = time_alternately(calls, options.repeats)
    scores = [_greedy_scorer(built[name])(timing.result) for name, timing in timings.items()]
    return {
        **{f"{name}, s": timing.median for name, timing in timings.items()},
        "Compile, s": joined(compile_seconds.values(), ".1f"),
        "Steps": joined(steps.values(), ",.0f"),
        "Score": joined(map(interquartile_mean, scores), ".1f"),
        "Worst seed": joined(map(min, scores), ".1f"),
        "raw": {"seconds": all_seconds(timings)},
    }


def beside_sb3(config: Config, options: Options) -> Row:
    """Time whole runs on a Gymnasium environment, from the initial weights."""
    config, key = workloads.shortened(config, options.length), jax.random.key(0)
    calls = {
        "Ours": partial(jax.jit(make_train(config)).lower(key).compile(), key),
        "SB3": partial(contenders.train_sb3, config, seed=0),
    }
    contenders.train_sb3(workloads.shortened(config, 0), seed=0)  # pays for PyTorch's imports
    timings = time_alternately(calls, options.repeats)
    steps, peer = config.num_updates * config.batch_size, timings["SB3"].median
    return {
        "SB3, steps/s": int(round(steps / peer, -1)),
        "Ours": peer / timings["Ours"].median,
        "raw": {"steps": steps, "seconds": all_seconds(timings)},
    }


def beside_brax(workload: Workload, options: Options) -> Row:
    """Time Brax's PPO, ours and the bare simulator.

    Brax owns the loop and times itself. After each of its rounds, a callback times the others.
    """
    from purejaxppo.envs.suites import playground

    workload = workload.shortened(options.length)
    env = playground.build(workload.env.removeprefix("playground/"))
    trainer = make_trainer(workload.config(normalize_obs=True))
    run = jax.jit(partial(trainer.run, num_updates=workload.num_updates))
    simulate, start = _simulator(env, workload)
    advance = {"Ours": lambda state: run(state).state, "The simulator alone": simulate}
    states = {"Ours": jax.jit(trainer.init)(jax.random.key(0)), "The simulator alone": start}
    seconds: dict[str, list[float]] = {name: [] for name in ("Brax", *advance)}

    def after_round(steps: int, metrics: dict[str, Any]) -> None:
        seconds["Brax"].append(workload.steps / float(metrics["training/sps"]))
        if steps != workload.steps * len(seconds["Brax"]):
            sys.exit(f"Brax took {steps:,} steps, which is not as many as we do.")
        for name in advance:
            taken, states[name] = timed(partial(advance[name], states[name]))
            seconds[name].append(taken)

    rounds = _BRAX_WARM_UP + options.repeats
    size = optax.tree.size(contenders.train_brax(env, trainer.config, rounds, after_round))
    if size != optax.tree.size(states["Ours"].params):
        sys.exit(f"Brax has {size:,} parameters, which is not as many as we do.")
    medians = {name: statistics.median(x[_BRAX_WARM_UP:]) for name, x in seconds.items()}
    return {
        "Brax, steps/s": int(round(workload.steps / medians["Brax"], -2)),
        **{name: medians["Brax"] / medians[name] for name in advance},
        "raw": {"steps": workload.steps, "seconds": seconds},
    }


def _simulator(env: Any, workload: Workload) -> tuple[Callable[[Any], Any], Any]:
    """Return a function that takes the workload's steps with random actions, and its state."""
    from mujoco_playground import wrapper

    batch = wrapper.wrap_for_brax_training(env, episode_length=contenders.PLAYGROUND_EPISODE)
    shape = workload.num_updates * workload.num_steps, workload.num_envs, env.action_size
    actions = jnp.clip(jax.random.normal(jax.random.key(0), shape), -1, 1)

    @jax.jit
    def advance(state: Any) -> Any:
        return jax.lax.scan(lambda state, x: (batch.step(state, x), None), state, actions)[0]

    return advance, jax.jit(batch.reset)(jax.random.split(jax.random.PRNGKey(0), workload.num_envs))


EXPERIMENTS = {
    "rejax": Experiment("Workload", workloads.STANDARD, beside_rejax),
    "sizes": Experiment("Workload", workloads.OTHERS, beside_rejax),
    "networks": Experiment("Workload", workloads.NETWORKS, beside_rejax),
    "solve": Experiment("Run", {"The whole run": None, "Until 475": 475}, solve_cartpole),
    "gymnasium": Experiment("Environment", workloads.GYMNASIUM, beside_sb3),
    "brax": Experiment("Playground task", workloads.PLAYGROUND, beside_brax),
    **costs.EXPERIMENTS,
}

if __name__ == "__main__":
    harness.run("speed", EXPERIMENTS)
