"""Playground tasks, trained by Brax's PPO and by ours. `python -m benchmarks.learning` runs these.

Brax gets the settings that Playground publishes for it, and we get their translation, as in
`preset`. One function scores both, on the stock task.
"""

import gc
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.contenders import brax_ppo
from benchmarks.harness import Experiment, Options, joined, timed
from benchmarks.meshes import stand_in_meshes
from benchmarks.pages import Row
from purejaxppo import Config, Policy, make_trainer
from purejaxppo.presets.derived import for_playground

_FIRST_SEED = 2040
_EPISODES = 32


class Task(NamedTuple):
    """A task, and how its published run is cut down. The defaults leave that run whole."""

    name: str
    seeds: int = 3
    divisor: int = 1  # of the number of environments and of the minibatch's size
    updates: int | None = None


class Curve(NamedTuple):
    """One seed's run, in rounds of equal length."""

    seconds: list[float]  # that each round took
    returns: list[float]  # of greedy actions, after each round
    sampled: float  # the return of sampled actions, at the end


_SMALL = (
    "CartpoleBalance",
    "CartpoleSwingup",
    "CheetahRun",
    "FingerSpin",
    "PointMass",
    "ReacherEasy",
)
_GO1 = "Go1JoystickFlatTerrain"
CUT_DOWN = {name: Task(name, divisor=128, updates=40) for name in _SMALL}
CUT_DOWN["FingerSpin"] = CUT_DOWN["FingerSpin"]._replace(seeds=8)  # its seeds end far apart
CUT_DOWN[_GO1] = Task(_GO1, seeds=1, divisor=32, updates=200)
WHOLE = {name: Task(name) for name in CUT_DOWN}


def _arguments(task: Task, length: float) -> dict[str, Any]:
    """Return the arguments of Brax's `train`."""
    from purejaxppo.envs.suites import playground

    arguments = playground.ppo_arguments(task.name)
    arguments["num_envs"] //= task.divisor
    arguments["batch_size"] //= task.divisor
    if task.updates:
        batch = arguments["batch_size"] * arguments["num_minibatches"] * arguments["unroll_length"]
        arguments |= {"num_timesteps": task.updates * batch, "num_evals": 5}
    return arguments | {"num_timesteps": round(length * arguments["num_timesteps"])}


def _scorer(env: Any, steps: int, act: Callable[..., jax.Array]) -> Callable[..., Curve]:
    """Return `curve(seconds, agents)`. `act(agent, obs, key)` is greedy if the key is `None`."""

    def episode(agent: Any, is_greedy: jax.Array, key: jax.Array) -> jax.Array:
        def step(carry: Any, noise: jax.Array) -> Any:
            state, is_going = carry
            actions = (act(agent, state.obs, x) for x in (None, noise))
            state = env.step(state, jnp.where(is_greedy, *actions))
            return (state, is_going & (state.done == 0)), jnp.where(is_going, state.reward, 0)

        noise = jax.random.split(jax.random.fold_in(key, 2**20), steps)
        return jax.lax.scan(step, (env.reset(key), True), noise)[1].sum()

    keys = jax.random.split(jax.random.key(1), _EPISODES)
    play = jax.jit(jax.vmap(episode, (None, None, 0)))

    def curve(seconds: list[float], agents: list[Any]) -> Curve:
        greedy = [float(play(agent, True, keys).mean()) for agent in agents]
        return Curve(seconds, greedy, float(play(agents[-1], False, keys).mean()))

    return curve


def _curves_of_brax(task: Task, env: Any, arguments: dict[str, Any]) -> list[Curve]:
    from brax.training.agents.ppo import networks

    from purejaxppo.envs.suites import playground

    network = partial(networks.make_ppo_networks, **arguments.get("network_factory", {}))
    settings = arguments | {"network_factory": network, "run_evals": False}
    settings["randomization_fn"] = playground.randomizer(task.name)
    runs = []
    for seed in range(task.seeds):
        times, agents = [], []

        def keep(steps: int, _: Any, params: Any, times: Any = times, agents: Any = agents) -> None:
            agents.append(jax.block_until_ready(params))
            times.append(time.perf_counter())

        make_policy, _, _ = brax_ppo(
            env, seed=_FIRST_SEED + seed, policy_params_fn=keep, **settings
        )
        seconds = np.diff(times).tolist()
        seconds[0] = statistics.median(seconds[1:])  # its first round also compiles
        runs.append((seconds, agents[1:]))
        # Brax compiles again for each seed, and the programs would use up Linux's memory maps.
        jax.clear_caches()
        gc.collect()

    def act(params: Any, obs: Any, key: jax.Array | None) -> jax.Array:
        return make_policy(params, deterministic=key is None)(obs, key)[0]

    curve = _scorer(env, arguments["episode_length"], act)
    return [curve(*run) for run in runs]


def _our_curves(task: Task, env: Any, arguments: dict[str, Any]) -> tuple[list[Curve], int]:
    """Return each seed's curve, and the steps of one run."""
    config = Config(env=f"playground/{task.name}", **for_playground(task.name, arguments))
    trainer, rounds = make_trainer(config), arguments["num_evals"] - 1
    init = jax.jit(trainer.init)
    advance = jax.jit(lambda state: trainer.run(state, config.num_updates // rounds).state)
    advance = advance.lower(init(jax.random.key(0))).compile()
    curve = _scorer(env, arguments["episode_length"], Policy.act)
    curves = []
    for seed in range(task.seeds):
        state, times, policies = init(jax.random.key(_FIRST_SEED + seed)), [], []
        for _ in range(rounds):
            seconds, state = timed(partial(advance, state))
            times.append(seconds)
            policies.append(trainer.policy(state))
        curves.append(curve(times, policies))
    return curves, config.total_timesteps


def beside_brax(task: Task, options: Options) -> Row:
    """Train the task with both libraries. Their times leave out compiling and scoring."""
    from purejaxppo.envs.suites import playground

    arguments = _arguments(task, options.length)
    with stand_in_meshes() if task.name == _GO1 else nullcontext():
        ours, steps = _our_curves(task, playground.build(task.name), arguments)
        theirs = _curves_of_brax(task, playground.build(task.name), arguments)
    curves = {"Ours": ours, "Brax": theirs}
    returns = {name: np.array([x.returns for x in runs]) for name, runs in curves.items()}
    elapsed = {
        name: np.cumsum([x.seconds for x in runs], 1).mean(0) for name, runs in curves.items()
    }
    style = ".1f" if task.name == _GO1 else ".0f"
    is_level = returns["Ours"].mean(0) >= returns["Brax"][:, -1].mean()
    return {
        "Steps": steps,
        "Our return, by round": joined(returns["Ours"].mean(0), style, ", "),
        "Brax's": joined(returns["Brax"].mean(0), style, ", "),
        "Worst seeds": joined([x[:, -1].min() for x in returns.values()], style),
        "Sampled, at the end": joined(
            [np.mean([x.sampled for x in runs]) for runs in curves.values()], style
        ),
        "The run, s": joined([x[-1] for x in elapsed.values()], ".0f"),
        "Ours to Brax's last return, s": (
            f"{elapsed['Ours'][is_level.argmax()]:.0f}" if is_level.any() else "not reached"
        ),
        "raw": {name: [x._asdict() for x in runs] for name, runs in curves.items()},
    }


EXPERIMENTS = {
    "brax": Experiment("Playground task", CUT_DOWN, beside_brax),
    "brax-whole": Experiment("Playground task", WHOLE, beside_brax),
}
