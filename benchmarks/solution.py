"""The time to solve CartPole on 16 seeds, beside Rejax: `python -m benchmarks.solution`.

Each start is timed in a new process, so the libraries are imported inside the functions.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

SEEDS, SEED, EPISODES, SOLVED = 16, 2027, 128, 475
# From configs/gymnax/cartpole.yaml in Rejax's repository. The rest are its defaults.
SHIPPED = {
    "num_envs": 5,
    "num_steps": 100,
    "num_epochs": 5,
    "num_minibatches": 5,
    "learning_rate": 0.00075,
    "max_grad_norm": 0.5,
}
SHIPPED_STEPS = 100_000


class Contender(NamedTuple):
    init: Callable[[Any], Any]
    run: Callable[[Any], Any]
    act: Callable[[Any, Any], Any]  # greedily

    def train(self, key: Any) -> Any:
        return self.run(self.init(key))


def ours(steps: int) -> Contender:
    """The first `steps` of the preset's run."""
    from purejaxppo import make_trainer, preset

    trainer = make_trainer(preset("CartPole-v1"))
    updates = steps // trainer.config.batch_size
    return Contender(
        trainer.init,
        lambda state: trainer.run(state, updates).state,
        lambda state, obs: trainer.policy(state).act(obs),
    )


def rejax(steps: int) -> Contender:
    import gymnax
    from rejax import PPO

    from benchmarks.legacy import FiveValueSteps

    env, params = gymnax.make("CartPole-v1")
    algorithm = PPO.create(
        env=FiveValueSteps(env),
        env_params=params,
        agent_kwargs={"activation": "tanh"},
        skip_initial_evaluation=True,
        total_timesteps=steps,
        eval_freq=steps,
        **SHIPPED,
    ).replace(eval_callback=lambda *_: ())

    def act(state: Any, obs: Any) -> Any:
        params = state.actor_ts.params
        return algorithm.actor.apply(params, obs[None], method="_action_dist").mode()[0]

    return Contender(algorithm.init_state, lambda state: algorithm.train(train_state=state)[0], act)


LIBRARIES = {"purejaxppo": ours, "rejax": rejax}


def greedy_return(act: Callable[[Any, Any], Any], agent: Any) -> Any:
    import gymnax
    import jax

    env, params = gymnax.make("CartPole-v1")

    def episode(key: Any) -> Any:
        def step(now: tuple[Any, ...]) -> tuple[Any, ...]:
            _, total, obs, state = now
            obs, state, reward, *ends, _ = env.step(key, state, act(agent, obs), params)
            return ~(ends[0] | ends[1]), total + reward, obs, state

        return jax.lax.while_loop(lambda now: now[0], step, (True, 0.0, *env.reset(key, params)))[1]

    return jax.vmap(episode)(jax.random.split(jax.random.key(1), EPISODES)).mean()


def fewest_steps(library: str, every: int, whole: int) -> int:
    """Where these very seeds first count as solved."""
    import jax
    import numpy as np

    from purejaxppo.util.intervals import interquartile_mean

    contender = LIBRARIES[library](every)
    go_on, score = jax.jit(jax.vmap(contender.run)), _scorer(contender)
    states = jax.jit(jax.vmap(contender.init))(_keys())
    for steps in range(every, whole + 1, every):
        states = go_on(states)
        if interquartile_mean(np.asarray(score(states))) >= SOLVED:
            return steps
    raise SystemExit(f"{library} has not solved it after {whole} steps.")


def start_seconds(library: str, steps: int, cache: str) -> float:
    """From a new process to its trained agents, with all that is compiled kept in `cache`."""
    command = [sys.executable, "-m", "benchmarks.solution", library, str(steps)]
    started = time.perf_counter()
    caches = {"JAX_COMPILATION_CACHE_DIR": cache, "XDG_CACHE_HOME": cache}
    subprocess.run(command, env=os.environ | caches, check=True)
    return time.perf_counter() - started


def main(repeats: int = 3) -> None:
    import jax
    import numpy as np

    from benchmarks import machine
    from purejaxppo import preset
    from purejaxppo.util.intervals import interquartile_mean

    config, keys = preset("CartPole-v1"), _keys()
    whole = {"purejaxppo": config.total_timesteps, "rejax": SHIPPED_STEPS}
    every = {"purejaxppo": config.batch_size, "rejax": 2_000}
    runs = [(x, n) for x in LIBRARIES for n in (whole[x], fewest_steps(x, every[x], whole[x]))]
    contenders = {(library, steps): LIBRARIES[library](steps) for library, steps in runs}
    programs = {x: jax.jit(jax.vmap(contenders[x].train)).lower(keys).compile() for x in runs}
    seconds: dict[tuple[str, int], list[float]] = {run: [] for run in runs}
    agents = {}
    for _ in range(repeats):
        for run, program in programs.items():
            started = time.perf_counter()
            agents[run] = jax.block_until_ready(program(keys))
            seconds[run].append(time.perf_counter() - started)

    rows = []
    for library, steps in programs:
        scores = np.asarray(_scorer(contenders[library, steps])(agents[library, steps]))
        row = {
            "library": library,
            "steps": steps,
            "score": round(float(interquartile_mean(scores)), 1),
            "worst_seed": round(float(scores.min()), 1),
            "run_seconds": round(statistics.median(seconds[library, steps]), 2),
        }
        with tempfile.TemporaryDirectory() as cache:
            for start in ("cold", "warm") if steps == whole[library] else ():
                row[f"{start}_seconds"] = round(start_seconds(library, steps, cache), 1)
        print(json.dumps(row))
        rows.append(row)
    print(machine.caption())
    machine.write_json(machine.OUTPUT_FOLDER / "solution.json", {"runs": rows})


def _keys() -> Any:
    import jax

    return jax.random.split(jax.random.key(SEED), SEEDS)


def _scorer(contender: Contender) -> Callable[[Any], Any]:
    import jax

    return jax.jit(jax.vmap(partial(greedy_return, contender.act)))


def _train_once(library: str, steps: str) -> None:
    import jax

    jax.block_until_ready(jax.jit(jax.vmap(LIBRARIES[library](int(steps)).train))(_keys()))


if __name__ == "__main__":
    _train_once(*sys.argv[1:]) if sys.argv[1:] else main()
