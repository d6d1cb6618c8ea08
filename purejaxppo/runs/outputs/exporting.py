"""Exporting a run's policy, and recording its episodes as demonstrations."""

from functools import partial
from pathlib import Path

import jax

from purejaxppo import rewards
from purejaxppo.agent.exporting import as_bytes
from purejaxppo.config import checks
from purejaxppo.runs.driver.memory import check_episodes
from purejaxppo.runs.store.agents import GivenConfig, open_agent, output_path
from purejaxppo.runs.store.folder import open_run
from purejaxppo.util.errors import opening_stored, unknown_name
from purejaxppo.util.storage import PathLike, write_bytes

FORMATS = ("stablehlo", "onnx", "npz")


def export(
    run: PathLike,
    out: PathLike | None = None,
    *,
    format: str | None = None,
    seed_index: int = 0,
    best: bool = False,
    config: GivenConfig = None,
) -> Path:
    """Write one seed's policy to a file. `docs/export.md` shows how to use each format.

    Args:
        run: The run's folder.
        out: The file to write. By default it is `seed-I.FORMAT` in the run's folder.
        format: `"stablehlo"`, `"onnx"` or `"npz"`. By default the suffix of `out` decides, and
            without one it is `"stablehlo"`.
        seed_index: Which seed to export, counted from 0.
        best: Whether to use the policy with the best `eval_return`, instead of the last one.
        config: Your custom objects, as for `load`.

    Returns:
        The path of the file.

    Examples:
        >>> print(runs.export("runs/a", seed_index=1))
        runs/a/seed-1.stablehlo
    """
    suffix = Path(out or "").suffix.lower().removeprefix(".")
    format = format or (suffix if suffix in FORMATS else "stablehlo")
    if format not in FORMATS:
        raise unknown_name("format", format, FORMATS)
    if suffix in FORMATS and suffix != format:
        raise ValueError(f"out={str(out)!r} would hold {format}, not {suffix}. Change one of them.")
    folder = open_run(run)
    path = output_path(folder, out, seed_index, best, f".{format}")
    agent = open_agent(folder, seed_index, config, best)
    if format == "npz":
        agent.policy.save(path)
    else:
        write_bytes(path, as_bytes(agent.policy, format, agent.state.envs.obs))
    return path


@opening_stored()
def record(
    run: PathLike,
    out: PathLike | None = None,
    *,
    seed_index: int = 0,
    num_episodes: int = 10,
    greedy: bool = True,
    max_steps: int | None = None,
    best: bool = False,
    config: GivenConfig = None,
) -> Path:
    """Play episodes with one seed's policy, and write them as a file of demonstrations.

    Args:
        run: The run's folder.
        out: The `.npz` file to write. By default it is in the run's folder.
        seed_index: Which seed plays, counted from 0.
        num_episodes: The number of episodes.
        greedy: Whether to take the most likely actions, instead of sampling as in training.
        max_steps: The step at which an episode is cut off. By default it is the time limit.
        best: Whether to use the policy with the best `eval_return`, instead of the last one.
        config: Your custom objects, as for `load`.

    Returns:
        The path of the file, which `rewards.load_demonstrations` reads.

    Examples:
        >>> rewards.load_demonstrations(runs.record("runs/a", num_episodes=3)).lengths.shape
        (3,)
    """
    folder = open_run(run)
    path = output_path(folder, out, seed_index, best, "-demonstrations.npz")
    if path.suffix.lower() != ".npz":
        raise ValueError(f"out={str(out)!r} must end in .npz.")
    num_episodes = checks.episodes("num_episodes", num_episodes)
    max_steps = checks.optional(checks.episodes)("max_steps", max_steps)
    agent = open_agent(folder, seed_index, config, best)
    check_episodes(1, num_episodes, max_steps or agent.trainer.env.time_limit or 1)
    play = partial(rewards.record, num_episodes=num_episodes, greedy=greedy, max_steps=max_steps)
    episodes = jax.jit(partial(play, agent.trainer.config, agent.policy))(agent.key)
    episodes.save(path)
    return path
