"""Files made from a run's agent: its greedy policy, and its episodes as demonstrations."""

from pathlib import Path

import jax

from purejaxppo import rewards
from purejaxppo.agent.exporting import as_bytes
from purejaxppo.config import checks
from purejaxppo.runs.driver.memory import check_episodes
from purejaxppo.runs.store.agents import GivenConfig, open_agent, seed_keys, unused_key
from purejaxppo.runs.store.folder import open_run
from purejaxppo.util.errors import opening_stored, unknown_name
from purejaxppo.util.storage import PathLike, replacing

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
    """Write one agent's policy to a file, and return its path. `docs/export.md` shows its use.

    Args:
        run: The run's folder.
        out: The file. By default it is in that folder.
        format: `"stablehlo"`, `"onnx"` or `"npz"`. By default the suffix of `out`, or the first.
        seed_index: Whose policy, from 0.
        best: Whether to take the policy with the best `eval_return`, and not the last.
        config: Your own objects, as for `load`.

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
    path = folder.path / f"seed-{seed_index}{'-best' * best}.{format}" if out is None else Path(out)
    trainer, state = open_agent(folder, seed_index, config, best)
    policy = trainer.policy(state)
    if format == "npz":
        policy.save(path)
        return path
    contents = as_bytes(policy, format, state.envs.obs)
    with replacing(path) as file:
        file.write(contents)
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
    """Write one agent's episodes as a file of demonstrations, and return its path.

    Args:
        run: The run's folder.
        out: The `.npz` file. By default it is in that folder.
        seed_index: Whose episodes, from 0.
        num_episodes: How many.
        greedy: Whether to take the likeliest actions.
        max_steps: Where an episode is cut off. By default it is the time limit.
        best: Whether to take the policy with the best `eval_return`, and not the last.
        config: Your own objects, as for `load`.

    Examples:
        >>> rewards.load_demonstrations(runs.record("runs/a", num_episodes=3)).lengths.shape
        (3,)
    """
    folder = open_run(run)
    path = (
        folder.path / f"seed-{seed_index}{'-best' * best}-demonstrations.npz"
        if out is None
        else Path(out)
    )
    if path.suffix.lower() != ".npz":
        raise ValueError(f"out={str(out)!r} must end in .npz.")
    num_episodes = checks.count("num_episodes", num_episodes)
    max_steps = checks.optional(checks.count)("max_steps", max_steps)
    trainer, state = open_agent(folder, seed_index, config, best)
    check_episodes(1, num_episodes, max_steps or trainer.env.time_limit or 1)

    def play(key: jax.Array) -> rewards.Trajectories:
        return rewards.record(
            trainer.config,
            trainer.policy(state),
            key,
            num_episodes,
            greedy=greedy,
            max_steps=max_steps,
        )

    jax.jit(play)(unused_key(seed_keys(folder)[seed_index])).save(path)
    return path
