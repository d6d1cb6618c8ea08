"""A user's code that the command line names as `module:factory`: environments and extensions."""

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
from purejaxppo.config.text import map_strings
from purejaxppo.util.errors import summarize

_EXPONENT = re.compile(r"-?(inf|\d+\.?\d*[eE][-+]?\d+)")
_LIKE_A_HASH = re.compile(r"\d+[1-9]\d*[eE]\d+")  # matches 77e1, but not 1e6 or 10e3


def look_in_working_folder() -> None:
    """Let a `module:factory` name a module in the working folder."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def build_extensions(names: Any) -> list[Any]:
    """Import and call each `module:factory` in `names`, and return the extensions."""
    if names is None:
        return []
    built = []
    for name in names if isinstance(names, list) else [names]:
        if not is_factory(name):
            raise ValueError(f"The extension {name!r} must be MODULE:FACTORY, such as rnd:RND.")
        look_in_working_folder()
        try:
            built.append(pkgutil.resolve_name(name)())
        except Exception as error:
            raise ValueError(f"The extension {name} can't be built: {summarize(error)}") from error
    return built


def with_declared_kwargs(env: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` with each `env_kwargs.NAME` as the environment's factory declares it.

    A keyword gets the factory's letter case. The text `"1e-3"` becomes a number, since YAML
    libraries write floats so, unless the factory asks for a string. This imports the factory.
    """
    has_kwargs = any(name.startswith("env_kwargs.") for name in settings)
    declared = _declared_types(env) if has_kwargs and is_factory(env) else {}
    result = {}
    for name, value in settings.items():
        field, _, keyword = name.partition(".")
        if field == "env_kwargs" and keyword:
            alike = [other for other in declared if other.lower() == keyword.lower()]
            keyword = alike[0] if len(alike) == 1 else keyword
            name = f"env_kwargs.{keyword}"
            if name in result:
                raise ValueError(f"env_kwargs sets {keyword!r} twice, in different letter cases.")
            value = map_strings(partial(_number_or_text, declared.get(keyword, set())), value)
        result[name] = value
    return result


def _declared_types(factory: str) -> dict[str, set[Any]]:
    """Return the types in each parameter's annotation and default. A class's bases count too."""
    found: dict[str, set[Any]] = {}
    # A factory that can't be inspected is reported later, when the environment is built.
    with suppress(ImportError, AttributeError, TypeError, ValueError):
        build = pkgutil.resolve_name(factory)
        for function in getattr(build, "__mro__", [build]):
            signature = inspect.signature(function)
            with suppress(NameError):  # an annotation may name what only a type checker imports
                signature = inspect.signature(function, eval_str=True)
            for name, parameter in signature.parameters.items():
                found.setdefault(name, {type(parameter.default), *_types_in(parameter.annotation)})
    return found


def _types_in(annotation: Any) -> list[type]:
    if isinstance(annotation, type):
        return [annotation]
    return [kind for argument in typing.get_args(annotation) for kind in _types_in(argument)]


def _number_or_text(types: set[Any], text: str) -> Any:
    if types.isdisjoint((float, int)) and (str in types or _LIKE_A_HASH.fullmatch(text)):
        return text
    return float(text) if _EXPONENT.fullmatch(text) else text
