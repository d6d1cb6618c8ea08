"""Code that files and flags name: the arguments of an environment's factory, and extensions."""

import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from purejaxppo.config.records import is_factory
from purejaxppo.config.text import on_each_text
from purejaxppo.util.errors import summarize

_EXPONENT = re.compile(r"-?(inf|\d+\.?\d*[eE][-+]?\d+)")
_ONLY_DIGITS_AROUND = re.compile(r"\d+[1-9]\d*[eE]\d+")  # as in a hash, but not in 1e6 or 10e3


def as_declared(env: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Names match in any letter case. Quoted `"1e-3"` is a number, unless text is wanted."""
    declared = _parameters(env) if kwargs and is_factory(env) else {}
    found = {}
    for spelling, value in kwargs.items():
        name = _declared_name(spelling, declared)
        found[name] = on_each_text(partial(_as_wanted, declared.get(name)), value)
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


def usual_spelling(name: str) -> str:
    """Spell a keyword that has nothing to match. N, Kp and gridSize keep their case."""
    return name.lower() if len(name) > 2 and name[0].isupper() else name


def _parameters(factory: str) -> dict[str, inspect.Parameter]:
    """A class may pass keywords on to its bases."""
    found: dict[str, inspect.Parameter] = {}
    with suppress(ImportError, AttributeError, TypeError, ValueError):  # building it will say why
        build = pkgutil.resolve_name(factory)
        for function in getattr(build, "__mro__", [build]):
            found = dict(inspect.signature(function).parameters) | found
    return found


def _declared_name(spelling: str, declared: Mapping[str, Any]) -> str:
    alike = [name for name in declared if name.lower() == spelling.lower()]
    return spelling if spelling in alike else next(iter(alike), usual_spelling(spelling))


def _as_wanted(parameter: inspect.Parameter | None, text: str) -> Any:
    hints = f"{parameter.annotation} {type(parameter.default)}" if parameter else ""
    wants_text, wants_number = (re.search(rf"\b({x})\b", hints) for x in ("str", "float|int"))
    if not wants_number and (wants_text or _ONLY_DIGITS_AROUND.fullmatch(text)):
        return text
    return float(text) if _EXPONENT.fullmatch(text) else text
