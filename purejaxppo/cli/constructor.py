"""Code that files and flags name: the arguments of an environment's factory, and extensions."""

import inspect
import os
import pkgutil
import re
import sys
import typing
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
