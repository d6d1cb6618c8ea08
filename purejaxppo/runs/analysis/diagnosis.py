"""Finding faults in a run's metrics. `docs/metrics.md` gives each rule and its reason."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from purejaxppo.runs.analysis.trends import (
    MIN_UPDATES,
    Fault,
    Trends,
    fall_of,
    moving_mean,
    return_faults,
)
from purejaxppo.runs.store.folder import METRICS, RunFolder, group_seeds, open_run
from purejaxppo.util.storage import PathLike

HEALTHY_KL, HIGH_KL = (0.001, 0.01), 0.03
HEALTHY_CLIP_FRACTION, HIGH_CLIP_FRACTION = (0.05, 0.2), 0.5
_NO_FAULTS = "No faults found."
_NAMED_SEEDS = 3
_HIGH_LEARNING_RATE = 0.02  # for PPO with Adam; every preset's is lower
_USUAL_CLIP = 0.2
_HUGE_VALUE_LOSS = 1e5
_KL_THAT_CLIPS = 0.003  # at the usual clip_eps


@dataclass(frozen=True)
class Finding:
    """A fault that `diagnose` found in one seed.

    Attributes:
        seed: The seed's index, as in `metrics.csv`.
        metric: The metric that shows the fault.
        update: The update at which the fault begins.
        problem: A sentence that says what is wrong, with figures.
        remedy: A sentence that says what to change.

    Examples:
        >>> print(runs.Finding(0, "entropy", 12, "It has collapsed.", "Raise ent_coef."))
        seed 0, from update 12: It has collapsed. Raise ent_coef.
    """

    seed: int
    metric: str
    update: int
    problem: str
    remedy: str

    def __str__(self) -> str:
        return f"seed {self.seed}, from update {self.update}: {self.problem} {self.remedy}"


def diagnose(run: PathLike) -> list[Finding]:
    """Check a run's metrics for common training faults. `docs/metrics.md` gives the rules.

    Args:
        run: The run's folder.

    Returns:
        A `Finding` for each fault of each seed, in order of seed. A healthy run has none.

    Examples:
        >>> runs.diagnose("runs/a")
        []
    """
    folder = open_run(run)
    return _faults_of(folder, folder.metrics())


def verdict(run: RunFolder, metrics: Mapping[str, np.ndarray]) -> list[str]:
    """Return the lines that `purejaxppo diagnose` and a report print."""
    updates, planned = metrics["update"].shape[1], run.planned_updates
    lines = summary(_faults_of(run, metrics), updates)
    if lines == [_NO_FAULTS] and updates < planned:
        return [f"No faults so far, but {METRICS} has only {updates} of {planned} updates."]
    return lines


def _faults_of(run: RunFolder, metrics: Mapping[str, np.ndarray]) -> list[Finding]:
    """Apply every rule, and check that `metrics.csv` is complete."""
    # A live run writes rows before their checkpoint, so a short count is checked a second time.
    saved = max((int(path.name) for path in run.checkpoints()), default=0)
    updates = metrics["update"].shape[1]
    is_cut = updates < saved and run.metrics()["update"].shape[1] < saved
    findings = find_faults(metrics, run.metadata)
    if (is_gone := not (run.path / METRICS).exists()) or is_cut:
        state = "is missing" if is_gone else f"is cut short, at {updates} of {saved} saved updates"
        problem, remedy = f"{METRICS} {state}, so the rest can't be judged.", "Restore the file."
        findings.insert(0, Finding(0, "update", updates, problem, remedy))
    return findings


def find_faults(metrics: Mapping[str, np.ndarray], metadata: Mapping[str, Any]) -> list[Finding]:
    """Apply every rule to metrics of shape `[seeds, updates]`. `metadata` is `config.json`."""
    findings = []
    for group in group_seeds(metadata, len(metrics["update"])):
        numbers = {**metadata, **group.values}
        seeds = [Trends({x: y[i] for x, y in metrics.items()}, numbers) for i in group.seeds]
        best = max(seeds, key=lambda seed: np.nan_to_num(seed.smooth_returns[-1], nan=-np.inf))
        for index, seed in zip(group.seeds, seeds, strict=True):
            faults = [*_skipped_steps(seed), *_spikes(seed), *_idle_critic(seed)]
            if seed.updates >= MIN_UPDATES:
                rules = (_kl, _clipping, _entropy, _value_loss, _explained_variance)
                faults += [fault for rule in rules for fault in rule(seed)]
                faults += return_faults(seed, best)
            findings += [Finding(index, *fault) for fault in faults]
    return sorted(findings, key=lambda finding: finding.seed)


def summary(findings: Sequence[Finding], updates: int) -> list[str]:
    """Return a line for each remedy, with the figures of the first seed that needs it."""
    groups: dict[str, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(finding.remedy, []).append(finding)
    lines = []
    for first, *others in groups.values():
        also = ", ".join(f"seed {x.seed} from update {x.update}" for x in others[:_NAMED_SEEDS])
        if len(others) > _NAMED_SEEDS:
            also += f", and {len(others) - _NAMED_SEEDS:,} more seeds"
        lines.append(f"{first} Likewise {also}." if others else str(first))
    if updates < MIN_UPDATES:
        return [*lines, f"Trends need {MIN_UPDATES} updates to judge, and this run has {updates}."]
    return lines or [_NO_FAULTS]


def _skipped_steps(seed: Trends) -> Iterator[Fault]:
    remedy = "Look for NaN or infinity in observations and rewards, or lower learning_rate."
    return _counted(seed, "skipped_steps", "gradient steps that were not finite", remedy)


def _spikes(seed: Trends) -> Iterator[Fault]:
    what = "rewards or observations of over 1,000 times the usual size"
    remedy = "Unless the task means them to be so large, look for a blow-up in the environment."
    return _counted(seed, "spikes", what, remedy)


def _counted(seed: Trends, metric: str, what: str, remedy: str) -> Iterator[Fault]:
    """Report a count that should always be 0."""
    if (counts := np.nan_to_num(seed[metric])).any():
        first = int(np.flatnonzero(counts)[0])
        yield metric, first, f"{metric} counts {counts.sum():,.0f} {what}.", remedy


def _idle_critic(seed: Trends) -> Iterator[Fault]:
    settings = seed.metadata
    uses_vf_coef = settings.get("algorithm") in ("ppo", "ppo_penalty", "a2c", "a3c")
    others = ("extra_critic_steps", "extensions", "schedules.vf_coef")  # these may train the critic
    if uses_vf_coef and settings.get("vf_coef") == 0 and not any(map(settings.get, others)):
        problem = "vf_coef is 0, so the critic never learns, and advantages rest on random values."
        yield "value_loss", 0, problem, "Raise vf_coef to about 0.5."


def _kl(seed: Trends) -> Iterator[Fault]:
    desired_kl = seed.metadata.get("algorithm.max_kl") or seed.metadata.get("algorithm.desired_kl")
    uses_adam = seed.metadata.get("algorithm") == "ppo" and seed.metadata.get("optimizer") == "adam"
    has_large_steps = uses_adam and seed.metadata["learning_rate"] >= _HIGH_LEARNING_RATE
    # A wider clip asks for larger steps, and the KL grows with their square.
    width = np.clip(float(seed.metadata.get("clip_eps", 0)) / _USUAL_CLIP, 1, 2)
    limit = max((HEALTHY_KL[1] if has_large_steps else HIGH_KL) * width**2, 2 * (desired_kl or 0))
    if (start := seed.stays(seed["approx_kl"] > limit)) is not None:
        smaller_clip = " or a smaller clip_eps" if np.isfinite(seed["clip_fraction"]).any() else ""
        yield (
            "approx_kl",
            start,
            f"approx_kl stays above {limit:.2g}, near {seed.level('approx_kl', start):.2g}: each "
            "update moves the policy too far.",
            "Cut learning_rate to between a third and a tenth, use 3 to 5 update_epochs"
            f"{smaller_clip}, or set target_kl=0.02.",
        )
    stuck = seed.stays(seed["approx_kl"] == 0)
    if stuck is not None and seed.stalled and "algorithm.max_kl" in seed.metadata:
        remedy = "Raise algorithm.damping or algorithm.line_search_steps."
        yield "approx_kl", stuck, "approx_kl stays at 0: the line search accepts no step.", remedy


def _clipping(seed: Trends) -> Iterator[Fault]:
    clipped = seed["clip_fraction"]
    if (start := seed.stays(clipped > HIGH_CLIP_FRACTION)) is not None:
        yield (
            "clip_fraction",
            start,
            f"clip_fraction stays above {HIGH_CLIP_FRACTION}, near "
            f"{seed.level('clip_fraction', start):.2f}: most samples give no gradient.",
            "Lower learning_rate or update_epochs, or raise clip_eps if approx_kl is low.",
        )
    # Near 0 is natural late in a run, so it is a fault only if it was near 0 throughout.
    elif not np.isnan(clipped).all():
        is_idle = np.nanquantile(clipped, 0.9) < 0.001
        problem = "clip_fraction stays near 0, so clipping does nothing."
        if is_idle and seed.stays(seed["approx_kl"] > _KL_THAT_CLIPS) is not None:
            yield "clip_fraction", 0, problem, "Lower clip_eps towards 0.2."
        elif seed.collapse is None and (_has_tiny_updates(seed) or (is_idle and seed.stalled)):
            remedy = "Raise learning_rate, and check the advantages' scale: normalize_advantages."
            yield "clip_fraction", 0, problem, remedy


def _has_tiny_updates(seed: Trends) -> bool:
    """Say whether updates were tiny from the start, though the returns may be creeping up."""
    kl = np.median(np.nan_to_num(seed["approx_kl"][: seed.updates // 2]))
    clipped = moving_mean(np.nan_to_num(seed["clip_fraction"]), MIN_UPDATES // 2)
    # With one gradient step for each update, both are 0 at any learning rate.
    return bool(1e-7 < kl < HEALTHY_KL[0] / 2 and clipped.max() < 0.01)


def _entropy(seed: Trends) -> Iterator[Fault]:
    first, start = seed["entropy"][0], seed.collapse
    change = seed.level("entropy", -seed.window) - first
    if start is not None and (_is_premature(seed, start) or any(_kl(seed))):
        yield (
            "entropy",
            start,
            f"entropy has collapsed to {seed.level('entropy', start):.2g}: the policy no longer "
            "explores.",
            f"Unless the task is solved, lower {seed.step_size}, and then raise ent_coef.",
        )
    elif start is None and _stays_random(seed, change):
        yield (
            "entropy",
            0,
            f"entropy never falls: it began at {first:.2g} and ends at {first + change:.2g}.",
            "Lower ent_coef, and check that the reward carries a signal.",
        )


def _is_premature(seed: Trends, collapse: int) -> bool:
    """Say whether entropy collapsed too early. Once the task is learned, certainty is fine."""
    has_learned = seed.gain > 0.4 * abs(seed.first_return) and not fall_of(seed)
    return seed.stalled or collapse < (seed.window if has_learned else seed.updates / 2)


def _stays_random(seed: Trends, change: float) -> bool:
    if change > seed.dimensions > 0:
        return True
    # A policy can learn much while its entropy hardly moves, if few of its actions matter.
    is_weak = not seed.dimensions and seed.updates >= 30 and seed.gain < abs(seed.first_return) / 2
    return change > -0.02 * abs(seed["entropy"][0]) and (seed.stalled or is_weak)


def _value_loss(seed: Trends) -> Iterator[Fault]:
    loss = seed["value_loss"]
    # Normalised returns are at most about 10. A critic that predicts 0 has an error of 100.
    squared_returns = np.abs(seed.returns).max(initial=1) ** 2
    limit = 100 if seed.metadata.get("normalize_reward") else max(squared_returns, 10 * loss[0])
    out_of_reach = (loss > _HUGE_VALUE_LOSS) & ~(seed["explained_variance"] > 0.05)
    if (start := seed.stays((loss > limit) | out_of_reach)) is not None:
        yield (
            "value_loss",
            start,
            f"value_loss has exploded to {seed.level('value_loss', start):.2g}: the critic's "
            "targets are out of its reach.",
            "Scale rewards with normalize_reward, lower learning_rate, and check that "
            "the environment flags its episode ends.",
        )


def _explained_variance(seed: Trends) -> Iterator[Fault]:
    # Once a task is solved the targets hardly vary, and this ratio of two tiny numbers is noise.
    matters = seed["value_loss"] > 0.1 * seed.level("value_loss", 0)
    trained = np.arange(seed.updates) >= seed.window
    start = seed.stays((seed["explained_variance"] < -0.05) & matters & trained)
    if start is not None:
        level = seed.level("explained_variance", start)
        yield (
            "explained_variance",
            start,
            f"explained_variance stays below 0, near {level:.2g}: the critic predicts worse than "
            "a constant would.",
            "Lower learning_rate, and set normalize_obs and layer_norm."
            if "algorithm.epsilon_end" in seed.metadata  # Q-learning has no separate critic
            else "Train the critic more, with extra_critic_steps, and set normalize_obs.",
        )
