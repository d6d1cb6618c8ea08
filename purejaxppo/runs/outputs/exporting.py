"""A run's greedy policy as a file that runs without this library."""

from pathlib import Path

from purejaxppo.agent.exporting import as_bytes
from purejaxppo.runs.store.agents import GivenConfig, open_agent
from purejaxppo.runs.store.folder import open_run
from purejaxppo.util.errors import unknown_name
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
