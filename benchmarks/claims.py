"""A tutorial's claims about PPO, and a sweep of lambda: `python -m benchmarks.claims`."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from rich.console import Console
from rich.table import Table

from benchmarks import machine
from purejaxppo import REINFORCE, Config, gae, make_train
from purejaxppo.runs.analysis.trends import moving_mean
from purejaxppo.runs.outputs.figures import style, tidy
from purejaxppo.util.intervals import bootstrap_interval, interquartile_mean

PPO = Config(
    env="CartPole-v1",
    total_timesteps=102_400,
    num_envs=4,
    num_minibatches=8,  # of 64 samples
    learning_rate=0.003,
    anneal_lr=False,
)
ONE_EPISODE_AT_A_TIME = PPO.replace(
    total_timesteps=3_000 * 500,
    num_envs=1,
    num_steps=500,
    learning_rate=0.01,
    algorithm="reinforce",
)
TEXTBOOK = ONE_EPISODE_AT_A_TIME.replace(
    normalize_advantages=False, normalize_reward=False, ent_coef=0, max_grad_norm=float("inf")
)
EPSILONS, LAMBDAS = (0.1, 0.2, 0.5, 1.0), (0.0, 0.5, 0.8, 0.9, 0.95, 1.0)
WINDOW, GOAL, COLLAPSED = 20, 200, 0.05

Metrics = dict[str, np.ndarray]  # each of shape `[seeds, updates]`


def without_masks(rewards: Any, values: Any, next_values: Any, *rest: Any) -> jax.Array:
    """Both the value and the sum run on into the next episode."""
    never = jnp.zeros_like(rewards)
    following = jnp.concatenate([values[1:], next_values[-1:]])
    return gae(rewards, values, following, never, never, *rest[2:])


def with_an_unmasked_sum(rewards: Any, values: Any, next_values: Any, *rest: Any) -> jax.Array:
    """Each residual is right, but their sum runs on into the next episode."""
    never = jnp.zeros_like(rewards)
    return gae(rewards, values, jnp.where(rest[0], 0, next_values), never, never, *rest[2:])


class Condition(NamedTuple):
    config: Config = PPO
    hparams: dict[str, float] | None = None
    estimator: Callable[..., jax.Array] = gae


CONDITIONS = {
    "PPO": Condition(),
    "REINFORCE, to go": Condition(TEXTBOOK),
    "REINFORCE, total": Condition(TEXTBOOK.replace(algorithm=REINFORCE(returns="total"))),
    "REINFORCE, normalised": Condition(ONE_EPISODE_AT_A_TIME),
    **{f"eps {x}": Condition(hparams={"clip_eps": x}) for x in EPSILONS if x != PPO.clip_eps},
    "no entropy bonus": Condition(hparams={"ent_coef": 0.0}),
    "no masks": Condition(estimator=without_masks),
    "unmasked sum": Condition(estimator=with_an_unmasked_sum),
    **{f"lambda {x}": Condition(hparams={"gae_lambda": x}) for x in LAMBDAS if x != PPO.gae_lambda},
}


def trained(seeds: int, seed: int, folder: Path) -> Iterator[tuple[str, Metrics]]:
    """What is already in `folder` is kept, so that this can be stopped and started again."""
    keys, programs = jax.random.split(jax.random.key(seed), seeds), {}
    folder.mkdir(parents=True, exist_ok=True)
    for name, (config, changes, estimator) in CONDITIONS.items():
        if not (file := folder / f"{name}-{seeds}-{seed}.npz").exists():
            hparams = {x: getattr(config, x) for x in ("clip_eps", "ent_coef", "gae_lambda")}
            train = programs.setdefault(
                (config, estimator), jax.jit(jax.vmap(make_train(config), (0, None)))
            )
            with mock.patch("purejaxppo.algorithms.base.gae", estimator):
                np.savez(file, **train(keys, hparams | (changes or {})).metrics)
        yield name, dict(np.load(file))


def by_episode(metrics: Metrics) -> list[np.ndarray]:
    """For each seed, the mean return of the last `WINDOW` episodes, after each episode."""
    pairs = zip(metrics["episode_return"], metrics["episodes"], strict=True)
    return [moving_mean(np.repeat(returns, counts), WINDOW) for returns, counts in pairs]


def scores(metrics: Metrics) -> dict[str, np.ndarray]:
    """One number for each seed."""
    last = metrics["episodes"].shape[1] // 10
    counts, curves = metrics["episodes"][:, -last:], by_episode(metrics)
    return {
        "final return": (metrics["episode_return"][:, -last:] * counts).sum(1) / counts.sum(1),
        "mean return": np.nanmean(metrics["episode_return"], axis=1),
        f"episodes to {GOAL}": np.array(
            [np.argmax(x >= GOAL) + WINDOW if x.max() >= GOAL else np.inf for x in curves]
        ),
        "largest fall": np.array([(np.maximum.accumulate(x) - x).max() for x in curves]),
        "least entropy": metrics["entropy"].min(axis=1),
    }


def summary(values: np.ndarray, digits: int) -> str:
    if np.isinf(values).all():
        return "never"
    low, high = bootstrap_interval(values)
    text = f"{interquartile_mean(values):.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"
    return text + (f"; {never} never" if (never := np.isinf(values).sum()) else "")


def draw_band(axes: Axes, x: np.ndarray, values: np.ndarray, index: int, label: str) -> None:
    axes.plot(x, interquartile_mean(values), label=label, **style(index))
    axes.fill_between(x, *bootstrap_interval(values), color=style(index)["color"], alpha=0.2, lw=0)


def draw(results: dict[str, Metrics]) -> Figure:
    def of_value(prefix: str, value: float) -> Metrics:
        return results.get(f"{prefix} {value}", results["PPO"])

    figure = Figure((13, 7), layout="constrained")
    (episodes, eps, entropy), (masks, lambdas, summed) = figure.subplots(2, 3)
    for index, name in enumerate(list(results)[:4]):
        curves = by_episode(results[name])
        at = np.unique(np.geomspace(WINDOW, min(map(len, curves)) + WINDOW - 1, 60).astype(int))
        draw_band(episodes, at, np.array([x[at - WINDOW] for x in curves]), index, name)
    episodes.set(title="PPO and REINFORCE", xlabel="episodes", ylabel="return", xscale="log")

    steps = np.arange(1, PPO.num_updates + 1) * PPO.batch_size
    panels = {
        (eps, "The clip", "episode_return"): {f"eps {x}": of_value("eps", x) for x in EPSILONS},
        (entropy, "The entropy bonus", "entropy"): {
            x: results[x] for x in ("PPO", "no entropy bonus")
        },
        (masks, "GAE's masks", "episode_return"): {
            x: results[x] for x in ("PPO", "no masks", "unmasked sum")
        },
        (lambdas, "Lambda", "episode_return"): {str(x): of_value("lambda", x) for x in LAMBDAS},
    }
    for (axes, title, metric), lines in panels.items():
        for index, (label, metrics) in enumerate(lines.items()):
            draw_band(axes, steps[3::4], metrics[metric][:, 3::4], index, label)
        axes.set(title=title, xlabel="environment steps", ylabel=metric.removeprefix("episode_"))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))

    for index, name in enumerate(("final return", "mean return")):
        values = np.array([scores(of_value("lambda", x))[name] for x in LAMBDAS]).T
        draw_band(summed, np.array(LAMBDAS), values, index, name)
    summed.set(title="Lambda, in sum", xlabel="lambda", ylabel="return")
    for axes in figure.axes:
        tidy(axes)
        axes.legend(frameon=False, fontsize=9)
    episodes.set(ylim=(-100, None), yticks=range(0, 501, 100))
    episodes.legend(frameon=False, fontsize=9, loc="lower center", ncols=2)
    return figure


def main(
    seeds: int = 32, seed: int = 2029, out: Path = machine.OUTPUT_FOLDER / "claims.json"
) -> None:
    """Nothing here was tuned: the settings are the tutorial's, or else `Config`'s."""
    results = dict(trained(seeds, seed, out.with_suffix("")))
    rows = {name: scores(metrics) for name, metrics in results.items()}
    table = Table("", *rows["PPO"], "final mean +- deviation", "seeds collapsed")
    table.caption = f"Interquartile means of {seeds} seeds, with 95% intervals"
    for name, row in rows.items():
        cells = (summary(values, 2 * ("entropy" in x)) for x, values in row.items())
        final, collapsed = row["final return"], (row["least entropy"] < COLLAPSED).sum()
        table.add_row(name, *cells, f"{final.mean():.0f} +- {final.std():.0f}", str(collapsed))
    Console(width=180).print(table)
    plain = {name: {x: list(map(str, row[x])) for x in row} for name, row in rows.items()}
    machine.write_json(out, {"seed": seed, "conditions": plain})
    draw(results).savefig(out.with_suffix(".png"), dpi=75)


if __name__ == "__main__":
    tyro.cli(main)
