"""The presets' scores, and what their settings gain. `python -m benchmarks.learning` runs these."""

import json
import sys
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.harness import OUTPUT_FOLDER, Experiment, Options, joined, with_interval
from benchmarks.pages import Row
from benchmarks.workloads import shortened
from purejaxppo import Config, make_train, make_trainer, preset, runs
from purejaxppo.config.records import differences
from purejaxppo.runs.store.folder import open_run
from purejaxppo.util.intervals import interquartile_mean


class Run(NamedTuple):
    """A preset to train. Its settings were searched for on other seeds than these."""

    env: str
    seeds: int
    published: str = ""  # the best score that we found published for PPO
    algorithm: str = "ppo"
    seed: int = 2041
    without: str = ""  # a name in `REMOVALS`
    recomputes: bool = False  # whether to add `recompute_advantages`
    in_turn: bool = False  # whether each seed is a run of its own, where `vmap` slows a CPU down

    def parts(self) -> list["Run"]:
        if not self.in_turn:
            return [self]
        return [self._replace(seeds=1, seed=self.seed + x) for x in range(self.seeds)]


_PRESETS = [
    Run("CartPole-v1", 16),
    Run("Acrobot-v1", 16),
    Run("Pendulum-v1", 16),
    Run("MountainCar-v0", 16),
    Run("MountainCarContinuous-v0", 16),
    Run("MemoryChain-bsuite", 16),
    Run("Breakout-MinAtar", 8, "80.8"),
    Run("SpaceInvaders-MinAtar", 8, "190.3"),
    Run("Asterix-MinAtar", 8, "25"),
    Run("Freeway-MinAtar", 8, "64.6"),
    Run("Seaquest-MinAtar", 8, "54"),
    Run("playground/CartpoleSwingup", 8, "645"),
    Run("playground/PendulumSwingup", 16, "45"),
    Run("brax/ant", 8, "7,091"),
    Run("craftax/Craftax-Classic-Symbolic-v1", 8, "10.4", in_turn=True),
    Run("xminigrid/MiniGrid-DoorKey-6x6", 16),
    Run("gymnasium/LunarLander-v3", 8),
]
PRESETS = {run.env: run for run in _PRESETS}

_ALGORITHMS = {
    "CartPole-v1": ("ppo", "ppo_penalty", "trpo", "a2c", "a3c", "reinforce", "q_learning"),
    "Pendulum-v1": ("ppo", "ppo_penalty", "trpo"),
}
FAMILY = {
    f"{env}, {algorithm}": Run(env, 8, algorithm=algorithm)
    for env, algorithms in _ALGORITHMS.items()
    for algorithm in algorithms
}

REMOVALS = {
    "Muon": {"optimizer": "adam", "learning_rate": 0.004},
    "weight decay": {"weight_decay": 0.0},
}
ABLATIONS = {
    f"{env} without {setting}": Run(env, seeds, seed=2028, without=setting)
    for env, seeds, setting in [
        ("SpaceInvaders-MinAtar", 5, "Muon"),
        ("Freeway-MinAtar", 5, "weight decay"),
        ("Breakout-MinAtar", 5, "weight decay"),
        ("craftax/Craftax-Classic-Symbolic-v1", 3, "weight decay"),
    ]
}

RECOMPUTED = {
    f"{game}-MinAtar": Run(f"{game}-MinAtar", 3, seed=2043, recomputes=True)
    for game in ("Breakout", "SpaceInvaders", "Freeway")
}

_SHORT_RUN = Config(
    env="Pendulum-v1",
    total_timesteps=1_000_000,
    num_envs=128,
    num_steps=32,
    update_epochs=2,
    num_minibatches=4,
    learning_rate=0.003,
)
SHORT_RUNS = {
    "Acrobot": {"env": "Acrobot-v1", "total_timesteps": 200_000, "normalize_obs": True},
    "Pendulum": {"env": "Pendulum-v1", "total_timesteps": 500_000},
    "CartpoleSwingup": {"env": "playground/CartpoleSwingup", "normalize_obs": True},
    "SpaceInvaders": {"env": "SpaceInvaders-MinAtar", "activation": "relu"},
}
CHANGES = {
    "None: the return itself": {},
    "stagger_resets": {"stagger_resets": True},
    "Muon, at three times the learning rate": {"optimizer": "muon", "learning_rate": 0.009},
    "Adam at that learning rate": {"learning_rate": 0.009},
    "weight_decay=0.1": {"weight_decay": 0.1},
    "layer_norm": {"layer_norm": True},
    "gamma=0.97, gae_lambda=0.8": {"gamma": 0.97, "gae_lambda": 0.8},
    "A learning rate that follows the KL": {"schedules": {"learning_rate": "adaptive"}},
}


class Game(NamedTuple):
    env: str
    episodes: int
    measure: str  # a name in `MEASURES`
    changes: dict[str, Any] | None = None


MEASURES = {  # each episode's contribution, from its return
    "The three agents' summed return": lambda returns: 3 * returns,
    "The return": lambda returns: returns,
    "% of games lost": lambda returns: 100 * (returns < 0),
    "% of games won": lambda returns: 100 * (returns > 0),
}
_SPREAD = partial(Game, "jaxmarl/MPE_simple_spread_v3", 1024, "The three agents' summed return")
GAMES = {
    "jaxmarl/MPE_simple_spread_v3, IPPO": _SPREAD({"privileged_critic": False}),
    "jaxmarl/MPE_simple_spread_v3, MAPPO": _SPREAD({"privileged_critic": True}),
    "jaxmarl/overcooked": Game("jaxmarl/overcooked", 128, "The return"),
    "pgx/tic_tac_toe": Game("pgx/tic_tac_toe", 10_000, "% of games lost"),
    "pgx/connect_four": Game("pgx/connect_four", 10_000, "% of games won"),
}


def _trained(run: Run, options: Options) -> Path:
    """Return the run's folder, after training or resuming it. So a command can be stopped."""
    config = preset(run.env, run.algorithm).replace(**REMOVALS.get(run.without, {}))
    if run.recomputes:
        config = config.replace(recompute_advantages=True)
    config = shortened(config, options.length)
    name = f"{run.env}-{run.algorithm}-{run.seed}-{config.total_timesteps}-{run.without}"
    folder = OUTPUT_FOLDER / "runs" / name.replace("/", "-").rstrip("-")
    if not (folder / "config.json").exists():
        return runs.train(config, folder, seeds=run.seeds, seed=run.seed, progress=True)
    if differences(open_run(folder).record, config):
        sys.exit(f"The preset has changed since {folder} was trained. Delete that folder.")
    return runs.resume(folder, progress=True)


def _scores(run: Run, options: Options) -> dict[str, Any]:
    """Return the steps and each seed's returns."""
    parts = [_kept_scores(_trained(part, options)) for part in run.parts()]
    returns = {name: [x for part in parts for x in part[name]] for name in ("greedy", "sampled")}
    return parts[0] | returns


def _kept_scores(folder: Path) -> dict[str, Any]:
    """Score a run once, as that can take minutes."""
    file = folder / "scores.json"
    if not file.exists():
        scores = {"steps": open_run(folder).planned_steps}
        for actions in ("greedy", "sampled"):
            returns = runs.evaluate(folder, greedy=actions == "greedy").returns
            scores[actions] = returns.mean(axis=1).tolist()
        file.write_text(json.dumps(scores))
    return json.loads(file.read_text())


def score(run: Run, options: Options) -> Row:
    """Score a preset. If a setting is removed, also compare each seed with the whole preset's."""
    scores = _scores(run, options)
    digits = 1 if np.abs(scores["greedy"]).max() > 1 else 2
    row = {
        "Steps": scores["steps"],
        "Greedy": with_interval(scores["greedy"], digits),
        "Median seed": f"{np.median(scores['greedy']):,.{digits}f}",
        "Worst seed": f"{min(scores['greedy']):,.{digits}f}",
        "Sampled": with_interval(scores["sampled"], digits),
        "raw": scores,
    }
    if run.without:
        whole = _scores(run._replace(without=""), options)
        row["The setting's gain"] = with_interval(np.subtract(whole["greedy"], scores["greedy"]), 2)
    elif run.published:
        row["Published"] = run.published
    return row


def draw_curves(cases: dict[str, Run], options: Options, xscale: str = "linear") -> Any:
    parts = [part for run in cases.values() for part in run.parts()]
    figure = runs.plot([_trained(x, options) for x in parts], labels=[x.algorithm for x in parts])
    figure.axes[0].set_xscale(xscale)
    return figure


def change(changes: dict[str, Any], options: Options) -> Row:
    """Return what one change gains in each short run, over the same seeds without it."""
    row = {}
    for name in SHORT_RUNS:
        plain = _unchanged_returns(name, options.length)
        if changes:
            row[name] = with_interval(_short_run_returns(name, options.length, changes) - plain, 0)
        else:
            row[name] = f"{interquartile_mean(plain):.0f}"
    return row


@cache
def _unchanged_returns(name: str, length: float) -> np.ndarray:
    return _short_run_returns(name, length, {})


def _short_run_returns(name: str, length: float, changes: dict[str, Any]) -> np.ndarray:
    config = shortened(_SHORT_RUN.replace(**SHORT_RUNS[name] | changes), length)
    trainer, train = make_trainer(config), make_train(config)

    @jax.jit
    def greedy_return(key: jax.Array) -> jax.Array:
        return trainer.evaluate(train(key).state, jax.random.fold_in(key, 7), 32).returns.mean()

    return np.array([greedy_return(key) for key in jax.random.split(jax.random.key(2033), 6)])


def player(config: Config, seeds: int, episodes: int) -> Any:
    """Train, and return a function from `env_params` to greedy returns, `[seeds, episodes]`."""
    trainer = make_trainer(config)
    state = jax.jit(jax.vmap(make_train(config)))(
        jax.random.split(jax.random.key(2031), seeds)
    ).state

    @jax.jit
    def returns(env_params: Any = None) -> Any:
        play = partial(trainer.evaluate, num_episodes=episodes, env_params=env_params)
        return jax.vmap(play)(state, jax.random.split(jax.random.key(2032), seeds)).returns

    return returns


def game(case: Game, options: Options) -> Row:
    """Score 8 seeds of a preset for a team or a board game."""
    config = shortened(preset(case.env, **case.changes or {}), options.length)
    values = MEASURES[case.measure](player(config, 8, case.episodes)()).mean(axis=1)
    return {
        "Steps": config.num_updates * config.batch_size,
        "Measure": case.measure,
        "Lowest, median and highest seed": joined(np.quantile(values, [0, 0.5, 1]), ".1f", ", "),
        "raw": values.tolist(),
    }


EXPERIMENTS = {
    "presets": Experiment("Environment", PRESETS, score, partial(draw_curves, PRESETS)),
    "family": Experiment("Preset", FAMILY, score, partial(draw_curves, FAMILY, xscale="log")),
    "ablations": Experiment("Preset", ABLATIONS, score),
    "recomputed": Experiment("Preset, with `recompute_advantages`", RECOMPUTED, score),
    "changes": Experiment("Change", CHANGES, change),
    "games": Experiment("Environment", GAMES, game),
}
