"""The config that a command trains with: `preset | file | flags`.

There are two steps. Reading a `Request` merges the file and the flags, and imports no JAX, so that
a mistake is reported at once. `configured` then puts the preset underneath and builds the `Config`.
It may build the environment, which starts JAX, so the command sets up its devices in between.
"""

import logging
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from purejaxppo.cli.factories import build_extensions, with_declared_kwargs
from purejaxppo.cli.files import read_file
from purejaxppo.cli.spelling import OPTIONS, flag_of, from_file, from_flags, read_space
from purejaxppo.config import Config, as_config, check_field, checks
from purejaxppo.config.fields import FIELDS
from purejaxppo.config.mapping import ENV_TABLES, overlaid
from purejaxppo.config.records import is_custom, is_factory, policy_settings, sets_every_field
from purejaxppo.runs.store.folder import open_run

_TRAIN_ONLY = ("tensorboard", "wandb", "init_from")
_SWEEP_ONLY = ("fresh_seeds", "greedy", "max_parallel", "num_episodes", "trials")
_SIZES = ("total_timesteps", "num_envs", "num_steps", "num_minibatches", "algorithm.workers")

_log = logging.getLogger(__name__)


@dataclass
class Request:
    """What the user asked for, in the flags and the config file together.

    Attributes:
        settings: The config's settings that were given, by dotted name.
        options: The other arguments of `runs.train` or `runs.sweep`.
        wants_preset: Whether the settings that weren't given come from the environment's preset.
    """

    settings: dict[str, Any]
    options: dict[str, Any]
    wants_preset: bool


def train_request(flags: Mapping[str, Any], file: Path | None) -> Request:
    """Read the flags and the config file of `train` or `info`."""
    contents = {} if file is None else read_file(file)
    if _vary_keys(contents):
        raise ValueError("it has a vary table, so it is for purejaxppo sweep.")
    request = _request(flags, contents, {})
    for name in _SWEEP_ONLY:
        if name in request.options:
            raise ValueError(f"{name} is for purejaxppo sweep. Remove it.")
    return request


def sweep_request(flags: Mapping[str, Any], file: Path | None) -> Request:
    """Read the flags and the config file of `sweep`. The result's options include the `space`."""
    flags, contents = dict(flags), {} if file is None else read_file(file)
    tables = [contents.pop(key) for key in _vary_keys(contents)]
    if len(tables) > 1 or not all(isinstance(table, Mapping) for table in tables):
        raise ValueError("vary must be one table, of names and their values.")
    by_flags = read_space([_split_vary(text) for text in flags.pop("vary", ())])
    if both := by_flags.keys() & flags.keys() - {"env"}:
        raise ValueError(f"{min(both)} is both varied and set by a flag. Keep one of them.")
    by_file = read_space(list(tables[0].items())) if tables else {}
    space = {name: values for name, values in by_file.items() if name not in flags} | by_flags
    if not space:
        raise ValueError("Say what to vary, such as --vary learning_rate=1e-4,1e-3.")
    if "algorithm" in space:
        _log.warning(
            "Every algorithm gets the same settings, and those from a preset are tuned for one. "
            "For a fair comparison, sweep each with --algorithm."
        )
    request = _request(flags, contents, _base_values(space))
    for name in _TRAIN_ONLY:
        if request.options.pop(name, None):
            raise ValueError(f"{name} is for purejaxppo train. Remove it.")
    request.options["space"] = space
    return request


def _request(
    flags: Mapping[str, Any], contents: Mapping[str, Any], varied: Mapping[str, Any]
) -> Request:
    settings = overlaid(from_file(contents), from_flags(flags)) | dict(varied)
    if "env" not in settings:
        raise ValueError("Name an environment, such as CartPole-v1, or set env in a --config file.")
    for name, value in settings.items():
        if is_custom(value) and name == "extensions":
            raise ValueError("extensions is recorded by name only. Name them with --extensions.")
        if is_custom(value):
            raise ValueError(f"{name} is recorded by name only. Train it from Python.")
    if "format_version" in contents or sets_every_field(contents):
        _refuse_stored_code(settings, flags)

    options = {
        name: check(flag_of(name) if name in flags else name, settings.pop(name))
        for name, check in OPTIONS.items()
        if name in settings
    }
    # `Config` would find a bad value too, but only after JAX and the environment have loaded.
    for name in FIELDS:
        if name in settings and name != "extensions":  # which are still only names
            check_field(name, settings[name])
    checks.optional(checks.keywords)("env_params", settings.get("env_params"))  # not an object
    wants_preset = options.pop("preset", True) and not sets_every_field([*settings, *ENV_TABLES])
    return Request(settings, options, wants_preset)


def _refuse_stored_code(settings: Mapping[str, Any], flags: Mapping[str, Any]) -> None:
    """A file that this library wrote may come from a stranger, so only a flag may name code."""
    if settings.get("extensions") and "extensions" not in flags:
        raise ValueError("A stored config can't name code. If you trust it, use --extensions.")
    if is_factory(settings["env"]) and "env" not in flags:
        raise ValueError(
            f"env={settings['env']!r} is code that a run or a sweep names. If you trust it, "
            f"name it again: --env {shlex.quote(settings['env'])}"
        )


def with_policy_of(run: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Add the network and normalisers of the `--init-from` run, where `settings` has none."""
    stored = policy_settings(open_run(run).record)
    return overlaid({name: x for name, x in stored.items() if not is_custom(x)}, settings)


@contextmanager
def configured(request: Request) -> Iterator[Config]:
    """Yield the request's `Config`, and tell the user what came from a preset."""
    from purejaxppo.presets import find_preset

    with redirect_stdout(sys.stderr):  # a user's code may print
        settings = with_declared_kwargs(request.settings["env"], request.settings)
        settings["extensions"] = build_extensions(settings.get("extensions"))
        found = find_preset(settings) if request.wants_preset else None
    if found is None:
        yield as_config(settings)
        return
    env, algorithm = found.settings["env"], found.settings["algorithm"]
    try:
        config = as_config(found.settings)
    except ValueError as error:
        raise ValueError(f"{error} What you didn't set is from the preset for {env}.") from error

    if found.shrunk:
        sizes = ", ".join(f"{name}={getattr(config, name)}" for name in found.shrunk)
        _notify(f"The preset's batch is longer than this run, so it has {sizes}.")
    if found.source == "untuned":
        _notify(
            f"{env} has no preset for {algorithm}, so it gets untuned settings for {found.spaces}."
        )
    elif found.source == "translated":
        _notify(f"{env} gets its suite's own settings, which are sized for a GPU.")
    elif found.source == "borrowed":
        _notify(f"{env} gets settings that were tuned on another task of its suite.")
    yield config
    # After a change, the rest of a preset may no longer suit. This goes beside the results.
    changed = {name for name, x in request.settings.items() if x is not None} - {"env", "algorithm"}
    if found.source == "tuned" and (changed or "space" in request.options):
        _notify(
            f"The other settings are from the preset for {env}, which was tuned without your "
            "changes. train --dry-run shows them, and train --no-preset uses the defaults."
        )


def _notify(notice: str) -> None:
    from purejaxppo.scaling.hosts import is_leader

    if is_leader():
        print(notice, file=sys.stderr)


def _vary_keys(contents: Mapping[str, Any]) -> list[str]:
    return [key for key in contents if key.strip().lower() == "vary"]


def _split_vary(text: str) -> tuple[str, str]:
    name, equals, values = text.partition("=")
    if not equals:
        raise ValueError(f"--vary {text} must be NAME=VALUES, such as learning_rate=1e-4,1e-3.")
    return name, values


def _base_values(space: Mapping[str, Any]) -> dict[str, Any]:
    """Choose a value for each varied setting that the sweep's base config can't be built without.

    A preset's batch is fitted to the base config. So the base gets the shortest run and the largest
    batch, and then every trial fits.
    """
    base = {}
    for name, values in space.items():
        is_needed = name in _SIZES or name.startswith("env_kwargs.")
        if is_needed and isinstance(values, list) and values:
            choose = {"total_timesteps": min, "num_envs": max, "num_steps": max}.get(name)
            are_numbers = all(isinstance(value, int | float) for value in values)
            base[name] = choose(values) if choose and are_numbers else values[0]
    return base
