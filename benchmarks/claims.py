"""Put a tutorial's claims about PPO to the test. `python -m benchmarks.learning claims` runs it.

Nothing here was tuned: the settings are the tutorial's, or else `Config`'s.
"""

from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from benchmarks.harness import OUTPUT_FOLDER, Options, with_interval
from benchmarks.pages import Row
from benchmarks.workloads import shortened
from purejaxppo import REINFORCE, Config, gae, make_train
from purejaxppo.runs.analysis.trends import moving_mean
from purejaxppo.runs.outputs.canvas import style, tidy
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
WINDOW = 20  # episodes in a moving mean
GOAL = 200  # a return
COLLAPSED = 0.05  # an entropy

Metrics = dict[str, np.ndarray]  # each of shape `[seeds, updates]`


def without_masks(rewards: Any, values: Any, next_values: Any, *rest: Any) -> jax.Array:
    """Compute a faulty GAE, whose next value and sum both run on into the next episode."""
    never = jnp.zeros_like(rewards)
    following = jnp.concatenate([values[1:], next_values[-1:]])
    return gae(rewards, values, following, never, never, *rest[2:])


def with_an_unmasked_sum(rewards: Any, values: Any, next_values: Any, *rest: Any) -> jax.Array:
    """Compute a faulty GAE, whose residuals are right, but whose sum ignores episodes' ends."""
    never = jnp.zeros_like(rewards)
    return gae(rewards, values, jnp.where(rest[0], 0, next_values), never, never, *rest[2:])


class Condition(NamedTuple):
    name: str
    config: Config = PPO
    estimator: Callable[..., jax.Array] = gae


_CONDITIONS = [
    Condition("PPO"),
    Condition("REINFORCE, to go", TEXTBOOK),
    Condition("REINFORCE, total", TEXTBOOK.replace(algorithm=REINFORCE(returns="total"))),
    Condition("REINFORCE, normalised", ONE_EPISODE_AT_A_TIME),
    *(Condition(f"eps {x}", PPO.replace(clip_eps=x)) for x in EPSILONS if x != PPO.clip_eps),
    Condition("no entropy bonus", PPO.replace(ent_coef=0.0)),
    Condition("no masks", estimator=without_masks),
    Condition("unmasked sum", estimator=with_an_unmasked_sum),
    *(Condition(f"lambda {x}", PPO.replace(gae_lambda=x)) for x in LAMBDAS if x != PPO.gae_lambda),
]
CONDITIONS = {condition.name: condition for condition in _CONDITIONS}


def trained(condition: Condition, options: Options) -> Metrics:
    """Return the metrics of 32 seeds. They are kept in a file, so the command can be stopped."""
    config = shortened(condition.config, options.length)
    file = OUTPUT_FOLDER / "claims" / f"{condition.name}-{config.total_timesteps}.npz"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        keys = jax.random.split(jax.random.key(2029), 32)
        with mock.patch("purejaxppo.algorithms.base.gae", condition.estimator):
            np.savez(file, **jax.jit(jax.vmap(make_train(config)))(keys).metrics)
    return dict(np.load(file))


def by_episode(metrics: Metrics) -> list[np.ndarray]:
    """Return, for each seed, the mean return of the last `WINDOW` episodes, after each episode."""
    pairs = zip(metrics["episode_return"], metrics["episodes"], strict=True)
    return [moving_mean(np.repeat(returns, counts), WINDOW) for returns, counts in pairs]


def scores(metrics: Metrics) -> dict[str, np.ndarray]:
    """Return each column's number for each seed."""
    last = metrics["episodes"].shape[1] // 10
    counts, curves = metrics["episodes"][:, -last:], by_episode(metrics)
    return {
        "Final return": (metrics["episode_return"][:, -last:] * counts).sum(1) / counts.sum(1),
        "Mean return": np.nanmean(metrics["episode_return"], axis=1),
        f"Episodes to {GOAL}": np.array(
            [np.argmax(x >= GOAL) + WINDOW if x.max() >= GOAL else np.inf for x in curves]
        ),
        "Largest fall": np.array([(np.maximum.accumulate(x) - x).max() for x in curves]),
    }


def measure(condition: Condition, options: Options) -> Row:
    metrics, row = trained(condition, options), {}
    columns = scores(metrics)
    for heading, values in columns.items():
        never = np.isinf(values).sum()
        row[heading] = "never" if never == len(values) else with_interval(values, 0)
        if 0 < never < len(values):
            row[heading] += f"; {never} never"
    row["Seeds collapsed"] = int((metrics["entropy"].min(axis=1) < COLLAPSED).sum())
    final = columns["Final return"]
    return row | {"raw": {"final_mean": float(final.mean()), "final_std": float(final.std())}}


def draw_band(axes: Axes, x: np.ndarray, values: np.ndarray, index: int, label: str) -> None:
    axes.plot(x, interquartile_mean(values), label=label, **style(index))
    axes.fill_between(x, *bootstrap_interval(values), color=style(index)["color"], alpha=0.2, lw=0)


def draw(options: Options) -> Figure:
    results = {name: trained(condition, options) for name, condition in CONDITIONS.items()}

    def of_value(prefix: str, value: float) -> Metrics:
        return results.get(f"{prefix} {value}", results["PPO"])

    figure = Figure((13, 7), layout="constrained")
    (episodes, eps, entropy), (masks, lambdas, summed) = figure.subplots(2, 3)
    for index, name in enumerate(list(results)[:4]):
        curves = by_episode(results[name])
        at = np.unique(np.geomspace(WINDOW, min(map(len, curves)) + WINDOW - 1, 60).astype(int))
        draw_band(episodes, at, np.array([x[at - WINDOW] for x in curves]), index, name)
    episodes.set(title="PPO and REINFORCE", xlabel="episodes", ylabel="return", xscale="log")

    steps = np.arange(1, results["PPO"]["entropy"].shape[1] + 1) * PPO.batch_size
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

    for index, name in enumerate(("Final return", "Mean return")):
        values = np.array([scores(of_value("lambda", x))[name] for x in LAMBDAS]).T
        draw_band(summed, np.array(LAMBDAS), values, index, name)
    summed.set(title="Lambda, in sum", xlabel="lambda", ylabel="return")
    for axes in figure.axes:
        tidy(axes)
        axes.legend(frameon=False, fontsize=9)
    episodes.set(ylim=(-100, None), yticks=range(0, 501, 100))
    episodes.legend(frameon=False, fontsize=9, loc="lower center", ncols=2)
    return figure
