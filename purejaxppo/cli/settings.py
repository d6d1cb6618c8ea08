"""A run's settings: flags over the config file, over the preset."""

import inspect
import logging
import os
import pkgutil
import re
import shlex
import sys
import typing
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from purejaxppo.cli.spelling import (
    ONLY_FOR_TRAIN,
    OPTIONS,
    TRAIN_OPTIONS,
    flag_of,
    flat,
    from_flag,
    nested_settings,
    read_space,
    split_vary,
)
from purejaxppo.config import Config, as_config, check_field
from purejaxppo.config.fields import FIELDS
from purejaxppo.config.files import read_file
from purejaxppo.config.mapping import overlaid
from purejaxppo.config.records import completed, is_custom, is_factory, is_record, policy_settings
from purejaxppo.config.text import on_each_text, parse_word
from purejaxppo.runs.store.folder import open_run
from purejaxppo.util.errors import summarize

_SHAPES = ("total_timesteps", "num_envs", "num_steps", "num_minibatches", "algorithm.workers")

_log = logging.getLogger(__name__)
_EXPONENT = re.compile(r"-?(inf|\d+\.?\d*[eE][-+]?\d+)")
_ONLY_DIGITS_AROUND = re.compile(r"\d+[1-9]\d*[eE]\d+")  # as in a hash, but not in 1e6 or 10e3


@dataclass(frozen=True)
class Request:
    """The settings that the user gave. Those that are missing can come from a preset."""

    settings: dict[str, Any]
    wants_preset: bool

    def config(self) -> Config:
        return as_config(self.declared_settings)

    @cached_property
    def declared_settings(self) -> dict[str, Any]:
        """This imports a `module:factory`, to read its signature."""
        kwargs = as_declared(self.settings["env"], self.settings["env_kwargs"] or {})
        extensions = build_extensions(self.settings.get("extensions"))
        return self.settings | {"env_kwargs": kwargs or None, "extensions": extensions}

    def like_run(self, run: Path) -> "Request":
        """Take the network and the normalisers of the run to start from, unless they are given."""
        settings = policy_settings(open_run(run).record)
        built_in = {name: value for name, value in settings.items() if not is_custom(value)}
        return Request(overlaid(built_in, self.settings), self.wants_preset)

    def declared_space(self, space: Mapping[str, Any]) -> dict[str, Any]:
        found = {}
        for name, values in space.items():
            field, _, key = name.partition(".")
            if field == "env_kwargs" and key:
                ((key, values),) = as_declared(self.settings["env"], {key: values}).items()
                name = f"{field}.{key}"
            found[name] = values
        return found


def resolve(flags: Mapping[str, Any], file: Path | None) -> tuple[Request, dict[str, Any]]:
    """Return the config, and the other arguments of `runs.train`."""
    contents = {} if file is None else read_file(file)
    if _vary_keys(contents):
        raise ValueError("it has a vary table, so it is for purejaxppo sweep.")
    request, options = _resolve(flags, contents)
    if others := options.keys() - TRAIN_OPTIONS:
        raise ValueError(f"{min(others)} is for purejaxppo sweep. Remove it.")
    return request, options


def resolve_sweep(flags: Mapping[str, Any], file: Path | None) -> tuple[Request, dict[str, Any]]:
    """Return the config, and the other arguments of `runs.sweep`."""
    flags, contents = dict(flags), {} if file is None else read_file(file)
    tables = [contents.pop(key) for key in _vary_keys(contents)]
    if len(tables) > 1 or not all(isinstance(table, Mapping) for table in tables):
        raise ValueError("vary must be one table, of names and their values.")
    from_flags = read_space([split_vary(text) for text in flags.pop("vary", ())])
    if both := from_flags.keys() & flags.keys() - {"env"}:
        raise ValueError(f"{min(both)} is both varied and set by a flag. Keep one of them.")
    from_file = read_space([pair for table in tables for pair in table.items()])
    space = {name: x for name, x in from_file.items() if name not in flags} | from_flags
    if not space:
        raise ValueError("Say what to vary, such as --vary learning_rate=1e-4,1e-3.")
    # The base must make a config, and its sizes decide whether a preset's batch must shrink.
    needed = (name for name in space if name in _SHAPES or name.startswith("env_kwargs."))
    fixed = {x: _tightest(x, space[x]) for x in needed if isinstance(space[x], list) and space[x]}
    if "algorithm" in space:
        _log.warning(
            "Every algorithm gets the same settings, and those from a preset are tuned for one. "
            "For a fair comparison, sweep each with --algorithm."
        )
    request, options = _resolve(flags, contents, **fixed)
    for name in ONLY_FOR_TRAIN:
        if options.pop(name, None):
            raise ValueError(f"{name} is for purejaxppo train. Remove it.")
    return request, options | {"space": space}


def _tightest(name: str, values: list[Any]) -> Any:
    """Return the value that leaves a preset's batch the least room, so that all trials fit it."""
    choose = {"total_timesteps": min, "num_envs": max, "num_steps": max}.get(name)
    are_numbers = all(isinstance(x, int | float) for x in values)
    return choose(values) if choose and are_numbers else values[0]


def _resolve(
    flags: Mapping[str, Any], contents: Mapping[str, Any], **fixed: Any
) -> tuple[Request, dict[str, Any]]:
    from_file = flat(contents)
    from_flags = flat({name: from_flag(name, value) for name, value in flags.items()})
    settings = overlaid(from_file, from_flags) | fixed

    if "env" not in settings:
        raise ValueError("Name an environment, such as CartPole-v1, or set env in a --config file.")
    if custom := [name for name, value in settings.items() if is_custom(value)]:
        remedy = (
            "Name them with --extensions" if custom[0] == "extensions" else "Train it from Python"
        )
        raise ValueError(f"{custom[0]} is recorded by name only. {remedy}.")
    if is_record(contents) and settings.get("extensions") and "extensions" not in from_flags:
        raise ValueError("A stored config can't name code. If you trust it, use --extensions.")
    if is_record(contents) and is_factory(settings["env"]) and "env" not in from_flags:
        raise ValueError(
            f"env={settings['env']!r} is code that a run or a sweep names. If you trust it, "
            f"name it again: --env {shlex.quote(settings['env'])}"
        )
    options = {
        name: check(flag_of(name) if name in flags else name, settings.pop(name))
        for name, check in OPTIONS.items()
        if name in settings
    }
    settings = nested_settings(settings)
    # Now, as finding a preset imports JAX. Extensions are still only names.
    for name in (name for name in FIELDS if name in settings and name != "extensions"):
        check_field(name, settings[name])
    is_whole = completed(settings).keys() >= FIELDS.keys()
    wants_preset = bool(options.pop("preset", True)) and not is_whole
    return Request(settings, wants_preset), options


def device_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: OPTIONS[name](flag_of(name), parse_word(text)) for name, text in flags.items()}


def _vary_keys(contents: Mapping[str, Any]) -> list[str]:
    return [key for key in contents if key.strip().lower() == "vary"]


def as_declared(env: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Give each keyword the spelling that the factory declares, or else leave it as written.

    Quoted `"1e-3"` is a number, as YAML libraries write it so, unless the factory wants text.
    """
    declared = _declared_types(env) if kwargs and is_factory(env) else {}
    found = {}
    for spelling, value in kwargs.items():
        alike = [name for name in declared if name.lower() == spelling.lower()]
        name = alike[0] if len(alike) == 1 else spelling
        if name in found:
            raise ValueError(f"env_kwargs sets {name!r} twice, in different letter cases.")
        found[name] = on_each_text(partial(_as_wanted, declared.get(name, set())), value)
    return found


def look_in_working_folder() -> None:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def build_extensions(names: Any) -> list[Any]:
    """Import and call each `module:factory`."""
    built = []
    for name in names if isinstance(names, list) else [names] * (names is not None):
        if not is_factory(name):
            raise ValueError(f"The extension {name!r} must be MODULE:FACTORY, such as rnd:RND.")
        look_in_working_folder()
        try:
            built.append(pkgutil.resolve_name(name)())
        except Exception as error:
            raise ValueError(f"The extension {name} can't be built: {summarize(error)}") from error
    return built


def _declared_types(factory: str) -> dict[str, set[Any]]:
    """Return the types in each parameter's annotation and default. A class's bases count too."""
    found: dict[str, set[Any]] = {}
    with suppress(ImportError, AttributeError, TypeError, ValueError):  # building it will say why
        build = pkgutil.resolve_name(factory)
        for function in getattr(build, "__mro__", [build]):
            signature = inspect.signature(function)
            with suppress(NameError):  # an annotation may name what only a type checker imports
                signature = inspect.signature(function, eval_str=True)
            for name, x in signature.parameters.items():
                found.setdefault(name, {type(x.default), *_types_in(x.annotation)})
    return found


def _types_in(annotation: Any) -> list[type]:
    inner = [kind for argument in typing.get_args(annotation) for kind in _types_in(argument)]
    return [annotation] if isinstance(annotation, type) else inner


def _as_wanted(types: set[Any], text: str) -> Any:
    if types.isdisjoint((float, int)) and (str in types or _ONLY_DIGITS_AROUND.fullmatch(text)):
        return text
    return float(text) if _EXPONENT.fullmatch(text) else text
