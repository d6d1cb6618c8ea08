"""A tuning run's folder. `docs/formats.md` describes its files. JAX is not needed to read it."""

import csv
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from purejaxppo.language.config import Config
from purejaxppo.runs.store.folder import TUNE
from purejaxppo.util.storage import (
    LOCK,
    DamagedError,
    read_json,
    read_npz,
    write_bytes,
    write_json,
    write_npz,
)

RECORD, PROMPTS, CHECKPOINT = TUNE, "prompts.jsonl", "checkpoint.npz"
METRICS, SAMPLES, MODEL = "metrics.csv", "samples.jsonl", "model"
_REQUIRED = {"settings": dict, "seed": int, "digests": dict, "sources": dict}

Arrays = dict[str, np.ndarray]


def prompts_file(config: Config) -> bytes:
    """Return the prompts as JSON Lines, so that a resume doesn't depend on the user's file."""
    try:
        return as_json_lines(row.columns for row in config.prompts)
    except TypeError as error:
        raise ValueError(f"A run's folder keeps its prompts as JSON, but: {error}") from error


def as_json_lines(rows: Iterable[Mapping[str, Any]]) -> bytes:
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def create(folder: Path, config: Config, record: Mapping[str, Any]) -> None:
    write_bytes(folder / PROMPTS, prompts_file(config))
    write_json(folder / RECORD, "tune", record)  # last, as it is what makes the folder a run


def is_half_created(folder: Path, config: Config) -> bool:
    """Say whether the folder has only what a kill inside `create` leaves."""
    has_those = {path.name for path in folder.glob("[!.]*")} - {LOCK} == {PROMPTS}
    return has_those and (folder / PROMPTS).read_bytes() == prompts_file(config)


def read_record(folder: Path) -> dict[str, Any]:
    if not (folder / RECORD).is_file():
        raise ValueError(f"{folder} is not a run of tune: it has no {RECORD}.")
    return read_json(folder / RECORD, "tune", _REQUIRED)


def write_checkpoint(folder: Path, state: Arrays, history: list[Arrays]) -> None:
    """Write the state and every update's metrics as one file, so that they always agree."""
    metrics = {name: np.stack([x[name] for x in history]) for name in history[0]}
    arrays = {f"state/{name}": x for name, x in state.items()}
    write_npz(folder / CHECKPOINT, arrays | {f"metrics/{name}": x for name, x in metrics.items()})


def read_checkpoint(folder: Path) -> tuple[Arrays, list[Arrays]]:
    """Return the state's arrays and each update's metrics. Both are empty before the first."""
    if not (folder / CHECKPOINT).exists():
        return {}, []
    try:
        arrays = read_npz(folder / CHECKPOINT)
    except DamagedError as error:
        raise DamagedError(f"{folder / CHECKPOINT} is damaged: {error}") from error
    state, metrics = (
        {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}
        for prefix in ("state/", "metrics/")
    )
    updates = zip(*metrics.values(), strict=True)
    return state, [dict(zip(metrics, values, strict=True)) for values in updates]


def read_metrics(folder: Path) -> Arrays:
    """Read each column of `metrics.csv`. The run may still be training."""
    rows = list(csv.DictReader(_whole_lines(folder / METRICS)))
    if not rows:
        raise ValueError(f"{folder} has not finished an update yet.")
    try:
        return {name: np.array([row[name] for row in rows], float) for name in rows[0]}
    except (ValueError, TypeError) as error:
        raise DamagedError(f"{folder / METRICS} is damaged. A resume rewrites it.") from error


def read_samples(folder: Path) -> list[dict[str, Any]]:
    try:
        return [json.loads(line) for line in _whole_lines(folder / SAMPLES)]
    except ValueError as error:
        raise DamagedError(f"{folder / SAMPLES} is damaged. A resume rewrites it.") from error


def _whole_lines(path: Path) -> list[str]:
    return path.read_text("utf-8-sig").split("\n")[:-1] if path.exists() else []
