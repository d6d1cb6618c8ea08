"""Time training: `python -m benchmarks.speed [EXPERIMENT]`.

The comparisons with other libraries are here. Those between our own settings are in costs.py.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import contenders, costs, harness, workloads
from benchmarks.contenders import Contender
from benchmarks.harness import Experiment, Options, all_seconds, joined, time_alternately, timed
from benchmarks.meshes import stand_in_meshes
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


class _Solver(NamedTuple):
    """A library's own settings for CartPole, for one seed."""

    init: Callable[[Any], Any]
    run: Callable[[Any], Any]  # takes a state a fixed number of steps further
    act: Callable[[Any, Any], Any]  # from a state and an observation, to the greedy action

    def train(self, key: Any) -> Any:
        return self.run(self.init(key))

    def scorer(self) -> Callable[[Any], np.ndarray]:
        """Return a function from the seeds' states to their greedy returns."""
        greedy = Contender(self.train, lambda state, obs, carry, key: (self.act(state, obs), carry))
        play = jax.jit(jax.vmap(contenders.mean_returns("CartPole-v1", greedy, episodes=128)))
        return lambda states: np.asarray(play(states))


def _our_solver(steps: int) -> _Solver:
    trainer = make_trainer(preset("CartPole-v1"))
    updates = max(steps // trainer.config.batch_size, 1)
    return _Solver(
        trainer.init,
        lambda state: trainer.run(state, updates).state,
        lambda state, obs: trainer.policy(state).act(obs),
    )


def _rejax_solver(steps: int) -> _Solver:
    algorithm = contenders.rejax_ppo("CartPole-v1", steps, **_REJAX_CARTPOLE)

    def act(state: Any, obs: Any) -> Any:
        policy = algorithm.actor.apply(state.actor_ts.params, obs[None], method="_action_dist")
        return policy.mode()[0]

    return _Solver(algorithm.init_state, lambda state: algorithm.train(train_state=state)[0], act)


def _until(goal: float, solver: _Solver, keys: Any, limit: int) -> tuple[int, Callable[[], Any]]:
    """Return how many calls of `run` reach `goal`, and a function that repeats just those calls.

    One longer program would round differently, and so might not reach the goal at the same step.
    """
    init, run, score = (
        jax.jit(jax.vmap(solver.init)),
        jax.jit(jax.vmap(solver.run)),
        solver.scorer(),
    )
    states, count = init(keys), 0
    while interquartile_mean(score(states)) < goal:
        if count == limit:
            sys.exit(f"A library's score is still under {goal} at the end of its run.")
        states, count = run(states), count + 1

    def repeat() -> Any:
        states = init(keys)
        for _ in range(count):
            states = run(states)
        return states

    return count, repeat


def solve_cartpole(goal: float | None, options: Options) -> Row:
    """Time 16 seeds of each library's own CartPole settings, whole or until they reach `goal`."""
    config, keys = preset("CartPole-v1"), jax.random.split(jax.random.key(2027), 16)
    libraries = {  # how to build its solver, the steps between checks, and the whole run's steps
        "Ours": (_our_solver, config.batch_size, config.total_timesteps),
        "Rejax": (_rejax_solver, 2_000, _REJAX_CARTPOLE_STEPS),
    }
    steps, solvers, calls, compile_seconds = {}, {}, {}, []
    for name, (build, every, whole) in libraries.items():
        if goal is None:
            steps[name] = round(whole * options.length)
            solvers[name] = build(steps[name])
            train = jax.jit(jax.vmap(solvers[name].train))
            jax.clear_caches()
            seconds, program = timed(lambda train=train: train.lower(keys).compile())
            compile_seconds.append(seconds)
            calls[name] = partial(program, keys)
        else:
            solvers[name] = build(every)
            count, calls[name] = _until(goal, solvers[name], keys, limit=whole // every)
            steps[name] = count * every
    timings = time_alternately(calls, options.repeats)
    scores = [solvers[name].scorer()(timing.result) for name, timing in timings.items()]
    return {
        **{f"{name}, s": timing.median for name, timing in timings.items()},
        "Compile, s": joined(compile_seconds, ".1f"),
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
    For both libraries, the compile time is all that comes before training at full speed: tracing,
    compiling and the first reset.
    """
    from purejaxppo.envs.suites import playground

    workload = workload.shortened(options.length)
    with stand_in_meshes():
        build = partial(playground.build, workload.env.removeprefix("playground/"))
        envs = {name: build() for name in ("Ours", "The simulator alone", "Brax")}
    config = workload.config(env=envs["Ours"], normalize_obs=True)
    # The simulator goes first, so that it pays for what the process does only once.
    advance, states = {}, {}
    advance["The simulator alone"], states["The simulator alone"] = _simulator(
        envs["The simulator alone"], workload
    )
    jax.clear_caches()
    our_compile, (advance["Ours"], states["Ours"]) = timed(partial(_compiled_rounds, config))
    seconds: dict[str, list[float]] = {name: [] for name in ("Brax", *advance)}
    brax_ended: list[float] = []

    def after_round(steps: int, metrics: dict[str, Any]) -> None:
        brax_ended.append(time.perf_counter())
        seconds["Brax"].append(workload.steps / float(metrics["training/sps"]))
        if steps != workload.steps * len(seconds["Brax"]):
            sys.exit(f"Brax took {steps:,} steps, which is not as many as we do.")
        if len(seconds["Brax"]) >= _BRAX_WARM_UP:
            for name in advance:
                taken, states[name] = timed(partial(advance[name], states[name]))
                seconds[name].append(taken)

    rounds, is_privileged = _BRAX_WARM_UP + options.repeats, len(states["Ours"].envs.obs) > 1
    jax.clear_caches()
    brax_began = time.perf_counter()
    params = contenders.train_brax(envs["Brax"], config, is_privileged, rounds, after_round)
    if (size := optax.tree.size(params)) != optax.tree.size(states["Ours"].params):
        sys.exit(f"Brax has {size:,} parameters, which is not as many as we do.")
    medians = {name: statistics.median(x[-options.repeats :]) for name, x in seconds.items()}
    brax_compiles = [
        ended - brax_began - count * medians["Brax"]
        for count, ended in enumerate(brax_ended[:_BRAX_WARM_UP], 1)
    ]
    return {
        "Brax, steps/s": int(round(workload.steps / medians["Brax"], -1)),
        **{name: medians["Brax"] / medians[name] for name in ("Ours", "The simulator alone")},
        "Compile, s": joined([our_compile, brax_compiles[-1]], ".0f"),
        "raw": {"steps": workload.steps, "seconds": seconds, "brax_compiles": brax_compiles},
    }


def _compiled_rounds(config: Config) -> tuple[Callable[[Any], Any], Any]:
    """Return a compiled function that trains a state for the config's steps, and a first state."""
    trainer = make_trainer(config)
    state = jax.jit(trainer.init)(jax.random.key(0))
    run = jax.jit(partial(trainer.run, num_updates=config.num_updates)).lower(state).compile()
    return lambda state: run(state).state, state


def _simulator(env: Any, workload: Workload) -> tuple[Callable[[Any], Any], Any]:
    """Return a function that takes the workload's steps with random actions, and its state."""
    from mujoco_playground import wrapper

    batch = wrapper.wrap_for_brax_training(env, episode_length=contenders.PLAYGROUND_EPISODE)
    shape = workload.num_updates * workload.num_steps, workload.num_envs, env.action_size
    actions = jnp.clip(jax.random.normal(jax.random.key(0), shape), -1, 1)

    def advance(state: Any) -> Any:
        return jax.lax.scan(lambda state, x: (batch.step(state, x), None), state, actions)[0]

    start = jax.jit(batch.reset)(jax.random.split(jax.random.PRNGKey(0), workload.num_envs))
    start = jax.tree.map(lambda x: jnp.asarray(x, x.dtype), start)  # weak types don't last a step
    return jax.jit(advance).lower(start).compile(), start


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
